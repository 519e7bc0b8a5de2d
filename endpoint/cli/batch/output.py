"""Where a job's records go: to a stream, or to a file from which an interrupted job can go on."""

import io
import json
import os
import select
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TextIO

from tqdm import tqdm

from endpoint.cli.batch import resume
from endpoint.cli.batch.entries import Entry, Record
from endpoint.cli.batch.notes import say
from endpoint.cli.batch.sheet import write_sheet
from endpoint.cli.batch.sinks import FileSink, beside, claimed, refuse_to_erase, require_stdout, writing
from endpoint.errors import RequestError

if TYPE_CHECKING:
    from endpoint.service import Service

Form = Literal["text", "jsonl", "csv"]
# A pipe that is ready takes this much without blocking.
_PIPE_ROOM = getattr(select, "PIPE_BUF", 4096)


class Output:
    """This one drops the records."""

    resumable = False
    is_stdout = False

    def begin(self, service: "Service", entries: Sequence[Entry]) -> tuple[Sequence[Entry], Iterable[Record]]:
        """The entries that earlier runs have left to do, and the records that they wrote."""
        return entries, ()

    def write(self, record: Record, stop: threading.Event) -> None:
        pass

    def finish(self, *, retry: bool) -> None:
        """Every entry has been run. With `retry`, the next run is to try the missing ones again."""


@contextmanager
def open_output(
    name: str | None, form: Form, *, resumable: bool, overwrite: bool, append: bool = False
) -> Iterator[Output]:
    """`-` is stdout. Called before the model loads, so that a file that is taken is refused at once."""
    if name is None:
        yield Output()
    elif name == "-":
        require_stdout()
        yield _StreamOutput(sys.stdout, form)
    elif (path := Path(name)).is_dir():
        raise RequestError(name, "is a folder; name a file")
    elif not path.exists() or (path.is_file() and os.access(path.resolve().parent, os.W_OK)):
        with claimed(path), closing(_FileOutput(path, form, resumable, overwrite, append)) as file:
            yield file
    elif form == "csv":
        raise RequestError(name, "CSV needs an ordinary file in a folder that can be written")
    else:
        # A lock and a marker have no place beside a pipe or a device, or in a folder that is read-only.
        if not (overwrite or append):
            refuse_to_erase(path)
        with writing(name):
            stream = path.open("a" if append else "w")
        with stream:
            yield _StreamOutput(stream, form)


class _StreamOutput(Output):
    """Waits for a slow reader, but not once the job is told to stop."""

    def __init__(self, stream: TextIO, form: Form) -> None:
        self._stream = stream
        self._form = form
        self.is_stdout = stream is sys.stdout

    def write(self, record: Record, stop: threading.Event) -> None:
        text = (record["generated_text"] if self._form == "text" else json.dumps(record)) + "\n"
        with (
            writing("stdout" if self.is_stdout else self._stream.name),
            tqdm.external_write_mode(nolock=True),
        ):
            try:
                descriptor = self._stream.fileno()
            except io.UnsupportedOperation:
                self._stream.write(text)
                return
            # Past Python's buffer, which would block again when it is flushed at exit.
            data = memoryview(text.encode())
            while data:
                if os.name != "posix" or select.select([], [descriptor], [], 1)[1]:
                    data = data[os.write(descriptor, data[:_PIPE_ROOM]) :]
                elif stop.is_set():
                    raise KeyboardInterrupt


class _FileOutput(Output):
    """The lines say which entries are done. While some are not, a marker beside them has the job's digest."""

    def __init__(self, path: Path, form: Form, resumable: bool, overwrite: bool, append: bool) -> None:
        self.resumable = resumable
        self._path = path
        # A table's columns are known only at the end. Until then its records are JSON Lines beside it.
        self._lines = beside(path, "jsonl") if form == "csv" else path
        self._marker = beside(self._lines, "unfinished")
        self._sink = FileSink(self._lines)
        self._digest = b""
        self._overwrite = overwrite
        # Lines that are added to an unfinished job's would be cut off when that goes on.
        self._begun = append and not self._marker.exists()
        if not (resumable and self._marker.exists()):
            self._refuse_other_results()

    def begin(self, service: "Service", entries: Sequence[Entry]) -> tuple[Sequence[Entry], Iterable[Record]]:
        if not self.resumable:
            return entries, ()
        self._digest = resume.job_digest(entries, service).encode()
        if not (self._lines.exists() and self._marker.exists() and self._marker.read_bytes() == self._digest):
            self._refuse_other_results()
            return entries, ()
        self._begun = True
        left = resume.remaining_entries(self._lines, entries)
        say(f"{self._path}: going on with an unfinished job; {len(left)} of {len(entries)} prompts are left")
        return left, self._records()

    def write(self, record: Record, stop: threading.Event) -> None:
        if not self._begun:
            # Only now, so that a job whose requests are all refused leaves an earlier file as it was.
            with writing(self._path):
                # In this order, a kill at any point leaves no job's marker beside another job's lines.
                self._marker.unlink(missing_ok=True)
                self._lines.write_bytes(b"")
                if self.resumable:
                    self._marker.write_bytes(self._digest)
            self._begun = True
        self._sink.write(json.dumps(record))

    def finish(self, *, retry: bool) -> None:
        if not self._begun:
            return
        is_table = self._lines != self._path
        if is_table:
            write_sheet(self._path, self._records)
        if retry and self.resumable:
            say("the same command tries the lines on which the model failed again")
            return
        self._marker.unlink(missing_ok=True)
        if is_table:
            self._lines.unlink()

    def close(self) -> None:
        self._sink.close()

    def _refuse_other_results(self) -> None:
        if not (self._overwrite or self._begun):
            refuse_to_erase(self._path)
            refuse_to_erase(self._path, self._lines)

    def _records(self) -> Iterator[Record]:
        with self._lines.open("rb") as file:
            yield from map(json.loads, file)
