"""OpenAI's /v1/decisions."""

from endpoint.dialects.answers import decision
from endpoint.dialects.exchange import Deployment, Exchange, Json
from endpoint.dialects.fields import PICTURES, Fields
from endpoint.dialects.openai.envelope import answered_by
from endpoint.errors import RequestError
from endpoint.events import Reply
from endpoint.request import Image, Message, Request
from endpoint.request.options import request_arguments
from endpoint.request.questions import parse_part, parse_questions
from endpoint.values import as_choice, as_text, shown

_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}
# The field that holds what each kind of call was given.
_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}
_ITEMS = ("message", *_CALLS, *(f"{call}_output" for call in _CALLS))


def parse(payload: object, deployment: Deployment) -> Exchange:
    fields = Fields(payload)
    fields.refuse_misplaced(PICTURES, "send input_image parts in input")
    options = fields.options("decisions")
    questions = parse_questions(fields.raw("questions"))
    arguments = request_arguments({"max_time": deployment.settings.max_time_limit} | options)
    arguments["adapter"] = deployment.chosen(options.get("model"), options.get("adapter_id"))
    request = Request(_input(fields.raw("input")), questions=questions, **arguments)

    def render(replies: list[Reply]) -> Json:
        [reply] = replies
        model = request.adapter or deployment.name
        return {"model": model, **answered_by(reply.started), **decision(questions, reply)}

    return Exchange([request], render, field_names={"inputs": "input", "messages": "input"})


def _input(value: object) -> tuple[Message, ...]:
    if isinstance(value, str):
        return ({"role": "user", "content": as_text("input", value)},)
    if not isinstance(value, list) or not value:
        raise RequestError("input", "must be a string, or a list of one or more items")
    called: set[str] = set()
    return tuple(_message(item, f"input[{place}]", called) for place, item in enumerate(value))


def _message(value: object, name: str, called: set[str]) -> Message:
    item = Fields(value, name)
    kind = as_choice(f"{name}.type", item.raw("type", "message"), _ITEMS)
    if kind == "message":
        role = _ROLES[as_choice(f"{name}.role", item.raw("role"), _ROLES)]
        return {"role": role, "content": _content(item.raw("content"), f"{name}.content")}
    call_id = as_text(f"{name}.call_id", item.raw("call_id"))
    if kind in _CALLS:
        called.add(call_id)
        function = {
            "name": as_text(f"{name}.name", item.raw("name")),
            "arguments": as_text(f"{name}.{_CALLS[kind]}", item.raw(_CALLS[kind])),
        }
        return {"role": "assistant", "content": "", "tool_calls": [{"id": call_id, "function": function}]}
    if call_id not in called:
        raise RequestError(f"{name}.call_id", f"{shown(call_id)} is the id of no earlier call")
    return {
        "role": "tool",
        "tool_call_id": call_id,
        "content": _content(item.raw("output"), f"{name}.output"),
    }


def _content(value: object, name: str) -> tuple[str | Image, ...]:
    if not isinstance(value, list):
        return (as_text(name, value),)
    return tuple(parse_part(part, f"{name}[{place}]") for place, part in enumerate(value))
