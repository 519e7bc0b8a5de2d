"""Filling in what a request leaves open, and holding it to the deployment's limits."""

from dataclasses import replace

from endpoint.errors import RequestError
from endpoint.request import Alignment, Request, Sampling
from endpoint.settings import Settings
from endpoint.values import shown

_WARPERS = ("temperature", "top_p", "top_k", "min_p", "typical_p")
# Colder than this, float32 cannot tell sampling from greedy decoding.
_GREEDY_BELOW = 1e-5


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
        )
    if asked is not None and asked > room and not request.fill_context:
        raise RequestError(
            "max_new_tokens",
            f"{shown(asked)} new tokens after a prompt of {prompt_tokens} do not fit the context of "
            f"{limit}; ask for at most {room}, shorten the prompt or set truncate",
        )
    least = request.sampling.min_new_tokens or 0
    default = room if request.fill_context else max(settings.max_new_tokens, least)
    budget = min(asked or default, room, settings.max_new_tokens_limit or room)
    if least > budget:
        raise RequestError("min_new_tokens", f"{shown(least)} is more than the {budget} allowed; lower it")
    return budget
