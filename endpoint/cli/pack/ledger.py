"""Writes into a folder, and remembers which files it wrote so that it never takes a user's for its own."""

import glob
import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

import endpoint

LEDGER_FILE = ".endpoint-pack.json"


def _digest(data: bytes) -> str:
    # Git may change line endings on the way to the Hub and back.
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digests: dict[str, str] = {}
        # Without a readable ledger every file counts as the user's.
        with suppress(OSError, ValueError, KeyError, TypeError):
            self._digests = dict(json.loads((folder / LEDGER_FILE).read_bytes())["files"])

    def is_users(self, name: str, wanted: bytes | None = None) -> bool:
        """Whether something is there that is neither `wanted` nor what an earlier pack left."""
        file = self._folder / name
        if not file.is_file():
            return os.path.lexists(file)
        ours = (self._digests.get(name), None if wanted is None else _digest(wanted))
        return _digest(file.read_bytes()) not in ours

    def conflicts(self, files: Mapping[str, bytes]) -> list[str]:
        """What stands where `files` go: the user's files, and links or files in place of folders."""
        folders = {parent.as_posix() for name in files for parent in Path(name).parents[:-1]}
        blocked = sorted(name for name in folders if _blocks_folder(self._folder / name))
        reachable = [name for name in files if not name.startswith(tuple(f"{each}/" for each in blocked))]
        return blocked + [name for name in reachable if self.is_users(name, files[name])]

    def set_aside(self, name: str) -> str:
        """Renames a user's file, and returns its new name."""
        names = (f"{name}.{number}.orig" if number else f"{name}.orig" for number in count())
        backup = next(each for each in names if not os.path.lexists(self._folder / each))
        (self._folder / name).rename(self._folder / backup)
        return backup

    def stale(self, files: Mapping[str, bytes]) -> list[str]:
        """The modules that an earlier release wrote and this one no longer has."""
        package = (self._folder / "endpoint").resolve()
        gone = sorted(self._digests.keys() - files.keys())
        return [name for name in gone if (self._folder / name).parent.resolve().is_relative_to(package)]

    def write(self, files: Mapping[str, bytes]) -> None:
        """Also removes the stale modules that were not edited."""
        try:
            for name in self.stale(files):
                if not self.is_users(name):
                    _remove_module(self._folder / name)
                    del self._digests[name]
            for name, data in files.items():
                _replace(self._folder / name, data)
                self._digests[name] = _digest(data)
        finally:
            record = {"version": endpoint.__version__, "files": dict(sorted(self._digests.items()))}
            _replace(self._folder / LEDGER_FILE, json.dumps(record, indent=1).encode() + b"\n")


def _blocks_folder(path: Path) -> bool:
    return path.is_symlink() or (path.exists() and not path.is_dir())


def _remove_module(file: Path) -> None:
    """Its folder goes with the last module, since Python would import even an empty one."""
    file.unlink(missing_ok=True)
    for compiled in file.parent.glob(f"__pycache__/{glob.escape(file.stem)}.*.pyc"):
        compiled.unlink()
    # Only an empty folder can be removed, and the ledger keeps the repository from being one.
    with suppress(OSError):
        (file.parent / "__pycache__").rmdir()
    with suppress(OSError):
        os.removedirs(file.parent)


def _replace(file: Path, data: bytes) -> None:
    """By renaming, since a file from the Hub's cache is a link to a blob that others share."""
    if file.is_file() and file.read_bytes() == data:
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{os.getpid()}.tmp")
    draft.write_bytes(data)
    draft.replace(file)
