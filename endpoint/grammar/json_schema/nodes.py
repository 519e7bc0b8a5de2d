"""A schema once it is read: one draft's keywords, with every reference followed."""

from collections.abc import Hashable
from decimal import Decimal
from typing import Any

from endpoint.errors import RequestError

KINDS = ("object", "array", "string", "number", "boolean", "null")


class Node(dict[str, Any]):
    """The keywords that constrain, spelled as in draft 2020-12.

    Subschemas are nodes, and so is the value of `$ref`. `enum` maps `identity(value)` to each value,
    `pattern` is a list, and `format` is left only where it is unknown. Nodes form cycles, so they compare
    by identity.
    """

    def __init__(self, path: str) -> None:
        self.path = path

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __repr__(self) -> str:
        return self.path

    def refusal(self, keyword: str, reason: str) -> RequestError:
        path = self.path if len(self.path) <= 120 else f"...{self.path[-117:]}"
        return RequestError("grammar", f"the keyword {keyword!r} at {path} {reason}")


def kind_of(value: object) -> str:
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int | float):
        return "number"
    return {dict: "object", list: "array", str: "string"}.get(type(value), "null")


def has_type(value: object, types: list[str]) -> bool:
    whole = type(value) is int or (isinstance(value, float) and value.is_integer())
    return kind_of(value) in types or (whole and "integer" in types)


def identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return "object", frozenset((name, identity(member)) for name, member in value.items())
    return kind_of(value), tuple(map(identity, value)) if isinstance(value, list) else value


def exact(number: float) -> Decimal:
    """The decimal that was written, not the binary fraction nearest to it."""
    return Decimal(number if isinstance(number, int) else repr(number))
