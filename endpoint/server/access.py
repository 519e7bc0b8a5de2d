"""What happens around every route: the key, the limits on uploads, a request id and one line of log."""

import asyncio
import hmac
import json
import logging
import re
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endpoint.dialects.exchange import Fault
from endpoint.server.faults import Refusal, fault_response, wire_for
from endpoint.settings import Settings

log = logging.getLogger("endpoint.server")

_DISCARD_SECONDS = 5
_SLOWEST_BYTES_PER_SECOND = 10_000
_TOO_SLOW = Fault(
    "timeout", 408, "body: is arriving too slowly; send it again, or raise max_client_wait", "body"
)
_TOO_MUCH = Fault("overloaded", 429, "the requests in hand fill max_total_body_bytes; try again later")
_NO_KEY = Fault("unauthorized", 401, "the API key is missing or wrong; send `Authorization: Bearer <key>`")
# LLaVA's controller sends no key, and the adapter routes check the admin's.
_WITHOUT_API_KEY = ("/worker_get_status", "/v1/load_lora_adapter", "/v1/unload_lora_adapter")


def route_path(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", "").rstrip("/"))


@dataclass
class _Held:
    """The bytes of all the bodies whose requests are not over."""

    size: int = 0


class _Upload:
    def __init__(self, receive: Receive, headers: Headers, held: _Held, settings: Settings) -> None:
        self._receive = receive
        self._held = held
        self._settings = settings
        # A client that waits for leave to send has nothing on the way.
        self._arriving = "expect" not in headers
        self._is_whole = False
        self._began = time.monotonic()
        self.size = 0

    async def receive(self) -> Message:
        if self._is_whole:
            return await self._receive()
        allowed = self._settings.max_client_wait + self.size / _SLOWEST_BYTES_PER_SECOND
        try:
            message = await asyncio.wait_for(self._receive(), self._began + allowed - time.monotonic())
        except TimeoutError:
            self._arriving = False
            raise Refusal(_TOO_SLOW) from None
        self._arriving = message.get("more_body", False)
        self._is_whole = not self._arriving
        size = len(message.get("body", b""))
        self.size += size
        self._held.size += size
        # One body alone is held to max_body_bytes.
        if self._held.size > max(self._settings.max_total_body_bytes, self.size):
            raise Refusal(_TOO_MUCH)
        return message

    async def discard(self) -> None:
        """Most clients read nothing until they have sent it all, and would see a reset, not our reason."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                while self._arriving:
                    self._arriving = (await self._receive()).get("more_body", False)


class Access:
    """ASGI middleware. A route may leave figures for the log in `scope["state"]["figures"]`."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self._key = settings.api_key or None
        self._held = _Held()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began = time.perf_counter()
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        request_id = given if re.fullmatch(r"[\w.-]{1,64}", given, re.ASCII) else uuid.uuid4().hex[:16]
        figures: dict[str, object] = {}
        scope["state"] = {**scope.get("state", {}), "request_id": request_id, "figures": figures}
        status = 499
        body = _Upload(receive, headers, self._held, self._settings)

        async def tagged(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if status >= 400:
                    await body.discard()
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            allowed = self._allows(scope, headers)
            app = self._app if allowed else fault_response(wire_for(route_path(scope)), _NO_KEY)
            await app(scope, body.receive, tagged)
        finally:
            self._held.size -= body.size
            # The route's pattern, since a URL can hold anything that the client typed.
            route = getattr(scope.get("route"), "path", "-")
            seconds = time.perf_counter() - began
            line = f"id={request_id} {scope['method']} {route} status={status} seconds={seconds:.3f}"
            for name, value in figures.items():
                if value is not None:
                    line += f" {name}={_loggable(value)}"
            # Probes come every second, and get 503 until the model is loaded.
            is_probe = scope["method"] in ("GET", "HEAD") and status not in (404, 405)
            log.log(logging.DEBUG if is_probe else logging.INFO, "%s", line)

    def _allows(self, scope: Scope, headers: Headers) -> bool:
        # Probes and Llama Stack ask about the server without credentials.
        if self._key is None or scope["method"] in ("GET", "HEAD"):
            return True
        return route_path(scope) in _WITHOUT_API_KEY or bears_key(headers, self._key)


def bears_key(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    is_right = hmac.compare_digest(token.strip().encode("latin-1"), key.strip().encode())
    return scheme.lower() == "bearer" and is_right


def _loggable(value: object) -> str:
    """Short and on one line, because a client may have typed it."""
    text = str(value)[:100]
    return text if re.fullmatch(r"[\w.,:/\[\]-]+", text, re.ASCII) else json.dumps(text)
