"""One sample in the making."""

import copy
from array import array
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from endpoint.decoding.logits import Ids
from endpoint.decoding.questions import Ranking, Steering, StepRecord, Survey
from endpoint.decoding.task import Task
from endpoint.decoding.text import ReplyText
from endpoint.decoding.tokens import TokenMask, TokenPath
from endpoint.events import FinishReason, Scored
from endpoint.grammar.matcher import Matcher
from endpoint.grammar.spelling import agreeing_with, takes


class SampledToken(NamedTuple):
    token: int
    logprob: float | None
    # What the token released of the reply.
    text: str
    top: Ranking = ()
    record: StepRecord | None = None


def scored(task: Task, token: int, logprob: float | None) -> Scored:
    vocabulary = task.vocabulary
    piece = vocabulary.pieces[token] if token < vocabulary.size else b""
    return Scored(token, piece, logprob, token in vocabulary.special)


def grammar_mask(task: Task, matcher: Matcher) -> TokenMask:
    mask = TokenMask(matcher.allowed_bits(), task.vocabulary.size)
    if task.stop_token_ids and matcher.complete:
        return mask.including(task.stop_token_ids)
    return mask


class SampleState:
    def __init__(self, task: Task) -> None:
        self._task = task
        self.matcher = task.grammar.matcher(task.strip_leading_space) if task.grammar else None
        # A matcher drops the first space itself.
        first_space = b" " if task.strip_leading_space and not task.grammar else b""
        self._reply = ReplyText(task.stop, task.forced_prefix or first_space)
        # These two begin with the task's start. `steps` and `data`, the bytes of the text, do not.
        self.path: TokenPath = task.start
        self.ids = array("i", task.start)
        self.steps: list[SampledToken] = []
        self.data = b""
        self.reason: FinishReason | None = None if task.max_new_tokens else "length"
        # Text released by `close`, after the last token.
        self.tail = ""
        # A review of the finished sample may set further fields of its `Finished` here, and warn.
        self.extras: dict[str, Any] = {}
        self.warnings: list[str] = []

    def fork(self) -> "SampleState":
        twin = copy.copy(self)
        twin.matcher = self.matcher.copy() if self.matcher else None
        twin._reply = copy.copy(self._reply)
        twin.ids = copy.copy(self.ids)
        twin.steps = list(self.steps)
        twin.extras = {}
        twin.warnings = []
        return twin

    def allowed(self) -> TokenMask | None:
        """None when anything is."""
        task = self._task
        if task.stop_endings:
            mask = TokenMask.of(task.stop_endings.allowed(self.matcher, self.data))
            return mask.including(task.stop_token_ids) if self.matcher and self.matcher.complete else mask
        if self.matcher:
            return grammar_mask(task, self.matcher)
        if missing := task.forced_prefix[len(self.data) :]:
            return TokenMask.of(agreeing_with(task.vocabulary, missing))
        return None

    def output(self) -> Ids | None:
        """The path's tokens, if a penalty needs them."""
        return np.array(self.ids, np.intp) if self._task.penalties.needs_output else None

    def survey(
        self, rng: np.random.Generator, steer: Callable[[TokenMask | None], Steering], draws: int = 1
    ) -> Survey:
        return Survey(
            task=self._task,
            path=self.path,
            find_mask=self.allowed,
            output=self.output(),
            is_start=not self.steps,
            rng=rng,
            draws=draws,
            steer=steer,
        )

    def push(
        self, token: int, logprob: float | None = None, top: Ranking = (), record: StepRecord | None = None
    ) -> None:
        task = self._task
        self.path = TokenPath(self.path, token)
        self.ids.append(token)
        text = ""
        if token in task.vocabulary.end_tokens:
            self.reason = "eos_token"
        elif token in task.stop_token_ids:
            self.reason = "stop_sequence"
        else:
            text = self._write(token)
            if self.reason is None and len(self.steps) + 1 >= task.max_new_tokens:
                self.reason = "length"
        if self.reason:
            text += self._flush()
        self.steps.append(SampledToken(token, logprob, text, top, record))

    def close(self, reason: FinishReason) -> None:
        self.reason = reason
        self.tail = self._flush()

    @property
    def text(self) -> str:
        return self._reply.text

    @cached_property
    def valid(self) -> bool | None:
        """For a finished sample: whether its whole text is in the language."""
        if self._task.grammar is None:
            return None
        never_started = self.reason == "time" and not self.steps
        complete = self.matcher is not None and self.matcher.complete and not never_started
        if self._task.token_grammar:
            return complete and not self._reply.stopped
        # Judged afresh, since a stop string or an unfinished character may have been cut off.
        return (complete or self.reason == "stop_sequence") and self._task.grammar.accepts(self.text)

    @property
    def accepted(self) -> bool:
        """Whether it counts as a valid output of the model: one that ended by itself."""
        return self.reason in ("eos_token", "stop_sequence") and bool(self.valid)

    def _write(self, token: int) -> str:
        """Moves the grammar and the text past `token`, and returns the text that it releases."""
        task = self._task
        spelled = task.vocabulary.pieces[token]
        is_special = token in task.vocabulary.special
        if self.matcher:
            piece = self.matcher.text_of(token)
            if not task.stop_endings:
                self.matcher.consume(token)
            elif not takes(self.matcher, token):
                self.matcher = None  # The text has left the grammar for a stop string.
        else:
            piece = b"" if is_special else spelled
        if is_special and not piece:
            if spelled.decode(errors="replace") in task.stop:
                self.reason = "stop_sequence"
                return ""
            if task.skip_special_tokens:
                # The marker of a call must not overtake text that is held back for a stop string.
                return self._flush() if task.token_grammar else ""
            piece = spelled
        self.data += piece
        text = self._reply.add(piece)
        if self._reply.stopped:
            self.reason = "stop_sequence"
        return text

    def _flush(self) -> str:
        return self._reply.flush(mark_partial=self._task.grammar is None)
