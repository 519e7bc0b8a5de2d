"""Carries one request's events from other threads to the event loop, without ever making them wait."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from endpoint.events import Ended, Event, Failed


class ClientLeft(Exception):
    pass


class Relay:
    def __init__(self) -> None:
        # Unless set, only a request's end wakes the loop: each wake takes time from the model thread.
        self.eager = False
        self._loop = asyncio.get_running_loop()
        self._events: deque[Event] = deque()
        self._arrived = asyncio.Event()
        self._woken = False
        self._lock = threading.Lock()
        self._cancel: Callable[[], None] | None = None
        self.closed = False

    def deliver(self, event: Event) -> None:
        """For any thread."""
        if self.closed:
            return
        self._events.append(event)
        if not self._woken and (self.eager or isinstance(event, Ended | Failed)):
            self._woken = True
            with suppress(RuntimeError):  # The loop has been closed.
                self._loop.call_soon_threadsafe(self._arrived.set)

    def attach(self, cancel: Callable[[], None]) -> None:
        """For any thread. The client may have left while its request was being prepared."""
        with self._lock:
            self._cancel, closed = cancel, self.closed
        if closed:
            cancel()

    def close(self) -> None:
        with self._lock:
            cancel, self._cancel, self.closed = self._cancel, None, True
        self._arrived.set()
        if cancel is not None:
            cancel()

    async def take(self, patience: float | None) -> list[Event]:
        """Everything that has arrived, or nothing after `patience` seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while not self.closed:
                    await self._arrived.wait()
                    self._arrived.clear()
                    self._woken = False
                    if self._events:
                        return [self._events.popleft() for _ in range(len(self._events))]
        if self.closed:
            raise ClientLeft
        return []
