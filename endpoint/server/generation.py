"""One generating request, from its body to its last byte, for any protocol."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from endpoint.dialects.exchange import Deployment, Exchange, Fault, Json, Streamer, Wire
from endpoint.events import Ended, Event, Failed, Started, collect
from endpoint.server.body import parse_body, read_body
from endpoint.server.faults import describe, encode, fault_response
from endpoint.server.loader import Loader, Ready
from endpoint.server.metrics import Metrics
from endpoint.server.relay import ClientLeft, Relay

Parse = Callable[[object, Deployment], Exchange]

# Seconds that a stream may stay silent.
_PATIENCE = 5.0
# A reply with more events than this is rendered off the event loop, so that other streams keep flowing.
_MANY_EVENTS = 1000
_STOPPING = Fault("unavailable", 503, "the server is stopping and drain_time ran out; send the request again")


class Generation(Response):
    """A response that does the work itself, because only then can it see the client leave at any point."""

    def __init__(self, loader: Loader, metrics: Metrics, wire: Wire, parse: Parse) -> None:
        super().__init__()
        self._loader = loader
        self._metrics = metrics
        self._wire = wire
        self._parse = parse
        self._relay = Relay()
        self._tally = metrics.begin()
        self._exchange = Exchange(())
        self._ended = 0
        self._failure: Exception | None = None
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outcome = "cancelled"
        blamed = None
        watcher = None
        try:
            ready = self._loader.ready()
            request = Request(scope, receive)
            caller = request.headers.get("authorization", "")
            body = await read_body(request, self._loader.settings.max_body_bytes)
            watcher = asyncio.create_task(self._watch(receive))
            self._loader.prepare(lambda: self._start(ready, body, caller))
            events = await self._opening()
            if self._exchange.streamer is not None:
                await self._stream(self._exchange.streamer, events, send)
            else:
                await (await self._whole(events))(scope, receive, send)
            outcome = "ok"
        except (ClientLeft, ClientDisconnect):
            # Nobody reads this, but a server complains of a request that was never answered.
            if not self._streaming:
                await Response(status_code=499)(scope, receive, send)
        except Exception as error:
            self._relay.close()
            fault = describe(error, self._exchange.field_names, scope["state"]["request_id"])
            outcome = fault.kind
            blamed = fault.field
            await self._report(fault, scope, receive, send)
        except asyncio.CancelledError:
            # The host has stopped waiting. A stream that merely broke off could pass for a whole one.
            self._relay.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._report(_STOPPING, scope, receive, send)
        finally:
            self._relay.close()
            if watcher is not None:
                watcher.cancel()
            self._metrics.record(self._tally, outcome)
            scope["state"]["figures"].update(self._tally.figures(outcome), field=blamed)

    async def _report(self, fault: Fault, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._streaming:
            return await fault_response(self._wire, fault)(scope, receive, send)
        as_event = self._exchange.stream_error
        frame = as_event(fault) if as_event else self._wire.error(fault)[1]
        await _write(send, self._frame(frame), more=False)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._relay.close()

    def _start(self, ready: Ready, body: bytes, caller: str) -> None:
        """On a worker thread."""
        relay = self._relay
        tally = self._tally

        def deliver(event: Event) -> None:
            tally.note(event)
            relay.deliver(event)

        if relay.closed:
            return
        try:
            payload = parse_body(body, self._loader.settings)
            exchange = self._exchange = self._parse(payload, ready.deployment)
            relay.eager = exchange.streamer is not None
            # With a shared cache, a caller could guess another's prompt token by token from `cached_tokens`.
            requests = [
                replace(each, cache_salt=_salt(caller, each.cache_salt)) for each in exchange.requests
            ]
            relay.attach(ready.start(requests, deliver))
            tally.submitted = time.perf_counter()
        except Exception as error:
            relay.deliver(Failed(error=error))

    async def _next(self, patience: float | None) -> list[Event]:
        """The events that came before any failure; the failure itself is raised by the next call."""
        if self._failure is not None:
            raise self._failure
        events = await self._relay.take(patience)
        for place, event in enumerate(events):
            if isinstance(event, Failed):
                self._failure = event.error
                return events[:place]
            self._ended += isinstance(event, Ended)
        return events

    @property
    def _running(self) -> bool:
        return self._failure is not None or self._ended < len(self._exchange.requests)

    async def _opening(self) -> list[Event]:
        """Waits for output, so that what fails early still gets a status of its own."""
        events: list[Event] = []
        while self._failure is not None or all(isinstance(event, Started) for event in events):
            more = await self._next(_PATIENCE)
            events += more
            accepted = bool(events) if self._wire.holds_status else self._tally.submitted is not None
            if not more and accepted and self._failure is None:
                break
        return events

    async def _whole(self, events: list[Event]) -> Response:
        while self._running:
            events += await self._next(None)
        render = self._exchange.render
        assert render is not None

        def body() -> bytes:
            return encode(render(collect(events)))

        content = await asyncio.to_thread(body) if len(events) > _MANY_EVENTS else body()
        return Response(content, headers=self._tally.headers(), media_type="application/json")

    async def _stream(self, streamer: Streamer, events: list[Event], send: Send) -> None:
        headers = {
            "content-type": self._wire.media_type,
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
            **self._tally.answered_by(),
        }
        raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        self._streaming = True
        while self._running:
            if data := self._frames(streamer(events)) or (b"" if events else self._wire.idle):
                await _write(send, data, more=True)
            events = await self._next(_PATIENCE)
        await _write(send, self._frames(streamer(events)) + self._wire.last, more=False)

    def _frames(self, frames: Iterable[Json]) -> bytes:
        return b"".join(self._frame(frame) for frame in frames)

    def _frame(self, frame: Json) -> bytes:
        name = f"event: {frame['type']}\n".encode() if self._wire.names_events else b""
        return name + self._wire.before + encode(frame) + self._wire.after


def _salt(caller: str, chosen: str) -> str:
    """A header cannot hold a line break, so no choice of salt leads into another caller's cache."""
    return hashlib.sha256(f"{caller}\n{chosen}".encode()).hexdigest()


async def _write(send: Send, data: bytes, more: bool) -> None:
    try:
        await send({"type": "http.response.body", "body": data, "more_body": more})
    except OSError:
        # How newer ASGI servers say that the connection is gone.
        if more:
            raise ClientLeft from None
