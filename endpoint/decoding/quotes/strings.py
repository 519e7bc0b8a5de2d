"""The bytes around a string, whether it is JSON's, Python's, or a raw one between two markers."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

# In every notation, what opens or closes a string ends with one of these.
DELIMITER = re.compile(rb"""["'>]""")
_OPENER = re.compile(rb"""(["']|(<[^<>]*)?>)\Z""")
_CLOSER = re.compile(rb"""(["']|\n?<[^<>]*>)\Z""")
_COMMA = re.compile(rb"(,\s*)?\Z")


@dataclass(frozen=True)
class Written:
    """A string as the model wrote it."""

    opener: bytes
    content: bytes
    # Empty if the string is not finished.
    closer: bytes

    @staticmethod
    def at(text: bytes, start: int, end: int | None) -> "Written":
        """The one whose content begins at `start`. `end` is past its closer, if it has one."""
        stop = len(text) if end is None else start + _before(_CLOSER, text[start:end])
        return Written(text[before_opener(text[:start]) : start], text[start:stop], text[stop:end])

    @property
    def is_raw(self) -> bool:
        return self.opener.endswith(b">")

    @property
    def value(self) -> str:
        value = self.content.decode(errors="ignore")
        if not self.is_raw:
            # It may be cut inside an escape, or be Python's. The search overlooks a few backslashes.
            with suppress(ValueError):
                value = json.loads('"' + value.replace("\\'", "'") + '"', strict=False)
        return value.strip()

    def holding(self, value: str) -> bytes:
        """The same string with another value."""
        if self.is_raw:
            return self.opener + b"\n" * self.content.startswith(b"\n") + value.encode() + self.closer
        spelled = json.dumps(value, ensure_ascii=False).encode()
        return spelled if self.closer else spelled[:-1]

    def nulls(self) -> list[bytes]:
        """The ways to write null in its place. Between tags, that is as a string would be."""
        return [b"null", self.holding("null")] if self.is_raw else [b"null"]


def before_opener(text: bytes) -> int:
    return _before(_OPENER, text)


def before_comma(text: bytes) -> int:
    return _before(_COMMA, text)


def _before(ending: re.Pattern[bytes], text: bytes) -> int:
    """The length of `text` without the ending, if it has it."""
    found = ending.search(text)
    return found.start() if found else len(text)
