"""The handler's own payload and reply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, get_args

from endpoint.errors import RequestError
from endpoint.events import Reply, Sample, Scored, Token
from endpoint.request import Alignment, Image, Message, Request, Sampling, Template
from endpoint.request.constraint import parse_constraint
from endpoint.request.messages import parse_messages
from endpoint.request.tools import parse_tools
from endpoint.settings import ResponseStyle, Settings
from endpoint.values import (
    as_bool,
    as_choice,
    as_float,
    as_int,
    as_text,
    as_texts,
    canonical_name,
    shown,
    suggestion,
)

_Reader = Callable[[str, Any], Any]


def _one_of(choices: Any) -> _Reader:
    return lambda field, value: as_choice(field, value, get_args(choices))


def _as_list(field: str, value: object) -> tuple[object, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _as_bias(field: str, value: object) -> tuple[tuple[int, float], ...]:
    if not isinstance(value, Mapping):
        raise RequestError(field, f'must map token ids to numbers, as in {{"42": -100}}, not {shown(value)}')
    return tuple(sorted((as_int(field, token), as_float(field, bias)) for token, bias in value.items()))


_READERS: dict[str, _Reader] = {
    **dict.fromkeys(("max_new_tokens", "min_new_tokens", "top_k", "seed", "n", "truncate"), as_int),
    **dict.fromkeys(("max_attempts", "particles", "best_of", "top_n_tokens"), as_int),
    **dict.fromkeys(("max_time", "temperature", "top_p", "min_p", "typical_p"), as_float),
    **dict.fromkeys(("repetition_penalty", "frequency_penalty", "presence_penalty"), as_float),
    **dict.fromkeys(
        ("do_sample", "distinct", "details", "decoder_input_details", "return_full_text"), as_bool
    ),
    **dict.fromkeys(("stream", "watermark", "parallel_tool_calls"), as_bool),
    **dict.fromkeys(("images", "segs", "depths"), _as_list),
    **dict.fromkeys(("tools", "tool_choice"), lambda field, value: value),
    "template": _one_of(Template),
    "alignment": _one_of(Alignment),
    "response_style": _one_of(ResponseStyle),
    "grammar": lambda field, value: parse_constraint(value, field),
    "adapter_id": as_text,
    "stop": as_texts,
    "logit_bias": _as_bias,
}
_ALIASES = {"num_return_sequences": "n", "stop_sequences": "stop"}
_SAMPLING = {option.name for option in fields(Sampling)}
_PASSED_ON = {
    "template",
    "truncate",
    "seed",
    "n",
    "distinct",
    "alignment",
    "stop",
    "max_new_tokens",
    "max_time",
}
_PASSED_ON |= {"max_attempts", "particles"}


@dataclass(frozen=True)
class Call:
    """A payload: its requests, and how to shape the reply."""

    requests: tuple[Request, ...]
    batch: bool
    style: ResponseStyle
    details: bool = False
    return_full_text: bool = False
    stream: bool = False
    best_of: int = 1


def parse(payload: object, settings: Settings) -> Call:
    if not isinstance(payload, Mapping):
        raise RequestError("payload", f'must be an object such as {{"inputs": "Hi"}}, not {shown(payload)}')
    inputs, options = _split(payload)
    prompts, batch = _prompts(inputs)
    if options.get("watermark"):
        raise RequestError("watermark", "is not supported; remove it")
    full_text = options.get("return_full_text", False)
    if full_text and not all(isinstance(prompt, str) for prompt in prompts):
        raise RequestError("return_full_text", "needs a string as inputs, not chat messages; remove it")
    details = any(options.get(name) for name in ("details", "decoder_input_details", "top_n_tokens"))
    best_of, top = options.get("best_of", 1), options.get("top_n_tokens", 0)
    if best_of != 1:
        if best_of < 1 or options.setdefault("n", 1) != 1 or options.get("stream"):
            raise RequestError("best_of", "must be 1 or more, and cannot be combined with n or stream")
        options["n"] = best_of
    if not 0 <= top <= 20:
        raise RequestError("top_n_tokens", f"must be between 0 and 20, not {shown(top)}")
    shared: dict[str, Any] = {
        **{name: options[name] for name in _PASSED_ON & options.keys()},
        "sampling": Sampling(**{name: options[name] for name in _SAMPLING & options.keys()}),
        "constraint": options.get("grammar"),
        "adapter": options.get("adapter_id"),
        "tools": parse_tools(
            options.get("tools"), options.get("tool_choice"), options.get("parallel_tool_calls", True)
        ),
        "images": (
            *(Image(source, "image") for source in options.get("images", ())),
            *(Image(source, "seg") for source in options.get("segs", ())),
            *(Image(source, "depth") for source in options.get("depths", ())),
        ),
        "logprobs": top if details or best_of > 1 or options.get("stream") else None,
        "prompt_logprobs": options.get("decoder_input_details", False),
    }
    requests = tuple(Request(prompt, **shared) for prompt in prompts)
    style = options.get("response_style", settings.response_style)
    if shared["tools"] and style != "generated_text":
        raise RequestError("response_style", f"{style} has no place for tool calls; use generated_text")
    return Call(requests, batch, style, details, full_text, options.get("stream", False), best_of)


def option_name(spelling: object) -> str:
    name = canonical_name(spelling)
    return _ALIASES.get(name, name)


def _split(payload: Mapping[Any, Any]) -> tuple[object, dict[str, Any]]:
    entries, options = list(payload.items()), dict[str, Any]()
    for spelling, value in entries:
        name = option_name(spelling)
        if value is None:
            continue
        if name == "parameters" and payload.get(spelling) is value:
            if not isinstance(value, Mapping):
                raise RequestError("parameters", f"must be an object, not {shown(value)}")
            entries.extend(value.items())
            continue
        if name != "inputs" and name not in _READERS:
            known = [*_READERS, *_ALIASES, "inputs", "parameters"]
            raise RequestError(
                shown(str(spelling))[1:].rstrip("'"), f"is not an option; {suggestion(name, known)}"
            )
        read = value if name == "inputs" else _READERS[name](name, value)
        if read is not None and options.setdefault(name, read) != read:
            raise RequestError(name, "is given twice with different values; keep one")
    return options.pop("inputs", None), options


def _prompts(inputs: object) -> tuple[list[str | tuple[Message, ...]], bool]:
    def one(value: object, field: str) -> str | tuple[Message, ...]:
        return parse_messages(value, field) if isinstance(value, list | tuple) else as_text(field, value)

    if not isinstance(inputs, str | list | tuple) or inputs in ([], ()):
        found = (
            "is missing" if inputs is None else "is empty" if inputs in ([], ()) else f"is {shown(inputs)}"
        )
        raise RequestError("inputs", f"{found}; send a string, a list of chat messages, or a list of either")
    if isinstance(inputs, str) or isinstance(inputs[0], Mapping):
        return [one(inputs, "inputs")], False
    return [one(entry, f"inputs[{place}]") for place, entry in enumerate(inputs)], True


def render(call: Call, replies: list[Reply]) -> Any:
    results: list[list[Any]] = []
    for request, reply in zip(call.requests, replies, strict=True):
        samples = reply.samples
        if call.best_of > 1:
            samples = sorted(samples, key=_mean_logprob, reverse=True)
        items = [render_sample(call, request, reply, sample) for sample in samples]
        if call.best_of > 1:
            items, others = items[:1], items[1:]
            if call.details:
                sequences = [
                    {"generated_text": other["generated_text"], **other["details"]} for other in others
                ]
                items[0]["details"]["best_of_sequences"] = sequences
        results.append(
            items if call.style == "generated_text" else [item["generated_text"] for item in items]
        )
    result = results if call.batch else results[0]
    return {"prediction": result} if call.style == "prediction" else result


def render_sample(call: Call, request: Request, reply: Reply, sample: Sample) -> dict[str, Any]:
    finished = sample.finished
    prefix = request.prompt if call.return_full_text and isinstance(request.prompt, str) else ""
    item: dict[str, Any] = {
        "generated_text": prefix + finished.generated_text,
        "finish_reason": finished.finish_reason,
    }
    if finished.tool_calls:
        item["tool_calls"] = [
            {"id": made.id, "type": "function", "function": {"name": made.name, "arguments": made.arguments}}
            for made in finished.tool_calls
        ]
    if finished.valid is not None:
        item["valid"] = finished.valid
    if finished.logprob is not None:
        item["logprob"] = finished.logprob
    if aligned := finished.alignment:
        item["alignment"] = {
            "method": aligned.method,
            # The best of several draws is not itself a draw.
            "exact": aligned.exact and call.best_of == 1,
            "attempts": aligned.attempts,
            "exhausted": reply.ended.exhausted,
            "valid_probability": list(aligned.valid_probability),
        }
    if warnings := reply.started.warnings + reply.ended.warnings:
        item["warnings"] = list(warnings)
    if call.details:
        item["details"] = _details(request, reply, sample.tokens) | {"finish_reason": finished.finish_reason}
    return item


def _details(request: Request, reply: Reply, tokens: list[Token]) -> dict[str, Any]:
    details: dict[str, Any] = {
        "generated_tokens": len(tokens),
        "prompt_tokens": reply.started.prompt_tokens,
        "seed": reply.started.seed,
        "prefill": [{k: v for k, v in _token(t).items() if k != "special"} for t in reply.started.prefill],
        "tokens": [_token(event.token) for event in tokens],
    }
    if request.logprobs:
        details["top_tokens"] = [[_token(token) for token in event.top] for event in tokens]
    return details


def _token(token: Scored) -> dict[str, Any]:
    text = token.piece.decode(errors="replace")
    return {"id": token.id, "text": text, "logprob": token.logprob, "special": token.special}


def _mean_logprob(sample: Sample) -> tuple[bool, float]:
    """A valid sample beats any that is not."""
    logprobs = [event.token.logprob or 0.0 for event in sample.tokens]
    return bool(sample.finished.valid), sum(logprobs) / len(logprobs) if logprobs else float("-inf")
