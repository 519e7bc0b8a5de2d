"""The odds of each string of a `choice` grammar, with nothing drawn."""

import json
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from endpoint.decoding.outbox import Outbox
from endpoint.decoding.protocol import Decoder, TimeUp, ask_all
from endpoint.decoding.questions import Score
from endpoint.decoding.sample import SampleState
from endpoint.decoding.task import Task
from endpoint.events import ChoiceOdds, Ended, Event, Finished, FinishReason
from endpoint.grammar.spelling import fewest_tokens
from endpoint.probabilities.conflict import LITTLE, ConflictReview
from endpoint.probabilities.run_on import RunOns
from endpoint.probabilities.search import MOST_PREFIXES, Ending, Extension, Prefix, Search

_CUT_SHORT = "the probabilities are not settled, and probability_bounds says how far off each may be"
# A prefix that is this likely beside another may as well be how the model spells the choice.
_LOG_RIVAL = math.log(0.5)
# A model spells a text in hardly more tokens than it needs.
_MOST_DETOUR = 1.25


class _Choices:
    """What the prefixes of one search share."""

    def __init__(self, task: Task, texts: Iterable[str]) -> None:
        self.task = task
        # Sorted, so that those which start alike are neighbours.
        self.texts = sorted({text.encode() for text in texts})
        self.names = [text.decode() for text in self.texts]
        # For each choice that a lookahead has spelled out, the log-probability of the prefix it started from.
        self.aimed_from: dict[int, float] = {}
        # For each choice, the log-probability of its likeliest tokenization, and how to get that sample.
        self.likeliest: dict[int, tuple[float, Callable[[], SampleState]]] = {}
        self.run_ons = RunOns(len(self.texts))

    def starting_with(self, start: bytes) -> range:
        first = bisect_left(self.texts, start)
        return range(first, bisect_right(self.texts, start, lo=first, key=lambda text: text[: len(start)]))

    def place_of(self, text: bytes) -> int | None:
        place = bisect_left(self.texts, text)
        return place if self.texts[place : place + 1] == [text] else None

    def reached(self, choice: int, logprob: float, sample: Callable[[], SampleState]) -> None:
        if choice not in self.likeliest or logprob > self.likeliest[choice][0]:
            self.likeliest[choice] = logprob, sample


class _ChoicePrefix(Prefix):
    def __init__(self, choices: _Choices, sample: SampleState, written: bytes) -> None:
        question = None
        if sample.reason is None:
            mask = sample.allowed()
            assert mask is not None
            tokens = np.flatnonzero(mask.flags).tolist()
            question = Score(path=sample.path, tokens=tokens, is_start=not sample.steps)
        super().__init__(question)
        self.is_cut_off = sample.reason == "length"
        self.sample = sample
        self._choices = choices
        self._written = written

    def split(self, logprob: float) -> Iterator[Ending | Extension]:
        choices = self._choices
        if self.question is None:
            # A stop string has ended the text.
            choice = choices.place_of(self.sample.text.encode())
            if choice is not None and self.sample.accepted:
                choices.reached(choice, logprob, lambda: self.sample)
                yield Ending(choice, 0.0)
            return
        assert self.question.answer is not None
        choice = choices.place_of(self._written)
        # Every reply starts with the empty choice, so going on from it says nothing.
        if choice is not None and self._written:
            choices.run_ons.add(choice, logprob, self.question.answer.logprobs)
        for token, step in zip(self.question.tokens, self.question.answer.logprobs, strict=True):
            if token not in choices.task.ending_tokens:
                yield Extension(token, step, self._reach(token))
            elif choice is not None:
                choices.reached(choice, logprob + step, partial(self._sample_with, token))
                yield Ending(choice, step)

    def lookahead(self, logprob: float) -> Iterable[int]:
        """The rest of a choice, if this is a natural way to begin it and no far likelier one is known."""
        choices = self._choices
        vocabulary = choices.task.vocabulary
        if not self._written:
            return ()
        for choice in choices.starting_with(self._written):
            if logprob > choices.aimed_from.get(choice, -math.inf) + _LOG_RIVAL:
                break
        else:
            return ()
        text = choices.texts[choice]
        rest = fewest_tokens(vocabulary, text[len(self._written) :]) or ()
        if len(self.sample.steps) + len(rest) > _MOST_DETOUR * len(fewest_tokens(vocabulary, text) or ()):
            return ()
        choices.aimed_from[choice] = logprob
        return rest

    def _extended(self, token: int) -> Self:
        return type(self)(self._choices, self._sample_with(token), self._written + self._text_of(token))

    def _sample_with(self, token: int) -> SampleState:
        sample = self.sample.fork()
        sample.push(token)
        return sample

    def _text_of(self, token: int) -> bytes:
        matcher = self.sample.matcher
        return matcher.text_of(token) if matcher else self._choices.task.vocabulary.pieces[token]

    def _reach(self, token: int) -> range:
        if self._choices.task.stop:
            # The token may be part of a stop string, so only the text that was released is sure to stay.
            return self._choices.starting_with(self.sample.text.encode())
        return self._choices.starting_with(self._written + self._text_of(token))


def score_choices(task: Task, source: str, emit: Callable[[Event], None]) -> Decoder[None]:
    """Emits the likeliest choice as the one sample, with the odds of all, and then `Ended`.

    `source` is the JSON list of the choices.
    """
    choices = _Choices(task, json.loads(source))
    search = Search(_ChoicePrefix(choices, SampleState(task), b""), len(choices.texts))
    sample = SampleState(task)
    reason: FinishReason = "length"
    try:
        yield from search.run()
        sample = _winner(choices, search)
        yield from _add_logprobs(task, sample)
        if search.total < LITTLE:
            yield from ConflictReview(task).examine(sample, 0)
    except TimeUp:
        sample = _winner(choices, search)
        reason = "time"
    warnings = list(sample.warnings)
    if sample.reason is None:
        sample.close(reason)
    if search.is_settled:
        warnings += choices.run_ons.warnings(choices.names, search.shares(), search.total)
    else:
        sample.reason = reason
        warnings.append(f"{_limit(search, reason)}; {_CUT_SHORT}")
    odds = _odds(choices, search)

    def emit_with_odds(event: Event) -> None:
        if isinstance(event, Finished):
            event = replace(event, choices=odds, valid=search.found_any)
        emit(event)

    Outbox(task, emit_with_odds, None).finish(sample, task.alignment)
    emit(Ended(warnings=tuple(warnings)))


def _winner(choices: _Choices, search: Search) -> SampleState:
    """The likeliest choice in its likeliest tokenization, or an empty sample if none was reached."""
    if not search.found_any:
        return SampleState(choices.task)
    _, sample = choices.likeliest[int(search.shares().argmax())]
    return sample()


def _add_logprobs(task: Task, sample: SampleState) -> Decoder[None]:
    if task.logprobs is None:
        return
    questions = []
    path = task.start
    for step in sample.steps:
        questions.append(Score(path=path, tokens=[step.token], mask=task.drawable, top=task.logprobs))
        path = path.then(step.token)
    for place, scores in enumerate((yield from ask_all(questions))):
        sample.steps[place] = sample.steps[place]._replace(logprob=scores.logprobs[0], top=scores.top)


def _limit(search: Search, reason: FinishReason) -> str:
    if reason == "time":
        return "max_time: the deadline ended the search"
    if search.is_too_large:
        return f"probabilities: the search ended at its limit of {MOST_PREFIXES:,} prefixes"
    return "max_new_tokens: some ways to write the choices need more tokens"


def _odds(choices: _Choices, search: Search) -> ChoiceOdds:
    shares = search.shares()
    order = np.argsort(-shares, kind="stable").tolist()
    names = choices.names
    bounds = None
    if not search.is_settled:
        least, most = search.bounds()
        bounds = {names[choice]: (float(least[choice]), float(most[choice])) for choice in order}
    return ChoiceOdds({names[choice]: float(shares[choice]) for choice in order}, search.total, bounds)
