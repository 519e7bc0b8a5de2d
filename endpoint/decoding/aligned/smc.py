"""Sequential Monte Carlo: masked particles, each weighted by the probability that its masks allowed."""

import itertools
import math
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from endpoint.decoding.aligned.trie import Cursor, Trie
from endpoint.decoding.logits import IMPOSSIBLE, Floats, log_sum
from endpoint.decoding.outbox import Outbox
from endpoint.decoding.protocol import Decoder, TimeUp, ask_all
from endpoint.decoding.questions import Findings, Steering, Survey
from endpoint.decoding.sample import SampleState
from endpoint.decoding.task import Task
from endpoint.decoding.tokens import TokenMask, TokenPath

_STREAM = 3
# Without batching, each switch between particles runs the prompt again, so they switch less often.
_TOKENS_BETWEEN_SWITCHES = 8


@dataclass(eq=False)
class _Particle:
    sample: SampleState
    cursor: Cursor
    weight: float = 0.0

    @property
    def running(self) -> bool:
        return self.sample.reason is None and self.weight > IMPOSSIBLE

    def fork(self) -> "_Particle":
        return _Particle(self.sample.fork(), self.cursor.fork())


def sample_smc(
    task: Task, outbox: Outbox, trie: Trie, size: int, last_start: float = math.inf
) -> Decoder[None]:
    """Runs populations of `size` particles, one after another. Each gives at most `size` samples."""
    run = trie.runs
    for number in itertools.count():
        missing = outbox.missing
        if not missing or time.monotonic() >= last_start:
            return
        rng = task.rng(_STREAM, run, number)
        particles = [_Particle(SampleState(task), Cursor(trie)) for _ in range(size)]
        outbox.attempts += len(particles)
        try:
            yield from _evolve(task, outbox, particles, rng)
        except TimeUp:
            if not any(particle.sample.accepted for particle in particles):
                for particle in particles:
                    if particle.running:
                        particle.sample.close("time")
            _deliver(outbox, particles, rng)
            raise
        _deliver(outbox, particles, rng)
        if outbox.missing == missing:
            return


def _evolve(
    task: Task, outbox: Outbox, particles: list[_Particle], rng: np.random.Generator
) -> Decoder[None]:
    tokens_at_once = 1 if task.width > 1 else _TOKENS_BETWEEN_SWITCHES
    while running := [particle for particle in particles if particle.running]:
        groups = list(_by_path(running).values())
        for start in range(0, len(groups), task.width):
            batch = list(itertools.chain.from_iterable(groups[start : start + task.width]))
            yield from _advance(task, outbox, batch, tokens_at_once, rng)
        weights = np.array([particle.weight for particle in particles])
        is_uneven = _effective_size(weights) < len(particles) / 2
        if is_uneven and any(particle.running for particle in particles):
            particles[:] = [particles[place].fork() for place in _resample(weights, len(particles), rng)]


def _advance(
    task: Task, outbox: Outbox, batch: list[_Particle], tokens: int, rng: np.random.Generator
) -> Decoder[None]:
    """Gives each particle up to `tokens` more, following one branch to its end before the next."""
    groups = _by_path([particle for particle in batch if particle.running])
    if not groups or not tokens:
        return
    surveys = [_survey(outbox, group, rng) for group in groups.values()]
    for group, findings in zip(groups.values(), (yield from ask_all(surveys)), strict=True):
        _extend(group, findings)
    if tokens > 1:
        for group in _by_path(batch).values():
            yield from _advance(task, outbox, group, tokens - 1, rng)


def _survey(outbox: Outbox, group: list[_Particle], rng: np.random.Generator) -> Survey:
    """One draw for each particle of a group. The bounds play no part, or the weights would be wrong."""
    first = group[0]

    def steer(mask: TokenMask | None) -> Steering:
        return first.cursor.unweighted(outbox.remaining(first.sample, mask))

    return first.sample.survey(rng, steer, draws=len(group))


def _extend(group: list[_Particle], findings: Findings) -> None:
    mass = findings.mass
    top = findings.top
    ended = set()
    for particle in group:
        sample, cursor = particle.sample, particle.cursor
        cursor.observe(findings)
        particle.weight += mass
        if (token := findings.draw()) is None:
            cursor.settle()
            continue
        cursor.take(token, findings)
        sample.push(token, findings.logprob(token), top)
        if sample.reason and not sample.accepted:
            particle.weight = IMPOSSIBLE
        if sample.reason and token not in ended:
            ended.add(token)
            cursor.end(valid=sample.accepted)
            cursor.settle()


def _by_path(particles: list[_Particle]) -> dict[TokenPath, list[_Particle]]:
    groups: dict[TokenPath, list[_Particle]] = {}
    for particle in particles:
        groups.setdefault(particle.sample.path, []).append(particle)
    return groups


def _effective_size(weights: Floats) -> float:
    """How many equally weighted particles these are worth. Infinite if none has any weight."""
    if weights.max() == IMPOSSIBLE:
        return math.inf
    return math.exp(2 * log_sum(weights) - log_sum(2 * weights))


def _resample(weights: Floats, count: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """Systematic resampling, which adds less noise than independent draws."""
    totals = np.exp(weights - weights.max()).cumsum()
    shares = (np.arange(count) + 1 - rng.random()) / count
    # Just under the total, so that rounding cannot lead past the last particle.
    return totals.searchsorted(shares * totals[-1] * (1 - 1e-15))


def _deliver(outbox: Outbox, particles: list[_Particle], rng: np.random.Generator) -> None:
    weights = np.array([particle.weight if particle.sample.reason else IMPOSSIBLE for particle in particles])
    if weights.max() == IMPOSSIBLE:
        # Every particle ran into the token limit or a dead end; cut-off text is all there is to show.
        weights = np.array([0.0 if particle.sample.reason else IMPOSSIBLE for particle in particles])
    if weights.max() == IMPOSSIBLE or not outbox.missing:
        return
    if outbox.drawn:
        # Gumbel noise orders the particles as draws without replacement would.
        keys = weights + rng.gumbel(size=len(weights))
        order = np.argsort(-keys)[: np.count_nonzero(weights > IMPOSSIBLE)]
    else:
        order = rng.permutation(_resample(weights, min(outbox.missing, len(particles)), rng))
    for place in order:
        outbox.finish(particles[place].sample, "smc")
