"""Following a compiled grammar token by token."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from llguidance import LLExecutor
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from endpoint.errors import RequestError
from endpoint.grammar.program import TOO_COMPLEX, Program, Result, check_engine, feed
from endpoint.grammar.tokens import TokenTable
from endpoint.grammar.vocabulary import Mask


@dataclass(frozen=True)
class Language:
    """What all the matchers of one grammar share."""

    program: Program
    table: TokenTable
    max_mask_time: float
    # The special tokens that the grammar names in its text. Each may stand wherever its name may.
    text_tokens: frozenset[int] = frozenset()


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
        # What the engine has been fed, to feed a new one if this one fails.
        self._fed: list[int] = []
        self._was_slow = False
        self._needs_timing = False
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
        return self._finished(self._attempt(self._timed_mask))

    def fill_bitmask(self, row: NDArray[np.int32]) -> None:
        """Writes `allowed` into a contiguous row, with token t at bit t % 32 of word t // 32."""
        _write_row(self.allowed_bits(), row)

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

    def allows_text(self, text: bytes) -> bool:
        """Whether `text` may come next. The position stays."""
        return self._engine.validate_tokens(self._table.byte_tokens(text)) == len(text)

    def completed_by(self, text: bytes) -> bool:
        """Whether `text` would make a whole string of the language. The position stays."""
        engine = self._engine.deep_copy()
        try:
            return feed(engine, self._table.byte_tokens(text)) and engine.is_accepting()
        except RequestError:
            return False

    def copy(self) -> "Matcher":
        twin = object.__new__(Matcher)
        twin.__dict__.update(self.__dict__)
        twin._engine = self._engine.deep_copy()
        twin._fed = list(self._fed)
        return twin

    def _take(self, token: int) -> bool:
        tokens = [token]
        if token in self._language.text_tokens:
            tokens = [self._table.twins[token]]
        elif self._spaced_start and token not in self._vocabulary.special:
            if not self.allows_text(self.text_of(token)):
                return False
            tokens = self._table.byte_tokens(self.text_of(token))
        if not feed(self._engine, tokens):
            return False
        self._fed += tokens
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

    def _timed_mask(self) -> bytes:
        started = time.thread_time()
        bits = self._engine.compute_bitmask()
        seconds = time.thread_time() - started
        check_engine(self._engine)
        if seconds > (limit := self._language.max_mask_time):
            # One slow mask is forgiven, because the lexer builds its tables the first time it needs them.
            if self._was_slow:
                reason = f"took {seconds:.3g} s for one token, above max_mask_time ({limit:g})"
                raise RequestError("grammar", f"{reason}; {TOO_COMPLEX}")
            self._was_slow = True
        return bits

    def _finished(self, engine_bits: bytes) -> NDArray[np.uint8]:
        """The mask over the model's own tokens, from llguidance's over the whole table."""
        size = self._vocabulary.size
        bits = bytearray(engine_bits[: (size + 7) // 8])
        bits[-1] &= 0xFF >> (-size % 8)
        for token in self._language.text_tokens:
            twin = self._table.twins[token]
            if engine_bits[twin >> 3] >> (twin & 7) & 1:
                bits[token >> 3] |= 1 << (token & 7)
        packed = np.frombuffer(bits, dtype=np.uint8)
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


def fill_bitmasks(matchers: Sequence[Matcher], rows: Sequence[NDArray[np.int32]]) -> dict[int, RequestError]:
    """`fill_bitmask` for many matchers over one vocabulary. Returns the error of each that failed, by index.

    The masks of different grammars are computed in parallel, without the GIL. Matchers of one grammar share
    a lexer, and llguidance lets them take turns with it.
    """
    # A thread pool cannot time each mask, so a matcher that may be slow is timed on this thread.
    pooled = [index for index, matcher in enumerate(matchers) if not matcher._needs_timing]
    computed: dict[int, bytes] = {}
    if len({id(matchers[index]._language) for index in pooled}) > 1:
        scratch = allocate_token_bitmask(len(pooled), matchers[0]._table.tokenizer.vocab_size)
        engines = [(matchers[index]._engine, place) for place, index in enumerate(pooled)]
        started = time.monotonic()
        fill_next_token_bitmask_par(_executor(), engines, scratch)
        seconds = time.monotonic() - started
        for place, index in enumerate(pooled):
            matchers[index]._needs_timing = seconds > matchers[index]._language.max_mask_time
            if not matchers[index]._engine.is_error():
                computed[index] = scratch[place].tobytes()
    errors = {}
    for index, (matcher, row) in enumerate(zip(matchers, rows, strict=True)):
        try:
            bits = matcher._finished(computed[index]) if index in computed else matcher.allowed_bits()
        except RequestError as error:
            errors[index] = error
        else:
            _write_row(bits, row)
    return errors


@cache
def _executor() -> LLExecutor:
    return LLExecutor()


def _write_row(bits: NDArray[np.uint8], row: NDArray[np.int32]) -> None:
    target = row.view(np.uint8)
    target[: len(bits)] = bits
    target[len(bits) :] = 0
