"""Plain and masked sampling: at each step, draw among the tokens that the grammar allows."""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from endpoint.decoding.closing import Closer
from endpoint.decoding.drafting import Drafter
from endpoint.decoding.logits import take_uniforms
from endpoint.decoding.outbox import Outbox
from endpoint.decoding.protocol import Decoder, Questions, TimeUp, ask, together
from endpoint.decoding.questions import Draw, Outcome, Prepare, Question, Score
from endpoint.decoding.sample import SampleState, grammar_mask
from endpoint.decoding.task import Task
from endpoint.decoding.tokens import TokenMask, TokenPath
from endpoint.grammar.spelling import takes

# Appends a token to the sample, or returns False if `distinct` has left it nowhere to go.
Advance = Callable[[], Decoder[bool]]

_STREAM = 0
# A long forced run still draws every so many tokens, which lets other requests run.
_LONGEST_RUN = 32


def sample_masked(task: Task, outbox: Outbox, new_walk: type["MaskedWalk"]) -> Decoder[None]:
    def walk(number: int) -> Decoder[None]:
        masked = new_walk(task, outbox, task.rng(_STREAM, number))
        return stream_sample(masked.sample, masked.advance, outbox, "mask")

    if task.n == outbox.missing == 1 and task.alignment == "mask" and not task.distinct:
        return walk(0)  # The usual request, which has nothing to run side by side.
    return never_rejecting(task, outbox, walk)


def never_rejecting(task: Task, outbox: Outbox, walk: Callable[[int], Decoder[None]]) -> Decoder[None]:
    """Runs one walk for each missing sample, and more if `distinct` discards some."""
    numbers = itertools.count()

    def launch(waiting: Collection[Questions]) -> Decoder[None] | None:
        if outbox.missing <= (len(waiting) if task.distinct else 0):
            return None
        number = next(numbers)
        return walk(number) if number < max(task.max_attempts, task.n) else None

    return together(launch, task.width, launches_per_step(task))


def launches_per_step(task: Task) -> int:
    """Walks through a known trie need no logits, so without a bound they would keep the model thread."""
    if task.alignment == "mask":
        return max(64, task.width)
    return min(64, max(1, 8192 // max(1, task.max_new_tokens)))


def stream_sample(sample: SampleState, advance: Advance, outbox: Outbox, method: str) -> Decoder[None]:
    try:
        while sample.reason is None:
            outbox.stream(sample)
            if not (yield from advance()):
                outbox.attempts += 1
                return
    except TimeUp:
        sample.close("time")
    outbox.attempts += 1
    outbox.finish(sample, method)


class MaskedWalk:
    """Draws one sample. Each place in it has its own random numbers, whether or not they are used."""

    def __init__(
        self, task: Task, outbox: Outbox, rng: np.random.Generator, sample: SampleState | None = None
    ) -> None:
        self._task = task
        self._outbox = outbox
        self.sample = sample or SampleState(task)
        self._rng = rng
        self._first_place = len(self.sample.path)
        self._uniforms: list[tuple[float, float]] = []
        self._drafter = Drafter(task)
        closes = task.grammar and (task.json or task.syntax) and not task.stop_endings
        self._closer = Closer(task) if closes else None
        self._was_forced = False
        # The questions that follow the drafted tokens, the next one last.
        self._ahead: list[Draw] = []

    def advance(self) -> Decoder[bool]:
        task, sample = self._task, self.sample
        if (outcome := (yield from self.draw())) is None:
            return False
        closer, matcher = self._closer, sample.matcher
        if closer and matcher and closer.is_due(outcome.token):
            room = task.max_new_tokens - len(sample.steps)
            ending = yield from closer.instead_of(outcome.token, matcher, sample.path, sample.data, room)
            if ending is not None:
                yield from self._end_early(ending)
                return True
        sample.push(*outcome)
        if sample.reason == "length" and self._only_the_end_is_left():
            sample.reason = "eos_token"
        return True

    def draw(self) -> Decoder[Outcome | None]:
        """The next token, which the sample has not taken yet."""
        task, sample = self._task, self.sample
        question = self._next_question()
        # The engine can then compute the mask during the pass. That wastes a pass only where a run of forced
        # tokens begins.
        if task.overlaps and not self._was_forced and question.answer is None:
            yield (question,)
        if question.find_mask is not None and task.grammar is not None:
            yield (Prepare(path=question.path, find_mask=question.prepare),)
        question.prepare()
        options = self._only_options(question.mask)
        if options == []:
            return None
        self._was_forced = options is not None
        if options and not task.scored and (len(sample.steps) + 1) % _LONGEST_RUN:
            outcome = Outcome(options[0])
        else:
            outcome = question.answer or (yield from ask(question))
        if options and outcome.record:
            # A forced step has a record only if its logits were asked for, and a reply must not show that.
            outcome = outcome._replace(record=None)
        return outcome

    def with_logprob(self, outcome: Outcome) -> Decoder[Outcome]:
        """Scores a token that was not drawn, if the task reports log-probabilities."""
        task = self._task
        if not task.scored or outcome.logprob is not None:
            return outcome
        score = Score(
            path=self.sample.path, tokens=[outcome.token], mask=task.drawable, top=task.logprobs or 0
        )
        scores = yield from ask(score)
        return Outcome(outcome.token, scores.logprobs[0], scores.top)

    def draft(self, question: Question[Any], limit: int) -> tuple[int, ...]:
        question.prepare()
        return self._drafter.draft(self.sample, question.mask, limit)

    def ahead(self, question: Question[Any], draft: tuple[int, ...]) -> list[Draw]:
        task, sample = self._task, self.sample
        if task.distinct or task.stop_endings or len(sample.data) < len(task.forced_prefix):
            return []  # These masks depend on more than the grammar.
        matcher = sample.matcher.copy() if sample.matcher else None
        questions: list[Draw] = []
        path = question.path
        for count, token in enumerate(draft, 1):
            if token in task.ending_tokens or (matcher and not takes(matcher, token)):
                break
            path = path.then(token)
            following = self._question(path)
            following.mask = grammar_mask(task, matcher) if matcher else None
            if following.output is not None:
                following.output = np.append(following.output, draft[:count])
            questions.append(following)
        self._ahead = questions[::-1]
        return questions

    def _next_question(self) -> Draw:
        if self._ahead and self._ahead[-1].path == self.sample.path:
            return self._ahead.pop()
        self._ahead = []
        question = self._question(self.sample.path)
        question.find_mask = self._mask
        return question

    def _question(self, path: TokenPath) -> Draw:
        place = len(path) - self._first_place
        while len(self._uniforms) <= place:
            self._uniforms.append(take_uniforms(self._rng, self._task.vocabulary.size))
        return Draw(
            task=self._task,
            path=path,
            output=self.sample.output(),
            uniforms=self._uniforms[place],
            is_start=path is self._task.start,
            speculator=self,
        )

    def _mask(self) -> TokenMask | None:
        return self._outbox.remaining(self.sample, self.sample.allowed())

    def _only_options(self, mask: TokenMask | None) -> list[int] | None:
        """The allowed tokens, if the model has no say in the text: there is one, or all of them end it."""
        if mask is None:
            return None
        ends = self._task.ending_tokens
        tokens = mask.few(len(ends) or 1)
        if tokens is None or len(tokens) <= 1:
            return tokens
        if not ends.issuperset(tokens):
            return None
        # The model's own end tokens come first, as a stop token would give another finish reason.
        return sorted(tokens, key=lambda token: token not in self._task.vocabulary.end_tokens)

    def _only_the_end_is_left(self) -> bool:
        options = self._only_options(self.sample.allowed())
        return bool(options and options[0] in self._task.vocabulary.end_tokens)

    def _end_early(self, ending: tuple[int, ...]) -> Decoder[None]:
        sample = self.sample
        for token in ending:
            if sample.reason is not None:
                break
            sample.push(*(yield from self.with_logprob(Outcome(token))))
        if sample.reason is None:
            sample.close("length")
