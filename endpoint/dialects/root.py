"""POST /: the handler's payload and reply, or TGI's events when it asks to stream."""

from collections.abc import Mapping
from functools import partial

from endpoint.dialects import handler, tgi
from endpoint.dialects.exchange import Deployment, Exchange
from endpoint.errors import RequestError


def parse(payload: object, deployment: Deployment, query: Mapping[str, str]) -> Exchange:
    # As in the stock container, so that its clients' URLs keep their meaning.
    if query and isinstance(payload, dict) and payload.get("parameters") is None:
        payload = payload | {"parameters": dict(query)}
    call = handler.parse(payload, deployment.settings)
    if not call.stream:
        return Exchange(call.requests, partial(handler.render, call))
    if any(request.prompt_logprobs for request in call.requests):
        raise RequestError("decoder_input_details", "cannot be streamed; remove it or do not stream")
    echoes = [str(request.prompt) if call.return_full_text else "" for request in call.requests]
    special_names = deployment.settings.stream_special_tokens
    return Exchange(call.requests, streamer=tgi.Stream(call.requests, echoes, special_names))
