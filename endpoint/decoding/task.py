"""A request as the decoders see it: tokenized, compiled, and with every default filled in."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from endpoint.decoding.stops import StopEndings
from endpoint.grammar.grammar import Grammar
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request import Alignment, Sampling


@dataclass(frozen=True)
class Task:
    vocabulary: Vocabulary
    prompt: tuple[int, ...]
    sampling: Sampling
    max_new_tokens: int
    seed: int
    grammar: Grammar | None = None
    # The grammar names control tokens, so its text alone cannot be judged.
    token_grammar: bool = False
    # The grammar is a JSON Schema.
    json: bool = False
    alignment: Alignment = "mask"
    n: int = 1
    distinct: bool = False
    max_attempts: int = 1000
    particles: int = 16
    stop: tuple[str, ...] = ()
    forced_prefix: bytes = b""
    strip_leading_space: bool = False
    logprobs: int | None = None
    # How many paths the engine can serve at once.
    width: int = 1
    # The engine can compute masks while its device runs a pass.
    overlaps: bool = False
    # On the monotonic clock.
    deadline: float = math.inf

    @cached_property
    def prompt_ids(self) -> NDArray[np.intp]:
        """The prompt's distinct tokens that the model can also produce."""
        ids = np.unique(np.array(self.prompt, dtype=np.intp))
        return ids[ids < self.vocabulary.size]

    @cached_property
    def end_ids(self) -> NDArray[np.intp]:
        return np.array(
            sorted(t for t in self.vocabulary.end_tokens if t < self.vocabulary.size), dtype=np.intp
        )

    @cached_property
    def textless_ids(self) -> NDArray[np.intp]:
        return np.flatnonzero(~self.vocabulary.drawable)

    @cached_property
    def stop_endings(self) -> StopEndings | None:
        if (
            self.alignment == "mask"
            or self.distinct
            or self.token_grammar
            or not (self.stop and self.grammar)
        ):
            return None
        return StopEndings(self.vocabulary, self.grammar, self.stop)

    @property
    def scored(self) -> bool:
        """Whether each token's log-probability is reported."""
        return self.logprobs is not None or self.alignment != "mask"

    def rng(self, *stream: int) -> np.random.Generator:
        """Each walk has a generator of its own, so no sample depends on what shares its batch."""
        return np.random.default_rng(np.random.SeedSequence(self.seed % 2**64, spawn_key=stream))
