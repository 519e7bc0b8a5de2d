"""A request as the decoders see it: tokenized, compiled, and with every default filled in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from endpoint.decoding.logits import Ids
from endpoint.decoding.penalties import Penalties
from endpoint.decoding.stops import StopEndings
from endpoint.decoding.tokens import EMPTY_PATH, TokenMask, TokenPath
from endpoint.grammar.grammar import Grammar
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request import Alignment, Sampling

_NOTHING_STATED = Sampling()


@dataclass(frozen=True)
class Syntax:
    """What a closer must know of a reply's format. The defaults are JSON's."""

    string_ends: tuple[bytes, ...] = (b'"',)
    key_end: bytes = b'"'
    closers: tuple[bytes, ...] = (b"}", b"]")
    # The required keys that are not written as JSON's are, each with what stands around it.
    keys: tuple[bytes, ...] = ()
    # The markers that are special tokens.
    markers: Mapping[bytes, int] = field(default_factory=dict)
    # What only the model may choose between: the names of tools, and whether to answer in place of a call.
    tools: tuple[bytes, ...] = ()
    may_answer: bool = False


@dataclass(frozen=True)
class Task:
    vocabulary: Vocabulary
    prompt: tuple[int, ...]
    sampling: Sampling
    max_new_tokens: int
    seed: int
    grammar: Grammar | None = None
    # What the generation config states. Its penalties and bans hold for text that no grammar does.
    checkpoint: Sampling = _NOTHING_STATED
    # For an encoder-decoder, the token that its output goes on from.
    decoder_start: int | None = None
    # The grammar names control tokens, so its text alone cannot be judged.
    token_grammar: bool = False
    # The grammar is a JSON Schema.
    json: bool = False
    # For a grammar that is not a JSON Schema but should also end in time.
    syntax: Syntax | None = None
    # Tokens that were generated after the prompt already. The grammar, the text and the budget begin after
    # them, and penalties count them.
    start: TokenPath = EMPTY_PATH
    alignment: Alignment = "mask"
    n: int = 1
    # The number of the first sample, where a request's samples are drawn by several decoders.
    first_sample: int = 0
    distinct: bool = False
    max_attempts: int = 1000
    particles: int = 16
    stop: tuple[str, ...] = ()
    # Each ends a sample as `stop_sequence`, and adds no text.
    stop_token_ids: frozenset[int] = frozenset()
    skip_special_tokens: bool = True
    forced_prefix: bytes = b""
    strip_leading_space: bool = False
    logprobs: int | None = None
    # A `mask` sample keeps a `StepRecord` of each draw at which the mask forbade the likeliest token.
    records: bool = False
    # How many paths the engine can serve at once.
    width: int = 1
    # The engine can compute masks while its device runs a pass.
    overlaps: bool = False
    # On the monotonic clock.
    deadline: float = math.inf

    def __post_init__(self) -> None:
        # This searches the vocabulary, which is better done by the caller's thread than by the model's.
        _ = self.stop_endings

    @cached_property
    def ending_tokens(self) -> frozenset[int]:
        return self.vocabulary.end_tokens | self.stop_token_ids

    @cached_property
    def end_ids(self) -> Ids:
        return np.array(sorted(self.ending_tokens), dtype=np.intp)

    @cached_property
    def penalties(self) -> Penalties:
        return Penalties(
            self.vocabulary,
            self.sampling,
            self.checkpoint if self.grammar is None else _NOTHING_STATED,
            prompt=self.prompt,
            decoder_start=self.decoder_start,
            start=len(self.start),
            end_ids=self.end_ids,
        )

    @cached_property
    def drawable(self) -> TokenMask:
        return TokenMask.of(self.vocabulary.drawable)

    @cached_property
    def stop_endings(self) -> StopEndings | None:
        if self.alignment == "mask" or self.distinct or self.token_grammar:
            return None
        if not (self.stop and self.grammar):
            return None
        return StopEndings(self.vocabulary, self.grammar, self.stop)

    @cached_property
    def scored(self) -> bool:
        """Whether each token's log-probability is reported."""
        return self.logprobs is not None or self.alignment != "mask"

    def rng(self, *stream: int) -> np.random.Generator:
        """Each walk has a generator of its own, so no sample depends on what shares its batch."""
        key = *stream[:-1], stream[-1] + self.first_sample
        return np.random.default_rng(np.random.SeedSequence(self.seed % 2**64, spawn_key=key))
