"""Sequential Monte Carlo: masked particles, each weighted by the probability that its masks allowed."""

import itertools
import math
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from endpoint.decoding.aligned.trie import Cursor, Trie
from endpoint.decoding.logits import NEVER, Floats, draw, log_sum, only
from endpoint.decoding.mask import remaining
from endpoint.decoding.outbox import Outbox
from endpoint.decoding.protocol import Path, Steps, TimeUp
from endpoint.decoding.sample import Draft, Odds
from endpoint.decoding.task import Task

_STREAM = 3
# Without batching, each switch between particles runs the prompt again, so they switch less often.
_TOKENS_BETWEEN_SWITCHES = 8


@dataclass(eq=False)
class _Particle:
    draft: Draft
    cursor: Cursor
    weight: float = 0.0

    @property
    def running(self) -> bool:
        return self.draft.reason is None and self.weight > NEVER

    def fork(self) -> "_Particle":
        return _Particle(self.draft.fork(), self.cursor.fork())


def sample_smc(task: Task, outbox: Outbox, trie: Trie, size: int, last_start: float = math.inf) -> Steps:
    """Populations of `size` in turn. Each gives at most that many samples."""
    run = trie.runs
    for number in itertools.count():
        missing, rng = outbox.missing, task.rng(_STREAM, run, number)
        if not missing or time.monotonic() >= last_start:
            return
        particles = [_Particle(Draft(task), Cursor(trie)) for _ in range(size)]
        outbox.attempts += len(particles)
        try:
            yield from _evolve(task, outbox, particles, rng)
        except TimeUp:
            if not any(particle.draft.accepted for particle in particles):
                for particle in particles:
                    if particle.running:
                        particle.draft.close("time")
            _deliver(outbox, particles, rng)
            raise
        _deliver(outbox, particles, rng)
        if outbox.missing == missing:
            return


def _evolve(task: Task, outbox: Outbox, particles: list[_Particle], rng: np.random.Generator) -> Steps:
    while running := [particle for particle in particles if particle.running]:
        groups = list(_by_path(running).values())
        for start in range(0, len(groups), task.width):
            batch = list(itertools.chain.from_iterable(groups[start : start + task.width]))
            yield from _advance(task, outbox, batch, 1 if task.width > 1 else _TOKENS_BETWEEN_SWITCHES, rng)
        weights = np.array([particle.weight for particle in particles])
        effective = np.exp(2 * log_sum(weights) - log_sum(2 * weights)) if weights.max() > NEVER else np.inf
        if effective < len(particles) / 2 and any(particle.running for particle in particles):
            particles[:] = [particles[place].fork() for place in _resample(weights, len(particles), rng)]


def _advance(
    task: Task, outbox: Outbox, batch: list[_Particle], tokens: int, rng: np.random.Generator
) -> Steps:
    """Gives each particle up to `tokens` more, following one branch to its end before the next."""
    groups = _by_path([particle for particle in batch if particle.running])
    if not groups or not tokens:
        return
    logits = yield list(groups)
    for path, group in groups.items():
        odds = group[0].draft.odds(logits[path])
        _extend(outbox, group, odds, rng)
    for group in _by_path(batch).values() if tokens > 1 else ():
        yield from _advance(task, outbox, group, tokens - 1, rng)


def _extend(outbox: Outbox, group: list[_Particle], odds: Odds, rng: np.random.Generator) -> None:
    allowed = remaining(group[0].draft, outbox, odds.allowed)
    weights = odds.legal if allowed is odds.allowed or allowed is None else only(odds.legal, allowed)
    mass, top, ended = log_sum(weights), odds.top(), set()
    for particle in group:
        draft, cursor = particle.draft, particle.cursor
        cursor.observe(odds.legal, odds.logprob)
        particle.weight += mass
        if (token := draw(weights, rng)) is None:
            cursor.settle()
            continue
        cursor.take(token, odds.legal, odds.logprob)
        draft.push(token, odds.logprob(token), top)
        if draft.reason and not draft.accepted:
            particle.weight = NEVER
        if draft.reason and token not in ended:
            ended.add(token)
            cursor.end(valid=draft.accepted)
            cursor.settle()


def _by_path(particles: list[_Particle]) -> dict[Path, list[_Particle]]:
    groups: dict[Path, list[_Particle]] = {}
    for particle in particles:
        groups.setdefault(particle.draft.path, []).append(particle)
    return groups


def _resample(weights: Floats, count: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """Systematic resampling, which adds less noise than independent draws."""
    totals = np.exp(weights - weights.max()).cumsum()
    return totals.searchsorted((np.arange(count) + 1 - rng.random()) / count * totals[-1] * (1 - 1e-15))


def _deliver(outbox: Outbox, particles: list[_Particle], rng: np.random.Generator) -> None:
    weights = np.array([particle.weight if particle.draft.reason else NEVER for particle in particles])
    if weights.max() == NEVER:
        # Every particle ran into the token limit or a dead end; cut-off text is all there is to show.
        weights = np.array([0.0 if particle.draft.reason else NEVER for particle in particles])
    if weights.max() == NEVER or not outbox.missing:
        return
    if outbox.drawn:
        # Gumbel noise orders the particles as draws without replacement would.
        order = np.argsort(-(weights + rng.gumbel(size=len(weights))))[: np.count_nonzero(weights > NEVER)]
    else:
        order = rng.permutation(_resample(weights, min(outbox.missing, len(particles)), rng))
    for place in order:
        outbox.finish(particles[place].draft, "smc")
