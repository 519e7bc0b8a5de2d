"""Keeping what was dear to compile, within a size."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")

_BYTES_PER_ENGINE = 50_000
_BYTES_PER_LETTER = 100


def estimated_bytes(engines: int, letters: int) -> int:
    """The memory held by that many llguidance matchers, compiled from that much text."""
    return _BYTES_PER_ENGINE * engines + _BYTES_PER_LETTER * letters


class SizedCache(Generic[Value]):
    """Drops the least recently used. Thread-safe."""

    def __init__(self, megabytes: float) -> None:
        self._limit = megabytes * 2**20
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._bytes = 0

    def recall(self, key: Hashable, make: Callable[[], tuple[Value, int]]) -> Value:
        """`make` gives the value and its size in bytes."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
        # Outside the lock, so that a slow grammar holds up no other request.
        value, size = make()
        with self._lock:
            if key not in self._entries and size <= self._limit:
                self._entries[key] = (value, size)
                self._bytes += size
            while self._bytes > self._limit:
                self._bytes -= self._entries.popitem(last=False)[1][1]
        return value
