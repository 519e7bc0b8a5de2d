"""A cache of compiled things that is limited by their size in memory."""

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

    def __init__(self, megabytes: float, growth: Callable[[Value], int] = lambda value: 0) -> None:
        """`growth` gives the bytes that a value has gained through use."""
        self._limit = megabytes * 2**20
        self._growth = growth
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()

    def recall(self, key: Hashable, make: Callable[[], tuple[Value, int]]) -> Value:
        """`make` gives the value and its size in bytes."""
        with self._lock:
            entry = self._entries.get(key)
        # Outside the lock, so that a slow grammar holds up no other request.
        value, size = entry or make()
        if size <= self._limit:
            with self._lock:
                self._entries.setdefault(key, (value, size))
                self._entries.move_to_end(key)
        self._trim()
        return value

    def _trim(self) -> None:
        with self._lock:
            entries = list(self._entries.items())
        room = self._limit
        for key, (value, size) in reversed(entries):
            size += self._growth(value)
            # A value that has outgrown the whole cache takes no other with it.
            if size <= self._limit:
                room -= size
            if size > self._limit or room < 0:
                with self._lock:
                    self._entries.pop(key, None)
