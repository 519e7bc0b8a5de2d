"""Where a job's records go: to a stream, or to a file from which an interrupted job can go on."""

import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from endpoint.cli.batch import resume
from endpoint.cli.batch.entries import Entry, Record
from endpoint.cli.batch.notes import say
from endpoint.cli.batch.sheet import write_sheet
from endpoint.cli.batch.sinks import FileSink, StreamSink, beside, claimed, require_stdout
from endpoint.errors import RequestError

if TYPE_CHECKING:
    from endpoint.service import Service

Form = Literal["text", "jsonl", "csv"]


class Output:
    """This one drops the records."""

    resumable = False
    is_stdout = False

    def remaining(self, service: "Service", entries: Sequence[Entry]) -> Sequence[Entry]:
        """The entries that earlier runs have left to do."""
        return entries

    def earlier_records(self) -> Iterator[Record]:
        return iter(())

    def write(self, record: Record, stop: threading.Event) -> None:
        pass

    def finish(self, *, retry: bool) -> None:
        """Every entry has been run. With `retry`, the next run is to try the missing ones again."""

    def close(self) -> None:
        pass


@contextmanager
def open_output(name: str, form: Form, *, resumable: bool, append: bool = False) -> Iterator[Output]:
    """`-` is stdout. Called before the model loads, so that a second run on a file is refused at once."""
    path = Path(name)
    if name == "-":
        require_stdout()
        with closing(_StreamOutput(None, form)) as stdout:
            yield stdout
    elif path.is_dir():
        raise RequestError(name, "is a folder; name a file")
    elif _can_have_neighbours(path):
        with claimed(path), closing(_FileOutput(path, form, resumable, append)) as file:
            yield file
    elif form == "csv":
        raise RequestError(name, "CSV needs an ordinary file in a folder that can be written")
    else:
        sink = (
            _FileOutput(path, form, resumable=False, append=append)
            if path.is_file()
            else _StreamOutput(path, form)
        )
        with closing(sink):
            yield sink


def _can_have_neighbours(path: Path) -> bool:
    """A lock and a marker have no place beside a pipe or a device, or in a folder that is read-only."""
    if not path.exists():
        return True
    return path.is_file() and os.access(Path(os.path.realpath(path)).parent, os.W_OK)


class _StreamOutput(Output):
    def __init__(self, path: Path | None, form: Form) -> None:
        self._sink = StreamSink(path)
        self._form = form
        self.is_stdout = path is None

    def write(self, record: Record, stop: threading.Event) -> None:
        self._sink.write(record["generated_text"] if self._form == "text" else json.dumps(record), stop)

    def close(self) -> None:
        self._sink.close()


class _FileOutput(Output):
    def __init__(self, path: Path, form: Form, resumable: bool, append: bool) -> None:
        self.resumable = resumable
        self._path = path
        # A table's columns are known only at the end. Until then its records are JSON Lines beside it.
        self._lines = beside(path, "jsonl") if form == "csv" else path
        self._marker = resume.Marker(self._lines)
        self._sink = FileSink(self._lines, append=append or resumable)
        self._digest = ""
        self._begun = False

    def remaining(self, service: "Service", entries: Sequence[Entry]) -> Sequence[Entry]:
        if not self.resumable:
            return entries
        self._digest = resume.job_digest(entries, service)
        if not self._marker.holds(self._digest):
            return entries
        self._begun = True
        left = resume.remaining_entries(self._lines, entries)
        say(f"{self._path}: going on with an unfinished job; {len(left)} of {len(entries)} prompts are left")
        return left

    def earlier_records(self) -> Iterator[Record]:
        return resume.written_records(self._lines) if self._begun else iter(())

    def write(self, record: Record, stop: threading.Event) -> None:
        if not self._begun:
            # Only now, so that a job whose requests are all refused leaves an earlier file as it was.
            if self.resumable:
                self._marker.begin(self._digest)
            else:
                self._marker.remove()
            self._begun = True
        self._sink.write(json.dumps(record))

    def finish(self, *, retry: bool) -> None:
        if not self._begun:
            return
        is_table = self._lines != self._path
        if is_table:
            write_sheet(self._path, self.earlier_records)
        if retry and self.resumable:
            say("the same command tries the lines on which the model failed again")
            return
        self._marker.remove()
        if is_table:
            self._lines.unlink()

    def close(self) -> None:
        self._sink.close()
