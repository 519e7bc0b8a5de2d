"""Answering questions in NumPy. This serves a CPU, and is what the device's sampler is held to."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from endpoint.decoding.logits import IMPOSSIBLE, Floats, Ids, best, draw, log_sum, only, warp
from endpoint.decoding.questions import (
    LISTED_AT_FIRST,
    Draw,
    Outcome,
    Question,
    Ranking,
    Score,
    Scores,
    Steering,
    StepRecord,
    Survey,
)
from endpoint.decoding.tokens import TokenMask

# Stands in for a logit of minus infinity when the grammar leaves nothing else.
LEAST_LOGIT = -1e30


def answer(question: Question[Any], logits: Floats) -> None:
    """`logits` follow the question's path, and are not changed."""
    question.prepare()
    if isinstance(question, Draw):
        question.answer = _draw(question, _OwnOdds(logits))
    elif isinstance(question, Survey):
        question.answer = _WholeFindings(question, _OwnOdds(logits))
    elif isinstance(question, Score):
        own = _OwnOdds(logits)
        logprobs = [own.logprob(token) for token in question.tokens]
        question.answer = Scores(logprobs, own.mass(question.mask), own.top(question.top, question.mask))


class _OwnOdds:
    """The model's distribution, before any option."""

    def __init__(self, logits: Floats) -> None:
        self.logits = logits

    @cached_property
    def _normalizer(self) -> float:
        return log_sum(self.logits)

    def logprob(self, token: int) -> float:
        return min(0.0, float(self.logits[token]) - self._normalizer)

    def mass(self, mask: TokenMask | None) -> float:
        return 0.0 if mask is None else min(0.0, log_sum(_within(self.logits, mask)) - self._normalizer)

    def overruled(self, mask: TokenMask) -> StepRecord | None:
        favourite = int(self.logits.argmax())
        return None if favourite in mask else StepRecord(self.mass(mask), favourite, self.logprob(favourite))

    def top(self, count: int | None, mask: TokenMask | None) -> Ranking:
        if not count:
            return ()
        ids = best(_within(self.logits, mask), count).tolist()
        return tuple((token, self.logprob(token)) for token in ids)


def _within(scores: Floats, mask: TokenMask | None) -> Floats:
    return scores if mask is None else only(scores, mask.flags)


def _penalized(question: Draw | Survey, logits: Floats) -> Floats:
    return question.task.penalties.apply(logits, len(question.path), question.output)


def _choose(question: Draw, logits: Floats) -> int:
    options, mask = question.task.sampling, question.mask
    scores = _penalized(question, logits)
    if not options.do_sample:
        token = int(scores.argmax())
        # The likeliest token is usually legal, and then the mask need not be applied.
        if mask is None or (token in mask and scores[token] > IMPOSSIBLE):
            return token
    scores = _within(scores, mask)
    if mask is not None and scores.max() == IMPOSSIBLE:
        # The grammar outranks `min_new_tokens`, and a model that rules out every legal token.
        scores = _within(np.maximum(logits, np.float32(LEAST_LOGIT)), mask)
    if options.do_sample:
        return draw(warp(scores, options), iter(question.uniforms).__next__) or 0
    return int(scores.argmax())


def _draw(question: Draw, own: _OwnOdds) -> Outcome:
    task, mask = question.task, question.mask
    token = _choose(question, own.logits)
    record = own.overruled(mask) if task.records and mask is not None else None
    if not (task.scored or record):
        return Outcome(token)
    return Outcome(token, own.logprob(token), own.top(task.logprobs, task.drawable), record)


class LegalOdds:
    """The part of `Findings` that a trie reads, from a vector of the legal tokens' log-probabilities."""

    def __init__(self, legal: Floats, logprob: Callable[[int], float]) -> None:
        self.vector = legal
        self.logprob = logprob

    @property
    def likeliest(self) -> Ids:
        return best(self.vector, LISTED_AT_FIRST)

    def legal(self, token: int) -> float:
        return float(self.vector[token])

    def unlisted(self, listed: Ids) -> float:
        rest = self.vector.copy()
        rest[listed] = IMPOSSIBLE
        return log_sum(rest)


def steered(logprobs: Floats, steering: Steering) -> Floats:
    weights = logprobs.copy() if steering.within is None else only(logprobs, steering.within.flags)
    weights[steering.tokens] += steering.bias
    return weights


class _WholeFindings(LegalOdds):
    """Keeps the vectors and works out each part when it is asked, so a draw sees the trie as it is then."""

    def __init__(self, survey: Survey, own: _OwnOdds) -> None:
        # The survey holds this answer, so keeping the survey would make a cycle that holds whole vectors.
        self._task = survey.task
        self._mask = survey.mask
        self._rng = survey.rng
        self._steer = survey.steer
        self._own = own
        warped = warp(_penalized(survey, own.logits), survey.task.sampling)
        self._free = warped - np.float32(log_sum(warped))
        super().__init__(_within(self._free, survey.mask), own.logprob)

    @cached_property
    def _weights(self) -> Floats:
        return steered(self._free, self._steer(self._mask))

    def draw(self) -> int | None:
        return draw(self._weights, self._rng.random)

    @property
    def mass(self) -> float:
        return log_sum(self._weights)

    @property
    def top(self) -> Ranking:
        return self._own.top(self._task.logprobs, self._task.drawable)
