"""A request's body as JSON, within the deployment's limits and whatever its content type."""

from typing import Any

from fastapi import Request

from endpoint.dialects.exchange import Fault
from endpoint.errors import RequestError
from endpoint.files import decode_text
from endpoint.server.faults import Refusal
from endpoint.settings import Settings
from endpoint.values import parse_json

# Parsing holds up every other thread, and a value costs far more time and memory than its few bytes.
_VALUES, _BYTES_PER_VALUE = 1_000_000, 32


async def read_body(request: Request, limit: int) -> bytes:
    message = f"body: is larger than max_body_bytes, which is {limit}; send less or raise that setting"
    too_large = Refusal(Fault("too_large", 413, message, "body"))
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


def parse_body(body: bytes, settings: Settings) -> Any:
    if not body.strip():
        raise RequestError("body", "is empty; send a JSON object")
    text, max_depth = decode_text("body", body), settings.max_json_depth
    if _has_more_values(text, limit := max(_VALUES, settings.max_body_bytes // _BYTES_PER_VALUE)):
        reason = f"has over {limit} keys and values, more than max_body_bytes allows; split the request"
        raise RequestError("body", reason)
    payload = parse_json("body", text)
    level = [payload]
    for _ in range(max_depth + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        if not containers:
            return payload
        level = [
            part for value in containers for part in (value.values() if isinstance(value, dict) else value)
        ]
    raise RequestError("body", f"is nested deeper than max_json_depth, which is {max_depth}; flatten it")


def _has_more_values(text: str, limit: int) -> bool:
    def marks(part: str) -> int:
        return sum(map(part.count, "[{,:"))

    if marks(text) <= limit:
        return False
    text = text.replace("\\\\", "").replace('\\"', "")
    # Every second part lies outside the strings.
    return text.count('"') > 2 * limit or marks("".join(text.split('"')[::2])) > limit
