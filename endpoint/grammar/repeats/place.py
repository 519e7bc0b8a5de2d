"""A place in a JSON text, with what has been written before it and may not be written again.

A value is held in a form that is equal exactly where JSON Schema says so: a string as bytes, a number as a
number, `true`, `false` and `null` as str, an array as a tuple, and an object as a frozenset of pairs.
A value's *rivals* are the earlier values that it may still turn out to equal.

Tool calls may have dialects of JSON: Python's quotes and constants, or Gemma's bare keys and raw strings.
"""

import math
import sys
from decimal import Decimal
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

BLANKS = frozenset(b" \t\r\n")
NUMBER_STARTS = frozenset(b"-0123456789")
WORD_BYTES = NUMBER_STARTS | frozenset(b".eE+truefalsnTFNo")
BACKSLASH = ord("\\")
QUOTES = (b'"', b"'")
# A bare key is read as a string that this ends.
BARE_KEY_END = b":"
# A raw string has only one spelling, so its value is that spelling, quotes included.
RAW_QUOTE = b'<|"|>'

_ESCAPE_BYTES = frozenset(b"\"'\\/nrtu0123456789abcdefABCDEF")
_ZERO_WITH_EXPONENT = b"0e0"
# Decimals that are the same double share the first of these many digits, and the second many settle which.
_SHARED_DIGITS = 15
_DECISIVE_DIGITS = 17
_WORD_ENDS = BLANKS | frozenset(b",]}")
_FIRST_BYTES: dict[type, bytes] = {bytes: b"\"'<", tuple: b"[", frozenset: b"{", str: b"tfnTFN"}
_CONSTANTS = {b"true": "true", b"false": "false", b"null": "null"}
_CONSTANTS |= {b"True": "true", b"False": "false", b"None": "null"}


class Phase(Enum):
    OUTSIDE = auto()  # In no array or object that is watched.
    BEFORE_KEY = auto()
    BEFORE_COLON = auto()
    BEFORE_VALUE = auto()
    AFTER_VALUE = auto()
    IN_STRING = auto()
    IN_WORD = auto()  # A number, true, false or null.


class Container(NamedTuple):
    """An open array or object."""

    parent: "Container | None" = None
    is_object: bool = False
    # It is an array whose items must differ.
    is_set: bool = False
    # It is a set or lies in one, so its members are kept.
    in_set: bool = False
    # It, or a container around it, may run out of new items or keys.
    scarce: bool = False
    # It, or a container around it, has something that may not be repeated.
    armed: bool = False
    rivals: tuple[Any, ...] = ()
    items: tuple[Any, ...] = ()
    members: frozenset[tuple[bytes, Any]] = frozenset()
    # The keys so far that the schema does not name. The grammar itself keeps count of the others.
    unnamed_keys: tuple[bytes, ...] = ()
    # The key whose value is being written.
    key: bytes | None = None

    def key_rivals(self) -> tuple[bytes, ...]:
        keys = {key for rival in self.rivals for key, _ in rival - self.members}
        return (*self.unnamed_keys, *keys)

    def value_rivals(self) -> tuple[Any, ...]:
        if self.is_object:
            return tuple(value for rival in self.rivals for key, value in rival if key == self.key)
        index = len(self.items)
        inherited = tuple(rival[index] for rival in self.rivals if index < len(rival))
        return inherited + self.items if self.is_set else inherited

    def having(self, value: Any) -> "Container":
        """With one more item, or with the value of the open key."""
        if not self.in_set:
            return self._replace(key=None)
        if self.key is not None:
            member = (self.key, value)
            rivals = tuple(rival for rival in self.rivals if member in rival)
            return self._replace(key=None, members=self.members | {member}, rivals=rivals)
        index = len(self.items)
        rivals = tuple(rival for rival in self.rivals if rival[index : index + 1] == (value,))
        return self._replace(items=(*self.items, value), rivals=rivals)


class Place(NamedTuple):
    phase: Phase = Phase.OUTSIDE
    container: Container = Container()
    # Those of the key or value that is being written, or that comes next.
    rivals: tuple[Any, ...] = ()
    # The word so far, or the string so far with its escapes decoded.
    text: bytes = b""
    # What will end the string.
    quote: bytes = b""
    # An escape that is not complete yet.
    escape: bytes = b""

    @property
    def skips_blanks(self) -> bool:
        return self.phase not in (Phase.IN_STRING, Phase.IN_WORD)

    @property
    def is_padded_zero(self) -> bool:
        """A number whose many zeros lead nowhere that fewer do not, so a search need not follow them."""
        return self.phase is Phase.IN_WORD and self.text.lstrip(b"-") == b"0." + b"0" * _DECISIVE_DIGITS

    def risky_bytes(self) -> frozenset[int]:
        """The next bytes after which a repeat may still be under way. If there are none, none is."""
        if not self.rivals and not self.container.rivals:
            return frozenset()
        closer = b"}" if self.container.is_object else b"]"
        closing = closer if self.container.rivals else b""
        match self.phase:
            case Phase.BEFORE_KEY:
                return frozenset(b"".join([*QUOTES, closing, *(key[:1] for key in self.rivals)]))
            case Phase.BEFORE_COLON:
                return frozenset(b":")
            case Phase.BEFORE_VALUE:
                kinds = set(map(type, self.rivals))
                return frozenset(closing).union(*(_FIRST_BYTES.get(kind, NUMBER_STARTS) for kind in kinds))
            case Phase.AFTER_VALUE:
                return frozenset(b"," + closing)
            case _ if not self.rivals:
                return frozenset()
            case Phase.IN_WORD:
                return WORD_BYTES | _WORD_ENDS if word_value(self.text) in self.rivals else WORD_BYTES
            case _ if self.escape:
                return _ESCAPE_BYTES
        length = len(self.text)
        following = frozenset(
            rival[length] if length < len(rival) else self.quote[0] for rival in self.rivals
        )
        return following | {BACKSLASH} if self.quote in QUOTES else following


def longer_word(word: bytes, byte: int) -> bytes:
    """Leaves out what cannot change the value, so that a search meets each number in few spellings."""
    if word == _ZERO_WITH_EXPONENT or (byte in b"eE" and word_value(word) == 0):
        return _ZERO_WITH_EXPONENT
    in_fraction = b"." in word and b"e" not in word.lower() and byte not in b"eE"
    if in_fraction and len(_significant_digits(word)) >= _DECISIVE_DIGITS:
        return word
    return word + bytes([byte])


def word_value(word: bytes) -> int | float | str | None:
    """The value that Python's `json` reads, or None if the word is not complete."""
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    try:
        return int(word) if word.lstrip(b"-").isdigit() else float(word)
    except ValueError:
        return None


def word_rivals(word: bytes, rivals: tuple[Any, ...]) -> tuple[Any, ...]:
    """Those that a word which starts like this may equal."""
    if word[0] not in NUMBER_STARTS:
        meant = {value for spelling, value in _CONSTANTS.items() if spelling.startswith(word)}
        return tuple(rival for rival in rivals if rival in meant)
    # An exponent can move the point anywhere, so only the significant digits tell numbers apart. It can
    # also take any number beyond the range of a double, to zero or to infinity.
    digits = _significant_digits(word)[:_SHARED_DIGITS]
    extremes = (0, math.inf, -math.inf) if b"e" in word.lower() else ()
    numbers = (rival for rival in rivals if isinstance(rival, int | float))
    return tuple(
        number
        for number in numbers
        if number in extremes or any(start.startswith(digits) for start in _possible_digits(number))
    )


def _significant_digits(word: bytes) -> str:
    return word.lower().partition(b"e")[0].replace(b".", b"").lstrip(b"-0").decode()


@lru_cache(maxsize=4096)
def _possible_digits(number: float) -> frozenset[str]:
    """How the decimals that are read as `number` may start. 0.99999999999999999 is read as 1."""
    near = [number]
    if 0 < abs(number) < sys.float_info.max:
        near += [math.nextafter(number, -math.inf), math.nextafter(number, math.inf)]
    spellings = ("".join(map(str, Decimal(one).as_tuple().digits)) for one in near)
    return frozenset(digits[:_SHARED_DIGITS].ljust(_SHARED_DIGITS, "0") for digits in spellings)
