"""Reading JSON as it grows, from any cut of its bytes.

It also reads the dialects of tool calls: keys without quotes, keyword arguments in parentheses, Python's
strings and constants, and raw strings between two copies of a marker in angle brackets. It follows text
that a grammar holds, so it is no validator.
"""

import json
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

BLANKS = frozenset(b" \t\r\n")
WORD_BYTES = frozenset(b"-0123456789.eE+truefalsnTFNo")
# Jinja prints these in Python's way, so models are trained on both spellings.
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
QUOTES = (b'"', b"'")
# The last byte of a raw string.
RAW_END = b">"

_BLANK_RUN = re.compile(b"[%s]*" % bytes(BLANKS))
_WORD_RUN = re.compile(b"[%s]*" % re.escape(bytes(WORD_BYTES)))
# For each last byte of a string or key, the text that holds neither that nor an escape.
_PLAIN_RUNS = {
    b'"': re.compile(rb'[^"\\\x00-\x1f]*'),
    b"'": re.compile(rb"[^'\\]*"),
    b":": re.compile(rb"[^:\x00-\x1f]*"),
    b"=": re.compile(rb"[^=\x00-\x1f]*"),
    RAW_END: re.compile(rb"[^>]*"),
}
_WHOLE_ESCAPE = re.compile(rb"\\[^u]|\\u(?![dD][89abAB])....|\\u....\\u....", re.DOTALL)
_HEX = "[0-9a-fA-F]"
_ESCAPE = re.compile(
    rf"\\[^u]|\\u(?![dD][89a-fA-F]){_HEX}{{4}}|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
)
_UP_TO_OPEN_ESCAPE = re.compile(rf"(?:[^\\]|{_ESCAPE.pattern})*+")


class Phase(Enum):
    BEFORE_KEY = auto()
    BEFORE_COLON = auto()
    BEFORE_VALUE = auto()
    AFTER_VALUE = auto()
    # In a key too.
    IN_STRING = auto()
    # In a number, true, false or null.
    IN_WORD = auto()


class Cursor(NamedTuple):
    """A place in a text. The default is its start."""

    phase: Phase = Phase.BEFORE_VALUE
    # The brackets that are open, and for each the array's index, the object's key, or None until it has one.
    brackets: bytes = b""
    path: tuple[int | bytes | None, ...] = ()
    # The word so far, or the string so far with its escapes decoded. A raw string keeps its markers.
    text: bytes = b""
    # The byte that will end the string.
    quote: bytes = b""
    # An escape that is not complete yet.
    escape: bytes = b""

    @property
    def in_string(self) -> bool:
        return self.phase is Phase.IN_STRING

    @property
    def in_scalar(self) -> bool:
        return self.phase in (Phase.IN_STRING, Phase.IN_WORD)

    @property
    def wants_key(self) -> bool:
        """Whether a string here is a key."""
        return self.path[-1:] == (None,)

    @property
    def pointer(self) -> str:
        """The JSON Pointer of the value here, or of the object whose key is due."""
        names = (step.decode() if isinstance(step, bytes) else step for step in self.path if step is not None)
        return "".join("/" + str(name).replace("~", "~0").replace("/", "~1") for name in names)


class Lexeme(Enum):
    OPENING = auto()
    CLOSING = auto()
    COMMA = auto()
    # These three come once their text is whole. A word is known to be so only at the byte after it.
    KEY = auto()
    STRING = auto()
    WORD = auto()
    # Blanks, a colon, or the start of one of those three.
    PART = auto()
    # A byte that cannot stand here. It is not taken.
    ERROR = auto()


class Step(NamedTuple):
    lexeme: Lexeme
    # The offset and the cursor after it.
    end: int
    cursor: Cursor
    # Of a key, string or word that is whole.
    text: bytes = b""


class Scalar(NamedTuple):
    pointer: str
    # Offsets in bytes.
    start: int
    end: int


START = Cursor()


class Unescaper:
    """Rewrites JSON as it grows, with characters outside ASCII in place of their escapes."""

    def __init__(self, is_on: bool = True) -> None:
        self._is_on = is_on
        self._held = ""

    def add(self, text: str, is_last: bool = False) -> str:
        """Part of an escape waits for the rest."""
        if not self._is_on:
            return text
        text = self._held + text
        whole = _UP_TO_OPEN_ESCAPE.match(text)
        assert whole is not None
        self._held = "" if is_last else text[whole.end() :]
        return _ESCAPE.sub(_character, whole[0]) + (text[whole.end() :] if is_last else "")


def _character(escape: re.Match[str]) -> str:
    character = json.loads(f'"{escape[0]}"') if escape[0][1] == "u" else ""
    return escape[0] if character.isascii() else character


def scan(data: bytes, cursor: Cursor = START) -> Iterator[Step]:
    """The steps up to the end of `data`, or up to and including an error."""
    at = 0
    while at < len(data):
        step = next_step(data, at, cursor)
        yield step
        if step.lexeme is Lexeme.ERROR:
            return
        at, cursor = step.end, step.cursor


def advance(data: bytes, cursor: Cursor = START) -> Cursor:
    """The cursor after `data`, or before its first error."""
    for step in scan(data, cursor):
        cursor = step.cursor
    return cursor


def scalars_of(text: bytes) -> Iterator[Scalar]:
    """The strings, numbers, booleans and nulls of a JSON text or of its beginning, but not its keys."""
    start, cursor = 0, START
    for lexeme, end, cursor, _ in scan(text):
        if lexeme in (Lexeme.STRING, Lexeme.WORD):
            yield Scalar(cursor.pointer, start, end)
        if not cursor.in_scalar:
            start = end
    if cursor.in_scalar and not cursor.wants_key:
        yield Scalar(cursor.pointer, start, len(text))


def next_step(data: bytes, at: int, cursor: Cursor) -> Step:
    """Reads on from `data[at]`."""
    phase, brackets, path, text, _, _ = cursor
    if phase is Phase.IN_STRING:
        return _step_in_string(data, at, cursor)
    letter = data[at : at + 1]
    if phase in (Phase.BEFORE_VALUE, Phase.IN_WORD) and (run := _run(_WORD_RUN, data, at)):
        return Step(Lexeme.PART, at + len(run), Cursor(Phase.IN_WORD, brackets, path, text + run))
    if phase is Phase.IN_WORD:
        return Step(Lexeme.WORD, at, Cursor(Phase.AFTER_VALUE, brackets, path), text)
    if data[at] in BLANKS:
        return Step(Lexeme.PART, at + len(_run(_BLANK_RUN, data, at)), cursor)
    if brackets[-1:] + letter in (b"[]", b"{}", b"()"):
        return Step(Lexeme.CLOSING, at + 1, Cursor(Phase.AFTER_VALUE, brackets[:-1], path[:-1]))
    match phase, letter:
        case Phase.BEFORE_KEY | Phase.BEFORE_VALUE, b'"' | b"'":
            return Step(Lexeme.PART, at + 1, Cursor(Phase.IN_STRING, brackets, path, quote=letter))
        case Phase.BEFORE_KEY, _:
            assign = b"=" if brackets.endswith(b"(") else b":"
            return _step_in_string(data, at, Cursor(Phase.IN_STRING, brackets, path, quote=assign))
        case Phase.BEFORE_COLON, b":":
            return Step(Lexeme.PART, at + 1, Cursor(Phase.BEFORE_VALUE, brackets, path))
        case Phase.BEFORE_VALUE, b"<":
            return Step(Lexeme.PART, at + 1, Cursor(Phase.IN_STRING, brackets, path, letter, RAW_END))
        case Phase.BEFORE_VALUE, b"[":
            return Step(Lexeme.OPENING, at + 1, Cursor(Phase.BEFORE_VALUE, brackets + letter, (*path, 0)))
        case Phase.BEFORE_VALUE, b"{" | b"(" if letter == b"{" or not brackets:
            return Step(Lexeme.OPENING, at + 1, Cursor(Phase.BEFORE_KEY, brackets + letter, (*path, None)))
        case Phase.AFTER_VALUE, b"," if path and isinstance(path[-1], int):
            return Step(
                Lexeme.COMMA, at + 1, Cursor(Phase.BEFORE_VALUE, brackets, (*path[:-1], path[-1] + 1))
            )
        case Phase.AFTER_VALUE, b"," if path:
            return Step(Lexeme.COMMA, at + 1, Cursor(Phase.BEFORE_KEY, brackets, (*path[:-1], None)))
    return Step(Lexeme.ERROR, at, cursor)


def _step_in_string(data: bytes, at: int, cursor: Cursor) -> Step:
    phase, brackets, path, text, quote, escape = cursor
    letter = data[at : at + 1]
    if escape or (letter == b"\\" and quote in QUOTES):
        return _step_in_escape(escape + letter, at, cursor)
    if run := _run(_PLAIN_RUNS[quote], data, at):
        return Step(Lexeme.PART, at + len(run), Cursor(phase, brackets, path, text + run, quote))
    if letter != quote:
        return Step(Lexeme.ERROR, at, cursor)
    if cursor.wants_key:
        phase = Phase.BEFORE_COLON if quote in QUOTES else Phase.BEFORE_VALUE
        return Step(Lexeme.KEY, at + 1, Cursor(phase, brackets, (*path[:-1], text)), text)
    if quote == RAW_END:
        text += letter
        opening, _, rest = text.partition(RAW_END)
        if not rest.endswith(opening + RAW_END):
            return Step(Lexeme.PART, at + 1, cursor._replace(text=text))
    return Step(Lexeme.STRING, at + 1, Cursor(Phase.AFTER_VALUE, brackets, path), text)


def _step_in_escape(escape: bytes, at: int, cursor: Cursor) -> Step:
    if escape.isascii() and not _WHOLE_ESCAPE.fullmatch(escape):
        return Step(Lexeme.PART, at + 1, cursor._replace(escape=escape))
    try:
        character = b"'" if escape == b"\\'" else json.loads(b'"%s"' % escape).encode()
    except ValueError:
        return Step(Lexeme.ERROR, at, cursor)
    return Step(Lexeme.PART, at + 1, cursor._replace(text=cursor.text + character, escape=b""))


def _run(pattern: re.Pattern[bytes], data: bytes, at: int) -> bytes:
    found = pattern.match(data, at)
    return found[0] if found else b""
