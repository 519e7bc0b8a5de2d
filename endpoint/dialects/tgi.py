"""Text Generation Inference's /generate, /generate_stream and error shape."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from endpoint.dialects.exchange import Deployment, Exchange, Fault, Json, Wire
from endpoint.dialects.fields import OPENAI_ONLY, PICTURES, Fields, protocol_arguments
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
from endpoint.events import Ended, Event, Finished, Reply, Sample, Scored, Started, Text, Token
from endpoint.request import Request
from endpoint.settings import Settings
from endpoint.values import as_text

_STATUSES = {"validation": 422, "generation": 424}
_TYPES = {"too_large": "validation", "unavailable": "healthcheck"}
# Stands in where an event is due and no token is, as when time runs out before the first.
_NO_TOKEN = Scored(-1, b"", None, False)


def _error(fault: Fault) -> tuple[int, Json]:
    body = {"error": fault.message, "error_type": _TYPES.get(fault.kind, fault.kind)}
    return _STATUSES.get(fault.kind, fault.status), body


WIRE = Wire(_error)


def parse(payload: object, deployment: Deployment, stream: bool = False) -> Exchange:
    body = Fields(payload)
    prompt = as_text("inputs", body.raw("inputs"))
    if not prompt:
        raise RequestError("inputs", "is empty; send some text")
    fields = Fields(body.raw("parameters", {}), "parameters")
    fields.refuse({"watermark": (False,), "n": (1,), "num_return_sequences": (1,), "distinct": (False,)})
    body.refuse_misplaced(("grammar", "alignment", "adapter_id"), "move it into parameters")
    for place in (body, fields):
        place.refuse_misplaced(PICTURES, "send it to POST /")
        place.refuse_misplaced(OPENAI_ONLY, "send parameters.grammar, or use /v1/chat/completions")
    # InferenceClient posts to whatever URL it was given, whether it streams or not.
    stream = stream or body.flag("stream")
    options = fields.options("tgi")
    best_of = options.get("best_of", 1)
    with_prefill = options.get("decoder_input_details", False)
    with_details = options.get("details", False) or with_prefill
    if stream and (best_of > 1 or with_prefill):
        name = "best_of" if best_of > 1 else "decoder_input_details"
        raise RequestError(name, "cannot be streamed; remove it or do not stream")

    arguments = _arguments(options, deployment.settings, has_parameters="parameters" in body)
    arguments["adapter"] = deployment.chosen(
        fields.raw("model", body.raw("model")), options.get("adapter_id")
    )
    if best_of > 1 and not arguments["sampling"].do_sample:
        raise RequestError("best_of", "needs sampling; set do_sample to true")
    if stream or with_details or best_of > 1:
        arguments["logprobs"] = options.get("top_n_tokens", 0)
    request = Request(prompt, n=best_of, prompt_logprobs=with_prefill, **arguments)
    echo = prompt if options.get("return_full_text") else ""
    if stream:
        streamer = Stream([request], [echo], deployment.settings.stream_special_tokens)
        return Exchange([request], streamer=streamer, field_names={"n": "best_of"})
    return Exchange([request], partial(_render, echo, with_details), field_names={"n": "best_of"})


def request_to_count(payload: object, settings: Settings) -> Request:
    """For /tokenize, which takes the same body. Its prompt may be empty, and so may its reply."""
    body = Fields(payload)
    options = Fields(body.raw("parameters", {}), "parameters").options("tgi")
    arguments = _arguments(options, settings, has_parameters="parameters" in body)
    scores_only = options.get("max_new_tokens") == 0
    return Request(as_text("inputs", body.raw("inputs")), prompt_logprobs=scores_only, **arguments)


def _arguments(options: Json, settings: Settings, has_parameters: bool) -> Json:
    do_sample = _samples(options, settings, has_parameters)
    arguments = protocol_arguments(options, settings, temperature=1.0, do_sample=do_sample)
    return {"template": "raw", "fill_context": "max_new_tokens" not in options} | arguments


def _samples(options: Json, settings: Settings, has_parameters: bool) -> bool:
    """TGI is greedy unless it is told to sample, or an option shapes the distribution."""
    if options.get("temperature", 1) != 1 or options.keys() & {"top_k", "top_p", "typical_p", "min_p"}:
        return True
    if "do_sample" in options:
        return bool(options["do_sample"])
    constraint = options.get("grammar")
    gbnf = constraint is not None and constraint.kind == "ebnf"
    alignment = options.get("alignment") or (constraint and settings.alignment)
    return not has_parameters or gbnf or alignment not in (None, "mask")


def _details(sample: Sample, started: Started) -> Json:
    details: Json = {
        "finish_reason": sample.finished.finish_reason,
        "generated_tokens": sample.finished.generated_tokens,
        "seed": started.seed,
        "prefill": tgi_prefill(started.prefill),
        "tokens": [tgi_token(event.token) for event in sample.tokens],
    }
    if any(event.top for event in sample.tokens):
        details["top_tokens"] = [[tgi_token(token) for token in event.top] for event in sample.tokens]
    return details


def _render(echo: str, with_details: bool, replies: list[Reply]) -> Json:
    (reply,) = replies
    best, *others = best_first(reply.samples)
    body: Json = {"generated_text": echo + best.finished.generated_text}
    body |= thought(best.finished) | results(best.finished)
    if warnings := warnings_of(reply):
        body["warnings"] = warnings
    if with_details:
        body["details"] = _details(best, reply.started)
    if with_details and others:
        body["details"]["best_of_sequences"] = [
            {"generated_text": echo + other.finished.generated_text} | _details(other, reply.started)
            for other in others
        ]
    return body


@dataclass
class _Pending:
    # The latest frame, and the one before it if the latest is a special token's.
    held: list[Json] = field(default_factory=list)
    count: int = 0


class Stream:
    """TGI's events. A sample's last token carries its result, so each token waits for what follows it."""

    def __init__(self, requests: Sequence[Request], echoes: Sequence[str], special_names: bool) -> None:
        self._requests = requests
        self._echoes = echoes
        self._special_names = special_names
        self._several = len(requests) > 1 or any(request.n > 1 for request in requests)
        self._started: dict[int, Started] = {}
        self._samples: dict[tuple[int, int], _Pending] = defaultdict(_Pending)
        self._finished: Counter[int] = Counter()
        # What may be a request's last frame, which also says how the request ended.
        self._last: dict[int, Json] = {}

    def __call__(self, events: Sequence[Event]) -> Iterator[Json]:
        # TGI's events have no place for the pieces of a tool call: the last one has the whole calls.
        for event in events:
            match event:
                case Started():
                    self._started[event.item] = event
                case Token():
                    yield from self._add(event)
                case Text():
                    yield from self._add_text(event)
                    yield from self._add_reasoning(event)
                case Finished():
                    yield from self._finish(event)
                case Ended() if event.item in self._last:
                    yield self._end(event)

    def _add(self, event: Token) -> Iterator[Json]:
        sample = self._samples[event.item, event.index]
        token = tgi_token(event.token)
        if not event.token.special:
            token["text"] = event.text
        else:
            yield from self._add_text(event)
            token["text"] = token["text"] if self._special_names else ""
        if not event.token.special or len(sample.held) > 1:
            yield from sample.held
            sample.held = []
        sample.count += 1
        frame: Json = {"index": sample.count, "token": token, "generated_text": None, "details": None}
        if event.reasoning:
            frame["reasoning"] = event.reasoning
        if event.top:
            frame["top_tokens"] = [tgi_token(token) for token in event.top]
        sample.held.append(frame | ({"item": event.item, "sample": event.index} if self._several else {}))

    def _add_text(self, event: Text | Token) -> Iterator[Json]:
        """Text that was held back goes on an ordinary token, because many clients skip the special ones."""
        held = self._samples[event.item, event.index].held
        if ordinary := [frame["token"] for frame in held if not frame["token"]["special"]]:
            ordinary[-1]["text"] += event.text
        elif event.text:
            yield from self._add(Token(item=event.item, index=event.index, token=_NO_TOKEN, text=event.text))

    def _add_reasoning(self, event: Text) -> Iterator[Json]:
        if not event.reasoning:
            return
        held = self._samples[event.item, event.index].held
        if held:
            held[-1]["reasoning"] = held[-1].get("reasoning", "") + event.reasoning
        else:
            stand_in = Token(item=event.item, index=event.index, token=_NO_TOKEN, text="")
            yield from self._add(replace(stand_in, reasoning=event.reasoning))

    def _finish(self, event: Finished) -> Iterator[Json]:
        if not self._samples[event.item, event.index].held:
            yield from self._add(Token(item=event.item, index=event.index, token=_NO_TOKEN, text=""))
        *earlier, frame = self._samples.pop((event.item, event.index)).held
        yield from earlier
        started = self._started[event.item]
        request = self._requests[event.item]
        frame["generated_text"] = self._echoes[event.item] + event.generated_text
        frame |= thought(event) | results(event)
        frame["details"] = {
            "finish_reason": event.finish_reason,
            "generated_tokens": event.generated_tokens,
            "seed": started.seed,
            "input_length": started.prompt_tokens,
        }
        if event.tool_calls:
            frame["tool_calls"] = tool_calls(event)
        if event.item in self._last:
            yield self._last.pop(event.item)
        self._finished[event.item] += 1
        if request.distinct or self._finished[event.item] == request.n:
            self._last[event.item] = frame
        else:
            yield frame

    def _end(self, event: Ended) -> Json:
        last = self._last.pop(event.item)
        if self._requests[event.item].distinct:
            last["exhausted"] = event.exhausted
        if "alignment" in last:
            last["alignment"]["exhausted"] = event.exhausted
        if warnings := self._started[event.item].warnings + event.warnings:
            last["warnings"] = list(warnings)
        return last
