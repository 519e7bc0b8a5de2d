"""What the replies of OpenAI's routes share: the envelope, usage, finish reasons and errors."""

import math
import time
import uuid
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from endpoint.dialects.exchange import Deployment, Fault, Json, Wire
from endpoint.events import Ended, Event, Finished, Reply, Scored, Started, Token

_TYPES = {
    "unauthorized": ("authentication_error", "invalid_api_key"),
    "forbidden": ("permission_error", None),
    "overloaded": ("rate_limit_error", "rate_limit_exceeded"),
    "unavailable": ("server_error", "service_unavailable"),
    "generation": ("server_error", None),
}


def _error(fault: Fault) -> tuple[int, Json]:
    kind, code = _TYPES.get(fault.kind, ("invalid_request_error", None))
    return fault.status, {
        "error": {"message": fault.message, "type": kind, "param": fault.field, "code": fault.code or code}
    }


WIRE = Wire(_error, last=b"data: [DONE]\n\n")


def models(deployment: Deployment, created: int) -> list[Json]:
    card = {"object": "model", "created": created, "owned_by": "endpoint"}
    return [{"id": name} | card for name in deployment.model_names]


def head(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def finish_reason(finished: Finished) -> str:
    # Text that a stop string cut short of its grammar must not look like a normal finish either.
    if finished.finish_reason in ("length", "time") or finished.valid is False:
        return "length"
    return "tool_calls" if finished.tool_calls else "stop"


def logprob(token: Scored) -> float | None:
    """JSON has no infinity, and -9999 is what OpenAI sends in its place."""
    return -9999.0 if token.logprob == -math.inf else token.logprob


def token_logprobs(tokens: Iterable[Token], unlisted: Container[int]) -> list[Json]:
    def scored(token: Scored) -> Json:
        text = token.piece.decode(errors="replace")
        return {"token": text, "logprob": logprob(token), "bytes": list(token.piece)}

    return [
        scored(event.token) | {"top_logprobs": [scored(token) for token in event.top]}
        for event in tokens
        if event.token.id not in unlisted
    ]


def answered_by(started: Started) -> Json:
    """`model` is a name that stays when weights change. These say which weights answered."""
    return {"adapter": started.adapter, "system_fingerprint": started.fingerprint}


@dataclass
class _Totals:
    """What a reply's events add up to, whether it is sent whole or streamed."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0
    reasoning: int = 0
    exhausted: bool = True
    warnings: list[str] = field(default_factory=list)

    def add(self, event: Event) -> None:
        match event:
            case Started():
                self.prompt += event.prompt_tokens
                self.warnings += event.warnings
            case Finished():
                self.completion += event.generated_tokens
                self.reasoning += event.reasoning_tokens
            case Ended():
                self.cached += event.cached_tokens
                self.exhausted &= event.exhausted
                self.warnings += event.warnings

    def new_warnings(self) -> Json:
        """The field for those that came since the last call, if any did."""
        warnings, self.warnings = self.warnings, []
        return {"warnings": list(dict.fromkeys(warnings))} if warnings else {}

    def usage(self) -> Json:
        usage: Json = {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        }
        if self.reasoning:
            usage["completion_tokens_details"] = {"reasoning_tokens": self.reasoning}
        return usage


def whole(head: Json, choices: list[Json], replies: Sequence[Reply], distinct: bool) -> Json:
    totals = _Totals()
    for reply in replies:
        totals.add(reply.started)
        for sample in reply.samples:
            totals.add(sample.finished)
        totals.add(reply.ended)
    body = head | answered_by(replies[0].started) | {"choices": choices, "usage": totals.usage()}
    for choice in choices:
        if "alignment" in choice:
            choice["alignment"]["exhausted"] = totals.exhausted
    if distinct:
        body["exhausted"] = totals.exhausted
    return body | totals.new_warnings()


class Chunks:
    """Wraps each choice that `choices` makes of an event in a chunk, and ends with the totals."""

    def __init__(
        self, head: Json, choices: Callable[[Event], Iterable[Json]], items: int, usage: bool, distinct: bool
    ) -> None:
        self._head = head | ({"usage": None} if usage else {})
        self._choices = choices
        self._items = items
        self._wants_usage = usage
        self._distinct = distinct
        self._totals = _Totals()
        # A choice's last chunk waits for the next event, which may bring the warnings of the request's end.
        self._closing: Json | None = None

    def __call__(self, events: Sequence[Event]) -> Iterator[Json]:
        for event in events:
            self._totals.add(event)
            self._items -= isinstance(event, Ended)
            if isinstance(event, Started):
                self._head |= answered_by(event)
            if self._closing is not None:
                yield self._chunk([self._closing])
                self._closing = None
            for choice in self._choices(event):
                if choice["finish_reason"] is None:
                    yield self._chunk([choice])
                else:
                    self._closing = choice
            if isinstance(event, Ended) and not self._items:
                yield from self._last_chunk()

    def _last_chunk(self) -> Iterator[Json]:
        totals: Json = {}
        if self._distinct:
            totals["exhausted"] = self._totals.exhausted
        if self._wants_usage:
            totals["usage"] = self._totals.usage()
        # Many clients read choices[0] unchecked, so only one that asked gets a chunk with no choices.
        if totals:
            yield self._chunk([]) | totals

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"choices": choices} | self._totals.new_warnings()
