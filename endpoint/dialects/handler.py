"""The handler's own payload and reply."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from endpoint.dialects.answers import decision
from endpoint.dialects.results import (
    best_first,
    results,
    tgi_prefill,
    tgi_token,
    thought,
    tool_calls,
    warnings_of,
)
from endpoint.errors import RequestError
from endpoint.events import Reply, Sample
from endpoint.request import Image, Message, Request
from endpoint.request.messages import parse_messages
from endpoint.request.options import options_of, request_arguments
from endpoint.request.tools import parse_tools
from endpoint.settings import ResponseStyle, Settings
from endpoint.values import as_text, canonical_name, shown, suggestion

_OPTIONS = options_of("handler")
_ALIASES = {"num_return_sequences": "n", "stop_sequences": "stop"}


@dataclass(frozen=True)
class Payload:
    """Its requests, and how to shape the reply."""

    requests: tuple[Request, ...]
    batch: bool
    style: ResponseStyle
    details: bool = False
    return_full_text: bool = False
    stream: bool = False
    best_of: int = 1


def parse(payload: object, settings: Settings) -> Payload:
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
    best_of = options.get("best_of", 1)
    stream = options.get("stream", False)
    if best_of > 1:
        if options.get("n", 1) != 1 or stream:
            raise RequestError("best_of", "cannot be combined with n or stream")
        options["n"] = best_of
    arguments = request_arguments(options)
    arguments["tools"] = parse_tools(
        options.get("tools"), options.get("tool_choice"), options.get("parallel_tool_calls", True)
    )
    arguments["images"] = images_of(options)
    arguments["prompt_logprobs"] = options.get("decoder_input_details", False)
    if details or best_of > 1 or stream:
        arguments["logprobs"] = options.get("top_n_tokens", 0)
    requests = tuple(Request(prompt, **arguments) for prompt in prompts)
    style = options.get("response_style", settings.response_style)
    if "questions" in options:
        if stream:
            raise RequestError("stream", "the answers to questions come all at once; remove it")
        if (total := len(prompts) * len(options["questions"])) > settings.max_samples:
            reason = f"{total} answers in all are over the limit of {settings.max_samples}"
            raise RequestError("questions", f"{reason}; split the batch or raise max_samples")
        # The deployment's style is one of texts, and answers have none.
        style = options.get("response_style", "generated_text")
        if style != "generated_text":
            raise RequestError("response_style", f"{style} has no place for answers; use generated_text")
    if style != "generated_text" and (arguments["tools"] or options.get("probabilities")):
        lost = "tool calls" if arguments["tools"] else "probabilities"
        raise RequestError("response_style", f"{style} has no place for {lost}; use generated_text")
    return Payload(requests, batch, style, details, full_text, stream, best_of)


def images_of(options: Mapping[str, Any]) -> tuple[Image, ...]:
    return (
        *(Image(source, "image") for source in options.get("images", ())),
        *(Image(source, "seg") for source in options.get("segs", ())),
        *(Image(source, "depth") for source in options.get("depths", ())),
    )


def option_name(spelling: object) -> str:
    name = canonical_name(spelling)
    return _ALIASES.get(name, name)


def _split(payload: Mapping[Any, Any]) -> tuple[object, dict[str, Any]]:
    entries = list(payload.items())
    options: dict[str, Any] = {}
    for spelling, value in entries:
        name = option_name(spelling)
        if value is None:
            continue
        if name == "parameters" and payload.get(spelling) is value:
            if not isinstance(value, Mapping):
                raise RequestError("parameters", f"must be an object, not {shown(value)}")
            entries.extend(value.items())
            continue
        if name != "inputs" and name not in _OPTIONS:
            known = [*_OPTIONS, *_ALIASES, "inputs", "parameters"]
            raise RequestError(
                shown(str(spelling))[1:].rstrip("'"), f"is not an option; {suggestion(name, known)}"
            )
        read = value if name == "inputs" else _OPTIONS[name].type.read(name, value)
        if read is not None and options.setdefault(name, read) != read:
            raise RequestError(name, "is given twice with different values; keep one")
    return options.pop("inputs", None), options


def _prompts(inputs: object) -> tuple[list[str | tuple[Message, ...]], bool]:
    def one(value: object, field: str) -> str | tuple[Message, ...]:
        return parse_messages(value, field) if isinstance(value, list | tuple) else as_text(field, value)

    remedy = "send a string, a list of chat messages, or a list of either"
    if inputs is None:
        raise RequestError("inputs", f"is missing; {remedy}")
    if not isinstance(inputs, str | list | tuple):
        raise RequestError("inputs", f"is {shown(inputs)}; {remedy}")
    if inputs in ([], ()):
        raise RequestError("inputs", f"is empty; {remedy}")
    if isinstance(inputs, str) or isinstance(inputs[0], Mapping):
        return [one(inputs, "inputs")], False
    return [one(entry, f"inputs[{place}]") for place, entry in enumerate(inputs)], True


def render(call: Payload, replies: list[Reply]) -> Any:
    answers = [_items(call, request, reply) for request, reply in zip(call.requests, replies, strict=True)]
    result = answers if call.batch else answers[0]
    return {"prediction": result} if call.style == "prediction" else result


def _items(call: Payload, request: Request, reply: Reply) -> list[Any]:
    if request.questions:
        return [decision(request.questions, reply)]
    samples = best_first(reply.samples) if call.best_of > 1 else reply.samples
    items = [render_sample(call, request, reply, sample) for sample in samples]
    if call.best_of > 1:
        best, *others = items
        if call.details:
            sequences = [{"generated_text": other["generated_text"], **other["details"]} for other in others]
            best["details"]["best_of_sequences"] = sequences
        items = [best]
    if call.style == "generated_text":
        return items
    return [item["generated_text"] for item in items]


def render_sample(call: Payload, request: Request, reply: Reply, sample: Sample) -> dict[str, Any]:
    finished = sample.finished
    prefix = request.prompt if call.return_full_text and isinstance(request.prompt, str) else ""
    item: dict[str, Any] = {
        "generated_text": prefix + finished.generated_text,
        "finish_reason": finished.finish_reason,
        **thought(finished),
    }
    if finished.tool_calls:
        item["tool_calls"] = tool_calls(finished)
    item |= results(finished)
    if "alignment" in item:
        # The best of several draws is not itself a draw.
        item["alignment"]["exact"] &= call.best_of == 1
        item["alignment"]["exhausted"] = reply.ended.exhausted
    if warnings := warnings_of(reply):
        item["warnings"] = warnings
    if call.details:
        item["details"] = _details(request, reply, sample)
    return item


def _details(request: Request, reply: Reply, sample: Sample) -> dict[str, Any]:
    details: dict[str, Any] = {
        "generated_tokens": len(sample.tokens),
        "prompt_tokens": reply.started.prompt_tokens,
        "seed": reply.started.seed,
        "prefill": tgi_prefill(reply.started.prefill),
        "tokens": [tgi_token(event.token) for event in sample.tokens],
        "finish_reason": sample.finished.finish_reason,
    }
    if sample.finished.reasoning_tokens:
        details["reasoning_tokens"] = sample.finished.reasoning_tokens
    if request.logprobs:
        details["top_tokens"] = [[tgi_token(token) for token in event.top] for event in sample.tokens]
    return details
