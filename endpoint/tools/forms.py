"""The ways a call can be written. The grammar and the parser both read them from here."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from endpoint.request.tools import Tool

Format = Literal["hermes", "llama3", "generic"]

OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
# Llama 3.1's built-in tools, and the one string that each takes.
_BUILT_IN = {"brave_search": "query", "wolfram_alpha": "query", "code_interpreter": "code"}


@dataclass(frozen=True)
class Form:
    """A call is `opener`, `head`, the body and `tail`. Whitespace may come before each of their strings."""

    tool: str
    # Once this is written, the rest must follow. One marker opens a call anywhere in a reply;
    # several strings do so only at its start.
    opener: tuple[str, ...]
    head: tuple[str, ...]
    tail: tuple[str, ...]
    # A JSON object of arguments; one JSON string; or code up to the end of the reply.
    body: Literal["object", "string", "code"] = "object"
    # The name of that string or code.
    argument: str = ""

    @property
    def marked(self) -> bool:
        return len(self.opener) == 1


def forms_of(tools: Sequence[Tool], style: Format) -> list[Form]:
    if style == "llama3":
        return [form for tool in tools for form in _llama_forms(tool)]
    return [
        Form(tool.name, (OPEN_CALL,), ("{", *_named(tool), ",", '"arguments"', ":"), ("}", CLOSE_CALL))
        for tool in tools
    ]


def built_in_argument(tool: Tool) -> str | None:
    """A tool that has a built-in's name but a schema of its own is an ordinary tool."""
    argument = _BUILT_IN.get(tool.name)
    schema = tool.parameters or {}
    properties = schema.get("properties") or {}
    if schema.keys() - {"type", "properties", "required", "additionalProperties", "title", "description"}:
        return None
    if not isinstance(properties, Mapping) or properties.keys() - {argument}:
        return None
    return argument if all(map(_is_any_string, properties.values())) else None


def _is_any_string(schema: Any) -> bool:
    plain = isinstance(schema, Mapping) and schema.keys() <= {"type", "title", "description"}
    return plain and schema.get("type", "string") == "string"


def _named(tool: Tool) -> tuple[str, ...]:
    return '"name"', ":", json.dumps(tool.name)


def _llama_forms(tool: Tool) -> list[Form]:
    forms = [Form(tool.name, ("<function=",), (f"{tool.name}>",), ("</function>",))]
    parameters = (",", '"parameters"', ":")
    for start in (("{", *_named(tool)), ("{", '"type"', ":", '"function"', ",", *_named(tool))):
        forms.append(Form(tool.name, start, parameters, ("}",)))
        forms.append(Form(tool.name, (PYTHON_TAG,), start + parameters, ("}",)))
    argument = built_in_argument(tool)
    if argument:
        # The template writes earlier calls of code in this form too, so the model may copy it.
        head = (f"{tool.name}.call({argument}=",)
        forms.append(Form(tool.name, (PYTHON_TAG,), head, (")",), "string", argument))
    if argument == "code":
        forms.append(Form(tool.name, (PYTHON_TAG,), (), (), "code", argument))
    return forms
