"""Handing Lark to llguidance without letting it stall or end the process."""

import logging
import re
import signal
import subprocess
import sys
import time
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from endpoint.errors import OverloadedError, RequestError
from endpoint.grammar.token_table import Mark
from endpoint.settings import Settings

log = logging.getLogger(__name__)

_OTHER_THAN_TEXT = re.compile("|".join([r"<\[[0-9]{1,9}\]>", *Mark]))

# Without this, masks pass only one tokenization of a text that the grammar leaves no choice about.
_HEADER = '%llguidance {"no_forcing": true}\n'
# One-character lexemes need far more parser items than the defaults allow. Our time limits still hold.
_LIMITS = {"step_max_items": 2_000_000, "max_items_in_row": 100_000, "step_lexer_fuel": 2_000_000}
# The automaton of a source, and the first mask in a quote, take work in proportion to the source's length.
_QUOTING_LIMITS = _LIMITS | {"initial_lexer_fuel": 30_000_000, "step_lexer_fuel": 30_000_000}
# llguidance cannot be interrupted, and some of its passes are quadratic. Its own limits keep a short
# grammar quick; a longer one is tried first in a process that the kernel stops on time.
_TRIAL_LENGTH = 12_000
_WAIT_PER_CPU_SECOND = 20.0
_NO_TRIAL = "a large grammar is compiled without a time limit, since no process could be started: %s"
_TRIAL = f"""
import resource, signal, sys
sys.path[:] = sys.argv[2:]
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
lark, tokenizer = sys.stdin.buffer.read().decode(), LLTokenizer("byte")
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
LLMatcher(tokenizer, lark, log_level=0, limits=LLParserLimits(**{_LIMITS})).compute_bitmask()
"""


class Budget:
    """What is left of `max_compile_time`. CPU time, so that a busy machine refuses no more than an idle."""

    def __init__(self, settings: Settings, quoting: bool = False) -> None:
        # The grammar spells out a source, and has been compiled without it before.
        self.quoting = quoting
        self._limit = settings.max_compile_time
        self._ends = time.thread_time() + self._limit

    def check(self) -> float:
        left = self._ends - time.thread_time()
        if left <= 0:
            raise self.refusal()
        return left

    def refusal(self) -> RequestError:
        """Also uses up the budget, since the time may have gone by in another process."""
        self._ends = 0.0
        reason = f"takes more than max_compile_time ({self._limit:g} s) to compile; make it smaller"
        return RequestError("grammar", reason)


def check_size(source: str, settings: Settings) -> None:
    size, limit = len(source.encode(errors="surrogatepass")), settings.max_grammar_bytes
    if size > limit:
        raise RequestError("grammar", f"has {size} bytes, above max_grammar_bytes ({limit}); shorten it")


@cache
def byte_tokenizer() -> LLTokenizer:
    """Its token ids are the bytes themselves."""
    return LLTokenizer("byte", slices=[])


def compile_lark(lark: str, tokenizer: LLTokenizer, budget: Budget) -> LLMatcher:
    budget.check()
    if len(lark) > _TRIAL_LENGTH and not budget.quoting and sys.executable and sys.platform != "win32":
        _try_apart(_HEADER + lark, budget)
    engine = new_engine(lark, tokenizer, budget.quoting)
    if engine.is_error():
        reason = f"cannot be compiled ({cause_of_error(engine)}); make it smaller or simpler"
        raise RequestError("grammar", reason)
    return engine


def new_engine(lark: str, tokenizer: LLTokenizer, quoting: bool = False) -> LLMatcher:
    """Unguarded, so only for Lark that `compile_lark` has taken."""
    limits = LLParserLimits(**(_QUOTING_LIMITS if quoting else _LIMITS))  # type: ignore[arg-type]
    return LLMatcher(tokenizer, _HEADER + lark, log_level=0, limits=limits)


def cause_of_error(engine: LLMatcher) -> str:
    """Without the position, which is in Lark that the caller never saw."""
    cause = re.sub(r"^at \d+\(\d+\): ", "", engine.get_error().strip().partition("\n")[0])
    return "it has too many symbols" if "u16::MAX" in cause else cause[:200]


def _try_apart(lark: str, budget: Budget) -> None:
    seconds = budget.check()
    lark = _OTHER_THAN_TEXT.sub(f"<[{byte_tokenizer().eos_token}]>", lark)
    command = [sys.executable, "-I", "-S", "-c", _TRIAL, str(seconds), *sys.path]
    patience = _WAIT_PER_CPU_SECOND * (1 + seconds)
    try:
        trial = subprocess.run(command, input=lark.encode(), capture_output=True, timeout=patience)
    except subprocess.TimeoutExpired:
        # The trial has not used its CPU time, so the grammar is not to blame.
        raise OverloadedError("the machine is too busy to compile a large grammar; try again later") from None
    except OSError as error:
        log.warning(_NO_TRIAL, error)
        return
    if trial.returncode == -signal.SIGPROF:
        raise budget.refusal()
    if trial.returncode < 0:
        raise RequestError("grammar", "is too large or too deeply nested to compile; make it smaller")
    if trial.returncode:
        log.warning(_NO_TRIAL, trial.stderr.decode(errors="replace")[-300:])
