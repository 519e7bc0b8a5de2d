"""OpenAI's /v1/responses, without stored state."""

from dataclasses import replace

from endpoint.dialects.exchange import Deployment, Exchange, Json
from endpoint.dialects.fields import Fields
from endpoint.dialects.openai import envelope
from endpoint.dialects.openai.options import OpenAIBody, read_body
from endpoint.dialects.openai.responses.input_items import read_conversation
from endpoint.dialects.openai.responses.output_items import ResponseWriter
from endpoint.dialects.openai.responses.streaming import ResponseStream
from endpoint.errors import RequestError
from endpoint.request import Request
from endpoint.values import as_text

WIRE = replace(envelope.WIRE, last=b"", names_events=True)

_RESEND = "this server stores nothing; send the earlier input and output items in input instead"
_STATEFUL = {
    "previous_response_id": _RESEND,
    "conversation": _RESEND,
    "prompt": "this server stores no prompts; send the text in instructions and input instead",
    "background": "this server stores nothing to fetch later; remove it, and stream a long reply",
}


def parse(payload: object, deployment: Deployment) -> Exchange:
    fields = Fields(payload)
    for name, reason in _STATEFUL.items():
        if fields.raw(name):
            raise RequestError(name, reason)
    fields.refuse({"n": (1,), "best_of": (1,), "distinct": (False,), "echo": (False,)})
    fields.refuse_misplaced(["messages"], "send them in input, or use /v1/chat/completions")
    fields.refuse_misplaced(["functions"], "send them in tools")
    body = read_body(fields, deployment, "responses", temperature=1.0, budget=None)
    options = body.options
    _refuse_unwrapped_format(Fields(options.get("text", {}), "text"))
    body.arguments["reasoning_effort"] = _effort(body)
    wants_logprobs = "message.output_text.logprobs" in options.get("include", ())
    request = Request(
        read_conversation(fields.raw("input"), options.get("instructions")),
        template="chat",
        tools=body.tools,
        logprobs=options.get("top_logprobs", 0) if wants_logprobs else None,
        answer_only=True,
        **body.arguments,
    )
    writer = ResponseWriter(request, deployment, _echoed(fields, request))
    names = body.field_names | {"inputs": "input", "messages": "input"}
    if not options.get("stream"):
        return Exchange([request], writer.render, field_names=names)
    stream = ResponseStream(writer)
    return Exchange([request], streamer=stream, field_names=names, stream_error=stream.error)


def _refuse_unwrapped_format(text: Fields) -> None:
    """Otherwise the reply would be free text, from a request that meant to constrain it."""
    if "schema" in text or "json_schema" in text or text.raw("type", "text") != "text":
        raise RequestError("text", 'holds a format directly; send it as {"format": {...}}')


def _effort(body: OpenAIBody) -> str | None:
    nested = Fields(body.options.get("reasoning", {}), "reasoning").raw("effort")
    plain: str | None = body.options.get("reasoning_effort")
    if nested is None:
        return plain
    if plain not in (None, nested):
        raise RequestError("reasoning.effort and reasoning_effort", "have different values; keep one")
    return as_text("reasoning.effort", nested)


def _echoed(fields: Fields, request: Request) -> Json:
    """A response repeats the request's settings, and typed clients require several of them."""
    return {
        "instructions": fields.raw("instructions"),
        "max_output_tokens": request.max_new_tokens,
        "metadata": fields.raw("metadata", {}),
        "parallel_tool_calls": fields.flag("parallel_tool_calls", True),
        "previous_response_id": None,
        "reasoning": {"effort": request.reasoning_effort, "summary": None},
        "store": False,
        "temperature": request.sampling.temperature,
        "text": {"format": {"type": "text"}} | fields.raw("text", {}),
        "tool_choice": fields.raw("tool_choice", "auto"),
        "tools": fields.raw("tools", []),
        "top_p": request.sampling.top_p,
        "truncation": "disabled",
    }
