"""Keeping the engine's rows full, and handing on the samples in the order of the input."""

import queue
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from endpoint.cli.batch.destination import Destination
from endpoint.cli.batch.notes import Notes, say
from endpoint.cli.batch.orders import Order, Record
from endpoint.dialects import handler
from endpoint.errors import RequestError
from endpoint.events import Ended, Event, Failed, Finished, Reply, Sample, Started, Token

if TYPE_CHECKING:
    from endpoint.decoding.aligned.trie import Trie
    from endpoint.service import Service

# The time limit of a request that was given none.
FOREVER = 1e9
# The model waits when this many events are unread, as when nobody reads the output.
_MOST_EVENTS = 1024
# How many requests may finish behind a slow one before no more are started.
_MOST_WAITING = 10_000


def run_orders(
    service: "Service",
    orders: Sequence[Order],
    destination: Destination,
    notes: Notes,
    *,
    trie: "Trie | None" = None,
    collect: Callable[[Record], None] | None = None,
) -> None:
    """Raises KeyboardInterrupt if it is interrupted. `collect` gets every record, an earlier run's too."""
    remaining = destination.remaining(service, orders)
    if collect:
        for record in destination.earlier_records():
            collect(record)
    with _interruption() as stop, _progress_bar(orders, remaining, destination) as bar:

        def write(record: Record) -> None:
            destination.write(record, stop)
            if collect:
                collect(record)

        feeder = _Feeder(service, trie, write, notes, stop, resumable=destination.resumable)
        feeder.run(remaining, bar)
    if stop.is_set():
        if destination.resumable:
            say("stopped; the same command goes on from here")
        raise KeyboardInterrupt
    destination.finish(retry=feeder.model_failed)


@contextmanager
def _interruption() -> Iterator[threading.Event]:
    """An event that Ctrl-C and SIGTERM set, so that a job stops between two lines. A second signal raises."""
    stop = threading.Event()

    def interrupt(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield stop
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@dataclass
class _Flight:
    """An order that has been started and is not yet written."""

    order: Order
    cancel: Callable[[], None] = lambda: None
    reply: Reply | None = None
    tokens: dict[int, list[Token]] = field(default_factory=dict)
    finished: dict[int, Sample] = field(default_factory=dict)
    next_index: int = 0
    over: bool = False
    # An interruption ended it early.
    cut: bool = False
    failed: bool = False


class _Feeder:
    def __init__(
        self,
        service: "Service",
        trie: "Trie | None",
        write: Callable[[Record], None],
        notes: Notes,
        stop: threading.Event,
        *,
        resumable: bool,
    ) -> None:
        """A `resumable` job writes nothing past an order that was cut, so its lines stay in sequence."""
        self._service = service
        self._trie = trie
        self._write = write
        self._notes = notes
        self._stop = stop
        self._resumable = resumable
        self._events: queue.Queue[tuple[_Flight, Event]] = queue.Queue(_MOST_EVENTS)
        self._flights: deque[_Flight] = deque()
        self._running = 0
        self._listening = True
        self.model_failed = False
        self._exact_samples = 0
        self._exact_attempts = 0

    def run(self, orders: Sequence[Order], bar: "tqdm[Any]") -> None:
        waiting = deque(orders)
        most_running = self._most_running(orders)
        try:
            while True:
                if self._stop.is_set():
                    waiting.clear()
                    self._cancel()
                while waiting and self._running < most_running and len(self._flights) < _MOST_WAITING:
                    self._start(waiting.popleft(), bar)
                if not self._running:
                    return
                with suppress(queue.Empty):
                    self._take(*self._events.get(timeout=0.2), bar)
                self._write_what_is_due()
        finally:
            self._listening = False
            self._cancel()

    def _most_running(self, orders: Sequence[Order]) -> int:
        """Requests wait in the engine's own queue, from which it fills a free row in the next step."""
        settings = self._service.settings
        width = self._service.width
        # Time in that queue counts against a time limit.
        if settings.max_time < FOREVER or any(order.request.max_time for order in orders):
            return width
        return width + min(2 * width, settings.max_queue)

    def _cancel(self) -> None:
        for flight in self._flights:
            flight.cancel()

    def _start(self, order: Order, bar: "tqdm[Any]") -> None:
        flight = _Flight(order, next_index=order.written)
        try:
            flight.cancel = self._service.start([order.request], partial(self._deliver, flight), self._trie)
        except RequestError as error:
            self._fail(order, error)
            bar.update(order.request.n - order.written)
            return
        self._flights.append(flight)
        self._running += 1

    def _deliver(self, flight: _Flight, event: Event) -> None:
        """Runs on the model thread. It may block, because this process has no other caller to serve."""
        wanted = isinstance(event, Started | Finished | Ended | Failed)
        if wanted or (isinstance(event, Token) and flight.order.call.details):
            while self._listening:
                with suppress(queue.Full):
                    return self._events.put((flight, event), timeout=0.2)

    def _take(self, flight: _Flight, event: Event, bar: "tqdm[Any]") -> None:
        order = flight.order
        match event:
            case Started():
                flight.reply = Reply(event)
                self._warn(order, *event.warnings)
            case Token():
                flight.tokens.setdefault(event.index, []).append(event)
            case Finished():
                tokens = flight.tokens.pop(event.index, [])
                if event.index >= order.written:
                    flight.finished[event.index] = Sample(event, tokens)
                    self._count(event, bar)
            case Ended():
                assert flight.reply is not None
                flight.reply.ended = event
                self._warn(order, *event.warnings)
                if event.exhausted:
                    self._warn(order, "the grammar has no more strings")
            case Failed() if self._stop.is_set():
                flight.cut = True
            case Failed() if order.line:
                flight.failed = True
                self.model_failed |= not isinstance(event.error, RequestError)
                self._fail(order, event.error)
            case Failed():
                self._write_samples(flight, sorted(flight.finished))
                raise event.error
        if isinstance(event, Ended | Failed):
            flight.over = True
            self._running -= 1

    def _count(self, finished: Finished, bar: "tqdm[Any]") -> None:
        if finished.alignment and finished.alignment.method == "exact":
            self._exact_samples += 1
            self._exact_attempts += finished.alignment.attempts
            acceptance = self._exact_samples / self._exact_attempts
            bar.set_postfix_str(f"acceptance {acceptance:.1%}", refresh=False)
        bar.update()

    def _write_what_is_due(self) -> None:
        while self._flights:
            flight = self._flights[0]
            # With `distinct` the latest waits, because the last one says whether the language ran out.
            held_back = 1 if flight.order.request.distinct else 0
            while flight.next_index in flight.finished and len(flight.finished) > held_back:
                self._write_samples(flight, [flight.next_index])
                flight.next_index += 1
            if not flight.over or (flight.cut and self._resumable):
                return
            # A later run goes on from the count of an order's lines, so a failure must leave no gap in them.
            if not (flight.failed and self._resumable):
                self._write_samples(flight, sorted(flight.finished))
            self._flights.popleft()

    def _write_samples(self, flight: _Flight, indexes: Sequence[int]) -> None:
        order = flight.order
        for index in indexes:
            assert flight.reply is not None
            item = handler.render_sample(order.call, order.request, flight.reply, flight.finished.pop(index))
            self._write(order.label | {"index": index} | order.kept | item)
            if item.get("valid") is False:
                self._warn(order, f"a sample ended by {item['finish_reason']} and is not valid")
            elif item["finish_reason"] in ("length", "time"):
                self._warn(order, f"a sample ended by {item['finish_reason']}")

    def _warn(self, order: Order, *warnings: str) -> None:
        for warning in warnings:
            self._notes.warn(order.line, _about(order, warning))

    def _fail(self, order: Order, error: Exception) -> None:
        if not order.line:
            raise error
        self._notes.fail(order.line, _about(order, str(error)))


def _about(order: Order, message: str) -> str:
    return f"{order.label['adapter']}: {message}" if "adapter" in order.label else message


def _progress_bar(
    orders: Sequence[Order], remaining: Sequence[Order], destination: Destination
) -> "tqdm[Any]":
    """A log gets a line of it now and then, unless the results go to stdout and may share that log."""
    total = sum(order.request.n for order in orders)
    left = sum(order.request.n - order.written for order in remaining)
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    hidden = total < 2 or sys.stderr is None or (destination.is_stdout and not on_terminal)
    interval = 0.1 if on_terminal else 5
    return tqdm(total=total, initial=total - left, unit="sample", disable=hidden, mininterval=interval)
