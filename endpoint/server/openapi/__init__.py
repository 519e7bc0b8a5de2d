"""What /docs says of each route's body and replies. It only describes: the dialects do the checking."""

from endpoint.dialects.exchange import Json
from endpoint.request.value_types import STRING, Schema
from endpoint.server.openapi import bodies, replies


def _operation(body: Json | None, content: dict[str, Schema], error: Schema) -> Json:
    answers = {
        "200": {
            "description": "The reply. For a stream, the schema is that of each event",
            "content": {media_type: {"schema": schema} for media_type, schema in content.items()},
        },
        "default": {
            "description": "A refusal or a failure, whose message names the cause",
            "content": {_JSON: {"schema": error}},
        },
    }
    if body is None:
        return {"responses": answers}
    return {"requestBody": {"required": True, "content": {_JSON: body}}, "responses": answers}


def _tgi(body: Json | None, content: dict[str, Schema]) -> Json:
    return _operation(body, content, replies.TGI_ERROR)


def _openai(body: Json | None, content: dict[str, Schema]) -> Json:
    return _operation(body, content, replies.OPENAI_ERROR)


_JSON = "application/json"
_EVENTS = "text/event-stream"

HANDLER = _tgi(bodies.HANDLER, {_JSON: replies.HANDLER, _EVENTS: replies.TGI_EVENT})
GENERATE = _tgi(bodies.GENERATE, {_JSON: replies.GENERATED, _EVENTS: replies.TGI_EVENT})
GENERATE_STREAM = _tgi(bodies.GENERATE, {_EVENTS: replies.TGI_EVENT})
TOKENIZE = _tgi(bodies.TOKENIZE, {_JSON: replies.SPANS})
CHAT_TOKENIZE = _tgi(bodies.CHAT, {_JSON: replies.CHAT_SPANS})
CHAT = _openai(bodies.CHAT, {_JSON: replies.CHAT, _EVENTS: replies.CHAT_CHUNK})
COMPLETION = _openai(bodies.COMPLETION, {_JSON: replies.COMPLETION, _EVENTS: replies.COMPLETION})
RESPONSE = _openai(bodies.RESPONSE, {_JSON: replies.RESPONSE, _EVENTS: replies.RESPONSE_EVENT})
MODELS = _openai(None, {_JSON: replies.MODELS})
MODEL = _openai(None, {_JSON: replies.MODEL})
EDITOR_TOKEN = _openai(None, {_JSON: replies.EDITOR_TOKEN})
WORKER = _operation(bodies.WORKER, {"application/octet-stream": replies.WORKER_FRAME}, replies.WORKER_FRAME)
WORKER_STATUS = _operation(None, {_JSON: replies.WORKER_STATUS}, replies.WORKER_FRAME)
LOAD_ADAPTER = _openai(bodies.LOAD_ADAPTER, {_JSON: replies.LOADED})
UNLOAD_ADAPTER = _openai(bodies.UNLOAD_ADAPTER, {_JSON: replies.UNLOADED})
HEALTH = _tgi(None, {})
INFO = _tgi(None, {_JSON: replies.INFO})
METRICS = _tgi(None, {"text/plain": STRING})
RESET = _tgi(None, {_JSON: replies.RESET})
