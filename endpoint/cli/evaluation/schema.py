"""What a JSON Schema says of the fields that labels name, through its references and alternatives."""

import json
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from endpoint.cli.batch.answers import names_of
from endpoint.errors import RequestError
from endpoint.grammar.json_schema.nodes import Node
from endpoint.grammar.json_schema.reading import Reader
from endpoint.grammar.limits import Budget
from endpoint.request import Request
from endpoint.request.constraint import Constraint
from endpoint.settings import Settings
from endpoint.values import parse_json


def constraint_of(request: Request) -> Constraint | None:
    """Questions are judged as a schema with one field for each."""
    if not request.questions:
        return request.constraint
    names = names_of([each.name for each in request.questions])
    fields = {name: {"enum": each.labels} for name, each in zip(names, request.questions, strict=True)}
    return Constraint("json", json.dumps({"properties": fields}))


@lru_cache(maxsize=16)
def properties_of(constraint: Constraint | None) -> tuple[str, ...]:
    """The top-level properties of a schema that lists them."""
    nodes = [_root(constraint)]
    for node in nodes:
        nearby = [*_conditions(node), *node.get("anyOf", ()), *node.get("oneOf", ())]
        nodes.extend(each for each in nearby if each not in nodes)
    return tuple(dict.fromkeys(name for node in nodes for name in node.get("properties", ())))


def listed_at(constraint: Constraint | None, path: tuple[str, ...]) -> tuple[Any, ...]:
    """The values of an enum or a constant at these keys. Empty if the field is free."""
    return _listed(_root(constraint), path) or ()


@lru_cache(maxsize=16)
def _root(constraint: Constraint | None) -> Node:
    if constraint is None or constraint.kind != "json":
        return Node("#")
    settings = Settings(max_schema_depth=sys.maxsize)
    try:
        return Reader(parse_json("grammar", constraint.source), settings, Budget(settings)).root
    except (RequestError, RecursionError):
        # The service refuses such a schema with the reason, and applies the user's own limits.
        return Node("#")


def _conditions(node: Node) -> Iterator[Node]:
    """The other nodes that a value of this one must obey."""
    if "$ref" in node:
        yield node["$ref"]
    yield from node.get("allOf", ())


@lru_cache(maxsize=1024)
def _listed(node: Node, path: tuple[str, ...]) -> tuple[Any, ...] | None:
    """None if the node allows values that it does not list."""
    if node.get("type") == ["null"]:
        return (None,)
    if not path and "enum" in node:
        return tuple(node["enum"].values())
    lists = [_listed(each, path) for each in _conditions(node)]
    if path and path[0] in node.get("properties", ()):
        lists.append(_listed(node["properties"][path[0]], path[1:]))
    for keyword in ("anyOf", "oneOf"):
        branches = [_listed(branch, path) for branch in node.get(keyword, ())]
        if branches and None not in branches:
            lists.append(tuple(value for branch in branches for value in branch or ()))
    return next((values for values in lists if values is not None), None)
