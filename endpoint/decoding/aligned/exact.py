"""Constrained Adaptive Rejection Sampling (arXiv 2510.01902).

An attempt follows the trie's bounds as far as they are known, then runs unmasked and is rejected at its
first illegal token. The ratios telescope, so a valid w comes with probability P(w) / theta(root).

Attempts run side by side and stay exact, for two reasons. An attempt reads the bounds only at its launch,
in one go, so it sees one consistent trie. And results are taken in launch order, since finishing order
would favour short texts.
"""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Collection, Generator

import numpy as np

from endpoint.decoding.aligned.trie import Cursor, Trie
from endpoint.decoding.logits import NEVER, Floats, draw
from endpoint.decoding.mask import launches_per_step
from endpoint.decoding.outbox import Outbox
from endpoint.decoding.protocol import Path, Steps, TimeUp, Walk, together
from endpoint.decoding.sample import Draft, Odds
from endpoint.decoding.task import Task

_STREAM = 2
# The rest of `max_time` is kept for running attempts to end and for approximate samples.
_SHARE_OF_TIME = 0.6
# While most attempts fail, those that wait on the same prefix would all learn the same thing.
_MOST_ON_ONE_PREFIX = 2


class ExactSampler:
    def __init__(self, task: Task, outbox: Outbox, trie: Trie) -> None:
        self._task, self._outbox, self._trie, self._run = task, outbox, trie, trie.runs
        now = time.monotonic()
        self.last_launch = now + (task.deadline - now) * _SHARE_OF_TIME
        self._launched = self._taken = self._accepted = 0
        # Attempts that have ended and wait for an earlier one.
        self._ended: dict[int, Draft | None] = {}
        # A moving average, because acceptance rises as the trie learns.
        self._acceptance = 0.5

    @property
    def _out_of_time(self) -> bool:
        return time.monotonic() >= self.last_launch

    def run(self) -> Steps:
        if self._trie.root is None:
            odds, cursor = Draft(self._task).odds((yield [()])[()]), Cursor(self._trie)
            cursor.observe(odds.legal, odds.logprob)
            cursor.settle()
        try:
            yield from together(self._launch, self._task.width, launches_per_step(self._task))
        except TimeUp:
            # These only finished because they were shorter than an attempt that the deadline ended.
            for _, draft in sorted(self._ended.items()):
                if draft:
                    self._outbox.finish(draft, "exact", exact=False)
            raise
        if self._outbox.missing:
            self._outbox.warnings.append(f"alignment: {self._why_short()}, so some samples are not exact")

    def _why_short(self) -> str:
        if self._hopeless():
            return "no further valid text can be drawn within max_new_tokens and these sampling options"
        limit = "max_time" if self._out_of_time else "max_attempts"
        return f"{limit} ran out after {self._launched} attempts"

    def _hopeless(self) -> bool:
        return self._trie.root is not None and self._trie.root.upper() == NEVER

    def _launch(self, waiting: Collection[Path]) -> Walk | None:
        """Whether to launch depends only on earlier attempts, which keeps each one a fair draw."""
        needed = self._outbox.missing - self._accepted
        if needed <= 0 or self._launched >= self._task.max_attempts or self._hopeless():
            return None
        if self._launched and self._out_of_time:
            return None
        if len(waiting) >= math.ceil(needed / self._acceptance):
            return None
        if waiting and self._acceptance < 0.75 and Counter(waiting)[list(waiting)[-1]] >= _MOST_ON_ONE_PREFIX:
            return None
        self._launched += 1
        return self._walk(self._launched - 1)

    def _walk(self, number: int) -> Walk:
        draft, cursor = Draft(self._task), Cursor(self._trie)
        try:
            accepted = yield from self._attempt(draft, cursor, self._task.rng(_STREAM, self._run, number))
        finally:
            cursor.settle()
        if accepted:
            yield from add_alternatives(self._task, draft)
        self._acceptance = max(0.01, 0.9 * self._acceptance + 0.1 * accepted)
        self._accepted += accepted
        self._ended[number] = draft if accepted else None
        while self._taken in self._ended:
            self._outbox.attempts += 1
            if result := self._ended.pop(self._taken):
                self._accepted -= 1
                self._outbox.finish(result, "exact", exact=True)
            self._taken += 1

    def _attempt(
        self, draft: Draft, cursor: Cursor, rng: np.random.Generator
    ) -> Generator[Path, Floats, bool]:
        listed = None
        while draft.reason is None and (node := cursor.node) is not None and node.settled:
            if (known := node.draw(rng)) is None:
                listed = node.tokens
                break
            cursor.take(known[0])
            draft.push(*known)
            if self._repeats(draft, cursor):
                return False
        while draft.reason is None:
            if not self._outbox.missing:
                return False
            odds = draft.odds((yield draft.path))
            cursor.observe(odds.legal, odds.logprob)
            weights = odds.free
            if listed is not None:
                weights = odds.legal.copy()
                weights[listed], listed = NEVER, None
            token = draw(weights, rng)
            if token is None or odds.legal[token] == NEVER:
                return False
            cursor.take(token, odds.legal, odds.logprob)
            draft.push(token, odds.logprob(token))
            if self._repeats(draft, cursor):
                return False
        cursor.end(valid=draft.accepted)
        if draft.accepted and self._task.distinct:
            cursor.withhold()
        return draft.accepted

    def _repeats(self, draft: Draft, cursor: Cursor) -> bool:
        if repeats := self._outbox.drawn is not None and self._outbox.drawn.spent(draft.data):
            cursor.withhold()
        return repeats


def add_alternatives(task: Task, draft: Draft) -> Walk:
    """Scores a finished draft again if the request wants each step's likeliest tokens."""
    for place, step in enumerate(draft.steps if task.logprobs else ()):
        odds = Odds(task, draft.path[:place], (yield draft.path[:place]), None)
        draft.steps[place] = dataclasses.replace(step, top=odds.top())
