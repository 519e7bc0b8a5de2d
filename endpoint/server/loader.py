"""The service behind the routes. It loads in the background, so that /health can answer meanwhile."""

import copy
import gc
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from endpoint.dialects.exchange import Deployment, Fault, UnknownModelError
from endpoint.errors import OverloadedError, RequestError, SetupError
from endpoint.events import Event
from endpoint.request import Request
from endpoint.server.faults import Refusal
from endpoint.settings import VALIDATION_WORKERS, Settings
from endpoint.values import shown

if TYPE_CHECKING:
    from endpoint.service import Service

log = logging.getLogger("endpoint.server")

Result = TypeVar("Result")


def freeze_heap() -> None:
    """For a process that only serves. A full collection would walk torch's objects, and pause each stream."""
    gc.collect()
    gc.freeze()


@dataclass(frozen=True)
class Ready:
    service: "Service"
    deployment: Deployment
    # The routes' own copy: a fast tokenizer cannot be reconfigured while another thread encodes with it.
    tokenizer: Any
    created: int

    def start(self, requests: Sequence[Request], deliver: Callable[[Event], None]) -> Callable[[], None]:
        try:
            return self.service.start(requests, deliver)
        except RequestError as error:
            if error.code != "model_not_found":
                raise
            # Any other unknown adapter_id is bad input.
            unloaded = any(self.deployment.adapters.was_unloaded(each.adapter or "") for each in requests)
            if unloaded or self.deployment.is_strict:
                raise UnknownModelError(error.field, error.reason, error.code) from None
            raise


class Loader:
    def __init__(self, path: str, settings: Settings) -> None:
        self.settings = settings
        self._path = path
        self._ready: Ready | None = None
        self._error: Exception | None = None
        self._settled = threading.Event()
        self._closed = False
        self._lock = threading.Lock()
        self._preparers = ThreadPoolExecutor(VALIDATION_WORKERS, "endpoint-prepare")
        self._places = threading.Semaphore(VALIDATION_WORKERS + settings.max_queue)

    def open(self) -> None:
        threading.Thread(target=self._load, name="endpoint-load", daemon=True).start()

    def wait(self) -> None:
        """Blocks until loading is over, and raises its error if it failed."""
        self._settled.wait()
        if self._error is not None:
            raise self._error

    def ready(self) -> Ready:
        if self._ready is not None and self._ready.service.healthy:
            return self._ready
        if self._ready is not None:
            message = "the engine has stopped; restart the server"
        elif self._error is not None:
            message = "the model failed to load; see the server's log"
        else:
            message = "the model is loading; try again shortly"
        raise Refusal(Fault("unavailable", 503, message))

    def stats(self) -> dict[str, int]:
        return self._ready.service.stats() if self._ready is not None else {}

    def prepare(self, job: Callable[[], Result]) -> Future[Result]:
        """Runs `job` off the event loop. Requests wait here before the engine's own queue counts them."""
        if not self._places.acquire(blocking=False):
            raise OverloadedError(
                f"the queue is full (max_queue is {self.settings.max_queue}); try again later"
            )
        future = self._preparers.submit(job)
        future.add_done_callback(lambda _: self._places.release())
        return future

    def load_adapter(self, name: str, path: str) -> str:
        ready = self.ready()
        # Requests for this name would go on reaching the old weights, though the load had succeeded.
        if name == ready.deployment.name and name not in ready.deployment.adapters.names:
            default = ready.service.loaded.adapters.default_name
            reason = f"{shown(name)} is the served model's name, which {default!r} answers to"
            raise RequestError("lora_name", f"{reason}; give an adapter's own name, or a new one")
        return ready.service.load_adapter(name, path)

    def unload_adapter(self, name: str) -> None:
        try:
            self.ready().service.unload_adapter(name)
        except RequestError as error:
            if error.code == "model_not_found":
                raise UnknownModelError(error.field, error.reason, error.code) from None
            raise

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._preparers.shutdown(wait=False, cancel_futures=True)
        if self._ready is not None:
            self._ready.service.close()

    def _load(self) -> None:
        try:
            ready = self._build()
            with self._lock:
                self._ready = ready
                closed = self._closed
            if closed:
                ready.service.close()
            else:
                log.info("serving %s", ready.deployment.name)
        except Exception as error:
            self._error = error
            log.error("the model failed to load: %s", error, exc_info=not isinstance(error, SetupError))
        finally:
            self._settled.set()

    def _build(self) -> Ready:
        # Imported here so that the port opens without waiting for torch.

        from endpoint.prompt.infill import Infiller
        from endpoint.service import Service

        service = Service(self._path, self.settings)
        try:
            loaded = service.loaded
            settings = service.settings
            tokenizer = copy.deepcopy(loaded.tokenizer)
            infiller = Infiller(
                tokenizer, service.vocabulary, service.context_length, settings.max_prompt_chars
            )
            name = settings.served_name or loaded.name
            deployment = Deployment(name, loaded.adapters, loaded.end_tokens, settings, infiller)
        except Exception:
            service.close()
            raise
        return Ready(service, deployment, tokenizer, int(time.time()))
