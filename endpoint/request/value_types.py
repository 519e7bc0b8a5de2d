"""The types that an option can have: how a value is read, and the JSON Schema that describes it."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from endpoint.errors import RequestError
from endpoint.request.constraint import Constraint, choice_constraint, parse_constraint, schema_constraint
from endpoint.values import (
    as_bool,
    as_choice,
    as_float,
    as_int,
    as_object,
    as_text,
    as_texts,
    check_range,
    shown,
)

Schema = dict[str, Any]


@dataclass(frozen=True)
class ValueType:
    schema: Schema
    # Takes the option's name, for error messages, and the value as it was sent.
    read: Callable[[str, Any], Any]


def array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def record(*required: str, **properties: Schema) -> Schema:
    return {"type": "object", "required": list(required), "properties": properties}


def mapping(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def described(schema: Schema, meaning: str) -> Schema:
    return schema | {"description": meaning}


def tagged(kind: str, content: Schema) -> Schema:
    """OpenAI's way to tag a value, as in {"type": "text", "text": ...}."""
    return record("type", kind, type={"const": kind}, **{kind: content})


STRING: Schema = {"type": "string"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
BOOLEAN: Schema = {"type": "boolean"}
JSON_SCHEMA: Schema = {"type": "object", "description": "A JSON Schema"}


def whole(low: int, high: int | None = None) -> ValueType:
    def read(name: str, value: object) -> int:
        number = as_int(name, value)
        check_range(name, number, low, high)
        return number

    schema = INTEGER | {"minimum": low}
    if high is not None:
        schema["maximum"] = high
    return ValueType(schema, read)


def one_of(*choices: str) -> ValueType:
    return ValueType(STRING | {"enum": list(choices)}, lambda name, value: as_choice(name, value, choices))


def as_sent(schema: Schema) -> ValueType:
    """For a value whose meaning depends on other options, so that the dialect has to read it."""
    return ValueType(schema, lambda name, value: value)


def _as_tuple(name: str, value: object) -> tuple[object, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _as_token_ids(name: str, value: object) -> tuple[int, ...]:
    return tuple(as_int(name, token) for token in _as_tuple(name, value))


def _as_biases(name: str, value: object) -> tuple[tuple[int, float], ...]:
    # llama.cpp's clients send a list of pairs.
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(pairs, list) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        raise RequestError(name, f'must map token ids to numbers, as in {{"42": -100}}, not {shown(value)}')
    return tuple(sorted((as_int(name, token), as_float(name, bias)) for token, bias in pairs))


def _as_banned_ids(name: str, value: object) -> tuple[int, ...]:
    return tuple(whole(0, 2**31).read(name, token) for token in _as_tuple(name, value))


def _as_sequence(name: str, value: object) -> tuple[int, ...]:
    if not (isinstance(value, list | tuple) and 0 < len(value) <= 100):
        raise RequestError(name, f"each run must be a list of 1 to 100 token ids, not {shown(value)}")
    return _as_banned_ids(name, value)


def _as_sequences(name: str, value: object) -> tuple[tuple[int, ...], ...]:
    return tuple(_as_sequence(name, sequence) for sequence in _as_tuple(name, value))


def _as_sequence_biases(name: str, value: object) -> tuple[tuple[tuple[int, ...], float], ...]:
    # transformers saves an object, whose keys are Python's spelling of tuples.
    if isinstance(value, Mapping):
        value = [(re.findall(r"-?\d+", str(key)), bias) for key, bias in value.items()]
    if not isinstance(value, list) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in value):
        raise RequestError(name, f"must be a list of pairs, as in [[[7, 42], -5.0]], not {shown(value)}")
    return tuple(
        (_as_sequence(name, ids), bias if bias == -math.inf else min(as_float(name, bias), 1e30))
        for ids, bias in value
    )


FLAG = ValueType(BOOLEAN, as_bool)
WHOLE = ValueType(INTEGER, as_int)
REAL = ValueType(NUMBER, as_float)
TEXT = ValueType(STRING, as_text)
TEXTS = ValueType(either(STRING, array(STRING)), as_texts)
TOKEN_IDS = ValueType(array(INTEGER), _as_token_ids)
BIASES = ValueType(mapping(NUMBER), _as_biases)
BANNED_IDS = ValueType(array(INTEGER), _as_banned_ids)
SEQUENCES = ValueType(array(array(INTEGER)), _as_sequences)
SEQUENCE_BIASES = ValueType(array(array(either(array(INTEGER), NUMBER))), _as_sequence_biases)
VARIABLES = ValueType(mapping({"type": ["boolean", "number", "string"]}), as_object)
# From Python, an image may also be bytes or a PIL image.
IMAGES = ValueType(array(STRING), _as_tuple)

GRAMMAR = ValueType(
    either(
        STRING,
        record(
            "type",
            "value",
            type={"enum": ["ebnf", "json", "regex", "choice"]},
            value={"description": "GBNF text, a JSON Schema, a pattern or a list of strings"},
        ),
    ),
    lambda name, value: parse_constraint(value, name),
)
SCHEMA = ValueType(JSON_SCHEMA, lambda name, value: schema_constraint(value, name))
REGEX = ValueType(STRING, lambda name, value: Constraint("regex", as_text(name, value)))
CHOICES = ValueType(array(STRING), lambda name, value: choice_constraint(value, name))
