"""A request inside the engine. Only the model thread changes one, apart from `cancelled`."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from endpoint.decoding.logits import Floats
from endpoint.decoding.protocol import Path, Steps, TimeUp
from endpoint.errors import GenerationError, RequestError
from endpoint.prompt.prompt import Prompt

log = logging.getLogger(__name__)
Result = TypeVar("Result")

# A request whose own decoding takes longer than this in a step, as under a very ambiguous grammar, then
# sits out while others run, so that it gets at most a fifth of the thread.
_SECONDS_PER_STEP, _SECONDS_PER_PATH, _REST_FACTOR = 0.015, 0.005, 4


def not_finite() -> GenerationError:
    return GenerationError("the model gave NaN or infinite logits; try dtype=bfloat16 or float32")


@dataclass(eq=False)
class Job:
    decoder: Steps
    prompt: Prompt
    adapter: str
    deadline: float
    # Called if the decoder does not get to end by itself.
    on_failure: Callable[[Exception], None]
    cancelled: bool = False
    done: bool = False
    rests_until: float = 0.0
    _spent: float = 0.0
    _was_slow: bool = False
    # The paths that the decoder waits for, and the logits found so far.
    wanted: list[Path] = field(default_factory=list)
    _found: dict[Path, Floats] | None = None
    # Logits of guessed paths, which the decoder may or may not go on to want.
    _foreseen: dict[Path, Floats] = field(default_factory=dict)

    @property
    def pending(self) -> list[Path]:
        return [] if self.done or self._found is None else [p for p in self.wanted if p not in self._found]

    def answer(self, path: Path, logits: Floats) -> None:
        assert self._found is not None
        if np.isfinite(logits.max()):
            self._found[path] = logits
        else:
            self.fail(not_finite())

    def foresee(self, path: Path, logits: Floats) -> None:
        self._foreseen[path] = logits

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

    def take_turn(self) -> None:
        if self.pending:
            return
        usual = _SECONDS_PER_STEP + _SECONDS_PER_PATH * len(self.wanted)
        self.work(self.advance)
        # One slow step may be the garbage collector's.
        if self._spent > usual and self._was_slow:
            self.rests_until = time.monotonic() + _REST_FACTOR * self._spent
        self._was_slow, self._spent = self._spent > usual, 0.0

    def advance(self) -> None:
        """Lets the decoder go on if it has all it asked for, and on again for each right guess."""
        if self.done or self.pending:
            return
        self._send()
        while not self.done and len(self.pending) == 1 and self.pending[0] in self._foreseen:
            self.answer(self.pending[0], self._foreseen.pop(self.pending[0]))
            if not self.done:
                self._send()
        self._foreseen.clear()

    def expire(self) -> None:
        if self._found is None:
            self.advance()
        if not self.done:
            self._resume(lambda: self.decoder.throw(TimeUp()))

    def fail(self, error: Exception) -> None:
        if self.done:
            return
        self.done = True
        self.decoder.close()
        if not isinstance(error, RequestError | GenerationError):
            log.error("a request failed", exc_info=error)
            error = GenerationError(f"{type(error).__name__}: {error}")
        self.on_failure(error)

    def _send(self) -> None:
        started, found = self._found is not None, self._found or {}
        self._resume(lambda: self.decoder.send(found) if started else next(self.decoder))
        # A path that is wanted again keeps its logits, since its sequence has no token left to run.
        self._found = {path: found[path] for path in self.wanted if path in found}
        if () in found:
            # Every sample starts from the prompt's own logits. A copy lets go of the rest of their batch.
            self._found[()] = found[()] if found[()].base is None else found[()].copy()

    def _resume(self, step: Callable[[], Collection[Path]]) -> None:
        try:
            self.wanted = list(step())
        except StopIteration:
            self.done = True
        except Exception as error:
            self.fail(error)
