"""A compiled grammar that outlives the failure of any one of its users.

All copies of an llguidance matcher share one lexer. It builds its tables as it goes, on fuel that only a
mask renews, and once it hits a limit it refuses every byte for every copy. So whoever meets a failure
tries once more with a new lexer, which later users then get too.
"""

import re
import threading
from collections.abc import Callable
from typing import TypeVar

from llguidance import LLMatcher, LLTokenizer

from endpoint.errors import RequestError
from endpoint.grammar.limits import Budget, cause_of_error, compile_lark, new_engine

Result = TypeVar("Result")

TOO_COMPLEX = "make its rules less ambiguous and its repeat counts smaller"
_TOKENS_PER_REFUEL = 256
# llguidance tells how much work its lexer has done only in the text of an error. The tables grow in step.
_LEXER_WORK = re.compile(r'"lexer_cost": ([0-9]+)')
_BYTES_PER_WORK = 25
_MOST_UNMEASURED_MASKS = 256


class Program:
    def __init__(self, lark: str, tokenizer: LLTokenizer, budget: Budget) -> None:
        self._lark = lark
        self._tokenizer = tokenizer
        self._quoting = budget.quoting
        self._lock = threading.Lock()
        self._start = compile_lark(lark, tokenizer, budget)
        # Its next mask is not a remembered one, so computing it brings its figures up to date.
        self._unused = self._start.deep_copy()
        # Its users count their masks here, which tells when the lexer may have grown.
        self.masks = 0
        self._next_measurement = 0
        self._lexer_bytes = 0
        # The first mask is often the dearest. Here it is paid once, and not on the model's thread.
        self._start.compute_bitmask()
        check_engine(self._start)

    def start(self) -> LLMatcher:
        return self._start.deep_copy()

    def restart(self) -> LLMatcher:
        """Like `start`, but with a new lexer if the shared one has failed."""
        with self._lock:
            probe = self.start()
            probe.compute_bitmask()
            if probe.is_error():
                self._start = new_engine(self._lark, self._tokenizer, self._quoting)
                self._unused = self._start.deep_copy()
            return self.start()

    def lexer_bytes(self) -> int:
        """An estimate of the tables built so far. Measuring costs a mask, so it waits for some more use."""
        if self.masks >= self._next_measurement:
            self._next_measurement = self.masks + min(1 + self.masks // 8, _MOST_UNMEASURED_MASKS)
            probe = self._unused.deep_copy()
            probe.compute_bitmask()
            probe.consume_token(self._tokenizer.vocab_size)
            if work := _LEXER_WORK.search(probe.get_error()):
                self._lexer_bytes = _BYTES_PER_WORK * int(work[1])
        return self._lexer_bytes

    def run(self, use: Callable[[LLMatcher], Result]) -> Result:
        try:
            return use(self.start())
        except RequestError:
            return use(self.restart())


def feed(engine: LLMatcher, tokens: list[int]) -> bool:
    """Whether the grammar takes all of the tokens."""
    for first in range(0, len(tokens), _TOKENS_PER_REFUEL):
        batch = tokens[first : first + _TOKENS_PER_REFUEL]
        taken = engine.try_consume_tokens(batch) == len(batch)
        if not taken or first + len(batch) < len(tokens):
            # A mask renews the fuel, and tells a failed lexer from a refused token.
            engine.compute_bitmask()
            check_engine(engine)
        if not taken:
            return False
    return True


def check_engine(engine: LLMatcher) -> None:
    """llguidance raises nothing: a matcher that fails stays in an error state."""
    if engine.is_error():
        raise RequestError("grammar", f"is too complex to follow ({cause_of_error(engine)}); {TOO_COMPLEX}")
