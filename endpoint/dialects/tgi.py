"""Text Generation Inference's /generate, /generate_stream and error shape."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import get_args

from endpoint.dialects.exchange import Deployment, Exchange, Fault, Json, Wire, best_first
from endpoint.dialects.fields import (
    OPENAI_ONLY,
    PICTURES,
    Fields,
    read_sampling,
    read_shared,
    tool_calls,
    verdict,
)
from endpoint.errors import RequestError
from endpoint.events import Ended, Event, Finished, Reply, Sample, Scored, Started, Text, Token
from endpoint.request import Request, Template
from endpoint.request.constraint import parse_constraint
from endpoint.values import as_bool, as_choice, as_text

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
    best_of = fields.count("best_of") or 1
    with_prefill = fields.flag("decoder_input_details")
    with_details = fields.flag("details") or with_prefill
    if stream and (best_of > 1 or with_prefill):
        name = "best_of" if best_of > 1 else "decoder_input_details"
        raise RequestError(name, "cannot be streamed; remove it or do not stream")

    shared = read_shared(fields, deployment.settings)
    constraint = parse_constraint(fields.raw("grammar"))
    sampling = read_sampling(fields, 1.0)
    shaped = sampling.temperature != 1 or any(
        name in fields for name in ("top_k", "top_p", "typical_p", "min_p")
    )
    do_sample = fields.read(as_bool, "do_sample")
    if do_sample is None:
        gbnf = constraint is not None and constraint.kind == "ebnf"
        alignment = shared["alignment"] or (constraint and deployment.settings.alignment)
        do_sample = "parameters" not in body or gbnf or alignment not in (None, "mask")
    sampling = read_sampling(fields, 1.0, do_sample or shaped)
    if best_of > 1 and not sampling.do_sample:
        raise RequestError("best_of", "needs sampling; set do_sample to true")

    top = fields.count("top_n_tokens", low=0, high=20)
    budget = fields.count("max_new_tokens")
    request = Request(
        prompt,
        template=as_choice("template", fields.raw("template", "raw"), get_args(Template)),
        truncate=fields.count("truncate"),
        adapter=fields.read(as_text, "adapter_id"),
        sampling=sampling,
        n=best_of,
        constraint=constraint,
        max_new_tokens=budget,
        fill_context=budget is None,
        logprobs=(top or 0) if stream or with_details or best_of > 1 else None,
        prompt_logprobs=with_prefill,
        **shared,
    )
    echo = prompt if fields.flag("return_full_text") else ""
    if stream:
        streamer = Stream([request], [echo], deployment.settings.stream_special_tokens)
        return Exchange([request], streamer=streamer, field_names={"n": "best_of"})
    return Exchange([request], partial(_render, echo, with_details), field_names={"n": "best_of"})


def _token(token: Scored) -> Json:
    text = token.piece.decode(errors="replace")
    return {"id": token.id, "text": text, "logprob": token.logprob, "special": token.special}


def _details(sample: Sample, started: Started) -> Json:
    details: Json = {
        "finish_reason": sample.finished.finish_reason,
        "generated_tokens": sample.finished.generated_tokens,
        "seed": started.seed,
        "prefill": [{k: v for k, v in _token(token).items() if k != "special"} for token in started.prefill],
        "tokens": [_token(event.token) for event in sample.tokens],
    }
    if any(event.top for event in sample.tokens):
        details["top_tokens"] = [[_token(token) for token in event.top] for event in sample.tokens]
    return details


def _render(echo: str, with_details: bool, replies: list[Reply]) -> Json:
    (reply,) = replies
    best, *others = best_first(reply.samples)
    body: Json = {"generated_text": echo + best.finished.generated_text} | verdict(best.finished)
    if warnings := reply.started.warnings + reply.ended.warnings:
        body["warnings"] = list(warnings)
    if with_details:
        body["details"] = _details(best, reply.started)
    if with_details and others:
        body["details"]["best_of_sequences"] = [
            {"generated_text": echo + other.finished.generated_text} | _details(other, reply.started)
            for other in others
        ]
    return body


@dataclass
class _Sample:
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
        self._samples: dict[tuple[int, int], _Sample] = defaultdict(_Sample)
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
                case Finished():
                    yield from self._finish(event)
                case Ended() if event.item in self._last:
                    yield self._end(event)

    def _add(self, event: Token) -> Iterator[Json]:
        sample, token = self._samples[event.item, event.index], _token(event.token)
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
        if event.top:
            frame["top_tokens"] = [_token(token) for token in event.top]
        sample.held.append(frame | ({"item": event.item, "sample": event.index} if self._several else {}))

    def _add_text(self, event: Text | Token) -> Iterator[Json]:
        """Text that was held back goes on an ordinary token, because many clients skip the special ones."""
        held = self._samples[event.item, event.index].held
        if ordinary := [frame["token"] for frame in held if not frame["token"]["special"]]:
            ordinary[-1]["text"] += event.text
        elif event.text:
            yield from self._add(Token(item=event.item, index=event.index, token=_NO_TOKEN, text=event.text))

    def _finish(self, event: Finished) -> Iterator[Json]:
        if not self._samples[event.item, event.index].held:
            yield from self._add(Token(item=event.item, index=event.index, token=_NO_TOKEN, text=""))
        *earlier, frame = self._samples.pop((event.item, event.index)).held
        yield from earlier
        started, request = self._started[event.item], self._requests[event.item]
        frame |= verdict(event) | {"generated_text": self._echoes[event.item] + event.generated_text}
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
