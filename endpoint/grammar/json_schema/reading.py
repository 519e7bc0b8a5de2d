"""Checking a schema of any draft from 4 to 2020-12, and turning it into nodes."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from endpoint.errors import RequestError
from endpoint.grammar.json_schema import formats
from endpoint.grammar.json_schema.nodes import KINDS, Node, has_type, identity, kind_of, pointers
from endpoint.grammar.limits import Budget
from endpoint.grammar.rules import MAX_COUNT, Item, survey
from endpoint.settings import Settings
from endpoint.values import shown

_SCHEMAS = ["not", "if", "then", "else", "items", "contains", "additionalProperties", "propertyNames"]
_SCHEMAS += ["unevaluatedProperties", "unevaluatedItems"]
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties", "dependentSchemas")
_COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")]
_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_UNSUPPORTED = ["$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy"]
_UNSUPPORTED += ["formatMinimum", "formatMaximum", "formatExclusiveMinimum", "formatExclusiveMaximum"]
# The referencing library raises these on parts of a document that are not well-formed.
_LOOKUP_ERRORS = (Unresolvable, AttributeError, LookupError, TypeError, ValueError)
_MAX_WARNINGS = 20


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_types(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return _is_names(names) and set(names) <= {*KINDS, "integer"}


_FORMS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys([*_SCHEMAS, "additionalItems"], ("a schema", lambda v: isinstance(v, dict | bool))),
    **dict.fromkeys([*_LISTS, "enum"], ("a list", lambda v: isinstance(v, list))),
    **dict.fromkeys([*_MAPS, "dependencies"], ("an object", lambda v: isinstance(v, dict))),
    **dict.fromkeys(_COUNTS, ("a whole number, 0 or more", lambda v: has_type(v, ["integer"]) and v >= 0)),
    **dict.fromkeys(
        _NUMBERS, ("a number", lambda v: kind_of(v) == "number" and abs(v) <= sys.float_info.max)
    ),
    **dict.fromkeys(["$ref", "pattern", "format"], ("a string", lambda v: isinstance(v, str))),
    "multipleOf": ("a number above 0", lambda v: kind_of(v) == "number" and 0 < v < 1e308),
    "type": (f"one of {', '.join(KINDS)} and integer, or a list of them", _is_types),
    "required": ("a list of property names", _is_names),
    "dependentRequired": (
        "an object of lists",
        lambda v: isinstance(v, dict) and all(map(_is_names, v.values())),
    ),
    "uniqueItems": ("true or false", lambda v: isinstance(v, bool)),
    "const": ("a value", lambda v: True),
}
_BY_LETTERS = {keyword.lower(): keyword for keyword in _FORMS}


class Reader:
    """Reads the parts of `schema` that can be reached from its root. Nothing is ever fetched."""

    def __init__(self, schema: Any, settings: Settings, budget: Budget) -> None:
        self.warnings: list[str] = []
        self._settings = settings
        self._budget = budget
        self._nodes: dict[int, Node] = {}
        self._pointers = pointers(schema)
        self._pending: list[tuple[Node, Any, Any, int]] = []
        if not isinstance(schema, dict | bool):
            raise RequestError("grammar", f"must be a JSON Schema object, not {shown(schema)}")
        dialect = schema.get("$schema") if isinstance(schema, dict) else None
        self._draft = specification_with(str(dialect), default=DRAFT202012)
        resource, base = self._draft.create_resource(schema), ""
        with suppress(*_LOOKUP_ERRORS):
            base = "" + (resource.id() or "")
        registry: Registry[Any] = Registry().with_resource(base, resource)
        with suppress(*_LOOKUP_ERRORS):
            registry = registry.crawl()
        self._top = registry.resolver(base)
        self.root = self._node(schema, self._top, 0)
        for entry in self._pending:
            self._fill(*entry)
        self._check_references()
        for node in self._nodes.values():
            _fold_choices(node)
        for node in self._nodes.values():
            self._resolve_unevaluated(node)

    def patterns(self) -> Iterator[tuple[Node, str, str]]:
        """Each pattern, after the node and the keyword that hold it."""
        for node in self._nodes.values():
            for keyword in ("pattern", "patternProperties"):
                for pattern in node.get(keyword, ()):
                    yield node, keyword, pattern

    def uses(self, keyword: str) -> bool:
        return any(node.get(keyword) for node in self._nodes.values())

    def listed_values(self) -> list[Any]:
        """Every value that an `enum` or a `const` names, once."""
        values = {key: value for node in self._nodes.values() for key, value in node.get("enum", {}).items()}
        return list(values.values())

    def _node(self, schema: Any, resolver: Any, depth: int) -> Node:
        if depth > (limit := self._settings.max_schema_depth):
            reason = f"the schema nests more than {limit} deep (max_schema_depth); use $defs and $ref"
            raise RequestError("grammar", reason)
        if id(schema) not in self._nodes:
            node = self._nodes[id(schema)] = Node(self._pointers.get(id(schema), "#"))
            if schema is False:
                node["enum"] = {}
            elif schema is not True:
                self._pending.append((node, schema, resolver, depth))
        return self._nodes[id(schema)]

    def _fill(self, node: Node, schema: dict[str, Any], resolver: Any, depth: int) -> None:
        def child(keyword: str, value: Any) -> Node:
            self._budget.check()
            if not isinstance(value, dict | bool):
                raise node.refusal(keyword, f"must hold schemas, not {shown(value)}")
            inner = resolver
            with suppress(*_LOOKUP_ERRORS):
                inner = resolver.in_subresource(self._draft.create_resource(value))
            return self._node(value, inner, depth + 1)

        for keyword, value in self._modern(node, schema).items():
            if keyword in _SCHEMAS:
                node[keyword] = child(keyword, value)
            elif keyword in _LISTS:
                node[keyword] = [child(keyword, one) for one in value]
            elif keyword in _MAPS:
                node[keyword] = {name: child(keyword, one) for name, one in value.items()}
            elif keyword == "$ref":
                node[keyword] = self._follow(node, value, resolver)
            elif keyword in ("enum", "const"):
                values = {identity(one): one for one in (value if keyword == "enum" else [value])}
                node["enum"] = {key: one for key, one in values.items() if key in node.get("enum", values)}
            elif keyword in _COUNTS:
                if value <= MAX_COUNT:
                    node[keyword] = int(value)
                elif keyword.startswith("min"):  # A larger maximum binds no text that a model could write.
                    raise node.refusal(keyword, f"is above {MAX_COUNT}; lower it")
            elif keyword in ("type", "pattern"):
                node[keyword] = [value] if isinstance(value, str) else value
            else:
                node[keyword] = value
        _apply_format(node, schema)
        if "type" in node and "enum" in node:
            types = node.pop("type")
            node["enum"] = {key: one for key, one in node["enum"].items() if has_type(one, types)}

    def _modern(self, node: Node, schema: dict[str, Any]) -> dict[str, Any]:
        """The keywords that constrain, checked, with the forms of older drafts rewritten."""
        given = dict(schema)
        if isinstance(given.get("items"), list):
            if "prefixItems" in given:
                raise node.refusal("items", "cannot be a list beside prefixItems; keep one of them")
            given["prefixItems"] = given.pop("items")
            if "additionalItems" in given:
                given["items"] = given["additionalItems"]
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(given.get(exclusive), bool) and given.pop(exclusive) and bound in given:
                given[exclusive] = given.pop(bound)
        for keyword, value in given.items():
            if keyword in _UNSUPPORTED:
                raise node.refusal(keyword, "is not supported; say the same with other keywords")
            if keyword in _FORMS and not _FORMS[keyword][1](value):
                raise node.refusal(keyword, f"must be {_FORMS[keyword][0]}, not {shown(value)}")
            meant = _BY_LETTERS.get(keyword.lower().replace("_", "").replace("-", ""), keyword)
            if meant != keyword and len(self.warnings) < _MAX_WARNINGS:
                self.warnings.append(str(node.refusal(keyword, f"has no effect; did you mean {meant!r}?")))
        given.pop("additionalItems", None)
        for name, needs in given.pop("dependencies", {}).items():
            keyword = "dependentRequired" if _is_names(needs) else "dependentSchemas"
            if name in given.get(keyword, ()):
                raise node.refusal("dependencies", f"repeats {shown(name)} from {keyword}; keep one")
            given[keyword] = {**given.get(keyword, {}), name: needs}
            self._budget.check()
        return {keyword: value for keyword, value in given.items() if keyword in _FORMS}

    def _follow(self, node: Node, reference: str, resolver: Any) -> Node:
        self._budget.check()
        # Many schemas give a subschema an id and still mean "#" to be the whole document.
        for scope in (resolver, self._top):
            try:
                found = scope.lookup(reference)
            except _LOOKUP_ERRORS:
                continue
            if isinstance(found.contents, dict | bool):
                return self._node(found.contents, found.resolver, 0)
        remedy = "correct it" if reference.startswith("#") else "nothing is fetched, so copy it into $defs"
        raise node.refusal("$ref", f"names {shown(reference)}, which is not in this schema; {remedy}")

    def _check_references(self) -> None:
        """Subschemas that apply to one and the same value are followed by recursion."""
        nodes = list(self._nodes.values())
        numbers = {node: number for number, node in enumerate(nodes)}
        rules = [[[Item(numbers[child]) for child in _in_place(node)]] for node in nodes]
        found = survey([*rules, [[Item(number) for number in range(len(nodes))]]], len(nodes))
        if found.recursive:
            reason = "leads back to itself without entering an object or an array; break the loop"
            raise nodes[next(n for n in found.order if n in found.recursive)].refusal("$ref", reason)
        if found.depth - 2 > (limit := self._settings.max_schema_depth):
            reason = f"a chain of $ref is more than {limit} deep (max_schema_depth); shorten it"
            raise RequestError("grammar", reason)

    def _resolve_unevaluated(self, node: Node) -> None:
        """Where it does not depend on the value what was evaluated, ordinary keywords say the same."""
        for keyword, rest, listing in (
            ("unevaluatedProperties", "additionalProperties", ("properties", "patternProperties")),
            ("unevaluatedItems", "items", ("prefixItems", "contains")),
        ):
            if keyword not in node:
                continue
            certain = self._reach(node, lambda one: [*one.get("allOf", ()), *_present(one, "$ref")])
            if not node[keyword] or any(
                rest in one or (keyword in one and one is not node) for one in certain
            ):
                continue
            twin = Node(node.path)
            twin[rest] = node[keyword]
            anything = Node(node.path)
            for one in certain | self._reach(node, _in_place):
                for name in (*listing, rest, keyword):
                    if name not in one or (name == keyword and one is node):
                        continue
                    if one in certain and name == "prefixItems":
                        twin[name] = [anything] * max(len(one[name]), len(twin.get(name, ())))
                    elif one in certain and name != "contains":
                        twin[name] = twin.get(name, {}) | dict.fromkeys(one[name], anything)
                    elif name not in _MAPS or not one[name].keys() <= twin.get(name, {}).keys():
                        raise node.refusal(keyword, f"cannot be enforced beside branches; use {rest} in each")
            node["allOf"] = [*node.get("allOf", ()), twin]

    def _reach(self, node: Node, children: Callable[[Node], list[Node]]) -> dict[Node, None]:
        """`node` and what it leads to."""
        found, pending = {node: None}, [node]
        while pending:
            self._budget.check()
            fresh = [child for child in children(pending.pop(0)) if child not in found]
            found |= dict.fromkeys(fresh)
            pending += fresh
        return found


def _present(node: Node, *keywords: str) -> list[Node]:
    return [node[keyword] for keyword in keywords if keyword in node]


def _in_place(node: Node) -> list[Node]:
    listed = [child for keyword in ("allOf", "anyOf", "oneOf") for child in node.get(keyword, ())]
    return [
        *_present(node, "$ref", "not", "if", "then", "else"),
        *listed,
        *node.get("dependentSchemas", {}).values(),
    ]


def _apply_format(node: Node, schema: dict[str, Any]) -> None:
    name = node.pop("format", None)
    if name is None or name in formats.LABELS:
        return
    has_pattern = any(
        isinstance(one, dict) and "pattern" in one for one in (schema, *schema.get("allOf", ()))
    )
    # An address, a pattern and a count together are too much for the lexer to rule out dead ends in.
    if name in formats.MAX_LENGTHS and not (has_pattern and name.endswith("email")):
        node["maxLength"] = min(formats.MAX_LENGTHS[name], node.get("maxLength", MAX_COUNT))
    if name in formats.RANGES:
        low, high = formats.RANGES[name]
        node["minimum"] = max(low, node.get("minimum", low))
        node["maximum"] = min(high, node.get("maximum", high))
    elif name == "quote":
        node["quote"] = True
    elif name in formats.PATTERNS:
        node["pattern"] = [*node.get("pattern", ()), formats.PATTERNS[name]]
    # Patterns define an unknown format, as in zod's schemas, which put several of them in allOf.
    elif not has_pattern:
        node["format"] = name


def _fold_choices(node: Node) -> None:
    """A long list of titled constants is an enum, which is far quicker to check."""
    for keyword in ("anyOf", "oneOf"):
        if keyword in node and "enum" not in node and all(list(one) == ["enum"] for one in node[keyword]):
            values = [entry for one in node.pop(keyword) for entry in one["enum"].items()]
            counts = Counter(key for key, _ in values)
            node["enum"] = {key: value for key, value in values if keyword == "anyOf" or counts[key] == 1}
