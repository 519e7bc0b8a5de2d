"""Errors and warnings about the lines of a job, on stderr."""

import re
import sys
from collections import defaultdict

from tqdm import tqdm

_ERRORS_SHOWN = 20
_WARNINGS_SHOWN = 3


class Notes:
    """A kind of message that many lines have is printed for the first few, and `close` counts the others."""

    def __init__(self) -> None:
        self.failed = False
        self._seen: set[str] = set()
        self._shown: dict[str, int] = defaultdict(int)
        self._hidden: dict[str, list[str]] = defaultdict(list)

    def fail(self, line: int | None, message: str) -> None:
        self.failed = True
        self._note(line, message, message, _ERRORS_SHOWN)

    def warn(self, line: int | None, message: str) -> None:
        # Warnings are of one kind if they agree up to the first text that they quote.
        kind = re.split(" [\"']", message)[0]
        self._note(line, f"warning: {message}", kind, _WARNINGS_SHOWN)

    def close(self) -> None:
        for first, *others in self._hidden.values():
            say(f"{first} (and {len(others)} more like it)" if others else first)
        self._hidden.clear()

    def _note(self, line: int | None, message: str, kind: str, most: int) -> None:
        text = f"line {line}: {message}" if line else message
        if text in self._seen:
            return
        self._seen.add(text)
        if self._shown[kind] < most:
            self._shown[kind] += 1
            say(text)
        else:
            self._hidden[kind].append(text)


def say(message: str) -> None:
    """Prints above the progress bar."""
    # With stderr closed, tqdm would print among the results.
    if sys.stderr is not None:
        tqdm.write(message, sys.stderr)
