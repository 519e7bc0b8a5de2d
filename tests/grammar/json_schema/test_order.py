"""Keys come in any order, each once."""

import json
from itertools import permutations, product

import pytest
from jsonschema import Draft202012Validator

from tests.masks import compiled, passes

INTEGER = {"type": "integer"}


def record(names, required=(), **more):
    properties = dict.fromkeys(names, INTEGER)
    return {"type": "object", "properties": properties, "required": [*required], **more}


def written(keys):
    return "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"


@pytest.mark.parametrize("others", [True, False])
@pytest.mark.parametrize(
    "size", [{}, {"minProperties": 3}, {"maxProperties": 2}, {"minProperties": 2, "maxProperties": 3}]
)
@pytest.mark.parametrize("required", ["", "b", "ca"])
def test_every_order_of_every_choice_of_keys(required, size, others):
    schema = record("abc", required, additionalProperties=others, **size)
    grammar = compiled(schema, "json")
    judge = Draft202012Validator(schema)
    orders = [keys for length in range(6) for keys in permutations("abcxy", length)]
    valid = [keys for keys in orders if judge.is_valid(dict.fromkeys(keys, 1))]
    for keys in (keys for keys in orders if len(keys) < 5):
        assert grammar.matcher().completed_by(written(keys).encode()) == (keys in valid), keys
        if 0 < len(keys) < 4:
            goes_on = any(other[: len(keys)] == keys != other for other in valid)
            assert grammar.matcher().allows_text(written(keys)[:-1].encode() + b",") == goes_on, keys
    assert not any(passes(grammar, written([*required, key, key])) for key in "abcx")


def test_keys_that_the_schema_does_not_expect_follow_the_required_ones():
    grammar = compiled(record("abc", "ab"), "json")
    assert all(passes(grammar, written(keys)) for keys in ("cba", "baxc", "bcaxy"))
    assert not any(passes(grammar, written(keys)) for keys in ("xab", "axb"))


def test_a_constant_object_in_any_order():
    grammar = compiled({"const": {"a": 1, "b": 1, "c": 1}}, "json")
    for keys in product("abc", repeat=3):
        assert passes(grammar, written(keys)) == (len(set(keys)) == 3)


def test_an_impossible_member_is_no_dead_end():
    schema = record("a", additionalProperties=False)
    schema["properties"]["b"] = {"type": "string", "pattern": "^aa$", "maxLength": 1}
    matcher = compiled(schema, "json").matcher()
    assert matcher.allows_text(b'{"a": 1}') and not matcher.allows_text(b'{"a": 1,')
    assert not matcher.allows_text(b'{"b')


def test_order_is_fixed_above_64_keys_with_a_warning():
    names = [f"k{number}" for number in range(65)]
    free = compiled(record(names[:64], names[:2]), "json")
    assert passes(free, written(names[63::-1])) and not free.warnings
    fixed = compiled({"items": record(names)}, "json")
    assert passes(fixed, json.dumps([dict.fromkeys(names, 1)])) and not passes(fixed, '[{"k1": 1, "k0": 1}]')
    assert "the 65 properties of the object at #/items must come in the schema's order" in fixed.warnings[0]


@pytest.mark.parametrize(
    ("text", "likely", "needed"),
    [
        ('{"', 'name"', 'age"'),
        ('{"name": 1, "', 'home"', 'age"'),
        ('{"age": 1,\n  "', 'name"', ""),
        ('{"h', 'ome"', ""),
        ('{"home": {"', 'street"', 'name"'),
        ('{"home": {"name": 1}, "', 'name"', 'age"'),
        ('{"name": 1', "", ""),
        ('{"age": 1, "x": ", "', "", ""),
    ],
)
def test_the_hint_is_the_first_unwritten_key(text, likely, needed):
    schema = record(["name", "home", "age"], ["age"])
    schema["properties"]["home"] = record(["street", "name"], ["name"])
    matcher = compiled(schema, "json").matcher()
    assert matcher.consume_text(text.encode())
    assert (matcher.key_ahead(), matcher.key_ahead(required=True)) == (likely.encode(), needed.encode())
