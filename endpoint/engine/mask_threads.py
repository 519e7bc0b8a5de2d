"""Threads that compute masks, so that the model thread can stop waiting for a slow one.

llguidance lets go of the interpreter while it computes a mask, but it locks the grammar's lexer, which all
requests with that grammar share. So while a mask is late, the model thread keeps away from its grammar.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

Result = TypeVar("Result")

# With nothing else to run, the model thread looks for new requests this often.
_IDLE_SECONDS = 0.005


class MaskThreads:
    """For the model thread only."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(256, "mask")
        # For each grammar with work that is still running: that work, and who is told of its end.
        self.late: dict[object, tuple[Future[Any], Callable[[Future[Any]], None]]] = {}
        # Whether the running requests differ in grammar. If not, a mask has nobody to get out of the way of.
        self.is_mixed = False

    def run(
        self,
        grammar: object,
        work: Callable[[], Result],
        patience: float,
        when_late: Callable[[Future[Result]], None],
    ) -> Result | None:
        """The work's result if it comes within `patience` seconds. If not, `collect` calls `when_late`."""
        future = self._pool.submit(work)
        if wait([future], patience).done:
            return future.result()
        self.late[grammar] = future, when_late
        return None

    def collect(self) -> None:
        for grammar, (future, when_late) in list(self.late.items()):
            if future.done():
                del self.late[grammar]
                when_late(future)

    def begin_step(self, grammars: Iterable[object]) -> None:
        """`grammars` are those of the running requests, with None for free text."""
        running = set(grammars)
        self.is_mixed = len(running) > 1
        if self.late and running <= self.late.keys():
            wait([future for future, _ in self.late.values()], _IDLE_SECONDS, FIRST_COMPLETED)

    def close(self) -> None:
        self._pool.shutdown(wait=False)
