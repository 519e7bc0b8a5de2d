"""The schemas of a request: each tool's arguments, and the answer in text if it has one."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from endpoint.errors import RequestError
from endpoint.events import Finished
from endpoint.grammar.cache import SizedCache, estimated_bytes
from endpoint.grammar.json_schema.compile import Schema, WriterFactory
from endpoint.grammar.json_schema.source import Source
from endpoint.grammar.json_schema.writing import Writer
from endpoint.grammar.limits import Budget, check_size
from endpoint.request.constraint import Constraint
from endpoint.request.tools import Tool, Tools
from endpoint.settings import Settings
from endpoint.tools.call_forms import built_in_argument
from endpoint.tools.custom import holding_input
from endpoint.tools.writer_variants import BareKeys, TaggedWriter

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
        writer: WriterFactory,
        settings: Settings,
        kept: SizedCache[Schema],
        source: Source | None = None,
    ) -> None:
        """`writer` gives the arguments their syntax. The answer is always JSON."""
        if answer is not None and answer.kind != "json":
            reason = 'only a JSON schema can go with tools; remove the grammar, or set tool_choice to "none"'
            raise RequestError("grammar", reason)
        # One budget for all, or the time to refuse a request would grow with its number of tools.
        self._budget = Budget(settings, source is not None)
        self._source = source
        self._settings = settings
        self._kept = kept
        self.warnings: list[str] = []
        self.arguments: dict[str, Schema] = {}
        for place, tool in enumerate(tools.offered):
            if tools.permits(tool):
                field = f"tools[{place}].{'format' if tool.custom else 'parameters'}"
                schema = _schema_of(tool, built_ins, field)
                self.arguments[tool.name] = self._compile(
                    json.dumps(schema, ensure_ascii=False), field, writer, tool.grammar
                )
        self.answer = None
        if answer and tools.choice == "auto":
            self.answer = self._compile(answer.source, "grammar", Writer)

    def accepts(self, name: str, arguments: str) -> bool:
        return self.arguments[name].accepts(arguments)

    @property
    def key_orders(self) -> tuple[tuple[str, ...], ...]:
        schemas = filter(None, (*self.arguments.values(), self.answer))
        return tuple(order for schema in schemas for order in schema.key_orders)

    @property
    def has_escapes(self) -> bool:
        return any(schema.has_escapes for schema in (*self.arguments.values(), self.answer) if schema)

    @property
    def quoting(self) -> int:
        """How many of the schemas have quotes."""
        return sum(schema.has_quotes for schema in (*self.arguments.values(), self.answer) if schema)

    def quotes(self, finished: Finished) -> Iterator[tuple[str, str]]:
        """The quotes of the answer, or those of each call, whose pointers start with its place."""
        if self.answer and not finished.tool_calls:
            yield from self.answer.quotes(finished.generated_text)
        for place, call in enumerate(finished.tool_calls):
            found = self.arguments[call.name].quotes(call.arguments)
            yield from ((f"/{place}{pointer}", quote) for pointer, quote in found)

    def required_keys(self) -> list[str]:
        """Those that are not written as JSON's are."""
        writers = (schema.writer for schema in self.arguments.values())
        return [key for writer in writers if isinstance(writer, BareKeys) for key in writer.required_keys]

    def types_of(self, name: str) -> TaggedWriter:
        writer = self.arguments[name].writer
        assert isinstance(writer, TaggedWriter)
        return writer

    def _compile(
        self, text: str, field: str, writer: WriterFactory, grammar: Constraint | None = None
    ) -> Schema:
        key = text, writer is Writer, grammar
        if grammar is not None:
            writer = holding_input(writer, grammar, self._settings)
        try:
            schema = self._kept.recall(key, lambda: self._translate(text, writer))
            if schema.has_quotes and self._source:
                schema = Schema(text, self._settings, self._budget, writer, self._source)
        except RequestError as error:
            raise RequestError(field if error.field == "grammar" else error.field, error.reason) from None
        self.warnings += [f"{field}: {warning}" for warning in schema.warnings]
        return schema

    def _translate(self, text: str, writer: WriterFactory) -> tuple[Schema, int]:
        check_size(text, self._settings)
        schema = Schema(text, self._settings, self._budget, writer)
        return schema, estimated_bytes(schema.pattern_count, len(text) + len(schema.lark))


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
