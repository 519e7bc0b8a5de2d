"""What a caller asks for, whatever protocol carried it. `None` means "use the default"."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from endpoint.errors import RequestError
from endpoint.request.constraint import Constraint
from endpoint.request.tools import Tools
from endpoint.values import check_range, shown

Alignment = Literal["mask", "asap", "exact", "smc"]
Template = Literal["chat", "raw"]
# `role` and `content`, and any of `name`, `tool_calls` and `tool_call_id`. See `parse_messages`.
Message = Mapping[str, Any]


def _require_positive(name: str, value: float | None, high: float | None = None) -> None:
    if value is not None and (value <= 0 or (high is not None and value > high)):
        bounds = "above 0" if high is None else f"above 0 and at most {high}"
        raise RequestError(name, f"must be {bounds}, not {shown(value)}")


@dataclass(frozen=True)
class Sampling:
    """Every option that changes the distribution of the next token."""

    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    min_new_tokens: int | None = None
    logit_bias: tuple[tuple[int, float], ...] = ()
    no_repeat_ngram_size: int | None = None
    bad_words_ids: tuple[tuple[int, ...], ...] | None = None
    suppress_tokens: tuple[int, ...] | None = None
    begin_suppress_tokens: tuple[int, ...] | None = None
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] | None = None
    # Only a generation config states these.
    encoder_no_repeat_ngram_size: int | None = None
    min_length: int | None = None
    forced_bos_token_id: int | None = None

    def __post_init__(self) -> None:
        check_range("temperature", self.temperature, 0, 1e6)
        check_range("top_p", self.top_p, 0, 1)
        check_range("top_k", self.top_k, -1)  # 0 and -1 are how other servers spell "off"
        check_range("min_p", self.min_p, 0, 1)
        _require_positive("typical_p", self.typical_p, 1)
        check_range("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        check_range("presence_penalty", self.presence_penalty, -2, 2)
        check_range("min_new_tokens", self.min_new_tokens, 0)
        for _, bias in self.logit_bias:
            check_range("logit_bias", bias, -100, 100)


@dataclass(frozen=True)
class Image:
    """`source` is base64, a data URL, an http(s) URL, encoded bytes or a PIL image."""

    source: Any = field(repr=False)
    kind: Literal["image", "seg", "depth"] = "image"
    low_detail: bool = False


def placeholder(name: str) -> str:
    """Stands for an image in a text. The characters around it are ones that no text has."""
    return f"\ufdd4{name}\ufdd5"


@dataclass(frozen=True)
class Question:
    """Its instructions and descriptions are text, None, or JSON objects or lists."""

    kind: Literal["predicate", "choice", "score"]
    instructions: Any
    # A predicate's are True and False. A score's come lowest first, and are empty if only described.
    labels: tuple[str | bool, ...]
    descriptions: tuple[Any, ...]
    name: str | None = None
    # Each by the text that stands for it in the instructions or descriptions.
    images: Mapping[str, Image] = field(default_factory=dict)


@dataclass(frozen=True)
class State:
    """What questions are about: text or a JSON value, and its images by the text that stands for each."""

    value: Any
    images: Mapping[str, Image] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    # Text, chat messages, or token ids that are used as they are.
    prompt: str | tuple[Message, ...] | tuple[int, ...] = field(repr=False)
    template: Template | None = None
    # Images that are not inside a message's content.
    images: tuple[Image, ...] = ()
    # Keep only this many of the prompt's last tokens.
    truncate: int | None = None
    adapter: str | None = None
    # Only requests with the same salt share cached prefixes, whose use shows in `usage` and in timing.
    cache_salt: str = field(default="", repr=False)
    tools: Tools | None = field(default=None, repr=False)

    # Variables for the chat template, and two shorthands for the commonest ones.
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    max_reasoning_tokens: int | None = None
    # Leave the thought out of the text even where no grammar or tool holds the answer.
    answer_only: bool = False
    # The grammar holds from the first token, whatever the template says about thinking.
    ignores_thought: bool = False

    sampling: Sampling = Sampling()
    seed: int | None = None
    n: int = 1
    distinct: bool = False
    constraint: Constraint | None = field(default=None, repr=False)
    # The output must begin with these bytes, which are left out of the reply. Not with a constraint.
    forced_prefix: bytes = b""
    alignment: Alignment | None = None
    max_attempts: int | None = None
    particles: int | None = None

    max_new_tokens: int | None = None
    # Treat `max_new_tokens` as a wish: cut it to fit, and by default use all that the context leaves.
    fill_context: bool = False
    max_time: float | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    skip_special_tokens: bool = True

    # None: no log-probabilities. 0: each token's own. More: that many alternatives too.
    logprobs: int | None = None
    prompt_logprobs: bool = False
    # Compute the odds of each choice, or of each field of a JSON value.
    probabilities: bool = False
    # These are answered, and nothing is generated. They are about `state`, or else about the prompt.
    questions: tuple[Question, ...] = field(default=(), repr=False)
    state: State | None = field(default=None, repr=False)
    # The text that quotes are stretches of. By default the last user message, or the prompt.
    quote_from: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_range("truncate", self.truncate, 1)
        check_range("seed", self.seed, -(2**63), 2**64 - 1)
        check_range("n", self.n, 1)
        check_range("max_attempts", self.max_attempts, 1)
        check_range("particles", self.particles, 1)
        # Scoring a prompt is worth a request even if nothing is generated.
        check_range("max_new_tokens", self.max_new_tokens, 0 if self.prompt_logprobs else 1)
        check_range("max_reasoning_tokens", self.max_reasoning_tokens, 0)
        _require_positive("max_time", self.max_time)
        check_range("logprobs", self.logprobs, 0, 20)
        if "" in self.stop:
            raise RequestError("stop", "cannot hold an empty string; remove it")
