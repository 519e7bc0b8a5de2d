"""Following a compiled grammar token by token."""

import time
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from endpoint.decoding.compiling import cause_of_error
from endpoint.decoding.vocabulary import Vocabulary
from endpoint.errors import RequestError

_TOO_COMPLEX = "make its rules less ambiguous and its repeat counts smaller"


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

    def __init__(self, engine: LLMatcher, table: TokenTable, max_mask_time: float) -> None:
        self._engine = engine
        self._table = table
        self._max_mask_time = max_mask_time
        self._was_slow = False

    @property
    def complete(self) -> bool:
        """Whether the text so far is a whole string of the language."""
        return self._engine.is_accepting()

    def allowed(self) -> np.ndarray:
        """A new mask of the tokens that may come next. At least one may."""
        started = time.thread_time()
        bits = np.frombuffer(self._engine.compute_bitmask(), dtype=np.uint8)
        self._check_time(time.thread_time() - started)
        check_engine(self._engine)
        mask = np.unpackbits(bits, count=self._table.vocabulary.size, bitorder="little").view(bool)
        complete = mask[self._table.end_tokens] = self.complete
        if not complete and not mask.any():
            raise RequestError("grammar", "needs a character that this model has no token for; remove it")
        return mask

    def consume(self, token: int) -> None:
        """A token that is refused leaves the matcher as it was."""
        if not 0 <= token < self._table.vocabulary.size or not self._engine.try_consume_tokens([token]):
            check_engine(self._engine)
            raise RequestError("grammar", f"does not allow token {token} here")

    def copy(self) -> "Matcher":
        twin = Matcher(self._engine.deep_copy(), self._table, self._max_mask_time)
        twin._was_slow = self._was_slow
        return twin

    def _check_time(self, seconds: float) -> None:
        if seconds <= self._max_mask_time:
            return
        # One slow mask is forgiven, because the lexer builds its tables the first time it needs them.
        if self._was_slow:
            reason = f"took {seconds:.3g} s for one token, above max_mask_time ({self._max_mask_time:g})"
            raise RequestError("grammar", f"{reason}; {_TOO_COMPLEX}")
        self._was_slow = True


def check_engine(engine: LLMatcher) -> None:
    """llguidance raises nothing: a matcher that fails stays in an error state."""
    if engine.is_error():
        raise RequestError("grammar", f"is too complex to follow ({cause_of_error(engine)}); {_TOO_COMPLEX}")
