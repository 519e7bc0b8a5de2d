"""What a dialect is told about the deployment, and what it hands to the server."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from endpoint.errors import RequestError
from endpoint.events import Event, Reply
from endpoint.request import Request
from endpoint.settings import Settings
from endpoint.values import shown

Json = dict[str, Any]
# Turns the events that arrived since its last call, never `Failed`, into the objects to stream.
Streamer = Callable[[Sequence[Event]], Iterable[Json]]
# What the Hub's clients send when given no model, and the only names that FauxPilot took.
_PLACEHOLDERS = ("tgi", "dummy", "fastertransformer", "py-model")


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


class AdapterNames(Protocol):
    """The adapters that are served now. See `endpoint.model.adapters.registry`."""

    @property
    def names(self) -> tuple[str, ...]: ...

    def find(self, name: str) -> str | None: ...

    def was_unloaded(self, name: str) -> bool: ...


class UnknownModelError(RequestError):
    """The request names a model that is not served, and another must not answer in its place."""


@dataclass(frozen=True)
class Deployment:
    name: str
    adapters: AdapterNames
    end_tokens: frozenset[int]
    settings: Settings
    infill: Infill

    def adapter_for(self, model: object, lenient: bool = False) -> str | None:
        """None means the served model. Any name means that one, where no other could have been meant."""
        if model in (None, "", self.name):
            return None
        if isinstance(model, str):
            if found := self.adapters.find(model):
                return found
            if model.casefold() == self.name.casefold():
                return None
            if self.adapters.was_unloaded(model):
                raise self._unknown(model, "was unloaded")
        if lenient or model in _PLACEHOLDERS:
            return None
        if len(self.adapters.names) > 1 or self.is_strict:
            raise self._unknown(model, "is not served")
        return None

    def chosen(self, model: object, adapter_id: str | None) -> str | None:
        """The adapter of a request that may give both fields."""
        by_model = self.adapter_for(model)
        adapter = (self.adapters.find(adapter_id) or adapter_id) if adapter_id else by_model
        if by_model not in (None, adapter):
            raise RequestError("model and adapter_id", "name different adapters; keep one")
        return adapter

    @property
    def is_strict(self) -> bool:
        """Where adapters come and go, an unknown name may be one that a restart has lost."""
        return self.settings.strict_models or bool(self.settings.adapter_folder)

    @property
    def model_names(self) -> list[str]:
        names = self.adapters.names
        adapters = names if len(names) > 1 else ()
        return list(dict.fromkeys((self.name, *adapters)))

    def _unknown(self, model: object, cause: str) -> UnknownModelError:
        reason = f"{shown(model)} {cause}; use one of: {', '.join(self.model_names)}"
        return UnknownModelError("model", reason, "model_not_found")


@dataclass(frozen=True)
class Fault:
    kind: Literal[
        "validation",
        "too_large",
        "timeout",
        "unauthorized",
        "forbidden",
        "route",
        "not_found",
        "overloaded",
        "unavailable",
        "generation",
    ]
    status: int
    message: str
    field: str | None = None
    # OpenAI's name for the fault, where its clients act on one.
    code: str | None = None


@dataclass(frozen=True)
class Exchange:
    """One HTTP request, translated. It has `render` or, to be streamed, `streamer`."""

    requests: Sequence[Request]
    render: Callable[[list[Reply]], object] | None = None
    streamer: Streamer | None = None
    # The client's own names for the fields that the service's errors may blame.
    field_names: Mapping[str, str] = field(default_factory=dict)
    # The event for a fault in a stream that has begun, if that is not the protocol's usual error body.
    stream_error: Callable[[Fault], Json] | None = None


@dataclass(frozen=True)
class Wire:
    """How a protocol reports a fault and frames a stream."""

    # The status and the body.
    error: Callable[[Fault], tuple[int, Json]]
    media_type: str = "text/event-stream"
    before: bytes = b"data: "
    after: bytes = b"\n\n"
    last: bytes = b""
    # Whether each event also gives its `type` on an `event:` line.
    names_events: bool = False
    # Sent while nothing else is, so that proxies keep the connection.
    idle: bytes = b": waiting\n\n"
    # Whether the status waits for the request to leave the queue, which is what autoscalers count.
    holds_status: bool = True
