"""Names each request's prompt and grammar in the header by which Ray Serve's router picks a replica."""

import hashlib
import json
import os
from collections import deque
from typing import Any

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endpoint.values import canonical_name

# Parsing a larger body would hold up the proxy's other requests.
_MAX_BODY_BYTES = 4_000_000
_PROMPTS = ("inputs", "messages", "prompt", "input", "state")
_SETUP = (
    "instructions",
    "text",
    "grammar",
    "response_format",
    "json_schema",
    "structured_outputs",
    "adapter_id",
    "model",
)


def proxy_middleware() -> list[Middleware]:
    """What RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names."""
    return [Middleware(_Affinity)]


def affinity_key(body: bytes) -> str | None:
    """Equal for requests that could share a cached prefix or a trie. None if the body has no prompt."""
    try:
        payload = _fields(json.loads(body))
        fields = payload | _fields(payload.get("parameters"))
        prompt = next((fields[name] for name in _PROMPTS if name in fields), None)
        if prompt is None:
            return None
        if isinstance(prompt, list):
            # A conversation is known by its opening, so that later turns follow the earlier ones.
            turns = (place for place, turn in enumerate(prompt, 1) if _fields(turn).get("role") == "user")
            prompt = prompt[: next(turns, len(prompt))]
        setup = {name: value for name, value in fields.items() if name in _SETUP or "guided_" in name}
        return hashlib.sha256(json.dumps([prompt, setup], sort_keys=True).encode()).hexdigest()[:32]
    except (ValueError, RecursionError):
        return None  # The replica says what is wrong with it.


def _fields(value: object) -> dict[str, Any]:
    pairs = value.items() if isinstance(value, dict) else ()
    return {canonical_name(name): part for name, part in pairs if part is not None}


class _Affinity:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._header = os.environ.get("RAY_SERVE_SESSION_ID_HEADER_KEY", "x-session-id").lower().encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or self._header in dict(scope["headers"]):
            return await self._app(scope, receive, send)
        read, size, more = deque[Message](), 0, True
        while more and size <= _MAX_BODY_BYTES:
            read.append(message := await receive())
            size, more = size + len(message.get("body", b"")), message.get("more_body", False)
        if size <= _MAX_BODY_BYTES and (key := affinity_key(b"".join(m.get("body", b"") for m in read))):
            scope["headers"] = [*scope["headers"], (self._header, key.encode())]

        async def replay() -> Message:
            return read.popleft() if read else await receive()

        await self._app(scope, replay, send)
