"""What OpenAI's chat and completion replies share: the envelope, usage, finish reasons and errors."""

import math
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence

from endpoint.dialects.exchange import Deployment, Fault, Json, Wire
from endpoint.events import Ended, Event, Finished, Reply, Scored, Started

_TYPES = {
    "unauthorized": ("authentication_error", "invalid_api_key"),
    "overloaded": ("rate_limit_error", "rate_limit_exceeded"),
    "unavailable": ("server_error", "service_unavailable"),
    "generation": ("server_error", None),
}


def _error(fault: Fault) -> tuple[int, Json]:
    kind, code = _TYPES.get(fault.kind, ("invalid_request_error", None))
    return fault.status, {
        "error": {"message": fault.message, "type": kind, "param": fault.field, "code": code}
    }


WIRE = Wire(_error, last=b"data: [DONE]\n\n")


def models(deployment: Deployment, created: int) -> list[Json]:
    card = {"object": "model", "created": created, "owned_by": "endpoint"}
    return [{"id": name} | card for name in deployment.model_names]


def envelope(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def finish_reason(finished: Finished) -> str:
    # Text that a stop string cut short of its grammar must not look like a normal finish either.
    if finished.finish_reason in ("length", "time") or finished.valid is False:
        return "length"
    return "tool_calls" if finished.tool_calls else "stop"


def logprob(token: Scored) -> float | None:
    """JSON has no infinity, and -9999 is what OpenAI sends in its place."""
    return -9999.0 if token.logprob == -math.inf else token.logprob


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def whole(head: Json, choices: list[Json], replies: Sequence[Reply], distinct: bool) -> Json:
    prompt = sum(reply.started.prompt_tokens for reply in replies)
    completion = sum(sample.finished.generated_tokens for reply in replies for sample in reply.samples)
    body = head | {"choices": choices, "usage": _usage(prompt, completion)}
    if warnings := [text for reply in replies for text in reply.started.warnings + reply.ended.warnings]:
        body["warnings"] = list(dict.fromkeys(warnings))
    exhausted = all(reply.ended.exhausted for reply in replies)
    for choice in choices:
        if "alignment" in choice:
            choice["alignment"]["exhausted"] = exhausted
    return body | ({"exhausted": exhausted} if distinct else {})


class Chunks:
    """Wraps each choice that `choices` makes of an event in a chunk, and ends with the totals."""

    def __init__(
        self, head: Json, choices: Callable[[Event], Iterable[Json]], items: int, usage: bool, distinct: bool
    ) -> None:
        self._head = head | ({"usage": None} if usage else {})
        self._choices = choices
        self._items = items
        self._usage = usage
        self._distinct = distinct
        self._prompt_tokens = self._completion_tokens = 0
        self._exhausted = True
        self._warnings: list[str] = []

    def __call__(self, events: Sequence[Event]) -> Iterator[Json]:
        for event in events:
            match event:
                case Started():
                    self._prompt_tokens += event.prompt_tokens
                    self._warnings += event.warnings
                case Finished():
                    self._completion_tokens += event.generated_tokens
                case Ended():
                    self._items -= 1
                    self._exhausted &= event.exhausted
                    self._warnings += event.warnings
            for choice in self._choices(event):
                yield self._chunk([choice])
            # Many clients read choices[0] unchecked, so only one that asked gets a chunk with no choices.
            if isinstance(event, Ended) and not self._items and (self._usage or self._distinct):
                last = self._chunk([]) | ({"exhausted": self._exhausted} if self._distinct else {})
                usage = _usage(self._prompt_tokens, self._completion_tokens)
                yield last | ({"usage": usage} if self._usage else {})

    def _chunk(self, choices: list[Json]) -> Json:
        warnings, self._warnings = self._warnings, []
        return self._head | {"choices": choices} | ({"warnings": warnings} if warnings else {})
