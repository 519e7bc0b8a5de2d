"""Reading JSON a little ahead of a grammar's engine.

The grammar knows which arrays are sets and which keys are unnamed, also where JSON is only a part of its
text. It tells through marks: tokens of our own that it allows at those places, and that no model writes.
"""

import json
import re
from typing import Any

from llguidance import LLMatcher

from endpoint.grammar.repeats.place import (
    BACKSLASH,
    BARE_KEY_END,
    BLANKS,
    QUOTES,
    RAW_QUOTE,
    WORD_BYTES,
    Container,
    Phase,
    Place,
    longer_word,
    word_rivals,
    word_value,
)
from endpoint.grammar.token_table import Mark, TokenTable

OUTSIDE = Place()

_OPENING = re.compile(rb"[\[{]")
_ENDS_PLAIN_TEXT = re.compile(rb'["\\\x00-\x1f]')
_WHOLE_ESCAPE = re.compile(rb"\\[^u]|\\u(?![dD][89abAB])....|\\u....\\u....", re.DOTALL)


class Preview:
    """A place, and the tokens that would take the engine there from where it stands."""

    __slots__ = ("_engine", "_table", "place", "tokens")

    def __init__(self, engine: LLMatcher, table: TokenTable, place: Place) -> None:
        self._engine = engine
        self._table = table
        self.place = place
        self.tokens: list[int] = []

    def after(self, data: bytes) -> "Preview | None":
        """None if `data` completes a repeat. Whether the grammar allows `data` is not checked."""
        ahead = Preview(self._engine, self._table, self.place)
        ahead.tokens = list(self.tokens)
        return ahead if ahead._read(data) else None

    def allows(self, *tokens: int) -> bool:
        """Whether the grammar allows the way here, and then these tokens."""
        return self._engine.validate_tokens([*self.tokens, *tokens]) == len(self.tokens) + len(tokens)

    def _has(self, mark: Mark) -> bool:
        return self.allows(self._table.marks[mark])

    def _read(self, data: bytes) -> bool:
        at = 0
        while at < len(data):
            # Most text is in runs that change nothing but the string so far, and those are taken whole.
            run = b""
            if self.place.phase is Phase.OUTSIDE:
                run = _run_before(_OPENING, data, at)
            elif self.place.quote == b'"' and not self.place.escape:
                run = _run_before(_ENDS_PLAIN_TEXT, data, at)
                self._extend_string(run)
            self.tokens += self._table.byte_tokens(run)
            at += len(run)
            if at < len(data) and not self._read_byte(data[at]):
                return False
            at += 1
        return True

    def _read_byte(self, byte: int) -> bool:
        # A word is known to have ended only at the byte after it.
        ends_word = self.place.phase is Phase.IN_WORD and byte not in WORD_BYTES
        if ends_word and not self._end_value(self.place.container, word_value(self.place.text)):
            return False
        self.tokens.append(self._table.vocabulary.size + byte)
        phase = self.place.phase
        if phase is Phase.IN_STRING:
            return self._read_in_string(byte)
        if byte in BLANKS:
            return True
        if byte in b"[{":
            self._open(is_object=byte == ord("{"))
        elif phase is not Phase.OUTSIDE:
            return self._read_punctuation(byte) if byte in b",:]}" else self._read_scalar(byte)
        return True

    def _read_punctuation(self, byte: int) -> bool:
        container = self.place.container
        if byte in b"]}":
            if container.parent is None:
                self.place = OUTSIDE
                return True
            return self._end_value(
                container.parent, container.members if byte == ord("}") else container.items
            )
        if byte == ord(",") and container.is_object:
            self.place = Place(Phase.BEFORE_KEY, container, container.key_rivals())
        else:
            self.place = Place(Phase.BEFORE_VALUE, container, container.value_rivals())
        return True

    def _read_scalar(self, byte: int) -> bool:
        phase, container, rivals, text, *_ = self.place
        letter = bytes([byte])
        if letter in QUOTES and phase in (Phase.BEFORE_KEY, Phase.BEFORE_VALUE):
            self.place = Place(Phase.IN_STRING, container, _of_type(bytes, rivals), quote=letter)
        elif phase is Phase.BEFORE_KEY or (phase is Phase.BEFORE_VALUE and byte == RAW_QUOTE[0]):
            quote = BARE_KEY_END if phase is Phase.BEFORE_KEY else RAW_QUOTE
            self.place = Place(Phase.IN_STRING, container, _of_type(bytes, rivals), quote=quote)
            self._extend_string(letter)
        elif byte in WORD_BYTES and phase in (Phase.BEFORE_VALUE, Phase.IN_WORD):
            word = longer_word(text, byte)
            rivals = word_rivals(word, container.value_rivals()) if container.in_set else ()
            self.place = Place(Phase.IN_WORD, container, rivals, word)
        else:
            # The text began like JSON, but the grammar took it for something else.
            self.place = OUTSIDE
        return True

    def _open(self, is_object: bool) -> None:
        outer = self.place.container
        scarce = self._has(Mark.FEW)
        watched = scarce or self._has(Mark.MANY)
        nested = self.place.phase is Phase.BEFORE_VALUE
        if not nested and not watched:
            self.place = OUTSIDE
            return
        is_set = watched and not is_object
        container = Container(
            parent=outer if nested else None,
            is_object=is_object,
            is_set=is_set,
            in_set=is_set or outer.in_set,
            scarce=scarce or outer.scarce,
            armed=is_set or scarce or outer.armed,
            rivals=_of_type(frozenset if is_object else tuple, self.place.rivals),
        )
        if is_object:
            self.place = Place(Phase.BEFORE_KEY, container, container.key_rivals())
        else:
            self.place = Place(Phase.BEFORE_VALUE, container, container.value_rivals())

    def _read_in_string(self, byte: int) -> bool:
        place = self.place
        letter = bytes([byte])
        if place.quote == RAW_QUOTE:
            self._extend_string(letter)
            text = self.place.text
            return not text[len(RAW_QUOTE) :].endswith(RAW_QUOTE) or self._end_value(place.container, text)
        if byte < 0x20 and place.quote != b"'":
            self.place = OUTSIDE
        elif place.escape or (byte == BACKSLASH and place.quote in QUOTES):
            self._read_escape(place.escape + letter)
        elif letter != place.quote:
            self._extend_string(letter)
        elif place.container.is_object and place.container.key is None:
            return self._end_key(place.container, place.text)
        else:
            return self._end_value(place.container, place.text)
        return True

    def _read_escape(self, escape: bytes) -> None:
        if not _WHOLE_ESCAPE.fullmatch(escape):
            self.place = self.place._replace(escape=escape)
            return
        try:
            character = b"'" if escape == b"\\'" else json.loads(b'"%s"' % escape).encode()
        except ValueError:
            self.place = OUTSIDE
        else:
            self.place = self.place._replace(escape=b"")
            self._extend_string(character)

    def _extend_string(self, data: bytes) -> None:
        _, container, rivals, text, quote, _ = self.place
        if container.in_set or quote == RAW_QUOTE or (container.is_object and container.key is None):
            text += data
            rivals = rivals and tuple(rival for rival in rivals if rival.startswith(text))
            self.place = Place(Phase.IN_STRING, container, rivals, text, quote)

    def _end_key(self, container: Container, key: bytes) -> bool:
        if self._has(Mark.ONCE):
            if key in container.unnamed_keys:
                return False
            container = container._replace(unnamed_keys=(*container.unnamed_keys, key), armed=True)
        rivals = tuple(rival for rival in container.rivals if any(name == key for name, _ in rival))
        container = container._replace(key=key, rivals=rivals)
        if self.place.quote == BARE_KEY_END:
            self.place = Place(Phase.BEFORE_VALUE, container, container.value_rivals())
        else:
            self.place = Place(Phase.BEFORE_COLON, container)
        return True

    def _end_value(self, container: Container, value: Any) -> bool:
        if container.is_set and value in container.items and self._has(Mark.ONCE):
            # Another branch of the schema may allow the repeat. Its mark then rules out those that do not.
            if not self._has(Mark.AGAIN):
                return False
            self.tokens.append(self._table.marks[Mark.AGAIN])
        self.place = Place(Phase.AFTER_VALUE, container.having(value))
        return True


def _run_before(end: re.Pattern[bytes], data: bytes, start: int) -> bytes:
    found = end.search(data, start)
    return data[start : found.start() if found else None]


def _of_type(kind: type, values: tuple[Any, ...]) -> tuple[Any, ...]:
    return values and tuple(value for value in values if type(value) is kind)
