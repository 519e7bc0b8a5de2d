"""Chat messages, checked and put in the form that chat templates expect."""

from collections.abc import Mapping
from typing import Any

from endpoint.errors import RequestError
from endpoint.request import Image, Message
from endpoint.values import as_choice, as_object, as_text, canonical_name, parse_json, shown

_ROLES = {
    "system": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "developer": "system",
    "ipython": "tool",
    "function": "tool",
}
DETAILS = ("auto", "low", "high", "original")


def parse_messages(messages: object, field: str = "messages") -> tuple[Message, ...]:
    """Each message's `content` becomes a string or, if it holds images, a tuple of strings and `Image`s.

    `tool_calls` become `{"id", "type", "function": {"name", "arguments"}}` with `arguments` as an object.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError(field, "must be a list of one or more messages, each with a role and content")
    return tuple(_message(message, f"{field}[{place}]") for place, message in enumerate(messages))


def _object(value: object, field: str) -> dict[str, Any]:
    return {canonical_name(key): part for key, part in as_object(field, value).items()}


def _message(value: object, field: str) -> Message:
    given = _object(value, field)
    message: dict[str, Any] = {"role": _ROLES[as_choice(f"{field}.role", given.get("role"), _ROLES)]}
    if calls := given.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{field}.tool_calls", f"must be a list, not {shown(calls)}")
        message["tool_calls"] = [_call(call, f"{field}.tool_calls[{i}]") for i, call in enumerate(calls)]
    # Clients send back what they got, and a reply or a tool's result may have been empty.
    if "content" not in given and message["role"] not in ("assistant", "tool"):
        raise RequestError(f"{field}.content", "is missing; send a string or a list of parts")
    message["content"] = _content(
        given.get("refusal", "") if given.get("content", "") == "" else given["content"], f"{field}.content"
    )
    for key in given.keys() & {"name", "tool_call_id"}:
        message[key] = as_text(f"{field}.{key}", given[key])
    if "reasoning_content" in given:
        message["reasoning_content"] = as_text(f"{field}.reasoning_content", given["reasoning_content"])
    elif isinstance(thought := given.get("reasoning", given.get("thinking")), str):
        message["reasoning_content"] = as_text(f"{field}.reasoning", thought)
    return message


def _content(value: object, field: str) -> str | tuple[str | Image, ...]:
    if not isinstance(value, list | tuple):
        return as_text(field, value)
    parts = tuple(_part(part, f"{field}[{place}]") for place, part in enumerate(value))
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _part(value: object, field: str) -> str | Image:
    if isinstance(value, str):
        return as_text(field, value)
    part = _object(value, field)
    kind = as_choice(f"{field}.type", part.get("type"), ("text", "refusal", "image_url", "image"))
    if kind in ("text", "refusal"):
        return as_text(f"{field}.{kind}", part.get(kind))
    # No source is transformers' placeholder for the next entry of `images`.
    source = next((part[key] for key in ("image_url", "image", "url", "base64", "path") if key in part), None)
    if isinstance(source, Mapping):
        part = _object(source, f"{field}.image_url")
        source = as_text(f"{field}.image_url.url", part.get("url"))
    detail = as_choice(f"{field}.detail", part.get("detail", "auto"), DETAILS)
    return Image(source, low_detail=detail == "low")


def _call(value: object, field: str) -> dict[str, Any]:
    call = _object(value, field)
    function = _object(call.get("function", call), f"{field}.function")
    if "custom" in call:
        function = _object(call["custom"], f"{field}.custom")
        function["arguments"] = {"input": as_text(f"{field}.custom.input", function.get("input", ""))}
    arguments = _arguments(function.get("arguments", {}), f"{field}.function.arguments")
    name = as_text(f"{field}.function.name", function.get("name"))
    identifier = as_text(f"{field}.id", call.get("id", ""))
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def _arguments(value: object, field: str) -> Mapping[str, Any]:
    """Templates need an object. Anything else, such as JSON that a token limit cut off, is put into one."""
    if isinstance(value, str):
        text = as_text(field, value)
        try:
            value = parse_json(field, text.strip() or "{}")
        except RequestError:
            return {"arguments": text}
    if value is None:
        return {}
    return value if isinstance(value, Mapping) else {"arguments": value}
