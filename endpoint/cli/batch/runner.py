"""Keeping the engine's rows full, and handing on the samples in the order of the input."""

import queue
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from endpoint.cli.batch.entries import Entry, Record
from endpoint.cli.batch.notes import Notes, say
from endpoint.cli.batch.output import Output
from endpoint.dialects import handler
from endpoint.dialects.answers import decision
from endpoint.errors import RequestError
from endpoint.events import Ended, Event, Failed, Finished, Reply, Sample, Started, Token

if TYPE_CHECKING:
    from endpoint.decoding.aligned.trie import Trie
    from endpoint.service import Service

# The time limit of a request that was given none.
FOREVER = 1e9
# The requests pause when this many events are unread, as when nobody reads the output.
_MOST_EVENTS = 1024
# How many requests may finish behind a slow one before no more are started.
_MOST_WAITING = 10_000


def run_entries(
    service: "Service",
    entries: Sequence[Entry],
    output: Output,
    notes: Notes,
    *,
    trie: "Trie | None" = None,
    collect: Callable[[Record], None] | None = None,
) -> None:
    """Raises KeyboardInterrupt if it is interrupted. `collect` gets every record, an earlier run's too."""
    remaining, earlier = output.begin(service, entries)
    if collect:
        for record in earlier:
            collect(record)
    with _interruption() as stop, _progress_bar(entries, remaining, output) as bar:

        def write(record: Record) -> None:
            output.write(record, stop)
            if collect:
                collect(record)

        runner = _Runner(service, trie, write, notes, stop, resumable=output.resumable)
        runner.run(remaining, bar)
    if stop.is_set():
        if output.resumable:
            say("stopped; the same command goes on from here")
        raise KeyboardInterrupt
    output.finish(retry=runner.model_failed)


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
class _Pending:
    """An entry that has been started and is not yet written."""

    entry: Entry
    cancel: Callable[[], None] = lambda: None
    reply: Reply | None = None
    tokens: dict[int, list[Token]] = field(default_factory=dict)
    finished: dict[int, Sample] = field(default_factory=dict)
    next_index: int = 0
    over: bool = False
    # An interruption ended it early.
    cut: bool = False
    failed: bool = False


class _Runner:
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
        """A `resumable` job writes nothing past an entry that was cut, so its lines stay in sequence."""
        self._service = service
        self._trie = trie
        self._write = write
        self._notes = notes
        self._stop = stop
        self._resumable = resumable
        self._events: queue.SimpleQueue[tuple[_Pending, Event]] = queue.SimpleQueue()
        self._pending: deque[_Pending] = deque()
        self._running = 0
        self.model_failed = False
        self._exact_samples = 0
        self._exact_attempts = 0

    def run(self, entries: Sequence[Entry], bar: "tqdm[Any]") -> None:
        waiting = deque(entries)
        most_running = self._most_running(entries)
        try:
            while True:
                if self._stop.is_set():
                    waiting.clear()
                    self._cancel()
                while waiting and self._running < most_running and len(self._pending) < _MOST_WAITING:
                    self._start(waiting.popleft(), bar)
                if not self._running:
                    return
                with suppress(queue.Empty):
                    self._take(*self._events.get(timeout=0.2), bar)
                self._write_what_is_due()
        finally:
            self._cancel()

    def _most_running(self, entries: Sequence[Entry]) -> int:
        """Requests wait in the engine's own queue, from which it fills a free row in the next step."""
        settings = self._service.settings
        width = self._service.width
        # Time in that queue counts against a time limit.
        if settings.max_time < FOREVER or any(entry.request.max_time for entry in entries):
            return width
        return width + min(2 * width, settings.max_queue)

    def _cancel(self) -> None:
        for pending in self._pending:
            pending.cancel()

    def _start(self, entry: Entry, bar: "tqdm[Any]") -> None:
        pending = _Pending(entry, next_index=entry.written)
        deliver = partial(self._deliver, pending)
        try:
            pending.cancel = self._service.start([entry.request], deliver, self._trie, self._is_behind)
        except RequestError as error:
            self._fail(entry, error)
            bar.update(entry.request.n - entry.written)
            return
        self._pending.append(pending)
        self._running += 1

    def _deliver(self, pending: _Pending, event: Event) -> None:
        """Runs on the model thread."""
        if isinstance(event, Started | Finished | Ended | Failed) or pending.entry.call.details:
            self._events.put((pending, event))

    def _is_behind(self) -> bool:
        return self._events.qsize() >= _MOST_EVENTS

    def _take(self, pending: _Pending, event: Event, bar: "tqdm[Any]") -> None:
        entry = pending.entry
        match event:
            case Started():
                pending.reply = Reply(event)
                self._warn(entry, *event.warnings)
            case Token():
                pending.tokens.setdefault(event.index, []).append(event)
            case Finished():
                tokens = pending.tokens.pop(event.index, [])
                if event.index >= entry.written:
                    pending.finished[event.index] = Sample(event, tokens)
                    self._count(event, bar)
            case Ended():
                assert pending.reply is not None
                pending.reply.ended = event
                self._warn(entry, *event.warnings)
                if event.exhausted:
                    self._warn(entry, "the grammar has no more strings")
            case Failed() if self._stop.is_set():
                pending.cut = True
            case Failed() if entry.line:
                pending.failed = True
                self.model_failed |= not isinstance(event.error, RequestError)
                self._fail(entry, event.error)
            case Failed():
                self._write_samples(pending, sorted(pending.finished))
                raise event.error
        if isinstance(event, Ended | Failed):
            pending.over = True
            self._running -= 1

    def _count(self, finished: Finished, bar: "tqdm[Any]") -> None:
        if finished.alignment and finished.alignment.method == "exact":
            self._exact_samples += 1
            self._exact_attempts += finished.alignment.attempts
            acceptance = self._exact_samples / self._exact_attempts
            bar.set_postfix_str(f"acceptance {acceptance:.1%}", refresh=False)
        bar.update()

    def _write_what_is_due(self) -> None:
        while self._pending:
            pending = self._pending[0]
            # With `distinct` the latest waits, because the last one says whether the language ran out.
            held_back = 1 if pending.entry.request.distinct else 0
            while pending.next_index in pending.finished and len(pending.finished) > held_back:
                self._write_samples(pending, [pending.next_index])
                pending.next_index += 1
            if not pending.over or (pending.cut and self._resumable):
                return
            # A later run goes on from the count of an entry's lines, so a failure must leave no gap in them.
            if not (pending.failed and self._resumable):
                self._write_samples(pending, sorted(pending.finished))
            self._pending.popleft()

    def _write_samples(self, pending: _Pending, indexes: Sequence[int]) -> None:
        entry = pending.entry
        for index in indexes:
            assert pending.reply is not None
            sample = pending.finished.pop(index)
            if entry.request.questions:
                item = decision(entry.request.questions, replace(pending.reply, samples=[sample]))
            else:
                item = handler.render_sample(entry.call, entry.request, pending.reply, sample)
            if self._service.calibration and not any(
                "accepted" in each for each in item.get("answers", [item])
            ):
                self._warn(
                    entry, "the calibration was fitted on another question or adapter, and is not applied"
                )
            self._write(entry.label | {"index": index} | entry.kept | item)
            if item.get("valid") is False:
                self._warn(entry, f"a sample ended by {item['finish_reason']} and is not valid")
            elif item.get("finish_reason") in ("length", "time"):
                self._warn(entry, f"a sample ended by {item['finish_reason']}")

    def _warn(self, entry: Entry, *warnings: str) -> None:
        for warning in warnings:
            self._notes.warn(entry.line, _about(entry, warning))

    def _fail(self, entry: Entry, error: Exception) -> None:
        if not entry.line:
            raise error
        self._notes.fail(entry.line, _about(entry, str(error)))


def _about(entry: Entry, message: str) -> str:
    return f"{entry.label['adapter']}: {message}" if "adapter" in entry.label else message


def _progress_bar(entries: Sequence[Entry], remaining: Sequence[Entry], output: Output) -> "tqdm[Any]":
    """A log gets a line of it now and then, unless the results go to stdout and may share that log."""
    total = sum(entry.request.n for entry in entries)
    left = sum(entry.request.n - entry.written for entry in remaining)
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    hidden = total < 2 or sys.stderr is None or (output.is_stdout and not on_terminal)
    interval = 0.1 if on_terminal else 5
    return tqdm(total=total, initial=total - left, unit="sample", disable=hidden, mininterval=interval)
