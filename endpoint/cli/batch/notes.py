"""Errors and warnings about the lines of a job, on stderr."""

import sys
from collections import defaultdict

from tqdm import tqdm

_ERRORS_SHOWN = 20
_WARNINGS_SHOWN = 3


class Notes:
    """A message that many lines share is printed for the first few, and `close` counts the others."""

    def __init__(self) -> None:
        self.failed = False
        self._lines: dict[str, set[int | None]] = defaultdict(set)
        self._hidden: dict[str, int] = defaultdict(int)

    def fail(self, line: int | None, message: str) -> None:
        self.failed = True
        self._note(line, message, _ERRORS_SHOWN)

    def warn(self, line: int | None, message: str) -> None:
        self._note(line, f"warning: {message}", _WARNINGS_SHOWN)

    def close(self) -> None:
        for message, count in self._hidden.items():
            say(f"{count} more {'line' if count == 1 else 'lines'}: {message}")
        self._hidden.clear()

    def _note(self, line: int | None, message: str, most: int) -> None:
        lines = self._lines[message]
        if line in lines:
            return
        lines.add(line)
        if len(lines) > most:
            self._hidden[message] += 1
        else:
            say(f"line {line}: {message}" if line else message)


def say(message: str) -> None:
    """Prints above the progress bar."""
    # With stderr closed, tqdm would print among the results.
    if sys.stderr is not None:
        tqdm.write(message, sys.stderr)
