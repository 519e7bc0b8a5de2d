"""What happens while a request is served.

A request gives `Started`, then each sample's `Token`, `Text` and `ToolCall` events and its `Finished`, and
last exactly one of `Ended` and `Failed`. Samples may interleave. The `text` of a sample's events adds up to
its `generated_text`, and their `reasoning` to its `reasoning_content`. `item` is the request's place in a
batch and `index` the sample's in its request.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["eos_token", "stop_sequence", "length", "time"]


@dataclass(frozen=True)
class Scored:
    """A token with the model's own log-probability, before any mask, penalty or temperature."""

    id: int
    # The token's own bytes, which may be part of a character. For a special token, its name.
    piece: bytes
    logprob: float | None
    special: bool


@dataclass(frozen=True)
class Aligned:
    """How a sample was drawn."""

    method: str
    exact: bool
    attempts: int
    # Bounds on the probability that the model's unconstrained output is valid.
    valid_probability: tuple[float, float]


@dataclass(frozen=True)
class ChoiceOdds:
    """The probability of each choice, given that the reply is one of them. The likeliest comes first."""

    probabilities: Mapping[str, float]
    # The probability that the model's unconstrained reply is one of the choices.
    valid_probability: float
    # Only if a limit ended the search early: the least and the most that each probability can be.
    bounds: Mapping[str, tuple[float, float]] | None = None
    # With a calibration: whether the answer passes its threshold.
    accepted: bool | None = None


@dataclass(frozen=True)
class LabelOdds:
    """The answer to one of a request's `questions`."""

    # For each label in the question's order. Their probabilities add up to 1.
    logprobs: tuple[float, ...]
    # Of all that these numbers depend on but the weights and the input: wording, template and labels.
    digest: str
    # With a calibration: whether the answer passes its threshold.
    accepted: bool | None = None

    @staticmethod
    def of(scores: Sequence[float], digest: str, accepted: bool | None = None) -> "LabelOdds":
        """From scores that are log-probabilities but for a constant."""
        top = max(scores)
        total = top + math.log(sum(math.exp(score - top) for score in scores))
        return LabelOdds(tuple(score - total for score in scores), digest, accepted)

    @property
    def probabilities(self) -> list[float]:
        return [math.exp(logprob) for logprob in self.logprobs]

    @property
    def likeliest(self) -> int:
        return self.logprobs.index(max(self.logprobs))


@dataclass(frozen=True)
class FieldOdds:
    """One scalar of a JSON reply, and its probability given the text before it."""

    value: Any
    probability: float
    # For an enum, a boolean or a constant: each value's probability, by its string or else its JSON text.
    probabilities: Mapping[str, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Started:
    item: int = 0
    prompt_tokens: int
    # None when decoding is greedy.
    seed: int | None
    # The prompt's tokens, if `prompt_logprobs` asked for them.
    prefill: tuple[Scored, ...] = ()
    warnings: tuple[str, ...] = ()
    # The adapter that answers, and the digest of the weights that it does so with.
    adapter: str = ""
    fingerprint: str = ""
    # When the request left the queue, by `time.perf_counter`.
    admitted_at: float = field(default=0.0, compare=False)


@dataclass(frozen=True, kw_only=True)
class Token:
    """One generated token, the end token included."""

    item: int = 0
    index: int
    token: Scored
    # What this token adds to the reply. Part of a character or of a stop string is held back.
    text: str
    top: tuple[Scored, ...] = ()
    # What this token adds to the thought.
    reasoning: str = ""


@dataclass(frozen=True, kw_only=True)
class Text:
    """Text that was held back and has no token left to carry it."""

    item: int = 0
    index: int
    text: str
    reasoning: str = ""


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A piece of the sample's call number `call`. Only the first piece has `id` and `name`."""

    item: int = 0
    index: int
    call: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""
    # As in `Call`.
    custom: bool = False


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    # JSON text or, for a custom tool, its input.
    arguments: str
    custom: bool = False


@dataclass(frozen=True, kw_only=True)
class Finished:
    item: int = 0
    index: int
    generated_text: str
    finish_reason: FinishReason
    generated_tokens: int
    valid: bool | None = None
    logprob: float | None = None
    alignment: Aligned | None = None
    tool_calls: tuple[Call, ...] = ()
    # None if the model did not think. Its tokens are also counted in `generated_tokens`.
    reasoning_content: str | None = None
    reasoning_tokens: int = 0
    # With `probabilities`: the odds of a `choice` grammar, or those of a JSON value's fields by JSON Pointer.
    choices: ChoiceOdds | None = None
    fields: Mapping[str, FieldOdds] | None = None
    # With `questions`: one for each, and no text.
    answers: tuple[LabelOdds, ...] = ()
    # If the schema has quotes: where each starts and ends in the source, in code points, by JSON Pointer.
    quotes: Mapping[str, tuple[int, int]] | None = None


@dataclass(frozen=True, kw_only=True)
class Ended:
    """The request is over. Only `distinct` can leave it with fewer than `n` samples."""

    item: int = 0
    # `distinct` found every string of the language.
    exhausted: bool = False
    # How many of the prompt's tokens an earlier request had left in the cache.
    cached_tokens: int = 0
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Failed:
    """The request is over, and its unfinished samples with it."""

    item: int = 0
    error: Exception


Event = Started | Token | Text | ToolCall | Finished | Ended | Failed


@dataclass
class Sample:
    finished: Finished
    tokens: list[Token]


@dataclass
class Reply:
    """All the events of one request, with its samples in order."""

    started: Started
    samples: list[Sample] = field(default_factory=list)
    ended: Ended = field(default_factory=Ended)


def collect(events: Iterable[Event]) -> list[Reply]:
    """One reply for each request of a batch, in order. Raises the first failure."""
    replies: dict[int, Reply] = {}
    tokens: dict[tuple[int, int], list[Token]] = {}
    for event in events:
        match event:
            case Started():
                replies[event.item] = Reply(event)
            case Token():
                tokens.setdefault((event.item, event.index), []).append(event)
            case Finished():
                replies[event.item].samples.append(Sample(event, tokens.pop((event.item, event.index), [])))
            case Ended():
                replies[event.item].ended = event
                replies[event.item].samples.sort(key=lambda sample: sample.finished.index)
            case Failed():
                raise event.error
    return [replies[item] for item in sorted(replies)]
