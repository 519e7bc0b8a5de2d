"""A schema once it is read: one draft's keywords, with every reference followed."""

import re
from collections.abc import Hashable
from decimal import Decimal
from typing import Any
from urllib.parse import quote

from endpoint.errors import RequestError

KINDS = ("object", "array", "string", "number", "boolean", "null")
_BREAKS_POINTER = re.compile(r"[\s%]")
# A part that lies deeper is given the pointer of the part around it.
_MAX_POINTER = 400


class Node(dict[str, Any]):
    """The keywords that constrain, spelled as in draft 2020-12.

    Subschemas are nodes, and so is the value of `$ref`. `enum` maps `identity(value)` to each value,
    `pattern` is a list, the format `quote` is a keyword, and `format` is left only where it is unknown.
    Nodes form cycles, so they compare by identity.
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
        return RequestError("grammar", f"the keyword {keyword!r} at {self.path} {reason}")


def pointers(document: Any) -> dict[int, str]:
    """The JSON Pointer of each object and list, by `id`, as a URI fragment with no space in it."""
    found = {id(document): "#"}
    pending: list[Any] = [document] if isinstance(document, dict) else []
    for parent in pending:
        for key, child in parent.items() if isinstance(parent, dict) else enumerate(parent):
            if isinstance(child, dict | list):
                step = _BREAKS_POINTER.sub(lambda match: quote(match[0]), pointer_step(key))
                pointer = found[id(parent)] + step
                found[id(child)] = pointer if len(pointer) <= _MAX_POINTER else found[id(parent)]
                pending.append(child)
    return found


def pointer_step(key: object) -> str:
    return "/" + str(key).replace("~", "~0").replace("/", "~1")


def kind_of(value: object) -> str:
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int | float | Decimal):
        return "number"
    kinds: dict[type, str] = {dict: "object", list: "array", str: "string"}
    return kinds.get(type(value), "null")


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
