"""A compiled grammar that outlives the failure of any one of its users.

All copies of an llguidance matcher share one lexer. It builds its tables as it goes, on fuel that only a
mask renews, and once it hits a limit it refuses every byte for every copy. So whoever meets a failure
tries once more with a new lexer, which later users then get too.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

from llguidance import LLMatcher, LLTokenizer

from endpoint.errors import RequestError
from endpoint.grammar.limits import Budget, cause_of_error, compile_lark, new_engine

Result = TypeVar("Result")

TOO_COMPLEX = "make its rules less ambiguous and its repeat counts smaller"
_TOKENS_PER_REFUEL = 256


class Program:
    def __init__(self, lark: str, tokenizer: LLTokenizer, budget: Budget) -> None:
        self._lark = lark
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._start = compile_lark(lark, tokenizer, budget)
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
                self._start = new_engine(self._lark, self._tokenizer)
            return self.start()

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
