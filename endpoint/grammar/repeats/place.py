"""A place in a JSON text, with what has been written before it and may not be written again.

A value is held in a form that is equal exactly where JSON Schema says so: a string as bytes, a number as a
number, and `true`, `false` and `null` as str. An array or object is a frozenset of pairs of an index or key
and its value, with one more pair of None and its opening bracket.
"""

import math
import sys
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from endpoint.json_text import BLANKS, PYTHON_CONSTANTS, QUOTES, START, WORD_BYTES, Cursor, Phase

_NUMBER_STARTS = frozenset(b"-0123456789")
_ESCAPE_BYTES = frozenset(b"\"'\\/nrtu0123456789abcdefABCDEF")
# Decimals that are the same double share the first of these many digits, and the second many settle which.
_SHARED_DIGITS = 15
_DECISIVE_DIGITS = 17
_WORD_ENDS = BLANKS | frozenset(b",]}")
_FIRST_BYTES: dict[type, bytes] = {bytes: b"\"'<", frozenset: b"[{", str: b"tfnTFN"}
_CONSTANTS = {word.encode(): pair[1] for pair in PYTHON_CONSTANTS.items() for word in pair}


class Container(NamedTuple):
    """An open array or object."""

    parent: "Container | None" = None
    # It is an array whose items must differ.
    is_set: bool = False
    # It is a set or lies in one, so its members are kept.
    in_set: bool = False
    # These two also hold if they do for a container around it.
    may_run_out: bool = False
    forbids_repeats: bool = False
    # The earlier values that it may still turn out to equal.
    earlier: tuple[Any, ...] = ()
    members: frozenset[tuple[Any, Any]] = frozenset()
    # Those of a set.
    items: tuple[Any, ...] = ()
    # The keys so far that the schema does not name. The grammar itself keeps count of the others.
    unnamed_keys: tuple[bytes, ...] = ()

    def earlier_keys(self) -> tuple[bytes, ...]:
        return (*self.unnamed_keys, *{key for other in self.earlier for key, _ in other - self.members})

    def earlier_values(self, key: int | bytes | None) -> tuple[Any, ...]:
        return tuple(value for other in self.earlier for name, value in other if name == key) + self.items

    def having(self, key: int | bytes | None, value: Any) -> "Container":
        if not self.in_set:
            return self
        return self._replace(
            earlier=tuple(other for other in self.earlier if (key, value) in other),
            members=self.members | {(key, value)},
            items=(*self.items, value) if self.is_set and key is not None else (),
        )


class Place(NamedTuple):
    # From the start of the outermost container that is watched.
    cursor: Cursor = START
    container: Container = Container()
    # The earlier keys or values that the one being written, or the next, may still turn out to equal.
    earlier: tuple[Any, ...] = ()

    @property
    def may_repeat(self) -> bool:
        return bool(self.earlier or self.container.earlier)

    @property
    def is_padded_zero(self) -> bool:
        """A number whose many zeros lead nowhere that fewer do not, so a search need not follow them."""
        cursor = self.cursor
        return cursor.phase is Phase.IN_WORD and cursor.text.lstrip(b"-") == b"0." + b"0" * _DECISIVE_DIGITS

    def risky_bytes(self) -> frozenset[int]:
        """The next bytes after which a repeat may still be under way. If there are none, none is."""
        if not self.may_repeat:
            return frozenset()
        phase, brackets, _, text, quote, escape = self.cursor
        closer = b"]" if brackets.endswith(b"[") else b"}"
        closing = closer if self.container.earlier else b""
        match phase:
            case Phase.BEFORE_KEY:
                return frozenset(b"".join([*QUOTES, closing, *(key[:1] for key in self.earlier)]))
            case Phase.BEFORE_COLON:
                return frozenset(b":")
            case Phase.BEFORE_VALUE:
                kinds = set(map(type, self.earlier))
                return frozenset(closing).union(*(_FIRST_BYTES.get(kind, _NUMBER_STARTS) for kind in kinds))
            case Phase.AFTER_VALUE:
                return frozenset(b"," + closing)
            case _ if not self.earlier:
                return frozenset()
            case Phase.IN_WORD:
                return WORD_BYTES | _WORD_ENDS if word_value(text) in self.earlier else WORD_BYTES
            case _ if escape:
                return _ESCAPE_BYTES
        following = frozenset((other + quote)[len(text)] for other in self.earlier)
        return following.union(b"\\") if quote in QUOTES else following


def shortened(word: bytes) -> bytes:
    """Leaves out what cannot change the value, so that a search meets each number in few spellings."""
    if word[0] not in _NUMBER_STARTS:
        return word
    digits, e, exponent = word.lower().partition(b"e")
    if e and word_value(digits) == 0:
        return b"0e0"
    whole, point, fraction = digits.partition(b".")
    excess = len(_significant_digits(digits)) - _DECISIVE_DIGITS
    return whole + point + (fraction[:-excess] if excess > 0 else fraction) + e + exponent


def word_value(word: bytes) -> int | float | str | None:
    """The value that Python's `json` reads, or None if the word is not complete."""
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    try:
        return int(word) if word.lstrip(b"-").isdigit() else float(word)
    except ValueError:
        return None


def may_equal(word: bytes, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Those of the values that a word which starts like this may equal."""
    if word[0] not in _NUMBER_STARTS:
        meant = {value for spelling, value in _CONSTANTS.items() if spelling.startswith(word)}
        return tuple(value for value in values if value in meant)
    # An exponent can move the point anywhere, so only the significant digits tell numbers apart. It can
    # also take any number beyond the range of a double, to zero or to infinity.
    digits = _significant_digits(word)[:_SHARED_DIGITS]
    extremes = (0, math.inf, -math.inf) if b"e" in word.lower() else ()
    numbers = (value for value in values if isinstance(value, int | float))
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
