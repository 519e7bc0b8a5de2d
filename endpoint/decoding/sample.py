"""One sample in the making."""

import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from endpoint.decoding.logits import NEVER, Floats, Mask, best, log_sum, only, penalize, warp
from endpoint.decoding.protocol import Path
from endpoint.decoding.task import Task
from endpoint.decoding.text import ReplyText
from endpoint.events import FinishReason, Scored
from endpoint.grammar.spelling import agreeing_with, takes


@dataclass(frozen=True)
class Step:
    token: int
    logprob: float | None
    text: str
    top: tuple[Scored, ...] = ()


class Odds:
    """The next token's distribution after `path`, in each of the forms that decoders need."""

    def __init__(self, task: Task, path: Path, logits: Floats, allowed: Mask | None) -> None:
        self._task, self._path, self.logits, self.allowed = task, path, logits, allowed

    @cached_property
    def scores(self) -> Floats:
        """After penalties, before temperature."""
        task = self._task
        scores = penalize(self.logits, task.sampling, task.prompt_ids, self._path)
        scores[task.textless_ids] = NEVER
        if len(self._path) < (task.sampling.min_new_tokens or 0):
            scores[task.end_ids] = NEVER
        return scores

    @cached_property
    def free(self) -> Floats:
        """Log-probabilities under the request's options, with no grammar."""
        warped = warp(self.scores, self._task.sampling)
        return warped - np.float32(log_sum(warped))

    @cached_property
    def legal(self) -> Floats:
        """`free` for the tokens that the grammar allows, not normalised again."""
        return self.free if self.allowed is None else only(self.free, self.allowed)

    @cached_property
    def normalizer(self) -> float:
        return log_sum(self.logits)

    def logprob(self, token: int) -> float:
        """The model's own."""
        return min(0.0, float(self.logits[token]) - self.normalizer)

    def top(self) -> tuple[Scored, ...]:
        if not self._task.logprobs:
            return ()
        ids = best(only(self.logits, self._task.vocabulary.drawable), self._task.logprobs)
        return tuple(scored(self._task, int(token), self.logprob(token)) for token in ids)


def scored(task: Task, token: int, logprob: float | None) -> Scored:
    vocabulary = task.vocabulary
    piece = vocabulary.pieces[token] if token < vocabulary.size else b""
    return Scored(token, piece, logprob, token in vocabulary.special)


class Draft:
    def __init__(self, task: Task) -> None:
        self._task = task
        self.matcher = task.grammar.matcher() if task.grammar else None
        self._reply = ReplyText(task.stop, task.forced_prefix or (b" " if task.strip_leading_space else b""))
        self.path: Path = ()
        self.data = b""
        self.steps: list[Step] = []
        self.reason: FinishReason | None = None
        # Text released by `close`, after the last token.
        self.tail = ""

    def fork(self) -> "Draft":
        twin = copy.copy(self)
        twin.matcher = self.matcher.copy() if self.matcher else None
        twin._reply, twin.steps = copy.copy(self._reply), list(self.steps)
        return twin

    def allowed(self) -> Mask | None:
        """None when anything is."""
        if self._task.stop_endings:
            return self._task.stop_endings.allowed(self.matcher, self.data)
        if self.matcher:
            return self.matcher.allowed()
        if missing := self._task.forced_prefix[len(self.data) :]:
            return agreeing_with(self._task.vocabulary, missing)
        return None

    def odds(self, logits: Floats) -> Odds:
        return Odds(self._task, self.path, logits, self.allowed())

    def push(self, token: int, logprob: float | None, top: tuple[Scored, ...] = ()) -> None:
        task, vocabulary, text = self._task, self._task.vocabulary, ""
        self.path += (token,)
        if token in vocabulary.end_tokens:
            self.reason = "eos_token"
        else:
            if self.matcher and not task.stop_endings:
                self.matcher.consume(token)
            elif self.matcher and not takes(self.matcher, token):
                self.matcher = None  # The text has left the grammar for a stop string.
            piece = vocabulary.pieces[token]
            if token not in vocabulary.special:
                self.data += piece
                text = self._reply.add(piece)
            elif piece.decode(errors="replace") in task.stop:
                self.reason = "stop_sequence"
            if self._reply.stopped:
                self.reason = "stop_sequence"
            elif self.reason is None and len(self.path) >= task.max_new_tokens:
                self.reason = "length"
        self.steps.append(Step(token, logprob, text + (self._flush() if self.reason else ""), top))

    def close(self, reason: FinishReason) -> None:
        self.reason, self.tail = reason, self._flush()

    @property
    def text(self) -> str:
        return self._reply.text

    @cached_property
    def valid(self) -> bool | None:
        """For a finished draft: whether its whole text is in the language."""
        if self._task.grammar is None:
            return None
        complete = (
            self.matcher is not None and self.matcher.complete and (self.reason != "time" or bool(self.steps))
        )
        if self._task.token_grammar:
            return complete and not self._reply.stopped
        # Judged afresh, since a stop string or an unfinished character may have been cut off.
        return (complete or self.reason == "stop_sequence") and self._task.grammar.accepts(self.text)

    @property
    def accepted(self) -> bool:
        """Whether it counts as a valid output of the model: one that ended by itself."""
        return self.reason in ("eos_token", "stop_sequence") and bool(self.valid)

    def _flush(self) -> str:
        return self._reply.flush(mark_partial=self._task.grammar is None)
