"""A request inside the engine. Only the model thread changes one, apart from `cancelled`."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from endpoint.decoding.protocol import Decoder, Questions, TimeUp, only_prepares
from endpoint.decoding.questions import Draw, Question
from endpoint.decoding.tokens import TokenPath
from endpoint.engine.mask_threads import MaskThreads
from endpoint.engine.sampler import Asked, LogitRow
from endpoint.errors import GenerationError, RequestError
from endpoint.prompt.prompt import Prompt

log = logging.getLogger(__name__)
Result = TypeVar("Result")

# The other requests wait this long for a mask.
_PATIENCE = 0.005
# A very ambiguous grammar makes a request's decoding slow. One that takes longer than this in two steps
# running sits out for a multiple of that time, so that it gets at most a fifth of a core.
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
    # What the decoder's masks come from, if anything, and the threads that the engine lends for them.
    grammar: object = None
    mask_threads: MaskThreads | None = None
    # How much of the prompt was in the cache when the job's first row ran.
    cached_tokens: int | None = None
    # While its caller is behind with the events, the job takes no steps.
    is_paused: Callable[[], bool] | None = None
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
    # How long its recent masks have taken.
    _mask_seconds: float = 0.0

    @property
    def is_held(self) -> bool:
        """Whether another thread is still at work on its grammar, so that the decoder must not run."""
        return self.mask_threads is not None and self.grammar in self.mask_threads.late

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
        if self.missing or self.done or self.is_held:
            return []
        return [(each, self._logits[each.path]) for each in self.questions if each.answer is None]

    def goes_on(self) -> bool:
        """Whether each question is a draw that has its token, and will lead to one about the token after."""
        if len(self.wanted) != len(self.questions) or self._drafted or self.done or self.is_held:
            return False
        return bool(self.questions) and all(
            isinstance(each, Draw) and each.goes_on() for each in self.questions
        )

    def prepare(self) -> None:
        """Computes the masks that are still missing."""
        for question in self.questions:
            if question.find_mask is not None:
                self.find_masks(question.prepare)

    def find_masks(self, finding: Callable[[], Result]) -> Result | None:
        """Like `work`, for a piece that may go on in another thread. If so, it gives None."""
        threads = self.mask_threads
        if self.done or self.is_held:
            return None
        was_quick = self._mask_seconds < _PATIENCE

        def timed() -> Result:
            started = time.perf_counter()
            result = finding()
            self._mask_seconds = max(time.perf_counter() - started, self._mask_seconds / 2)
            return result

        if threads is None or self.grammar is None or (was_quick and not threads.is_mixed):
            return self.work(timed)
        patience = 0 if threads.is_mixed and not was_quick else _PATIENCE
        return self.work(lambda: threads.run(self.grammar, timed, patience, self._take_late_masks))

    def work(self, decoding: Callable[[], Result]) -> Result | None:
        """Runs a piece of this job's decoding, and charges the time or a failure to it."""
        # Reading a thread's CPU time is a system call, so only a job that seems slow pays for it.
        clock = time.thread_time if self._was_slow else time.perf_counter
        before, started = self._spent, clock()
        try:
            return decoding()
        except Exception as error:
            self.fail(error)
            return None
        finally:
            self._spent = before + clock() - started

    def take_turn(self, answer_now: Callable[[list[Asked]], object] | None = None) -> None:
        """Resumes the decoder. With `answer_now`, it goes on again for each drafted token that was right."""

        def advance() -> None:
            self._resume(self.decoder.__next__)
            if answer_now is None:
                return
            for path in self._drafted:
                if len(self.wanted) == 1 and path in self.wanted and not self.is_held:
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
        if not (self.started or self.is_held):
            self._resume(self.decoder.__next__)
        if not (self.done or self.is_held):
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

    def _take_late_masks(self, future: Future[Any]) -> None:
        self._spent += self._mask_seconds
        self.work(future.result)

    def _resume(self, step: Callable[[], Questions]) -> None:
        self.started = True
        try:
            self.questions = step()
            while only_prepares(self.questions):
                self.prepare()
                if self.done or self.is_held:
                    return  # What it wanted last stays, and with that its keys and values.
                self.questions = next(self.decoder)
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
