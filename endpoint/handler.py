"""The class that Inference Endpoints, and local code, call."""

import os
import weakref
from collections.abc import Generator, Mapping
from typing import Any, Self

from endpoint.dialects import handler as inference
from endpoint.errors import GenerationError, RequestError
from endpoint.events import Event
from endpoint.service import Service
from endpoint.settings import load_settings


class EndpointHandler:
    """Loads a model folder, an adapter folder or a Hub id. Safe to call from several threads."""

    def __init__(self, path: str | os.PathLike[str] = "", **settings: object) -> None:
        path = os.fspath(path or "")
        self._service: Service | None = Service(path, load_settings(path, **settings))
        # The model thread would otherwise keep the weights of a handler that nobody holds any more.
        self._stop = weakref.finalize(self, self._service.close)

    @property
    def service(self) -> Service:
        if self._service is None:
            raise GenerationError("the handler is closed")
        return self._service

    def __call__(self, data: Mapping[str, Any]) -> Any:
        call = inference.parse(data, self.service.settings)
        if call.stream:
            raise RequestError(
                "stream", "a plain call cannot stream; use handler.stream() or `endpoint serve`"
            )
        return inference.render(call, self.service.run(call.requests))

    def stream(self, data: Mapping[str, Any]) -> Generator[Event, None, None]:
        """The events of `endpoint.events`, as they happen. Closing the iterator cancels the request."""
        call = inference.parse(data, self.service.settings)
        if call.best_of > 1:
            raise RequestError("best_of", "cannot be streamed; use n")
        # The stream holds the handler, which must stay open while the stream is read.
        return self.service.stream(call.requests, owner=self)

    def info(self) -> dict[str, Any]:
        return self.service.info()

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> str:
        """Adds or replaces an adapter while serving, and returns the digest of its weights.

        Running requests end on the weights that they began with.
        """
        return self.service.load_adapter(name, os.fspath(path))

    def unload_adapter(self, name: str) -> None:
        """New requests for it are refused, and running ones end as they would have."""
        self.service.unload_adapter(name)

    def reset_alignment(self) -> None:
        """Forgets what `asap`, `exact` and `smc` have learned."""
        self.service.reset_alignment()

    def close(self) -> None:
        """Fails running requests, stops the model thread and lets go of the model."""
        self._stop()
        self._service = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
