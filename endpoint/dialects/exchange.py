"""What a dialect is told about the deployment, and what it hands to the server."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from endpoint.events import Event, Reply
from endpoint.request import Request
from endpoint.settings import Settings

Json = dict[str, Any]
# Turns the events that arrived since its last call, never `Failed`, into the objects to stream.
Streamer = Callable[[Sequence[Event]], Iterable[Json]]


class Infill(Protocol):
    """Makes an editor's prompts. See `endpoint.prompt.infill`."""

    @property
    def fills_middle(self) -> bool: ...

    @property
    def end_tokens(self) -> frozenset[int]: ...

    def whole(self, prefix: str, suffix: str) -> tuple[int, ...]: ...

    def near_cursor(
        self, prefix: str, suffix: str, answer: int, heal: bool
    ) -> tuple[tuple[int, ...], bytes]: ...


@dataclass(frozen=True)
class Deployment:
    name: str
    adapters: tuple[str, ...]
    end_tokens: frozenset[int]
    settings: Settings
    infill: Infill

    def adapter_for(self, model: object) -> str | None:
        """A model name that is not an adapter's means the served model."""
        return model if isinstance(model, str) and model != self.name and model in self.adapters else None

    @property
    def model_names(self) -> list[str]:
        adapters = self.adapters if len(self.adapters) > 1 else ()
        return list(dict.fromkeys((self.name, *adapters)))


@dataclass(frozen=True)
class Exchange:
    """One HTTP request, translated. It has `render` or, to be streamed, `streamer`."""

    requests: Sequence[Request]
    render: Callable[[list[Reply]], object] | None = None
    streamer: Streamer | None = None
    # The client's own names for the fields that the service's errors may blame.
    field_names: Mapping[str, str] = field(default_factory=dict)
    # Tokens that end a sample although the model's configuration does not say so.
    end_tokens: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Fault:
    kind: Literal[
        "validation", "too_large", "unauthorized", "route", "overloaded", "unavailable", "generation"
    ]
    status: int
    message: str
    field: str | None = None


@dataclass(frozen=True)
class Wire:
    """How a protocol reports a fault and frames a stream."""

    # The status and the body.
    error: Callable[[Fault], tuple[int, Json]]
    media_type: str = "text/event-stream"
    before: bytes = b"data: "
    after: bytes = b"\n\n"
    last: bytes = b""
    # Sent while nothing else is, so that proxies keep the connection.
    idle: bytes = b": waiting\n\n"
    # Whether the status waits for the request to leave the queue, which is what autoscalers count.
    holds_status: bool = True
