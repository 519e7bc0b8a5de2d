"""The variables that a request gives its chat template."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from endpoint.errors import RequestError
from endpoint.request import Request
from endpoint.values import as_bool, as_text, shown

_FIELD = "chat_template_kwargs"
_MOST_VARIABLES = 32
_LONGEST_TEXT = 1000
# Most templates call their switch the first. DeepSeek's and Granite's call it the second.
_THINKING_SWITCHES = ("enable_thinking", "thinking")
# A template that knows the effort "none", as Mistral Small 4's does, may have no other switch.
_EFFORT_IS_SWITCH = re.compile(r"""reasoning_effort[^{}]*['"]none['"]""")
_OWN_OPTIONS = {"add_generation_prompt", "continue_final_message"}
# What we give the template ourselves, the parameters of `apply_chat_template`, and Jinja's functions.
_RESERVED = {
    *("messages", "conversation", "conversations", "documents", "chat_template", "self"),
    *("tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs", "tools", "custom_tools"),
    *("builtin_tools", "xml_tools", "python_tools", "return_tensors", "return_dict"),
    *("return_assistant_tokens_mask", "raise_exception", "strftime_now", "namespace", "range", "dict"),
}


def template_variables(request: Request, template: str) -> dict[str, Any]:
    """`chat_template_kwargs` and its shorthands. Where both set a variable, the former counts."""
    given = _checked(request.chat_template_kwargs)
    variables: dict[str, Any] = {}
    if request.reasoning_effort is not None:
        variables["reasoning_effort"] = request.reasoning_effort
    variables |= given
    thinking = asks_to_think(request)
    if thinking is None:
        return variables
    if _EFFORT_IS_SWITCH.search(template):
        variables["reasoning_effort"] = variables.get("reasoning_effort", "high") if thinking else "none"
    elif variables.get("reasoning_effort") == "none":
        # The template does not know this effort. The switches turn thinking off.
        variables["reasoning_effort"] = "low"
    return variables | dict.fromkeys(_THINKING_SWITCHES, thinking)


def asks_to_think(request: Request) -> bool | None:
    """Whether the request turns thinking on or off. None if it leaves that to the model."""
    given = _checked(request.chat_template_kwargs)
    for switch in _THINKING_SWITCHES:
        if switch in given:
            return as_bool(f"{_FIELD}.{switch}", given[switch])
    if request.enable_thinking is not None:
        return request.enable_thinking
    effort = given.get("reasoning_effort", request.reasoning_effort)
    if effort is not None:
        return effort != "none"
    if request.max_reasoning_tokens is not None:
        return request.max_reasoning_tokens > 0
    return None


def without_thinking(request: Request) -> Request:
    given = _checked(request.chat_template_kwargs)
    variables = {name: value for name, value in given.items() if name not in _THINKING_SWITCHES}
    return replace(request, chat_template_kwargs=variables, enable_thinking=False)


def _checked(variables: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(variables, Mapping):
        raise RequestError(_FIELD, f"must be an object, not {shown(variables)}")
    if len(variables) > _MOST_VARIABLES:
        raise RequestError(_FIELD, f"has {len(variables)} keys, and at most {_MOST_VARIABLES} are allowed")
    for name, value in variables.items():
        _check_name(name)
        _check_value(f"{_FIELD}.{name}", value)
    return {name: value for name, value in variables.items() if value is not None}


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name.isidentifier() or len(name) > 100:
        raise RequestError(_FIELD, f"has the key {shown(name)}, which is not the name of a variable")
    if name in _OWN_OPTIONS:
        raise RequestError(f"{_FIELD}.{name}", f"is an option of its own; send {name} beside {_FIELD}")
    if name in _RESERVED or name.endswith(("_token", "_special_tokens")):
        raise RequestError(
            f"{_FIELD}.{name}", "cannot replace the messages, tools, tokens or template; remove it"
        )


def _check_value(field: str, value: object) -> None:
    if isinstance(value, str):
        if len(as_text(field, value)) > _LONGEST_TEXT:
            raise RequestError(field, f"is over {_LONGEST_TEXT} characters; put long text in a message")
    elif isinstance(value, float) and not math.isfinite(value):
        raise RequestError(field, f"must be a finite number, not {shown(value)}")
    elif value is not None and not isinstance(value, bool | int | float):
        raise RequestError(field, f"must be a boolean, a number or a short string, not {shown(value)}")
