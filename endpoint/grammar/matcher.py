"""Following a compiled grammar token by token."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from endpoint.errors import RequestError
from endpoint.grammar.json_schema.key_order import KeyOrders
from endpoint.grammar.program import TOO_COMPLEX, Program, Result, check_engine, feed
from endpoint.grammar.repeats.guard import RepeatGuard
from endpoint.grammar.repeats.preview import OUTSIDE
from endpoint.grammar.token_table import Mark, TokenTable
from endpoint.grammar.vocabulary import Mask

# The guard asks the engine about everything that it has not been fed yet, so a long text goes in parts.
_BYTES_AT_ONCE = 64
_TOKENS_IN_A_KEY = 64


@dataclass(frozen=True)
class Language:
    """What all the matchers of one grammar share."""

    program: Program
    table: TokenTable
    max_mask_time: float
    # The special tokens that the grammar names in its text. Each may stand wherever its name may.
    text_tokens: frozenset[int]
    key_orders: KeyOrders
    # None if the grammar alone rules out every repeat.
    guard: RepeatGuard | None


@dataclass(frozen=True)
class SpacedStart:
    """Packed masks of the tokens that start with a space, and of those that may come first without it."""

    spaced: NDArray[np.uint8]
    allowed: NDArray[np.uint8]


class Matcher:
    """A position in a grammar. One thread at a time may use it. To go back later, keep a copy."""

    def __init__(self, language: Language, spaced_start: SpacedStart | None = None) -> None:
        self._language = language
        self._table = language.table
        self._vocabulary = language.table.vocabulary
        self._spaced_start = spaced_start
        self._engine = language.program.start()
        self._place = OUTSIDE
        # What the engine has been fed, to feed a new one if this one fails.
        self._fed: list[int] = []
        self._was_slow = False
        self._restarted = False

    @property
    def complete(self) -> bool:
        """Whether the text so far is a whole string of the language."""
        return self._engine.is_accepting()

    def allowed(self) -> Mask:
        """A new mask of the tokens that may come next. At least one may."""
        return np.unpackbits(self.allowed_bits(), count=self._vocabulary.size, bitorder="little").view(bool)

    def allowed_bits(self) -> NDArray[np.uint8]:
        """`allowed`, packed eight tokens to a byte with the lowest in the lowest bit."""
        return self._attempt(self._timed_mask)

    def text_of(self, token: int) -> bytes:
        """What `token` would add to the grammar's text here."""
        if token in self._vocabulary.special and token not in self._language.text_tokens:
            return b""
        piece = self._vocabulary.pieces[token]
        return piece.removeprefix(b" ") if self._spaced_start else piece

    def consume(self, token: int) -> None:
        """A token that is refused leaves the matcher as it was."""
        known = 0 <= token < self._vocabulary.size
        if not known or not self._attempt(lambda: self._take(token)):
            raise RequestError("grammar", f"does not allow token {token} here")
        self._spaced_start = None

    def consume_text(self, text: bytes) -> bool:
        """Whether the grammar takes all of `text`. If it does not, the matcher may have moved part way."""
        self._spaced_start = None
        size = _BYTES_AT_ONCE if self._language.guard else max(1, len(text))
        for first in range(0, len(text), size):
            part = text[first : first + size]
            if not self._attempt(partial(self._feed, part, self._table.byte_tokens(part))):
                return False
        return True

    def allows_text(self, text: bytes) -> bool:
        """Whether `text` may come next. The position stays."""
        if self._engine.validate_tokens(self._table.byte_tokens(text)) < len(text):
            return False
        if self._language.guard is None:
            return True
        ahead = self._language.guard.advance(self._engine, self._place, text)
        return ahead is not None and (len(ahead.tokens) == len(text) or ahead.allows())

    def allows_mark(self, text: bytes, mark: Mark) -> bool:
        """Whether the grammar has `mark` after `text`."""
        tokens = [*self._table.byte_tokens(text), self._table.marks[mark]]
        return self._engine.validate_tokens(tokens) == len(tokens)

    def following_bytes(self) -> frozenset[int]:
        """The bytes that may come next, whether or not the model has a token for each."""
        following = self._table.bytes_among(self._attempt(self._engine_mask))
        return frozenset(byte for byte in following if self.allows_text(bytes([byte])))

    def completed_by(self, text: bytes) -> bool:
        """Whether `text` would make a whole string of the language. The position stays."""
        twin = self.copy()
        try:
            return twin.consume_text(text) and twin.complete
        except RequestError:
            return False

    def key_ahead(self, required: bool = False) -> bytes:
        """Inside a JSON key, the rest of the schema's first unwritten key, with its closing quote.

        It is a hint, since keys may come in any order. Elsewhere, or if no key fits, it is empty.
        """
        if not self._language.key_orders:
            return b""
        marks = [Mark.REQUIRED] if required else [Mark.REQUIRED, Mark.OPTIONAL]
        recent = self._table.text_of(self._fed[-_TOKENS_IN_A_KEY:])
        return self._language.key_orders.next_key(recent, marks, self.allows_mark)

    def copy(self) -> "Matcher":
        twin = object.__new__(Matcher)
        twin.__dict__.update(self.__dict__)
        twin._engine = self._engine.deep_copy()
        twin._fed = list(self._fed)
        return twin

    def _take(self, token: int) -> bool:
        if token in self._language.text_tokens:
            return self._feed(self.text_of(token), [self._table.twins[token]])
        if token in self._vocabulary.special:
            # Inside JSON it is the marker of a raw string, and the grammar allows its bytes there too.
            return self._feed(b"" if self._place is OUTSIDE else self._vocabulary.pieces[token], [token])
        text = self.text_of(token)
        if self._spaced_start:
            return self.allows_text(text) and self._feed(text, self._table.byte_tokens(text))
        return self._feed(text, [token])

    def _feed(self, text: bytes, tokens: list[int]) -> bool:
        """`tokens` spell `text`."""
        place = self._place
        if self._language.guard:
            ahead = self._language.guard.advance(self._engine, place, text)
            if ahead is None:
                check_engine(self._engine)
                return False
            if len(ahead.tokens) > len(text):
                # There is a mark among the bytes.
                if not ahead.allows():
                    return False
                tokens = ahead.tokens
            place = ahead.place
        if not feed(self._engine, tokens):
            return False
        self._fed += tokens
        self._place = place
        return True

    def _attempt(self, step: Callable[[], Result]) -> Result:
        try:
            return step()
        except RequestError:
            # The failure may be the doing of another sequence that shares the lexer.
            if self._restarted or not self._engine.is_error():
                raise
        self._restarted = True
        self._engine = self._language.program.restart()
        feed(self._engine, self._fed)
        return step()

    def _engine_mask(self) -> bytes:
        bits = self._engine.compute_bitmask()
        check_engine(self._engine)
        return bits

    def _timed_mask(self) -> NDArray[np.uint8]:
        started = time.thread_time()
        bits = self._finished(self._engine_mask())
        seconds = time.thread_time() - started
        if seconds > (limit := self._language.max_mask_time):
            # One slow mask is forgiven, because the lexer builds its tables the first time it needs them.
            if self._was_slow:
                reason = f"took {seconds:.3g} s for one token, above max_mask_time ({limit:g})"
                raise RequestError("grammar", f"{reason}; {TOO_COMPLEX}")
            self._was_slow = True
        return bits

    def _finished(self, engine_bits: bytes) -> NDArray[np.uint8]:
        """The mask over the model's own tokens, from llguidance's over the whole table."""
        self._language.program.masks += 1
        size = self._vocabulary.size
        guard = self._language.guard
        bits = bytearray(engine_bits[: (size + 7) // 8])
        bits[-1] &= 0xFF >> (-size % 8)
        for token in self._language.text_tokens:
            twin = self._table.twins[token]
            if not engine_bits[twin >> 3] >> (twin & 7) & 1:
                continue
            if guard is None or self.allows_text(self._vocabulary.pieces[token]):
                bits[token >> 3] |= 1 << (token & 7)
        packed = np.frombuffer(bits, dtype=np.uint8)
        if guard and (dead_ends := guard.dead_ends(self._engine, self._place, engine_bits)):
            refused = np.zeros(size, np.bool_)
            refused[dead_ends] = True
            packed &= ~np.packbits(refused, bitorder="little")
        if self._spaced_start:
            packed &= ~self._spaced_start.spaced
            packed |= self._spaced_start.allowed
        complete = self.complete
        for token in self._vocabulary.end_tokens:
            bits[token >> 3] &= ~(1 << (token & 7))
            bits[token >> 3] |= complete << (token & 7)
        if not complete and not np.count_nonzero(packed):
            raise RequestError("grammar", "needs a character that this model has no token for; remove it")
        return packed
