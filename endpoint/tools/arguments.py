"""The schemas of a request: each tool's arguments, and the answer in text if it has one."""

import json
from collections.abc import Mapping
from typing import Any

from endpoint.errors import RequestError
from endpoint.grammar.cache import SizedCache, estimated_bytes
from endpoint.grammar.json_schema.compile import Schema
from endpoint.grammar.limits import Budget, check_size
from endpoint.request.constraint import Constraint
from endpoint.request.tools import Tool, Tools
from endpoint.settings import Settings
from endpoint.tools.forms import built_in_argument

# With no keyword but these, `properties` lists every argument that the schema speaks of.
_PLAIN_KEYWORDS = {
    "type",
    "properties",
    "required",
    "title",
    "description",
    "$schema",
    "$defs",
    "definitions",
}


class Schemas:
    def __init__(
        self,
        tools: Tools,
        answer: Constraint | None,
        built_ins: bool,
        settings: Settings,
        kept: SizedCache[Schema],
    ) -> None:
        if answer is not None and answer.kind != "json":
            reason = 'only a JSON schema can go with tools; remove the grammar, or set tool_choice to "none"'
            raise RequestError("grammar", reason)
        # One budget for all, or the time to refuse a request would grow with its number of tools.
        self._settings, self._budget = settings, Budget(settings)
        self._kept = kept
        self.warnings: list[str] = []
        self.arguments: dict[str, Schema] = {}
        for place, tool in enumerate(tools.offered):
            if tools.permits(tool):
                field = f"tools[{place}].parameters"
                source = json.dumps(_schema_of(tool, built_ins, field), ensure_ascii=False)
                self.arguments[tool.name] = self._compile(source, field)
        self.answer = self._compile(answer.source, "grammar") if answer and tools.choice == "auto" else None

    def accepts(self, name: str, arguments: str) -> bool:
        return self.arguments[name].accepts(arguments)

    def _compile(self, source: str, field: str) -> Schema:
        try:
            schema = self._kept.recall(source, lambda: self._translate(source))
        except RequestError as error:
            raise RequestError(field, error.reason) from None
        self.warnings += [f"{field}: {warning}" for warning in schema.warnings]
        return schema

    def _translate(self, source: str) -> tuple[Schema, int]:
        check_size(source, self._settings)
        schema = Schema(source, self._settings, self._budget)
        return schema, estimated_bytes(schema.pattern_count, len(source) + len(schema.lark))


def _schema_of(tool: Tool, built_ins: bool, field: str) -> dict[str, Any]:
    schema = dict(tool.parameters or {"properties": {}})
    if built_ins and (argument := built_in_argument(tool)):
        schema = {"properties": {argument: {"type": "string"}}, "required": [argument]}
    kind = schema.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise RequestError(field, 'must describe an object, since arguments have names; set "type": "object"')
    schema["type"] = "object"
    properties, required = schema.get("properties"), schema.get("required", [])
    # A function fails on an argument that it does not have, so the model may not invent one.
    listed = isinstance(properties, Mapping) and isinstance(required, list)
    if (
        listed
        and schema.keys() <= _PLAIN_KEYWORDS
        and all(name in list(properties or ()) for name in required)
    ):
        schema["additionalProperties"] = False
    return schema
