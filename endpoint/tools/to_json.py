"""Turning the arguments of a call into JSON text while the model writes them."""

import json
import re
from collections.abc import Callable
from typing import Any, Protocol

from endpoint.tools.notations import PYTHON_CONSTANTS, Bracketed, Tagged

SPACES = " \t\r\n"
_PUNCTUATION = {"(": "{", ")": "}", "{": "{", "}": "}", "[": "[", "]": "]", ",": ", "}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|[^u])", re.DOTALL)


class Malformed(Exception):
    """The text is not arguments in this notation."""


class ArgumentReader(Protocol):
    done: bool

    def read(self, text: str) -> tuple[int, str]:
        """How much of `text` it has used, and the JSON that this adds. It is given the rest again."""


class ArgumentTypes(Protocol):
    """What a tool's schema says of its arguments, for notations that write `5` and `"5"` alike."""

    def only_text(self, name: str) -> bool: ...

    def allows(self, name: str, value: Any) -> bool: ...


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
    """One JSON object, or with `argument` one JSON string that is the value of that argument."""

    def __init__(self, argument: str = "") -> None:
        self.done = False
        self._argument = argument
        self._started = False
        self._depth = 0
        self._in_string = False
        self._escaping = False

    def read(self, text: str) -> tuple[int, str]:
        before = ""
        if not self._started:
            if blank := _blank_length(text):
                return blank, ""
            if text[0] != ('"' if self._argument else "{"):
                raise Malformed
            self._started = True
            before = f"{{{json.dumps(self._argument)}: " if self._argument else ""
        for place, character in enumerate(text):
            self._follow(character)
            if self._depth <= 0 and not self._in_string:
                self.done = True
                after = "}" if self._argument else ""
                return place + 1, before + text[: place + 1] + after
        return len(text), before + text

    def _follow(self, character: str) -> None:
        if self._escaping:
            self._escaping = False
        elif self._in_string:
            self._escaping = character == "\\"
            self._in_string = character != '"'
        else:
            self._in_string = character == '"'
            self._depth += (character in "{[") - (character in "}]")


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
    def __init__(self, notation: Tagged, types: ArgumentTypes) -> None:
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
            raise Malformed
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
            if _ends_in_json_string(value) and not self._types.allows(self._key, value):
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


def _ends_in_json_string(text: str) -> bool:
    return _ESCAPE.sub("", text).count('"') % 2 == 1


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


class BracketedReader:
    def __init__(self, notation: Bracketed) -> None:
        self.done = False
        self._notation = notation
        self._quotes = (notation.quote,) if notation.quote else ('"', "'")
        # The brackets that are open, and the quote if a string is.
        self._brackets: list[str] = []
        self._quote = ""
        self._wants_key = False

    def read(self, text: str) -> tuple[int, str]:
        if self._quote:
            return self._read_string(text)
        if blank := _blank_length(text):
            return blank, ""
        if not self._brackets and text[0] != self._notation.brackets[0]:
            raise Malformed
        if text[0] in _PUNCTUATION:
            return 1, self._punctuate(text[0])
        for quote in self._quotes:
            if text.startswith(quote):
                self._quote = quote
                self._wants_key = False
                return len(quote), '"'
            if quote.startswith(text):
                return 0, ""
        if text[0] == ":":
            return 1, ": "
        return self._read_key(text) if self._wants_key else self._read_word(text)

    def _punctuate(self, character: str) -> str:
        if character in "({[":
            self._brackets.append(character)
        elif character != ",":
            self._brackets.pop()
        self.done = not self._brackets
        self._wants_key = character in "({," and self._brackets[-1] != "["
        return _PUNCTUATION[character]

    def _read_key(self, text: str) -> tuple[int, str]:
        key, found, _ = text.partition(self._notation.assign)
        if not found:
            return 0, ""
        self._wants_key = False
        return len(key) + len(found), f'"{_in_string(key.rstrip(SPACES))}": '

    def _read_word(self, text: str) -> tuple[int, str]:
        """A number, a boolean or null."""
        end = re.search(r"[ \t\r\n,)\]}]", text)
        if end is None:
            return 0, ""
        word = text[: end.start()]
        return len(word), PYTHON_CONSTANTS.get(word, word)

    def _read_string(self, text: str) -> tuple[int, str]:
        escapes = not self._notation.quote
        if escapes and text[0] == "\\":
            escape = _ESCAPE.match(text)
            if escape is None:
                return 0, ""
            return escape.end(), "'" if escape[1] == "'" else escape[0]
        if text.startswith(self._quote):
            length = len(self._quote)
            self._quote = ""
            return length, '"'
        plain = text.partition("\\")[0] if escapes else text
        plain, found, _ = plain.partition(self._quote)
        length = len(plain) if found else _safe_length(plain, self._quote)
        return length, _in_string(plain[:length])
