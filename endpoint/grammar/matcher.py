"""Following a compiled grammar token by token."""

import copy
import time
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper

from endpoint.errors import RequestError
from endpoint.grammar.program import TOO_COMPLEX, Program, Result, check_engine, feed
from endpoint.grammar.vocabulary import Vocabulary


class TokenTable:
    """A vocabulary as llguidance sees it.

    After the model's ids come one token for each byte, so that a text can be checked whatever the tokenizer
    can spell, and an end token of our own, since a model may have several or none.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.end_tokens = np.array(sorted(vocabulary.end_tokens), dtype=np.intp)
        end = vocabulary.size + 256
        tokens = [*vocabulary.pieces, *(bytes([byte]) for byte in range(256)), b""]
        # llguidance takes a leading 0xFF, which UTF-8 never has, to mean that a token is not text.
        for token in (*vocabulary.special, end):
            tokens[token] = b"\xff<[%d]>" % token
        source = SimpleNamespace(eos_token_id=end, bos_token_id=None, tokens=tokens)
        self.tokenizer = LLTokenizer(_Untokenizing(source))

    def byte_tokens(self, text: bytes) -> list[int]:
        return [self.vocabulary.size + byte for byte in text]


class _Untokenizing(TokenizerWrapper):
    """llguidance tokenizes text only to force tokens, which our grammars turn off."""

    def __call__(self, s: str) -> list[int]:
        return []


class Matcher:
    """A position in a grammar. One thread at a time may use it."""

    def __init__(self, program: Program, table: TokenTable, max_mask_time: float) -> None:
        self._program = program
        self._table = table
        self._max_mask_time = max_mask_time
        self._engine = program.start()
        self._tokens: list[int] = []
        self._was_slow = False
        self._restarted = False

    @property
    def complete(self) -> bool:
        """Whether the text so far is a whole string of the language."""
        return self._engine.is_accepting()

    def allowed(self) -> np.ndarray:
        """A new mask of the tokens that may come next. At least one may."""
        bits = np.frombuffer(self._attempt(self._mask), dtype=np.uint8)
        mask = np.unpackbits(bits, count=self._table.vocabulary.size, bitorder="little").view(bool)
        complete = mask[self._table.end_tokens] = self.complete
        if not complete and not mask.any():
            raise RequestError("grammar", "needs a character that this model has no token for; remove it")
        return mask

    def consume(self, token: int) -> None:
        """A token that is refused leaves the matcher as it was."""
        known = 0 <= token < self._table.vocabulary.size
        if not known or not self._attempt(lambda: feed(self._engine, [token])):
            raise RequestError("grammar", f"does not allow token {token} here")
        self._tokens.append(token)

    def completed_by(self, text: bytes) -> bool:
        """Whether `text` would make a whole string of the language. The position stays."""
        engine = self._engine.deep_copy()
        try:
            return feed(engine, self._table.byte_tokens(text)) and engine.is_accepting()
        except RequestError:
            return False

    def copy(self) -> "Matcher":
        twin = copy.copy(self)
        twin._engine, twin._tokens = self._engine.deep_copy(), list(self._tokens)
        return twin

    def _attempt(self, step: Callable[[], Result]) -> Result:
        try:
            return step()
        except RequestError:
            # The failure may be the doing of another sequence that shares the lexer.
            if self._restarted or not self._engine.is_error():
                raise
        self._restarted, self._engine = True, self._program.restart()
        feed(self._engine, self._tokens)
        return step()

    def _mask(self) -> bytes:
        started = time.thread_time()
        bits = self._engine.compute_bitmask()
        seconds = time.thread_time() - started
        check_engine(self._engine)
        if seconds > self._max_mask_time:
            # One slow mask is forgiven, because the lexer builds its tables the first time it needs them.
            if self._was_slow:
                reason = f"took {seconds:.3g} s for one token, above max_mask_time ({self._max_mask_time:g})"
                raise RequestError("grammar", f"{reason}; {TOO_COMPLEX}")
            self._was_slow = True
        return bits
