"""What a sample has besides its text, declared once. Every dialect renders by this table; /docs shows it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from endpoint.events import Call, Ended, Finished, Reply, Sample, Scored, Started, ToolCall
from endpoint.request.value_types import BOOLEAN, INTEGER, NUMBER, STRING, Schema, array, mapping, record

Json = dict[str, Any]


@dataclass(frozen=True)
class Result:
    name: str
    # None leaves the field out of the reply.
    value: Callable[[Finished], object]
    schema: Schema
    meaning: str


def _alignment(finished: Finished) -> Json | None:
    aligned = finished.alignment
    if aligned is None:
        return None
    return {
        "method": aligned.method,
        "exact": aligned.exact,
        "attempts": aligned.attempts,
        "valid_probability": list(aligned.valid_probability),
    }


def _probabilities(finished: Finished) -> Json | None:
    return dict(finished.choices.probabilities) if finished.choices else None


def _valid_probability(finished: Finished) -> float | None:
    return finished.choices.valid_probability if finished.choices else None


def _accepted(finished: Finished) -> bool | None:
    return finished.choices.accepted if finished.choices else None


def _bounds(finished: Finished) -> Json | None:
    if finished.choices is None or not finished.choices.bounds:
        return None
    return {choice: list(bounds) for choice, bounds in finished.choices.bounds.items()}


def _fields(finished: Finished) -> Json | None:
    if finished.fields is None:
        return None
    entries: Json = {}
    for pointer, odds in finished.fields.items():
        entries[pointer] = {"value": odds.value, "probability": odds.probability}
        if odds.probabilities is not None:
            entries[pointer]["probabilities"] = dict(odds.probabilities)
    return entries


def _quotes(finished: Finished) -> Json | None:
    if finished.quotes is None:
        return None
    return {pointer: {"start": start, "end": end} for pointer, (start, end) in finished.quotes.items()}


_SPAN = record("start", "end", start=INTEGER, end=INTEGER)
_INTERVAL = array(NUMBER) | {"minItems": 2, "maxItems": 2}
_ALIGNMENT = record(
    method=STRING, exact=BOOLEAN, attempts=INTEGER, exhausted=BOOLEAN, valid_probability=_INTERVAL
)
_FIELD = record("value", "probability", value={}, probability=NUMBER, probabilities=mapping(NUMBER))

RESULTS = (
    Result(
        "valid", lambda finished: finished.valid, BOOLEAN, "With a grammar: the answer is in its language"
    ),
    Result("logprob", lambda finished: finished.logprob, NUMBER, "With an aligned method: of the sample"),
    Result("alignment", _alignment, _ALIGNMENT, "How the sample was drawn"),
    Result("probabilities", _probabilities, mapping(NUMBER), "Of each choice, given that the reply is one"),
    Result("valid_probability", _valid_probability, NUMBER, "That the model writes a choice by itself"),
    Result("probability_bounds", _bounds, mapping(_INTERVAL), "For each choice, if scoring was cut short"),
    Result("accepted", _accepted, BOOLEAN, "With a calibration: the choice passes its threshold"),
    Result("fields", _fields, mapping(_FIELD), "The odds of each scalar of a JSON reply, by JSON Pointer"),
    Result("quotes", _quotes, mapping(_SPAN), "Where each quote is in the source, by JSON Pointer"),
)


def results(finished: Finished) -> Json:
    """The fields that this sample has. Every protocol gives them the same names."""
    values = {result.name: result.value(finished) for result in RESULTS}
    return {name: value for name, value in values.items() if value is not None}


def thought(finished: Finished) -> Json:
    return {"reasoning_content": finished.reasoning_content} if finished.reasoning_content else {}


def call_fields(call: Call | ToolCall) -> Json:
    """A call, or a piece of one. Only the first piece says which tool it is for."""
    kind, key = ("custom", "input") if call.custom else ("function", "arguments")
    if call.name is None:
        return {kind: {key: call.arguments}}
    return {"id": call.id, "type": kind, kind: {"name": call.name, key: call.arguments}}


def tool_calls(finished: Finished) -> list[Json]:
    return [call_fields(call) for call in finished.tool_calls]


def warnings_of(reply: Reply) -> list[str]:
    return [*reply.started.warnings, *reply.ended.warnings]


def token_usage(started: Started, finished: Finished, ended: Ended) -> Json:
    """As /v1/responses and /v1/decisions count."""
    return {
        "input_tokens": started.prompt_tokens,
        "input_tokens_details": {"cached_tokens": ended.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": finished.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
        "total_tokens": started.prompt_tokens + finished.generated_tokens,
    }


def tgi_token(token: Scored) -> Json:
    text = token.piece.decode(errors="replace")
    return {"id": token.id, "text": text, "logprob": token.logprob, "special": token.special}


def tgi_prefill(tokens: tuple[Scored, ...]) -> list[Json]:
    return [{key: part for key, part in tgi_token(token).items() if key != "special"} for token in tokens]


def best_first(samples: list[Sample]) -> list[Sample]:
    """By mean log-probability. A valid sample beats one that was cut off, and that beats one never begun."""

    def merit(sample: Sample) -> tuple[bool, bool, float]:
        began = bool(sample.tokens)
        total = sum(event.token.logprob or 0.0 for event in sample.tokens)
        return began, sample.finished.valid is not False, total / max(len(sample.tokens), 1)

    return sorted(samples, key=merit, reverse=True)
