"""Where output lines go. A reader or a later run finds whole lines only."""

import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from filelock import FileLock, Timeout

from endpoint.errors import RequestError


@contextmanager
def writing(name: object) -> Iterator[None]:
    """Names the file in a failure. A reader that has gone, as with `| head`, is none."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RequestError(str(name), f"cannot be written: {error.strerror or error}") from None


def beside(path: Path, ending: str) -> Path:
    """A hidden file that belongs to `path`, by whichever link that is reached."""
    real = Path(os.path.realpath(path))
    return real.with_name(f".{real.name}.{ending}")


@contextmanager
def replacing(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    """Replaces the file in one step, so that a failure leaves the old one whole."""
    draft = beside(path, "draft")
    try:
        with writing(path):
            with draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
                yield file
            draft.replace(path.resolve())
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Refuses a second run on this file. The system lifts the lock of a run that was killed."""
    lock_file = beside(path, "lock")
    if not lock_file.parent.is_dir():
        raise RequestError(str(path), "cannot be written: its folder does not exist")
    lock = FileLock(lock_file)
    with writing(path):
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise RequestError(str(path), "is in use by another run; wait, or name another file") from None
    try:
        yield
    finally:
        with suppress(OSError):
            lock_file.unlink()
        lock.release()


def refuse_to_erase(path: Path, holder: Path | None = None) -> None:
    """`holder` is where the contents of `path` are, if not there."""
    holder = holder or path
    with writing(path):
        if holder.is_file() and holder.stat().st_size:
            reason = "holds other results; name another file, or pass --overwrite to replace them"
            raise RequestError(str(path), reason)


def require_stdout() -> None:
    if sys.stdout is None:
        raise RequestError("stdout", "is closed, so the results would be lost; open it, or name a file")


class FileSink:
    """Appends to a JSON Lines file, which is opened for the first line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: io.FileIO | None = None

    def write(self, text: str) -> None:
        with writing(self._path):
            if self._file is None:
                self._file = io.FileIO(self._path, "a")
                _mend_last_line(self._path)
            data = memoryview(text.encode() + b"\n")
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError:
                _mend_last_line(self._path)
                raise

    def close(self) -> None:
        if self._file:
            self._file.close()


def _mend_last_line(path: Path) -> None:
    """Drops half a record that a full disk or a killed run left, and ends any other unended line."""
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
