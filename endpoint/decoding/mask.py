"""Plain and masked sampling: at each step, draw among the tokens that the grammar allows."""

import itertools
from collections.abc import Callable, Collection, Generator
from functools import cached_property

import numpy as np

from endpoint.decoding.closing import Closer
from endpoint.decoding.drafting import Guesser
from endpoint.decoding.logits import NEVER, Floats, Mask, draw, only, warp
from endpoint.decoding.outbox import Outbox
from endpoint.decoding.protocol import Guessable, Path, Steps, TimeUp, Walk, together
from endpoint.decoding.sample import Draft, Odds
from endpoint.decoding.task import Task

# Appends a token to the draft, or returns False if `distinct` has left it nowhere to go.
Advance = Generator[Path, Floats, bool]

_STREAM = 0
_LONGEST_RUN = 32


def sample_masked(task: Task, outbox: Outbox) -> Steps:
    def walk(number: int) -> Walk:
        sample = _Sample(task, outbox, task.rng(_STREAM, number))
        return stream_draft(sample.draft, sample.advance, outbox, "mask")

    return never_rejecting(task, outbox, walk)


def never_rejecting(task: Task, outbox: Outbox, walk: Callable[[int], Walk]) -> Steps:
    """Runs one walk for each missing sample, and more if `distinct` discards some."""
    numbers = itertools.count()

    def launch(waiting: Collection[Path]) -> Walk | None:
        if outbox.missing <= (len(waiting) if task.distinct else 0):
            return None
        number = next(numbers)
        return walk(number) if number < max(task.max_attempts, task.n) else None

    return together(launch, task.width, launches_per_step(task))


def launches_per_step(task: Task) -> int:
    """A walk through a known trie needs no logits, so without a bound they would keep the model thread."""
    return 64 if task.alignment == "mask" else min(64, max(1, 8192 // task.max_new_tokens))


def stream_draft(draft: Draft, advance: Callable[[], Advance], outbox: Outbox, method: str) -> Walk:
    try:
        while draft.reason is None:
            outbox.stream(draft)
            if not (yield from advance()):
                outbox.attempts += 1
                return
    except TimeUp:
        draft.close("time")
    outbox.attempts += 1
    outbox.finish(draft, method)


def masked_token(task: Task, odds: Odds, allowed: Mask | None, rng: np.random.Generator) -> int:
    """The mask comes before temperature and truncation, so they always leave something to draw."""
    scores = odds.scores if allowed is None else only(odds.scores, allowed)
    if scores.max() == NEVER and allowed is not None:
        # The grammar outranks `min_new_tokens`, and a model that rules out every legal token.
        scores = only(np.maximum(odds.logits, np.float32(-1e30)), allowed)
    token = draw(warp(scores, task.sampling), rng) if task.sampling.do_sample else int(scores.argmax())
    assert token is not None
    return token


def remaining(draft: Draft, outbox: Outbox, allowed: Mask | None) -> Mask | None:
    """`allowed`, less what `distinct` rules out."""
    return outbox.drawn.restrict(draft.data, allowed) if outbox.drawn and allowed is not None else allowed


class _Next(Guessable):
    draft: Draft
    outbox: Outbox
    guesser: Guesser

    @cached_property
    def allowed(self) -> Mask | None:
        return remaining(self.draft, self.outbox, self.draft.allowed())

    def guess(self, limit: int) -> Path:
        return self.guesser.guess(self.allowed, limit)

    def meanwhile(self) -> None:
        _ = self.allowed


class _Sample:
    def __init__(self, task: Task, outbox: Outbox, rng: np.random.Generator) -> None:
        self._task, self._outbox, self._rng = task, outbox, rng
        self.draft = Draft(task)
        self._guesser, self._was_forced = Guesser(task, self.draft), False
        self._closer = (
            Closer(task.vocabulary, task.grammar)
            if task.grammar and task.json and not task.stop_endings
            else None
        )

    def advance(self) -> Advance:
        task, draft = self._task, self.draft
        path = _Next(draft.path)
        path.draft, path.outbox, path.guesser = draft, self._outbox, self._guesser
        # Asking before the mask is known wastes a pass only at the start of a forced run.
        logits = (yield path) if task.overlaps and not self._was_forced else None
        allowed = path.allowed
        if allowed is not None and not allowed.any():
            return False
        odds, token = None, _forced(task, allowed)
        self._was_forced = token is not None
        # A long forced run still comes back to the engine now and then, which lets other requests run.
        pause = len(draft.path) % _LONGEST_RUN == _LONGEST_RUN - 1
        if task.scored or pause or token is None:
            odds = Odds(task, draft.path, (yield path) if logits is None else logits, allowed)
            token = masked_token(task, odds, allowed, self._rng)
        if self._closer and draft.matcher:
            room = task.max_new_tokens - len(draft.path)
            ending = yield from self._closer.instead_of(token, draft.matcher, draft.path, draft.data, room)
            if ending is not None:
                yield from self._end_early(ending)
                return True
        self._push(token, odds)
        if draft.reason == "length" and _forced(task, draft.allowed()) in task.vocabulary.end_tokens:
            draft.reason = "eos_token"  # Nothing was cut off: only the end token was left.
        return True

    def _end_early(self, ending: Path) -> Walk:
        task, draft = self._task, self.draft
        for token in ending:
            if draft.reason is None:
                self._push(token, Odds(task, draft.path, (yield draft.path), None) if task.scored else None)
        if draft.reason is None:
            draft.close("length")

    def _push(self, token: int, odds: Odds | None) -> None:
        if odds and self._task.scored:
            self.draft.push(token, odds.logprob(token), odds.top())
        else:
            self.draft.push(token, None)


def _forced(task: Task, allowed: Mask | None) -> int | None:
    """The next token, if the model has no say in it."""
    if allowed is None:
        return None
    count = np.count_nonzero(allowed)
    return int(allowed.argmax()) if count == 1 or 0 < count == allowed[task.end_ids].sum() else None
