"""The `tools` and `tool_choice` values of a request."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from endpoint.errors import RequestError
from endpoint.request.constraint import Constraint, schema_constraint
from endpoint.values import as_choice, as_text, shown, suggestion


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    # A JSON Schema for the arguments, or None if the tool gave none.
    parameters: Mapping[str, Any] | None
    # OpenAI's custom tool. Its one argument is the text `input`, which `grammar` may describe.
    custom: bool = False
    grammar: Constraint | None = None


@dataclass(frozen=True)
class Tools:
    offered: tuple[Tool, ...]
    choice: Literal["auto", "none", "required"] = "auto"
    # With `required`, the one tool that must be called.
    name: str | None = None
    parallel: bool = True
    # The names of the tools that may be called, if not all may. The model is still shown every tool.
    allowed: frozenset[str] | None = None

    def permits(self, tool: Tool) -> bool:
        return self.name in (None, tool.name) and (self.allowed is None or tool.name in self.allowed)


def parse_tools(tools: object, tool_choice: object = None, parallel: bool = True) -> Tools | None:
    if tools is not None and not isinstance(tools, list | tuple):
        raise RequestError("tools", f"must be a list, not {shown(tools)}")
    offered = tuple(_tool(tool, f"tools[{place}]") for place, tool in enumerate(tools or ()))
    names = {tool.name for tool in offered}
    if len(names) < len(offered):
        raise RequestError("tools", "two tools have the same name; rename one")
    if tool_choice is None:
        tool_choice = "auto"
    keyword = tool_choice.lower() if isinstance(tool_choice, str) else ""
    if not offered:
        if keyword in ("auto", "none"):
            return None
        raise RequestError("tool_choice", "asks for a call, but there are no tools; send `tools`")
    if keyword in ("auto", "none", "required"):
        return Tools(offered, as_choice("tool_choice", keyword, ("auto", "none", "required")), None, parallel)
    if isinstance(tool_choice, Mapping) and tool_choice.get("type") == "allowed_tools":
        return _allowing(offered, tool_choice, parallel)
    return Tools(offered, "required", _chosen(tool_choice, offered), parallel)


def _allowing(offered: tuple[Tool, ...], choice: Mapping[str, Any], parallel: bool) -> Tools:
    # Chat completions nest the mode and the tools, and the Responses API does not.
    spec = choice.get("allowed_tools", choice)
    if not isinstance(spec, Mapping) or not isinstance(spec.get("tools"), list | tuple):
        raise RequestError("tool_choice.allowed_tools", 'must look like {"mode": "auto", "tools": [...]}')
    mode = as_choice("tool_choice.allowed_tools.mode", spec.get("mode") or "auto", ("auto", "required"))
    allowed = frozenset(_chosen(tool, offered) for tool in spec["tools"])
    if not allowed and mode == "required":
        raise RequestError("tool_choice.allowed_tools", "asks for a call, but allows no tool; list one")
    if not allowed:
        return Tools(offered, "none")
    return Tools(offered, "auto" if mode == "auto" else "required", None, parallel, allowed)


def _chosen(value: object, offered: tuple[Tool, ...]) -> str:
    name = as_text("tool_choice", _function(value, "tool_choice").get("name"))
    names = [tool.name for tool in offered]
    if name not in names:
        raise RequestError("tool_choice", f"{shown(name)} is not among the tools; {suggestion(name, names)}")
    return name


def _kind(value: object, field: str) -> str:
    kind = value.get("type") if isinstance(value, Mapping) else None
    return as_choice(f"{field}.type", kind or "function", ("function", "custom"))


def _function(value: object, field: str) -> Mapping[str, Any]:
    """OpenAI's wrapper, the bare function inside it, or only a name."""
    if isinstance(value, str):
        return {"name": value}
    if isinstance(value, Mapping) and isinstance(function := value.get(_kind(value, field), value), Mapping):
        return function
    raise RequestError(field, 'must look like {"type": "function", "function": {"name": ...}}')


def _tool(value: object, field: str) -> Tool:
    function = _function(value, field)
    name = as_text(f"{field}.name", function.get("name"))
    if not re.fullmatch(r"[\w.:-]{1,128}", name, re.ASCII):
        raise RequestError(
            f"{field}.name", f"{shown(name)} must be 1 to 128 letters, digits or any of _ . : -"
        )
    description = as_text(f"{field}.description", function.get("description") or "")
    if _kind(value, field) == "custom":
        grammar = _input_grammar(function.get("format") or {"type": "text"}, f"{field}.format")
        meaning = "The tool's input, as plain text"
        if grammar is not None:
            meaning += f" that matches this {grammar.kind} grammar:\n{grammar.source}"
        properties = {"input": {"type": "string", "description": meaning}}
        parameters = {"type": "object", "properties": properties, "required": ["input"]}
        return Tool(name, description, parameters, custom=True, grammar=grammar)
    # TGI's older clients call the schema `arguments`.
    schema = next(
        (function[key] for key in ("parameters", "arguments") if function.get(key) is not None), None
    )
    if schema is not None:
        schema = json.loads(schema_constraint(schema, f"{field}.parameters").source)
        if not isinstance(schema, dict):
            raise RequestError(f"{field}.parameters", "must be a JSON Schema object")
    return Tool(name, description, schema)


def _input_grammar(form: object, field: str) -> Constraint | None:
    # Chat completions nest the syntax and the definition, and the Responses API does not.
    if not isinstance(form, Mapping) or not isinstance(grammar := form.get("grammar", form), Mapping):
        raise RequestError(field, 'must look like {"type": "grammar", "syntax": "lark", "definition": ...}')
    if as_choice(f"{field}.type", form.get("type"), ("text", "grammar")) == "text":
        return None
    syntax = as_choice(f"{field}.syntax", grammar.get("syntax"), ("lark", "regex"))
    definition = as_text(f"{field}.definition", grammar.get("definition"))
    return Constraint("lark" if syntax == "lark" else "regex", definition)
