"""A request inside the engine. Only the model thread changes one, apart from `cancelled`."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from endpoint.decoding.protocol import Decoder, Questions, TimeUp
from endpoint.decoding.questions import Question
from endpoint.decoding.tokens import TokenPath
from endpoint.engine.sampler import Asked, LogitRow
from endpoint.errors import GenerationError, RequestError
from endpoint.prompt.prompt import Prompt

log = logging.getLogger(__name__)
Result = TypeVar("Result")

# A very ambiguous grammar makes a request's decoding slow. One that takes longer than this in two steps
# running sits out for a multiple of that time, so that it gets at most a fifth of the model thread.
_SECONDS_PER_STEP = 0.015
_SECONDS_PER_PATH = 0.005
_REST_FACTOR = 4


def not_finite() -> GenerationError:
    return GenerationError("the model gave NaN or infinite logits; try dtype=bfloat16 or float32")


@dataclass(eq=False)
class Job:
    decoder: Decoder[None]
    prompt: Prompt
    adapter: str
    deadline: float
    # Called if the decoder does not get to end by itself.
    on_failure: Callable[[Exception], None]
    # Called on the model thread once the engine is through with a job that it accepted, however that ended.
    on_release: Callable[[], None] = lambda: None
    # Only jobs with the same salt share cached prefixes.
    cache_salt: str = ""
    # How much of the prompt was in the cache when the job's first row ran.
    cached_tokens: int | None = None
    cancelled: bool = False
    started: bool = False
    done: bool = False
    failed: bool = False
    rests_until: float = 0.0
    # What the decoder waits for.
    questions: Questions = ()
    # For each path of those questions, one that is open if any is.
    wanted: dict[TokenPath, Question[Any]] = field(default_factory=dict)
    # The paths whose logits have still to be computed.
    missing: list[TokenPath] = field(default_factory=list)
    _logits: dict[TokenPath, LogitRow] = field(default_factory=dict)
    # The paths that were drafted in this step, in order.
    _drafted: list[TokenPath] = field(default_factory=list)
    _start: TokenPath | None = None
    _spent: float = 0.0
    _was_slow: bool = False

    def receive(self, path: TokenPath, logits: LogitRow) -> None:
        self.missing.remove(path)
        self._logits[path] = logits
        if self.wanted[path].is_start:
            self._start = path

    def receive_drafted(self, path: TokenPath, logits: LogitRow) -> None:
        self._logits[path] = logits
        self._drafted.append(path)

    def asked(self) -> list[Asked]:
        """The open questions with their logits, once all have them.

        Questions may share a random generator, so they are answered together and in the order given.
        """
        if self.missing or self.done:
            return []
        return [(each, self._logits[each.path]) for each in self.questions if each.answer is None]

    def prepare(self) -> None:
        """Computes the masks that are still missing."""
        for question in self.questions:
            if question.find_mask is not None and not self.done:
                self.work(question.prepare)

    def work(self, decoding: Callable[[], Result]) -> Result | None:
        """Runs a piece of this job's decoding, and charges the time or a failure to it."""
        started = time.thread_time()
        try:
            return decoding()
        except Exception as error:
            self.fail(error)
            return None
        finally:
            self._spent += time.thread_time() - started

    def take_turn(self, answer_now: Callable[[list[Asked]], object] | None = None) -> None:
        """Resumes the decoder. With `answer_now`, it goes on again for each drafted token that was right."""

        def advance() -> None:
            self._resume(self.decoder.__next__)
            if answer_now is None:
                return
            for path in self._drafted:
                if len(self.wanted) == 1 and path in self.wanted:
                    answer_now(self.asked())
                    self._resume(self.decoder.__next__)

        usual = _SECONDS_PER_STEP + _SECONDS_PER_PATH * len(self.wanted)
        self.work(advance)
        self._forget_logits()
        # One slow step may be the garbage collector's.
        is_slow = self._spent > usual
        if is_slow and self._was_slow:
            self.rests_until = time.monotonic() + _REST_FACTOR * self._spent
        self._was_slow = is_slow
        self._spent = 0.0

    def expire(self) -> None:
        if not self.started:
            self._resume(self.decoder.__next__)
        if not self.done:
            self._resume(lambda: self.decoder.throw(TimeUp()))

    def fail(self, error: Exception) -> None:
        if self.done:
            return
        self.failed = True
        self._finish()
        self.decoder.close()
        if not isinstance(error, RequestError | GenerationError):
            log.error("a request failed", exc_info=error)
            error = GenerationError(f"{type(error).__name__}: {error}")
        self.on_failure(error)

    def _resume(self, step: Callable[[], Questions]) -> None:
        self.started = True
        try:
            self.questions = step()
        except StopIteration:
            self._finish()
            return
        except Exception as error:
            self.fail(error)
            return
        self.wanted = {}
        self.missing = []
        for question in self.questions:
            first = self.wanted.setdefault(question.path, question)
            if question.answer is None and (first is question or first.answer is not None):
                self.wanted[question.path] = question
                if question.path not in self._logits:
                    self.missing.append(question.path)

    def _forget_logits(self) -> None:
        """A path that is wanted again keeps its logits, and so does the one that every sample starts from."""
        self._drafted = []
        self._logits = {
            path: logits
            for path, logits in self._logits.items()
            if path is self._start or path in self.wanted
        }

    def _finish(self) -> None:
        self.done = True
        self.questions = ()
        self.wanted = {}
        self.missing = []
        self._logits = {}
