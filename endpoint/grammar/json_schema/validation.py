"""Checking a finished value with jsonschema, apart from the grammar that produced it.

The keywords replaced here are those that would fetch a document, run a caller's pattern in a backtracking
engine, take more than linear time, or misjudge decimals.
"""

import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators

from endpoint.grammar.json_schema import formats
from endpoint.grammar.json_schema.nodes import Node, exact, identity, kind_of, pointer_step
from endpoint.grammar.json_schema.source import Source
from endpoint.grammar.limits import Budget
from endpoint.grammar.program import Program, feed
from endpoint.grammar.terminals import Terminals
from endpoint.settings import Settings


class Validator:
    """Threads may share one once every pattern is prepared."""

    def __init__(self, source: Source | None) -> None:
        """Without a source, any string counts as a quote."""
        self.source = source
        self._patterns: dict[str, Program | None] = {}

    @property
    def pattern_count(self) -> int:
        return len(self._patterns)

    def prepare(self, pattern: str, budget: Budget) -> None:
        if pattern not in self._patterns:
            is_format = pattern in formats.PATTERNS.values()
            self._patterns[pattern] = _format_program(pattern) if is_format else _program(pattern, budget)

    def matches(self, pattern: str, text: str) -> bool:
        program, tokens = self._patterns[pattern], list(text.encode(errors="replace"))
        return program is not None and program.run(
            lambda engine: feed(engine, tokens) and engine.is_accepting()
        )

    def accepts(self, node: Node, value: Any) -> bool:
        running = _RUN.set((self, {}))
        try:
            return _Validator(node).is_valid(value)
        finally:
            _RUN.reset(running)

    def quotes(self, root: Node, document: Any) -> Iterator[tuple[str, str]]:
        """The JSON Pointer and the text of each quote in a valid document, in the order written."""
        pending = [("", document, [root])]
        while pending:
            pointer, value, nodes = pending.pop()
            for node in nodes:
                nodes += [child for child in self._in_place(node, value) if child not in nodes]
            if isinstance(value, str) and any("quote" in node for node in nodes):
                yield pointer, value
            elif isinstance(value, dict | list) and nodes:
                for key in reversed(value if isinstance(value, dict) else range(len(value))):
                    children = [child for node in nodes for child in self._inside(node, key, value[key])]
                    pending.append((pointer + pointer_step(key), value[key], children))

    def _in_place(self, node: Node, value: Any) -> Iterator[Node]:
        """The subschemas that hold for a value because `node` does."""
        yield from node.get("allOf", ())
        branches = (*node.get("anyOf", ()), *node.get("oneOf", ()))
        yield from (branch for branch in branches if self.accepts(branch, value))
        keywords = ["$ref"]
        if "if" in node:
            keywords.append("then" if self.accepts(node["if"], value) else "else")
        yield from (node[keyword] for keyword in keywords if keyword in node)
        if isinstance(value, dict):
            yield from (child for name, child in node.get("dependentSchemas", {}).items() if name in value)

    def _inside(self, node: Node, key: str | int, value: Any) -> list[Node]:
        """Those that hold for one of its members or items."""
        if isinstance(key, str):
            patterns = node.get("patternProperties", {})
            found = [child for pattern, child in patterns.items() if self.matches(pattern, key)]
            found += [node["properties"][key]] if key in node.get("properties", ()) else []
        else:
            found = node.get("prefixItems", [])[key : key + 1]
        rest = "additionalProperties" if isinstance(key, str) else "items"
        if not found and rest in node:
            found.append(node[rest])
        if isinstance(key, int) and "contains" in node and self.accepts(node["contains"], value):
            found.append(node["contains"])
        return found


class _Integer(int):
    """jsonschema prints each value that fails, and Python refuses to print over 4,300 digits."""

    def __repr__(self) -> str:
        return str(Decimal(self))


def read_json(text: str) -> Any:
    """Like `json.loads`, but with integers of any length."""
    return json.loads(text, parse_int=lambda digits: _Integer(Decimal(digits)))


def _program(pattern: str, budget: Budget) -> Program | None:
    terminals = Terminals(budget)
    name = terminals.regex(pattern, search=True, parsed=formats.parsed(pattern))
    return terminals.compiled(name) if name and terminals.is_inhabited(name) else None


@cache
def _format_program(pattern: str) -> Program | None:
    return _program(pattern, Budget(Settings()))


_RUN: ContextVar[tuple[Validator, dict[tuple[Node, int], bool]]] = ContextVar("validation")


def _holds(library: Any, node: Node, value: Any) -> bool:
    # Remembered, because references can reach one subschema by exponentially many routes.
    known = _RUN.get()[1]
    if (node, id(value)) not in known:
        known[node, id(value)] = next(library.descend(value, node), None) is None
    return known[node, id(value)]


def _matches(pattern: str, text: str) -> bool:
    return _RUN.get()[0].matches(pattern, text)


def _is_quote(text: str) -> bool:
    source = _RUN.get()[0].source
    return source is None or any(source.occurrences(text))


def _pattern_properties(library: Any, children: dict[str, Node], value: Any, node: Node) -> bool:
    pairs = ((pattern, name) for pattern in children for name in value if _matches(pattern, name))
    return all(_holds(library, children[pattern], value[name]) for pattern, name in pairs)


def _additional_properties(library: Any, child: Node, value: Any, node: Node) -> bool:
    unnamed = (name for name in value if name not in node.get("properties", ()))
    patterns = node.get("patternProperties", ())
    return all(
        any(_matches(p, name) for p in patterns) or _holds(library, child, value[name]) for name in unnamed
    )


def _multiple_of(library: Any, step: float, value: float, node: Node) -> bool:
    return exact(value).is_finite() and Fraction(exact(value)) % Fraction(exact(step)) == 0


def _keyword(kind: str | None, test: Callable[[Any, Any, Any, Node], bool]) -> Any:
    def check(library: Any, argument: Any, value: Any, node: Node) -> Iterator[ValidationError]:
        if kind in (None, kind_of(value)) and not test(library, argument, value, node):
            yield ValidationError("does not hold")

    return check


_Validator = validators.extend(
    Draft202012Validator,
    {
        "$ref": _keyword(None, lambda library, target, value, _: _holds(library, target, value)),
        "enum": _keyword(None, lambda _, values, value, node: identity(value) in values),
        "pattern": _keyword(
            "string", lambda _, patterns, text, node: all(_matches(p, text) for p in patterns)
        ),
        "quote": _keyword("string", lambda _, wanted, text, node: _is_quote(text)),
        "patternProperties": _keyword("object", _pattern_properties),
        "additionalProperties": _keyword("object", _additional_properties),
        "multipleOf": _keyword("number", _multiple_of),
        "uniqueItems": _keyword(
            "array", lambda _, wanted, items, node: not wanted or len(set(map(identity, items))) == len(items)
        ),
        # The reader has restated these two with other keywords.
        "unevaluatedProperties": _keyword(None, lambda *_: True),
        "unevaluatedItems": _keyword(None, lambda *_: True),
    },
)
