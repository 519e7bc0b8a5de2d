"""The `grammar` value of a request, in one hashable form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from endpoint.errors import RequestError
from endpoint.values import as_choice, as_text, canonical_name, parse_json, shown

Kind = Literal["ebnf", "json", "regex", "choice", "lark"]

_KINDS: dict[str, Kind] = {
    "ebnf": "ebnf",
    "json": "json",
    "regex": "regex",
    "choice": "choice",
    "gbnf": "ebnf",
    "json_object": "json",
    "json_schema": "json",
}


@dataclass(frozen=True)
class Constraint:
    """`source` is JSON text for a schema or a list of choices. Only our own `lark` reaches llguidance."""

    kind: Kind
    source: str
    # For `lark` that is made of schemas: the keys of each object, in their order.
    key_orders: tuple[tuple[str, ...], ...] = ()


def parse_constraint(value: object, field: str = "grammar") -> Constraint | None:
    """GBNF text or `{"type": T, "value": V}`. Blank means none."""
    if value is None or isinstance(value, Constraint):
        return value
    if isinstance(value, str):
        text = as_text(field, value).removeprefix("\ufeff")
        return Constraint("ebnf", text) if text.strip() else None
    shape = 'send GBNF text or {"type": "ebnf" | "json" | "regex" | "choice", "value": ...}'
    if not isinstance(value, Mapping):
        raise RequestError(field, f"cannot be {shown(value)}; {shape}")
    parts = {canonical_name(key): part for key, part in value.items() if part is not None}
    if not parts:
        return None
    if set(parts) != {"type", "value"}:
        raise RequestError(field, f"has the keys {shown(', '.join(parts))}; {shape}")
    name, source = as_choice(f"{field}.type", parts["type"], _KINDS), parts["value"]
    match _KINDS[name]:
        case "ebnf":
            return parse_constraint(as_text(f"{field}.value", source), field)
        case "regex":
            return Constraint("regex", as_text(f"{field}.value", source))
        case "choice":
            return choice_constraint(source, f"{field}.value")
        case _:
            if name == "json_schema" and isinstance(source, Mapping) and "schema" in source:
                source = source["schema"]
            return schema_constraint(source, f"{field}.value")


def schema_constraint(schema: object, field: str) -> Constraint:
    """A JSON Schema, given as an object or as its text."""
    if isinstance(schema, str):
        schema = parse_json(field, schema)
    if not isinstance(schema, Mapping | bool):
        raise RequestError(field, f"must be a JSON Schema object, not {shown(schema)}")
    try:
        return Constraint("json", as_text(field, json.dumps(schema, ensure_ascii=False, allow_nan=False)))
    except RecursionError:
        raise RequestError(field, "is nested too deeply; use $defs and $ref") from None
    except RequestError:
        raise
    except (TypeError, ValueError) as error:
        raise RequestError(field, f"must hold only JSON values: {error}") from None


def choice_constraint(choices: object, field: str) -> Constraint:
    if not isinstance(choices, list | tuple) or not choices:
        raise RequestError(field, "must be a list of one or more strings")
    return Constraint("choice", json.dumps([as_text(field, choice) for choice in choices]))
