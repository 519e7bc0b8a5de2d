"""Constrained Adaptive Rejection Sampling (arXiv 2510.01902).

An attempt follows the trie's bounds as far as they are known, then runs unmasked and is rejected at its
first illegal token. The ratios telescope, so a valid w comes with probability P(w) / theta(root).

Attempts run side by side and stay exact, for two reasons. An attempt reads the bounds only at its launch,
in one go, so it sees one consistent trie. And results are taken in launch order, since finishing order
would favour short texts.
"""

import math
import time
from collections.abc import Collection
from functools import partial

import numpy as np

from endpoint.decoding.aligned.trie import Cursor, Trie
from endpoint.decoding.logits import IMPOSSIBLE
from endpoint.decoding.mask import launches_per_step
from endpoint.decoding.outbox import Outbox
from endpoint.decoding.protocol import Decoder, Questions, TimeUp, ask, together
from endpoint.decoding.questions import Score, Steering
from endpoint.decoding.sample import SampleState
from endpoint.decoding.task import Task
from endpoint.decoding.tokens import TokenMask

_STREAM = 2
# The rest of `max_time` is kept for running attempts to end and for approximate samples.
_SHARE_OF_TIME = 0.6
# While most attempts fail, those that wait on the same prefix would all learn the same thing.
_MOST_ON_ONE_PREFIX = 2


class ExactSampler:
    def __init__(self, task: Task, outbox: Outbox, trie: Trie) -> None:
        self._task = task
        self._outbox = outbox
        self._trie = trie
        self._run = trie.runs
        now = time.monotonic()
        self.last_launch = now + (task.deadline - now) * _SHARE_OF_TIME
        self._launched = 0
        # How many attempts have had their result taken, which happens in launch order.
        self._taken = 0
        # Valid samples that are not sent yet.
        self._accepted = 0
        # Attempts that have ended and wait for an earlier one.
        self._ended: dict[int, SampleState | None] = {}
        # A moving average, because acceptance rises as the trie learns.
        self._acceptance = 0.5

    @property
    def _out_of_time(self) -> bool:
        return time.monotonic() >= self.last_launch

    def run(self) -> Decoder[None]:
        if self._trie.root is None:
            survey = SampleState(self._task).survey(self._task.rng(_STREAM), Steering, draws=0)
            cursor = Cursor(self._trie)
            cursor.observe((yield from ask(survey)))
            cursor.settle()
        try:
            yield from together(self._launch, self._task.width, launches_per_step(self._task))
        except TimeUp:
            # These only finished because they were shorter than an attempt that the deadline ended.
            for _, sample in sorted(self._ended.items()):
                if sample:
                    self._outbox.finish(sample, "exact", exact=False)
            raise
        if self._outbox.missing:
            self._outbox.warnings.append(f"alignment: {self._why_short()}, so some samples are not exact")

    def _why_short(self) -> str:
        if self._hopeless():
            return "no further valid text can be drawn within max_new_tokens and these sampling options"
        limit = "max_time" if self._out_of_time else "max_attempts"
        return f"{limit} ran out after {self._launched} attempts"

    def _hopeless(self) -> bool:
        return self._trie.root is not None and self._trie.root.upper() == IMPOSSIBLE

    def _launch(self, waiting: Collection[Questions]) -> Decoder[None] | None:
        """Whether to launch depends only on earlier attempts, which keeps each one a fair draw."""
        needed = self._outbox.missing - self._accepted
        if needed <= 0 or self._launched >= self._task.max_attempts or self._hopeless():
            return None
        if self._launched and self._out_of_time:
            return None
        if len(waiting) >= math.ceil(needed / self._acceptance):
            return None
        paths = [questions[0].path for questions in waiting]
        if paths and self._acceptance < 0.75 and paths.count(paths[-1]) >= _MOST_ON_ONE_PREFIX:
            return None
        self._launched += 1
        return self._walk(self._launched - 1)

    def _walk(self, number: int) -> Decoder[None]:
        sample = SampleState(self._task)
        cursor = Cursor(self._trie)
        try:
            accepted = yield from self._attempt(sample, cursor, self._task.rng(_STREAM, self._run, number))
        finally:
            cursor.settle()
        if accepted:
            yield from _add_alternatives(self._task, sample)
        self._acceptance = max(0.01, 0.9 * self._acceptance + 0.1 * accepted)
        self._accepted += accepted
        self._ended[number] = sample if accepted else None
        while self._taken in self._ended:
            self._outbox.attempts += 1
            if result := self._ended.pop(self._taken):
                self._accepted -= 1
                self._outbox.finish(result, "exact", exact=True)
            self._taken += 1

    def _attempt(self, sample: SampleState, cursor: Cursor, rng: np.random.Generator) -> Decoder[bool]:
        passed_over = None
        while sample.reason is None and (node := cursor.node) is not None and node.settled:
            if (known := node.draw(rng)) is None:
                passed_over = len(node.tokens)
                break
            cursor.take(known[0])
            sample.push(*known)
            if self._repeats(sample, cursor):
                return False
        while sample.reason is None:
            if not self._outbox.missing:
                return False
            findings = yield from ask(sample.survey(rng, partial(_steer, cursor, passed_over)))
            passed_over = None
            cursor.observe(findings)
            token = findings.draw()
            if token is None or findings.legal(token) == IMPOSSIBLE:
                return False
            cursor.take(token, findings)
            sample.push(token, findings.logprob(token))
            if self._repeats(sample, cursor):
                return False
        cursor.end(valid=sample.accepted)
        if sample.accepted and self._task.distinct:
            cursor.withhold()
        return sample.accepted

    def _repeats(self, sample: SampleState, cursor: Cursor) -> bool:
        """Whether `distinct` has drawn every text that starts so. The trie then rules the prefix out."""
        drawn = self._outbox.drawn
        if drawn is None or not drawn.spent(sample.data):
            return False
        cursor.withhold()
        return True


def _steer(cursor: Cursor, passed_over: int | None, mask: TokenMask | None) -> Steering:
    """Unmasked, unless the node has chosen its unlisted legal tokens by passing over the listed ones."""
    return cursor.unweighted(None) if passed_over is None else cursor.unweighted(mask, passed_over)


def _add_alternatives(task: Task, sample: SampleState) -> Decoder[None]:
    """Scores a finished sample again if the request wants each step's likeliest tokens."""
    if not task.logprobs:
        return
    path = task.start
    for place, step in enumerate(sample.steps):
        scores = yield from ask(Score(path=path, mask=task.drawable, top=task.logprobs))
        sample.steps[place] = step._replace(top=scores.top)
        path = path.then(step.token)
