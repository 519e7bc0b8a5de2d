"""Running calls side by side, and writing their samples in order as they finish."""

import json
import queue
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TextIO

from tqdm import tqdm

from endpoint.decoding.aligned.trie import Trie
from endpoint.dialects import handler as inference
from endpoint.errors import RequestError
from endpoint.events import Ended, Event, Failed, Finished, Reply, Sample, Started, Token
from endpoint.request import Request
from endpoint.service import Service


@dataclass
class _Run:
    # Where it came from: its line, and its place in that line's batch.
    label: dict[str, int]
    call: inference.Call
    request: Request
    inbox: queue.SimpleQueue[Event]
    cancel: Callable[[], None]


class Runs:
    def __init__(self, service: Service, trie: Trie | None, output: str | None, *, append: bool) -> None:
        """`output` is a JSON Lines file, `-` for JSON Lines on stdout, or None for plain text."""
        self._service, self._trie, self._output, self._append = service, trie, output, append
        self._file: TextIO | None = None
        self._running: deque[_Run] = deque()
        self._interrupted = self._failed = False
        self._attempts = self._exact = 0
        self._warned: set[str] = set()

    def run(self, calls: list[tuple[int | None, inference.Call]]) -> int:
        total = sum(request.n for _, call in calls for request in call.requests)
        hidden = True if total < 2 else False if self._output not in (None, "-") else None
        interval = 0.1 if sys.stderr.isatty() else 5
        with (
            self._interruptible(),
            tqdm(total=total, unit="sample", disable=hidden, mininterval=interval) as bar,
        ):
            for line, call in calls:
                for item, request in enumerate(call.requests):
                    if len(self._running) >= self._service.settings.max_batch_size:
                        self._drain(bar)
                    if not self._interrupted:
                        label = ({"line": line} if line else {}) | ({"item": item} if call.batch else {})
                        self._start(label, call, request)
            while self._running:
                self._drain(bar)
        return 130 if self._interrupted else int(self._failed)

    def close(self) -> None:
        if self._file not in (None, sys.stdout):
            self._file.close()

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """A signal cancels the requests and lets what has finished be written."""

        def interrupt(*_: object) -> None:
            self._interrupted = True
            for run in self._running:
                run.cancel()

        signals = (
            (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        )
        before = {number: signal.signal(number, interrupt) for number in signals}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _start(self, label: dict[str, int], call: inference.Call, request: Request) -> None:
        inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
        try:
            cancel = self._service.start([request], inbox.put, self._trie)
        except RequestError as error:
            self._fail(label, error)
            return
        self._running.append(_Run(label, call, request, inbox, cancel))
        if self._interrupted:
            cancel()
        # Only now, so that a refused request leaves an earlier output file as it was.
        self._file = self._file or self._open()

    def _open(self) -> TextIO:
        if self._output in (None, "-"):
            return sys.stdout
        try:
            return open(self._output, "a" if self._append else "w", encoding="utf-8")
        except OSError as error:
            raise RequestError(str(self._output), f"cannot be written: {error.strerror}") from None

    def _drain(self, bar: "tqdm[Any]") -> None:
        run, written = self._running[0], 0
        tokens: dict[int, list[Token]] = {}
        finished: dict[int, Sample] = {}
        while not isinstance(event := run.inbox.get(), Ended | Failed):
            if isinstance(event, Started):
                reply = Reply(event)
                self._warn(run.label, *event.warnings)
            elif isinstance(event, Token) and run.call.details:
                tokens.setdefault(event.index, []).append(event)
            elif isinstance(event, Finished):
                finished[event.index] = Sample(event, tokens.pop(event.index, []))
                self._count(event, bar)
                # With `distinct` the latest waits, because the last one says whether the language ran out.
                while written in finished and len(finished) > run.request.distinct:
                    self._write(run, reply, finished.pop(written))
                    written += 1
        if isinstance(event, Ended):
            reply.ended = event
            self._warn(run.label, *event.warnings, *["the grammar has no more strings"] * event.exhausted)
        elif not self._interrupted:
            self._fail(run.label, event.error)
        for index in sorted(finished):
            self._write(run, reply, finished[index])
        self._running.popleft()

    def _count(self, finished: Finished, bar: "tqdm[Any]") -> None:
        if finished.alignment and finished.alignment.method == "exact":
            self._exact += 1
            self._attempts += finished.alignment.attempts
            bar.set_postfix_str(f"acceptance {self._exact / self._attempts:.1%}", refresh=False)
        bar.update()

    def _write(self, run: _Run, reply: Reply, sample: Sample) -> None:
        item = inference.render_sample(run.call, run.request, reply, sample)
        record = run.label | {"index": sample.finished.index} | item
        if self._output in (None, "-"):
            tqdm.write(item["generated_text"] if self._output is None else json.dumps(record), sys.stdout)
            sys.stdout.flush()
        else:
            print(json.dumps(record), file=self._file, flush=True)
        if item.get("valid") is False or item["finish_reason"] in ("length", "time"):
            verdict = " and is not valid" if item.get("valid") is False else ""
            self._warn(run.label, f"a sample ended by {item['finish_reason']}{verdict}")

    def _warn(self, label: dict[str, int], *warnings: str) -> None:
        for warning in warnings:
            if (message := f"{_place(label)}warning: {warning}") not in self._warned:
                self._warned.add(message)
                tqdm.write(message, sys.stderr)

    def _fail(self, label: dict[str, int], error: Exception) -> None:
        if not label:
            raise error
        self._failed = True
        tqdm.write(f"{_place(label)}{error}", sys.stderr)


def _place(label: dict[str, int]) -> str:
    return f"line {label['line']}: " if label else ""
