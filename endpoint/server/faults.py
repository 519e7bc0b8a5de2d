"""Exceptions as the faults that each protocol then puts in its own shape."""

import json
import logging
import traceback
from collections.abc import Mapping

from fastapi import Response

from endpoint.dialects import llava, tgi
from endpoint.dialects.exchange import Fault, UnknownModelError, Wire
from endpoint.dialects.openai import envelope
from endpoint.errors import GenerationError, OverloadedError, RequestError

log = logging.getLogger("endpoint.server")

_HEADERS = {
    "unauthorized": {"www-authenticate": "Bearer"},
    "timeout": {"connection": "close"},
    "overloaded": {"retry-after": "1"},
    "unavailable": {"retry-after": "5"},
    # OpenAI's SDK would otherwise run the whole request twice more.
    "generation": {"x-should-retry": "false"},
}


class Refusal(Exception):
    """The server's own reasons not to serve a request."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault


def describe(error: Exception, field_names: Mapping[str, str], request_id: str) -> Fault:
    match error:
        case Refusal():
            return error.fault
        case UnknownModelError():
            field = field_names.get(error.field, error.field)
            return Fault("not_found", 404, f"{field}: {error.reason}", field, error.code)
        case RequestError():
            field = field_names.get(error.field, error.field)
            return Fault("validation", 400, f"{field}: {error.reason}", field, error.code)
        case OverloadedError():
            return Fault("overloaded", 429, str(error))
    # The frames but not the message, which may quote a prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("id=%s failed with %s\n%s", request_id, type(error).__name__, frames)
    message = str(error) if isinstance(error, GenerationError) else f"internal {type(error).__name__}"
    return Fault("generation", 500, f"{message} (request {request_id})")


def wire_for(path: str) -> Wire:
    if path.startswith("/worker_"):
        return llava.WIRE
    return envelope.WIRE if path.startswith(("/v1/", "/copilot_internal/")) else tgi.WIRE


def fault_response(wire: Wire, fault: Fault) -> Response:
    status, body = wire.error(fault)
    # LLaVA's clients look for the end of a frame even here.
    content = encode(body) + (b"" if wire.before else wire.after)
    return Response(content, status, _HEADERS.get(fault.kind), "application/json")


def encode(value: object) -> bytes:
    """ASCII only, because some clients split lines at U+2028 and U+0085. NaN and infinity become null."""
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()
    except ValueError:
        return encode(json.loads(json.dumps(value), parse_constant=lambda _: None))
