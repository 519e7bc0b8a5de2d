"""A format and a request's tools as the pieces that a call consists of, for the grammar and the parser."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from endpoint.request.tools import Tool
from endpoint.tools.families import LLAMA, PYTHON_TAG, CallFormat

# Strings in a row. Whitespace may come before each.
Pieces = tuple[str, ...]

# The piece that stands for an id of the model's choosing, and what it matches.
ANY_ID = "\0id"
ID_LENGTH = 9

_MARKER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_PIECE = re.compile(rf'{_MARKER.pattern}|"[a-zNAME]+"|[\w`][\w`.=:]*|\S')
# Llama 3.1's built-in tools, and the one string that each takes.
_BUILT_IN = {"brave_search": "query", "wolfram_alpha": "query", "code_interpreter": "code"}


@dataclass(frozen=True)
class Form:
    """A call is `opener`, `head`, the body and one of `tails`."""

    tool: str
    # Once this is written, the rest must follow. A marker opens a call anywhere in a reply, and other
    # pieces do so only at its start. In a list of calls, only the first call has it.
    opener: Pieces
    head: Pieces
    tails: tuple[Pieces, ...]
    # The arguments in the format's notation; one string as a keyword argument; or code up to the reply's end.
    body: Literal["arguments", "string", "code"] = "arguments"
    # The name of that string or code.
    argument: str = ""

    @property
    def marked(self) -> bool:
        return self.opener[0].startswith(("<", "["))


def pieces_of(example: str, name: str = "") -> Pieces:
    """An example from a `CallFormat`, for the tool `name`."""
    pieces = _PIECE.findall(example)
    return tuple(ANY_ID if piece == "ID" else piece.replace("NAME", name) for piece in pieces)


def markers_of(style: CallFormat) -> set[str]:
    """Every piece of the format that a tokenizer may have as a token of its own."""
    examples = [*style.calls, *(style.listing or ()), *(style.headers or ()), style.end]
    markers = {marker for example in examples for marker in _MARKER.findall(example)}
    if style.notation:
        markers.update(style.notation.markers)
    if style is LLAMA:
        markers.add(PYTHON_TAG)
    return markers


def forms_of(tools: Sequence[Tool], style: CallFormat) -> list[Form]:
    if style is LLAMA:
        return [form for tool in tools for form in _llama_forms(tool)]
    return [form for tool in tools for form in _forms(tool, style)]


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


def _forms(tool: Tool, style: CallFormat) -> list[Form]:
    forms: dict[Pieces, Form] = {}
    for example in style.calls:
        before, _, after = example.rpartition("ARGS")
        start = pieces_of(before, tool.name)
        tail = pieces_of(after)
        if start in forms:
            forms[start] = replace(forms[start], tails=(*forms[start].tails, tail))
        elif style.listing:
            forms[start] = Form(tool.name, pieces_of(style.listing[0]), start, (tail,))
        else:
            forms[start] = Form(tool.name, start[:1], start[1:], (tail,))
    return list(forms.values())


def _llama_forms(tool: Tool) -> list[Form]:
    forms = [Form(tool.name, ("<function=",), (f"{tool.name}>",), (("</function>",),))]
    named = ('"name"', ":", json.dumps(tool.name))
    parameters = (",", '"parameters"', ":")
    for start in (("{", *named), ("{", '"type"', ":", '"function"', ",", *named)):
        forms.append(Form(tool.name, start, parameters, (("}",),)))
        forms.append(Form(tool.name, (PYTHON_TAG,), start + parameters, (("}",),)))
    argument = built_in_argument(tool)
    if argument:
        # The template writes earlier calls of code in this form too, so the model may copy it.
        forms.append(Form(tool.name, (PYTHON_TAG,), (f"{tool.name}.call",), ((),), "string", argument))
    if argument == "code":
        forms.append(Form(tool.name, (PYTHON_TAG,), (), ((),), "code", argument))
    return forms
