"""The `input` of a response, as chat messages."""

from endpoint.dialects.exchange import Json
from endpoint.dialects.fields import Fields
from endpoint.errors import RequestError
from endpoint.request import Message
from endpoint.request.messages import parse_messages
from endpoint.values import as_choice, as_text

_ITEMS = (
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)
_ROLES = ("user", "assistant", "system", "developer")
_PARTS = ("input_text", "output_text", "text", "refusal", "input_image")


def read_conversation(value: object, instructions: str | None) -> tuple[Message, ...]:
    items = [{"role": "user", "content": as_text("input", value)}] if isinstance(value, str) else value
    if not isinstance(items, list) or not items:
        raise RequestError("input", "must be a string, or a list of one or more items")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for place, item in enumerate(items):
        name = f"input[{place}]"
        _add(messages, Fields(item, name), name)
    return parse_messages(messages, "input")


def _add(messages: list[Json], item: Fields, name: str) -> None:
    """One turn of the assistant may come as several items: a thought, a message and calls."""
    is_bare_id = "id" in item and "type" not in item and "role" not in item
    if is_bare_id or item.raw("type") == "item_reference":
        raise RequestError(name, "refers to a stored item, and this server stores nothing; send the item")
    match as_choice(f"{name}.type", item.raw("type", "message"), _ITEMS):
        case "message":
            role = as_choice(f"{name}.role", item.raw("role"), _ROLES)
            if item.raw("tool_calls"):
                raise RequestError(
                    f"{name}.tool_calls", "is not read here; send each as a function_call item"
                )
            # Clients send back what they got, and a reply or a tool's result may have been empty.
            content = _content(item.raw("content", "" if role == "assistant" else None), f"{name}.content")
            if role == "assistant":
                _assistant_turn(messages, lacking=("content",))["content"] = content
            else:
                messages.append({"role": role, "content": content})
        case "reasoning":
            if thought := _thought(item, name):
                turn = _assistant_turn(messages, lacking=("reasoning_content", "content", "tool_calls"))
                turn["reasoning_content"] = thought
        case "function_call":
            function = {
                "name": as_text(f"{name}.name", item.raw("name")),
                "arguments": as_text(f"{name}.arguments", item.raw("arguments", "{}")),
            }
            call = {"id": as_text(f"{name}.call_id", item.raw("call_id")), "function": function}
            _assistant_turn(messages, lacking=()).setdefault("tool_calls", []).append(call)
        case "custom_tool_call":
            custom = {key: as_text(f"{name}.{key}", item.raw(key)) for key in ("name", "input")}
            call = {"id": as_text(f"{name}.call_id", item.raw("call_id")), "custom": custom}
            _assistant_turn(messages, lacking=()).setdefault("tool_calls", []).append(call)
        case _:
            call_id = as_text(f"{name}.call_id", item.raw("call_id"))
            content = _content(item.raw("output", ""), f"{name}.output")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": content})


def _assistant_turn(messages: list[Json], lacking: tuple[str, ...]) -> Json:
    """The last message if it is the assistant's and has none of the keys `lacking`, or else a new one."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or any(last.get(key) for key in lacking):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _thought(item: Fields, name: str) -> str:
    """Some clients keep only the summary."""
    key = "content" if item.raw("content") else "summary"
    parts = item.raw(key, [])
    if not isinstance(parts, list):
        raise RequestError(f"{name}.{key}", "must be a list of parts, each with text")
    texts = []
    for place, part in enumerate(parts):
        field = f"{name}.{key}[{place}]"
        texts.append(as_text(f"{field}.text", Fields(part, field).raw("text")))
    return "\n".join(texts)


def _content(value: object, name: str) -> str | list[Json]:
    if not isinstance(value, list):
        return as_text(name, value)
    return [_part(part, f"{name}[{place}]") for place, part in enumerate(value)]


def _part(value: object, name: str) -> Json:
    part = Fields(value, name)
    kind = as_choice(f"{name}.type", part.raw("type"), _PARTS)
    if kind != "input_image":
        key = "refusal" if kind == "refusal" else "text"
        return {"type": "text", "text": as_text(f"{name}.{key}", part.raw(key))}
    if "image_url" not in part:
        raise RequestError(f"{name}.image_url", "is missing; this server stores no files, so send a data URL")
    url = as_text(f"{name}.image_url", part.raw("image_url"))
    detail = "low" if part.raw("detail") == "low" else "auto"
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}
