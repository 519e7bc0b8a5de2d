"""Multiplying out allOf, anyOf, oneOf, not, if and dependencies, until only a union of shapes is left."""

from collections.abc import Hashable, Iterable
from typing import Any

from endpoint.grammar.json_schema import keywords, numbers
from endpoint.grammar.json_schema.nodes import KINDS, Node, identity, kind_of
from endpoint.grammar.json_schema.shapes import (
    NEVER,
    Except,
    Member,
    Required,
    Shape,
    Term,
    Unenforceable,
)
from endpoint.grammar.json_schema.validation import Validator
from endpoint.grammar.limits import Budget

_SINGLETONS: dict[str, list[bool | None]] = {"null": [None], "boolean": [True, False]}
_EVERYTHING = [
    Shape(kind, values=tuple(map(identity, _SINGLETONS[kind])) if kind in _SINGLETONS else None)
    for kind in KINDS
]
# These come last, so that they neither decide the order of members nor split shapes that are soon dropped.
_LATE = ("not", "if", "dependentRequired", "dependentSchemas")
_MAX_SHAPES = 1000
_MAX_LOOKAHEAD = 4


class Solver:
    """Finite shapes pass through as candidates, and the validator has the last word on each value."""

    def __init__(self, validator: Validator, budget: Budget) -> None:
        self.values: dict[Hashable, Any] = {identity(v): v for group in _SINGLETONS.values() for v in group}
        self._validator = validator
        self._budget = budget
        self._solved: dict[Term, list[Shape]] = {(NEVER,): []}
        self._solving: set[Term] = set()
        self._tags: dict[Shape, dict[str, set[Hashable]]] = {}

    def solve(self, term: Term) -> list[Shape]:
        if term not in self._solved:
            self._solving.add(term)
            shapes = _EVERYTHING
            for node, wanted in sorted(term, key=lambda condition: not condition.wanted):
                shapes = self._narrow(shapes, node, wanted)
            self._solving.remove(term)
            self._solved[term] = [shape for shape in shapes if shape.values is None]
            for kind in KINDS:
                offered = dict.fromkeys(key for s in shapes if s.kind == kind for key in s.values or ())
                if kept := tuple(key for key in offered if self._holds(term, key)):
                    self._solved[term].append(Shape(kind, values=kept))
        return self._solved[term]

    def matched(self, shape: Shape, name: str) -> set[str]:
        self._budget.check()
        return {pattern for pattern in shape.patterns() if self._validator.matches(pattern, name)}

    def _holds(self, term: Term, key: Hashable) -> bool:
        self._budget.check()
        for node, wanted in term:
            only_enum = len(node) == 1 and "enum" in node
            if (
                key in node["enum"] if only_enum else self._validator.accepts(node, self.values[key])
            ) != wanted:
                return False
        return True

    def _narrow(self, shapes: list[Shape], node: Node, wanted: bool) -> list[Shape]:
        self._budget.check()
        if not wanted:
            return _distinct(part for shape in shapes for part in self._without(shape, node))
        for keyword in sorted(node, key=lambda keyword: (keyword != "type", keyword in _LATE)):
            shapes = self._capped(self._meet(shapes, node, keyword), node, keyword)
        return shapes

    def _without(self, shape: Shape, node: Node) -> list[Shape]:
        if shape.values is not None or not self._narrow([shape], node, True):
            return [shape]
        parts = [part for keyword in node for part in self._fail(shape, node, keyword)]
        return [shape] if shape in parts else parts

    def _meet(self, shapes: list[Shape], node: Node, keyword: str) -> list[Shape]:
        value = node[keyword]
        match keyword:
            case "type":
                whole = [
                    s for s in shapes if s.kind == "number" and "integer" in value and "number" not in value
                ]
                whole = self._add(whole, "number", [[keywords.whole_number(node, True)]])
                return [shape for shape in shapes if shape.kind in value] + whole
            case "enum":
                self.values.update((key, one) for key, one in value.items() if key not in self.values)
                kinds = {shape.kind for shape in shapes}
                found = {kind: tuple(k for k, one in value.items() if kind_of(one) == kind) for kind in kinds}
                return [Shape(kind, values=found[kind]) for kind in KINDS if found.get(kind)]
            case "$ref" | "not":
                return self._narrow(shapes, value, keyword == "$ref")
            case "allOf":
                for child in value:
                    shapes = self._narrow(shapes, child, True)
            case "anyOf":
                return [shape for child in value for shape in self._narrow(shapes, child, True)]
            case "oneOf":
                return self._exactly_one(shapes, node)
            case "if" if "then" in node or "else" in node:
                return self._branches(shapes, node, True)
            case "dependentRequired" | "dependentSchemas":
                for name, needs in value.items():
                    objects = [shape for shape in shapes if shape.kind == "object"]
                    present = self._add(objects, "object", [[Required((name,))]])
                    if isinstance(needs, Node):
                        present = self._narrow(present, needs, True)
                    else:
                        present = self._add(present, "object", [[Required(tuple(needs))]])
                    absent = self._add(shapes, "object", [[Member(name, NEVER)]])
                    # Where the member brings no new demand, splitting on it would only multiply shapes.
                    if not all(
                        isinstance(needs, list) and set(needs) <= s.required().keys() for s in objects
                    ):
                        shapes = self._capped(absent + present, node, keyword)
            case _ if keyword in keywords.KIND_OF_KEYWORD:
                return self._add(
                    shapes, keywords.KIND_OF_KEYWORD[keyword], keywords.ways(node, keyword, True)
                )
        return shapes

    def _fail(self, shape: Shape, node: Node, keyword: str) -> list[Shape]:
        """The part of `shape` that fails one keyword."""
        value = node[keyword]
        match keyword:
            case "type" if shape.kind not in value:
                if shape.kind == "number" and "integer" in value:
                    return self._add([shape], "number", [[keywords.whole_number(node, False)]])
                return [shape]
            case "enum":
                excluded = tuple(one for one in value.values() if kind_of(one) == shape.kind)
                if excluded and shape.kind in ("array", "object"):
                    return [shape.having(Unenforceable(node, keyword, keywords.NEGATED))]
                return [shape.having(Except(excluded)) if excluded else shape]
            case "$ref" | "not":
                return self._narrow([shape], value, keyword == "not")
            case "allOf":
                return [part for child in value for part in self._narrow([shape], child, False)]
            case "anyOf" | "oneOf":
                parts = [shape]
                for child in value:
                    parts = self._capped(self._narrow(parts, child, False), node, keyword)
                for index, child in enumerate(value if keyword == "oneOf" else ()):
                    one = self._narrow([shape], child, True)
                    parts += [both for other in value[:index] for both in self._narrow(one, other, True)]
                return parts
            case "if":
                return self._branches([shape], node, False)
            case "dependentRequired" if shape.kind == "object":
                lacking = ((name, needed) for name, needs in value.items() for needed in needs)
                return self._add([shape], "object", [[Required((a,)), Member(b, NEVER)] for a, b in lacking])
            case "dependentSchemas" if shape.kind == "object":
                present = {name: self._add([shape], "object", [[Required((name,))]]) for name in value}
                return [part for name in value for part in self._narrow(present[name], value[name], False)]
            case _ if keywords.KIND_OF_KEYWORD.get(keyword) == shape.kind:
                return self._add([shape], shape.kind, keywords.ways(node, keyword, False))
        return []

    def _branches(self, shapes: list[Shape], node: Node, wanted: bool) -> list[Shape]:
        found = []
        for keyword in ("then", "else"):
            if keyword in node or wanted:
                side = self._narrow(shapes, node["if"], keyword == "then")
                found += self._narrow(side, node[keyword], wanted) if keyword in node else side
        return found

    def _exactly_one(self, shapes: list[Shape], node: Node) -> list[Shape]:
        branches = [self._narrow(shapes, child, True) for child in node["oneOf"]]
        found = []
        for index, parts in enumerate(branches):
            for other, rivals in enumerate(branches):
                self._budget.check()
                if other != index and not all(self._apart(part, rival) for part in parts for rival in rivals):
                    parts = self._capped(self._narrow(parts, node["oneOf"][other], False), node, "oneOf")
            found += parts
        return found

    def _apart(self, shape: Shape, rival: Shape) -> bool:
        """A quick test that nothing need be taken out of `shape`, which settles tagged unions."""
        if shape.kind != rival.kind or shape.values is not None:
            return True
        ours, theirs = self._tags_of(shape), self._tags_of(rival)
        return any(name in theirs and values.isdisjoint(theirs[name]) for name, values in ours.items())

    def _tags_of(self, shape: Shape) -> dict[str, set[Hashable]]:
        if (tags := self._tags.get(shape)) is None:
            terms = {name: shape.member(name, self.matched(shape, name)) for name in shape.required()}
            listed = ((name, node) for name, term in terms.items() for node, wanted in term if wanted)
            tags = self._tags[shape] = {name: set(node["enum"]) for name, node in listed if "enum" in node}
        return tags

    def _add(self, shapes: list[Shape], kind: str, ways: keywords.Ways) -> list[Shape]:
        found = []
        for shape in shapes:
            if shape.kind != kind or shape.values is not None:
                found.append(shape)
            else:
                found += filter(self._may_exist, (shape.having(*facts) for facts in ways))
        return found

    def _may_exist(self, shape: Shape) -> bool:
        """False only for a shape that is certainly empty. The writer prunes those that slip through."""
        self._budget.check()
        size, required = shape.size(), shape.required()
        if size.most is not None and max(size.least, len(required)) > size.most:
            return False
        if shape.kind == "number":
            return not numbers.is_empty(shape)
        terms = [shape.member(name, self.matched(shape, name)) for name in required]
        if shape.kind == "array":
            terms = [shape.item(index) for index in range(min(size.least, _MAX_LOOKAHEAD))]
        if (NEVER,) in terms:
            return False
        if len(self._solving) > _MAX_LOOKAHEAD:
            return True
        return all(len(term) < 2 or term in self._solving or self.solve(term) for term in terms)

    def _capped(self, shapes: list[Shape], node: Node, keyword: str) -> list[Shape]:
        shapes = _distinct(shapes)
        if sum(shape.values is None for shape in shapes) > _MAX_SHAPES:
            remedy = "use anyOf, or give each branch a required property with its own const"
            raise node.refusal(keyword, f"splits the schema into more than {_MAX_SHAPES} cases; {remedy}")
        return shapes


def _distinct(shapes: Iterable[Shape]) -> list[Shape]:
    return list({(s.kind, frozenset(s.facts), s.values): s for s in shapes}.values())
