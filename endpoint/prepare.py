"""Preparing a request on its caller's thread: its limits, its defaults, its prompt and its grammar."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace

from endpoint.decoding.task import Task
from endpoint.errors import RequestError
from endpoint.events import Event
from endpoint.grammar.grammar import GrammarCache
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.model.loaded import LoadedModel
from endpoint.prompt.prompt import Prompt
from endpoint.request import Alignment, Request, Sampling
from endpoint.settings import Settings
from endpoint.tools import ToolUse
from endpoint.values import shown

_WARPERS = ("temperature", "top_p", "top_k", "min_p", "typical_p")
# Colder than this, float32 cannot tell sampling from greedy decoding.
_GREEDY_BELOW = 1e-5
# OpenAI's code, on which clients such as LangChain shorten the conversation and try again.
_TOO_LONG = "context_length_exceeded"


@dataclass(frozen=True)
class Capacity:
    """What the engine can take, which is fixed once it has started."""

    context_length: int
    # Rows in a step.
    width: int
    # Tokens in the key/value pool.
    slots: int
    # Masks are computed while the device runs a pass.
    overlaps: bool


@dataclass(frozen=True)
class Prepared:
    request: Request
    prompt: Prompt
    adapter: str
    task: Task
    translate: Callable[[Event], list[Event]]


class Preparer:
    """Thread-safe."""

    def __init__(
        self,
        loaded: LoadedModel,
        settings: Settings,
        vocabulary: Vocabulary,
        grammars: GrammarCache,
        tool_use: ToolUse,
        capacity: Capacity,
    ) -> None:
        self._loaded = loaded
        self._settings = settings
        self._vocabulary = vocabulary
        self._grammars = grammars
        self._tool_use = tool_use
        self._capacity = capacity

    def prepare(self, request: Request) -> Prepared:
        check_limits(request, self._settings)
        adapter = self._loaded.adapters.resolve(request.adapter)
        plan = self._tool_use.prepare(request)
        for_tools_alone = plan.constraint is not None and request.constraint is None
        # The deployment's default alignment is for a caller's own grammar.
        alignment = request.alignment or ("mask" if for_tools_alone else None)
        request = replace(request, constraint=plan.constraint, alignment=alignment)
        try:
            return Prepared(request, plan.prompt, adapter, self._task(request, plan.prompt), plan.translate)
        except RequestError as error:
            if for_tools_alone and error.field == "grammar":
                raise RequestError("tools", error.reason) from None
            raise

    def _task(self, request: Request, prompt: Prompt) -> Task:
        settings, constraint = self._settings, request.constraint
        sampling, alignment = choose_method(request, settings, self._loaded.default_sampling)
        for token, _ in sampling.logit_bias:
            if not 0 <= token < self._vocabulary.size:
                raise RequestError(
                    "logit_bias", f"{shown(token)} is not a token id below {self._vocabulary.size}"
                )
        if constraint and request.forced_prefix:
            raise RequestError("grammar", "cannot be combined with completing a partly typed word")
        if request.prompt_logprobs and self._loaded.model.config.is_encoder_decoder:
            raise RequestError(
                "decoder_input_details", "an encoder-decoder does not score its prompt; remove it"
            )
        budget = token_budget(request, settings, len(prompt.ids), self._capacity.context_length)
        # Samples run side by side as far as the pool is likely to hold them. This must not depend on how busy
        # the engine is, or a seed would not give the same samples again.
        room = (self._capacity.slots - len(prompt.ids)) // min(budget, 512)
        new_text = prompt.is_chat or self._loaded.model.config.is_encoder_decoder
        return Task(
            vocabulary=self._vocabulary,
            prompt=prompt.ids,
            sampling=sampling,
            max_new_tokens=budget,
            # 53 bits survive JSON clients that read numbers as doubles.
            seed=secrets.randbits(53) if request.seed is None else request.seed,
            grammar=self._grammars.get(constraint) if constraint else None,
            token_grammar=constraint is not None and constraint.kind == "lark",
            json=constraint is not None and constraint.kind == "json",
            alignment=alignment,
            n=request.n,
            distinct=request.distinct,
            max_attempts=request.max_attempts or max(1000, 50 * request.n),
            particles=request.particles or max(16, min(request.n, 256)),
            stop=request.stop,
            forced_prefix=request.forced_prefix,
            strip_leading_space=new_text and not constraint and self._vocabulary.strips_leading_space,
            logprobs=request.logprobs,
            width=max(1, min(self._capacity.width, room)),
            # What `distinct` rules out depends on when it is asked.
            overlaps=self._capacity.overlaps and not request.distinct,
        )


def check_limits(request: Request, settings: Settings) -> None:
    for field, value, setting in (
        ("n", request.n, "max_n"),
        ("particles", request.particles, "max_n"),
        ("max_time", request.max_time, "max_time_limit"),
        ("max_new_tokens", None if request.fill_context else request.max_new_tokens, "max_new_tokens_limit"),
        ("stop", len(request.stop), "max_stop_strings"),
        ("stop", max(map(len, request.stop), default=0), "max_stop_chars"),
    ):
        limit = getattr(settings, setting)
        if value is not None and limit is not None and value > limit:
            raise RequestError(
                field, f"{shown(value)} is over the limit of {limit}; lower it or raise {setting}"
            )


def choose_method(request: Request, settings: Settings, model: Sampling) -> tuple[Sampling, Alignment]:
    """The sampling options, with `do_sample` decided, and the alignment."""
    given, constraint = request.sampling, request.constraint
    gbnf = constraint is not None and constraint.kind == "ebnf"
    alignment = request.alignment or (constraint and settings.alignment) or ("asap" if gbnf else "mask")
    if alignment != "mask" and constraint is None:
        raise RequestError("alignment", f"{alignment} needs a grammar; send one, or leave alignment out")
    # The true odds are those at temperature 1, whatever the checkpoint recommends for chat.
    defaults = Sampling(do_sample=True) if gbnf or alignment != "mask" else model
    chosen = {name: getattr(given, name) for name in _WARPERS if getattr(given, name) is not None}
    warpers = {name: getattr(defaults, name) for name in _WARPERS} | chosen
    asked = bool(chosen) or request.n > 1 or bool(defaults.do_sample)
    hot = warpers["temperature"] is None or warpers["temperature"] >= _GREEDY_BELOW
    sampled = hot and (asked if given.do_sample is None else given.do_sample)
    if sampled:
        return replace(given, do_sample=True, **warpers), alignment
    remedy = "leave out do_sample=false and temperature=0"
    if request.alignment not in (None, "mask"):
        raise RequestError("alignment", f"{alignment} draws samples, but this request is greedy; {remedy}")
    if request.distinct and request.n > 1 and constraint is None:
        raise RequestError("distinct", f"greedy decoding has only one outcome; {remedy}")
    return replace(given, do_sample=False), "mask"


def token_budget(request: Request, settings: Settings, prompt_tokens: int, context: int) -> int:
    # Named only where raising it would help.
    limit = f"{context} (max_total_tokens)" if context == settings.max_total_tokens else str(context)
    room, asked = context - prompt_tokens, request.max_new_tokens
    if room < 1:
        raise RequestError(
            "inputs",
            f"the prompt has {prompt_tokens} tokens, too many for a context of "
            f"{limit}; shorten it or set truncate",
            _TOO_LONG,
        )
    if asked is not None and asked > room and not request.fill_context:
        raise RequestError(
            "max_new_tokens",
            f"{shown(asked)} new tokens after a prompt of {prompt_tokens} do not fit the context of "
            f"{limit}; ask for at most {room}, shorten the prompt or set truncate",
            _TOO_LONG,
        )
    least = request.sampling.min_new_tokens or 0
    default = room if request.fill_context else max(settings.max_new_tokens, least)
    budget = min(asked or default, room, settings.max_new_tokens_limit or room)
    if least > budget:
        raise RequestError("min_new_tokens", f"{shown(least)} is more than the {budget} allowed; lower it")
    return budget
