"""Every route. Each one's docstring is its description in /docs."""

import asyncio
from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from endpoint.dialects import fauxpilot, llava, root, systemone, tgi
from endpoint.dialects.exchange import Fault, Json, Wire
from endpoint.dialects.openai import chat, completions, decisions, envelope, responses
from endpoint.server import admin, openapi, tokens
from endpoint.server.body import parse_body, read_body
from endpoint.server.faults import Refusal, encode
from endpoint.server.generation import Generation, Parse
from endpoint.server.llava_worker import worker_status
from endpoint.server.loader import Loader, Ready
from endpoint.settings import Settings
from endpoint.values import shown

# Without these, FastAPI would describe each reply as JSON of any shape, and add errors that we never send.
router = APIRouter(default_response_class=Response, responses={"default": {"description": "An error"}})


def _loader(request: Request) -> Loader:
    return request.app.state.backend


def _json(value: object) -> Response:
    return Response(encode(value), media_type="application/json")


def _generation(request: Request, wire: Wire, parse: Parse) -> Response:
    return Generation(_loader(request), request.app.state.metrics, wire, parse)


async def _computed(request: Request, compute: Callable[[object, Ready], object]) -> Response:
    loader = _loader(request)
    ready = loader.ready()
    settings = loader.settings
    body = await read_body(request, settings.max_body_bytes)
    job = loader.prepare(lambda: _json(compute(parse_body(body, settings), ready)))
    return await asyncio.wrap_future(job)


async def _administer(
    request: Request, change: Callable[[object, admin.AdapterHost, Settings], Json]
) -> Response:
    settings = _loader(request).settings
    admin.authorize(request.headers, settings)
    payload = parse_body(await read_body(request, settings.max_body_bytes), settings)
    # Not in the queue of requests, which may be full when an adapter most needs replacing.
    reply = await asyncio.to_thread(change, payload, request.app.state.adapter_host, settings)
    request.state.figures["adapter"] = reply["lora_name"]
    return _json(reply)


@router.post("/", tags=["Handler"], openapi_extra=openapi.HANDLER)
@router.post("/predict", include_in_schema=False)
@router.post("/invocations", include_in_schema=False)
@router.post("/v1", include_in_schema=False)  # Where InferenceClient sends text if its URL ends in /v1.
async def handle(request: Request) -> Response:
    """The handler's payload and reply, or TGI's events if `stream` is true."""
    query = {name: value for name, value in request.query_params.items() if value}
    return _generation(request, tgi.WIRE, partial(root.parse, query=query))


@router.post("/generate", tags=["TGI"], openapi_extra=openapi.GENERATE)
async def generate(request: Request) -> Response:
    """Continues a prompt as it is, with no chat template."""
    return _generation(request, tgi.WIRE, tgi.parse)


@router.post("/generate_stream", tags=["TGI"], openapi_extra=openapi.GENERATE)
async def generate_stream(request: Request) -> Response:
    """One server-sent event for each token; the last has the whole text."""
    return _generation(request, tgi.WIRE, partial(tgi.parse, stream=True))


@router.post("/tokenize", tags=["TGI"], openapi_extra=openapi.TOKENIZE)
async def tokenize(request: Request) -> Response:
    """A prompt's tokens, with the characters that each covers."""
    return await _computed(request, tokens.tokenize)


@router.post("/chat_tokenize", tags=["TGI"], openapi_extra=openapi.CHAT_TOKENIZE)
async def chat_tokenize(request: Request) -> Response:
    """A chat as the model would see it."""
    return await _computed(request, tokens.tokenize_chat)


@router.post("/v1/chat/completions", tags=["OpenAI"], openapi_extra=openapi.CHAT)
async def chat_completions(request: Request) -> Response:
    """Answers a chat, with tools, images, grammars and aligned sampling."""
    return _generation(request, envelope.WIRE, chat.parse)


@router.post("/v1/completions", tags=["OpenAI"], openapi_extra=openapi.COMPLETION)
async def text_completions(request: Request) -> Response:
    """Continues prompts, given as text or as token ids."""
    return _generation(request, envelope.WIRE, completions.parse)


@router.post("/v1/responses", tags=["OpenAI"], openapi_extra=openapi.RESPONSE)
async def create_response(request: Request) -> Response:
    """Answers a conversation of items. Nothing is stored, so each request holds all of it."""
    return _generation(request, responses.WIRE, responses.parse)


@router.post("/v1/decisions", tags=["Decisions"], openapi_extra=openapi.DECISION)
async def create_decision(request: Request) -> Response:
    """Answers typed questions about an input, with a probability for each label. Nothing is generated."""
    return _generation(request, envelope.WIRE, decisions.parse)


@router.post("/v1/systemone", tags=["Decisions"], openapi_extra=openapi.SYSTEM_ONE)
async def system_one(request: Request) -> Response:
    """The same in the shapes of transformers' decision pipeline."""
    return _generation(request, systemone.WIRE, systemone.parse)


@router.get("/v1/models", tags=["OpenAI"])
async def models(request: Request) -> Response:
    """The served model and its named adapters."""
    ready = _loader(request).ready()
    return _json({"object": "list", "data": envelope.models(ready.deployment, ready.created)})


@router.get("/v1/models/{name:path}", tags=["OpenAI"])
async def model(request: Request, name: str) -> Response:
    """One entry of that list."""
    ready = _loader(request).ready()
    for card in envelope.models(ready.deployment, ready.created):
        if card["id"] == name:
            return _json(card)
    message = f"model: {shown(name)} is not served; see /v1/models"
    raise Refusal(Fault("not_found", 404, message, "model", "model_not_found"))


@router.post("/v1/engines/{engine}/completions", tags=["Editors"], openapi_extra=openapi.COMPLETION)
async def editor_completions(request: Request, engine: str) -> Response:
    """Completes at a cursor: finishes a partly typed word, fills in the middle and cuts the prompt to fit."""
    return _generation(request, envelope.WIRE, partial(fauxpilot.parse, engine=engine))


@router.get("/copilot_internal/v2/token", tags=["Editors"])
async def editor_token() -> Response:
    """The dummy token that Copilot asks for first."""
    return _json(fauxpilot.TOKEN)


@router.post("/worker_generate_stream", tags=["LLaVA"], openapi_extra=openapi.WORKER)
async def worker_generate_stream(request: Request) -> Response:
    """JSON objects, each followed by a NUL byte, whose `text` is the prompt and all output so far."""
    return _generation(request, llava.WIRE, llava.parse)


@router.post("/worker_get_status", tags=["LLaVA"])
async def worker_get_status(request: Request) -> Response:
    """The model names and the queue's length, for a controller."""
    return _json(worker_status(_loader(request)))


@router.get("/health", tags=["Operation"])
@router.get("/v1/health", include_in_schema=False)
@router.get("/ping", include_in_schema=False)
@router.get("/", include_in_schema=False)
@router.head("/health", include_in_schema=False)
async def health(request: Request) -> Response:
    """200 once the model is loaded; 503 before that, and again if the engine stops."""
    _loader(request).ready()
    return Response()


@router.get("/info", tags=["Operation"])
@router.get("/v1/info", include_in_schema=False)  # Where InferenceClient asks if its URL ends in /v1.
async def info(request: Request) -> Response:
    """What was loaded, how it runs, and the limits."""
    return _json(_loader(request).ready().service.info())


@router.get("/metrics", tags=["Operation"])
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    return Response(request.app.state.metrics.render(), media_type=CONTENT_TYPE_LATEST)


@router.post("/alignment/reset", tags=["Operation"])
async def reset_alignment(request: Request) -> Response:
    """Forgets what aligned sampling has learned, for every prompt and grammar."""
    await asyncio.to_thread(_loader(request).ready().service.reset_alignment)
    return _json({"reset": True})


@router.post("/v1/load_lora_adapter", tags=["Operation"], openapi_extra=openapi.LOAD_ADAPTER)
async def load_adapter(request: Request) -> Response:
    """Adds an adapter from `adapter_folder`, or replaces the one of that name. Needs `admin_key`."""
    return await _administer(request, admin.load)


@router.post("/v1/unload_lora_adapter", tags=["Operation"], openapi_extra=openapi.UNLOAD_ADAPTER)
async def unload_adapter(request: Request) -> Response:
    """Removes an adapter, whose name is 404 from then on. Needs `admin_key`."""
    return await _administer(request, admin.unload)
