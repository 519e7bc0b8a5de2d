"""Turning the arguments of a call into JSON text while the model writes them."""

import json
import re
from collections.abc import Callable
from typing import Protocol

from endpoint.json_text import PYTHON_CONSTANTS, START, Lexeme, Step, advance, scan
from endpoint.tools.notations import Tagged
from endpoint.tools.writer_variants import TaggedWriter

SPACES = " \t\r\n"


class ArgumentReader(Protocol):
    # Also after text that is no arguments. What has been read is then no JSON, and the call is given back.
    done: bool

    def read(self, text: str) -> tuple[int, str]:
        """How much of `text` it has used, and the JSON that this adds. It is given the rest again."""


def _in_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _blank_length(text: str) -> int:
    return len(text) - len(text.lstrip(SPACES))


def _safe_length(text: str, *endings: str) -> int:
    """The length of `text` without a last part that more text could make one of `endings`."""
    longest = max(map(len, endings))
    for place in range(max(0, len(text) - longest), len(text)):
        if any(ending.startswith(text[place:]) for ending in endings):
            return place
    return len(text)


class JsonReader:
    """One JSON object, as it is written."""

    def __init__(self, opening: str = "{") -> None:
        self.done = False
        self._opening = opening
        self._cursor = START

    def read(self, text: str) -> tuple[int, str]:
        if self._cursor is START and (blank := _blank_length(text)):
            return blank, ""
        if self._cursor is START and text[0] != self._opening:
            self.done = True
            return 0, ""
        data = text.encode()
        used = 0
        written = ""
        for step in scan(data, self._cursor):
            written += self._as_json(step, data[used : step.end])
            used, self._cursor = step.end, step.cursor
            self.done = not step.cursor.brackets or step.lexeme is Lexeme.ERROR
            if self.done:
                break
        return len(data[:used].decode()), written

    def _as_json(self, step: Step, data: bytes) -> str:
        return data.decode()


class BracketedReader(JsonReader):
    """A dialect of JSON. `quote` is the marker of its raw strings, if it has those."""

    def __init__(self, opening: str, quote: str) -> None:
        super().__init__(opening)
        self._quote = quote
        # How much of the open string's JSON has been passed on.
        self._sent = 0

    def _as_json(self, step: Step, data: bytes) -> str:
        match step.lexeme:
            case Lexeme.OPENING | Lexeme.CLOSING | Lexeme.COMMA:
                return {b"(": "{", b")": "}", b",": ", "}.get(data) or data.decode()
            case Lexeme.KEY:
                return f'"{_in_string(step.text.decode())}": '
            case Lexeme.WORD:
                return PYTHON_CONSTANTS.get(step.text.decode(), step.text.decode())
            case Lexeme.STRING:
                sent, self._sent = self._sent, 0
                return (self._string_so_far(step.text) + '"')[sent:]
        if not step.cursor.in_string or step.cursor.wants_key:
            return ""
        spelled = self._string_so_far(step.cursor.text)
        sent, self._sent = self._sent, len(spelled)
        return spelled[sent:]

    def _string_so_far(self, data: bytes) -> str:
        text = data.decode()[len(self._quote) :]
        return '"' + _in_string(text[: _safe_length(text, self._quote)])


class CodeReader:
    """Everything up to the end of the reply, as the value of `argument`."""

    ending = '"}'

    def __init__(self, argument: str) -> None:
        self.done = False
        self._opening = f'{{{json.dumps(argument)}: "'

    def read(self, text: str) -> tuple[int, str]:
        if self._opening and (blank := _blank_length(text)):
            return blank, ""
        opening = self._opening
        self._opening = ""
        return len(text), opening + _in_string(text)


class TaggedReader:
    def __init__(self, notation: Tagged, types: TaggedWriter) -> None:
        self.done = False
        self._notation = notation
        self._types = types
        self._key = ""
        self._separator = "{"
        self._step: Callable[[str], tuple[int, str]] = self._read_key

    def read(self, text: str) -> tuple[int, str]:
        return self._step(text)

    def _read_key(self, text: str) -> tuple[int, str]:
        opening = self._notation.key_open
        if blank := _blank_length(text):
            return blank, ""
        if not opening.startswith(text[: len(opening)]):
            self.done = True
            return 0, "{}" if self._separator == "{" else "}"
        end = text.find(self._notation.key_close, len(opening))
        if end < 0:
            return 0, ""
        self._key = text[len(opening) : end]
        written = f'{self._separator}"{_in_string(self._key)}": '
        self._separator = ", "
        self._step = self._open_value
        return end + len(self._notation.key_close), written

    def _open_value(self, text: str) -> tuple[int, str]:
        opening = self._notation.value_open
        if opening and (blank := _blank_length(text)):
            return blank, ""
        if not opening.startswith(text[: len(opening)]):
            self.done = True
            return 0, ""
        # One more character shows whether there is padding.
        if len(text) <= len(opening):
            return 0, ""
        if text.startswith(opening + self._notation.padding):
            opening += self._notation.padding
        if self._types.only_text(self._key):
            self._step = self._read_text
            return len(opening), '"'
        self._step = self._read_value
        if opening:
            return len(opening), ""
        return self._read_value(text)

    def _read_text(self, text: str) -> tuple[int, str]:
        """A value that can only be a string is passed on as it comes."""
        closing = self._notation.value_close
        value, found, _ = text.partition(closing)
        if not found:
            length = _safe_length(text, closing, self._notation.padding + closing)
            return length, _in_string(text[:length])
        self._step = self._read_key
        return len(value) + len(closing), _in_string(value.removesuffix(self._notation.padding)) + '"'

    def _read_value(self, text: str) -> tuple[int, str]:
        """A closing tag ends the value unless it stands inside a string of a JSON array or object."""
        for closing in re.finditer(re.escape(self._notation.value_close), text):
            value = text[: closing.start()].removesuffix(self._notation.padding)
            if advance(value.encode()).quote == b'"' and not self._types.allows(self._key, value):
                continue
            self._step = self._read_key
            return closing.end(), self._as_json(value)
        return 0, ""

    def _as_json(self, text: str) -> str:
        """Text that spells another value that the schema allows is that value. Anything else is a string."""
        spelled = text.strip(SPACES)
        spelled = PYTHON_CONSTANTS.get(spelled, spelled)
        try:
            value = json.loads(spelled, parse_constant=_refuse_constant)
        except (ValueError, RecursionError):
            return f'"{_in_string(text)}"'
        if isinstance(value, str) or not self._types.allows(self._key, value):
            return f'"{_in_string(text)}"'
        return spelled


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")
