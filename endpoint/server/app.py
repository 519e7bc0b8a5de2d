"""The ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from endpoint import __version__
from endpoint.dialects.exchange import Fault
from endpoint.errors import GenerationError, OverloadedError, RequestError
from endpoint.server.access import Access, route_path
from endpoint.server.faults import Refusal, describe, fault_response, wire_for
from endpoint.server.llava_worker import Heartbeat
from endpoint.server.loader import Loader
from endpoint.server.metrics import Metrics
from endpoint.server.playground import add_playground
from endpoint.server.routes import router
from endpoint.settings import Settings


def create_app(path: str, settings: Settings, *, wait: bool = False) -> FastAPI:
    """The model starts loading when the app starts, and is closed when it stops.

    Routes answer 503 meanwhile. With `wait`, startup itself lasts until the model is loaded and fails if it
    cannot be, which suits a host that takes a started app for a ready one. `app.state.backend.ready()`
    raises unless the engine is running.
    """
    loader = Loader(path, settings)
    heartbeat = Heartbeat(loader) if settings.controller_url else None

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        loader.open()
        if heartbeat is not None:
            heartbeat.start()
        try:
            if wait:
                await asyncio.to_thread(loader.wait)
            yield
        finally:
            if heartbeat is not None:
                heartbeat.stop()
            await asyncio.to_thread(loader.close)

    summary = "One model behind the handler's, TGI's, OpenAI's, Copilot's and LLaVA's protocols."
    # FastAPI's own /docs fetches its scripts from the internet, which many deployments cannot reach.
    app: FastAPI = FastAPIOffline(
        title="grammar-endpoint",
        summary=summary,
        version=__version__,
        lifespan=lifespan,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.backend = loader
    app.state.adapter_host = loader
    app.state.metrics = Metrics(loader.stats)
    app.include_router(router)
    add_playground(app)
    app.add_middleware(Access, settings=settings)
    for kind in (HTTPException, ClientDisconnect, Refusal, RequestError, OverloadedError, GenerationError):
        app.add_exception_handler(kind, _refuse)
    if settings.api_key or settings.admin_key:
        _offer_key_in_docs(app)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    wire = wire_for(route_path(request.scope))
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    figures = request.state.figures
    if isinstance(error, HTTPException):
        figures["path"] = route_path(request.scope)
        fault = Fault("route", error.status_code, f"{error.detail}; /docs lists the routes")
        response = fault_response(wire, fault)
        response.headers.update(error.headers or {})
        return response
    fault = describe(error, {}, request.state.request_id)
    figures.update(outcome=fault.kind, field=fault.field)
    return fault_response(wire, fault)


def _offer_key_in_docs(app: FastAPI) -> None:
    plain = app.openapi

    def secured() -> dict[str, object]:
        schema = plain()
        schema.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return schema | {"security": [{"key": []}]}

    app.openapi = secured  # type: ignore[method-assign]
