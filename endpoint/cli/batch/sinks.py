"""Where output lines go. A reader or a later run finds whole lines only."""

import io
import json
import os
import select
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from endpoint.errors import RequestError

# A pipe that is ready takes this much without blocking.
_PIPE_ROOM = getattr(select, "PIPE_BUF", 4096)


def unwritable(name: object, error: OSError) -> RequestError:
    return RequestError(str(name), f"cannot be written: {error.strerror or error}")


def beside(path: Path, ending: str) -> Path:
    """A hidden file that belongs to `path`, by whichever link that is reached."""
    real = Path(os.path.realpath(path))
    return real.with_name(f".{real.name}.{ending}")


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Refuses a second run on this file. The system lifts the lock of a run that was killed."""
    lock_file = beside(path, "lock")
    if not lock_file.parent.is_dir():
        raise RequestError(str(path), "cannot be written: its folder does not exist")
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise RequestError(str(path), "is in use by another run; wait for it, or name another file") from None
    except OSError as error:
        raise unwritable(path, error) from None
    try:
        yield
    finally:
        with suppress(OSError):
            lock_file.unlink()
        lock.release()


def require_stdout() -> None:
    if sys.stdout is None:
        raise RequestError("stdout", "is closed, so the results would be lost; open it, or name a file")


class StreamSink:
    """Stdout, a pipe or a device. It waits for a slow reader, but not once the job is told to stop."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._file: io.FileIO | None = None

    def write(self, text: str, stop: threading.Event) -> None:
        try:
            with tqdm.external_write_mode(nolock=True):
                self._send(text + "\n", stop)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise unwritable(self._path or "stdout", error) from None

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _send(self, text: str, stop: threading.Event) -> None:
        if self._path:
            self._file = self._file or io.FileIO(self._path, "w")
        try:
            descriptor = (self._file or sys.stdout).fileno()
        except io.UnsupportedOperation:
            sys.stdout.write(text)
            return
        # Past Python's buffer, which would block again when it is flushed at exit.
        data = memoryview(text.encode())
        while data:
            if os.name != "posix" or select.select([], [descriptor], [], 1)[1]:
                data = data[os.write(descriptor, data[:_PIPE_ROOM]) :]
            elif stop.is_set():
                raise KeyboardInterrupt


class FileSink:
    """A JSON Lines file, which is opened for the first line."""

    def __init__(self, path: Path, *, append: bool) -> None:
        self._path = path
        self._append = append
        self._file: io.FileIO | None = None
        self._size = 0

    def write(self, text: str) -> None:
        try:
            self._file = self._file or self._open()
            data = memoryview(text.encode() + b"\n")
            while data:
                data = data[self._file.write(data) :]
            self._size = self._file.tell()
        except OSError as error:
            if self._file:
                with suppress(OSError):
                    self._file.truncate(self._size)
            raise unwritable(self._path, error) from None

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _open(self) -> io.FileIO:
        if self._append and self._path.exists():
            _mend_last_line(self._path)
        file = io.FileIO(self._path, "a" if self._append else "w")
        self._size = file.tell()
        return file


def _mend_last_line(path: Path) -> None:
    """Drops half a record that a killed run left, and ends any other unended line."""
    with path.open("rb+") as file:
        last = b"\n"
        for line in file:
            last = line
        if last.endswith(b"\n"):
            return
        if last.startswith(b"{") and parse_record(last) is None:
            file.truncate(file.tell() - len(last))
        else:
            file.write(b"\n")


def parse_record(line: bytes) -> dict[str, object] | None:
    with suppress(ValueError):
        record = json.loads(line)
        if isinstance(record, dict):
            return record
    return None
