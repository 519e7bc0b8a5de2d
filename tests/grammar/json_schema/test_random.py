"""Random schemas, with the stock jsonschema library as the judge."""

import json
import random
from decimal import Decimal
from fractions import Fraction
from itertools import permutations

from jsonschema import Draft202012Validator

from endpoint.errors import RequestError
from tests.masks import compiled, passes, wander

SCALARS = [None, True, False, 0, 1, 2, 3, 6, -1, 10, 1.5, -0.5, "", "a", "b", "ab", "ba", "abc"]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]
FAMILIES = [
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"],
    ["minLength", "maxLength", "pattern"],
    ["items", "prefixItems", "minItems", "maxItems", "contains", "minContains", "maxContains", "uniqueItems"],
    [
        "properties",
        "properties",
        "required",
        "required",
        "additionalProperties",
        "patternProperties",
        "propertyNames",
        "minProperties",
        "maxProperties",
        "dependentRequired",
        "dependentSchemas",
        "unevaluatedProperties",
    ],
]
GENERAL = ["type", "enum", "const", "allOf", "anyOf", "oneOf", "oneOf", "not", "if"]


def random_value(chance, depth=0):
    kind = chance.random()
    if kind < 0.25 and depth < 2:
        return [random_value(chance, depth + 1) for _ in range(chance.randint(0, 3))]
    if kind < 0.6 and depth == 0:
        return {name: random_value(chance, 2) for name in chance.sample("abc", chance.randint(0, 3))}
    return chance.choice(SCALARS)


def random_schema(chance, family, depth=0, inside=False):
    if depth and chance.random() < 0.15:
        return chance.choice([True, False, *[{"$ref": "#"}] * inside])

    def same():
        return random_schema(chance, family, depth + 1, inside)

    def inner():
        return random_schema(chance, chance.choice(FAMILIES), depth + 2, True)

    def names():
        return chance.sample("abc", chance.randint(1, 2))

    makers = {
        "type": lambda: chance.sample(TYPES, chance.randint(1, 4)),
        "enum": lambda: [random_value(chance, chance.choice([0, 2, 2])) for _ in range(4)],
        "const": lambda: chance.choice(SCALARS),
        "multipleOf": lambda: chance.choice([1, 2, 3, 10, 0.5]),
        "pattern": lambda: chance.choice(["^a", "b", "^a*b?$"]),
        "uniqueItems": lambda: True,
        "required": names,
        "prefixItems": lambda: [inner() for _ in range(chance.randint(1, 2))],
        "properties": lambda: {name: inner() for name in names()},
        "patternProperties": lambda: {p: inner() for p in chance.sample(["a", "^[ab]", "c"], 2)},
        "propertyNames": lambda: random_schema(chance, FAMILIES[1], depth + 2),
        "dependentRequired": lambda: {name: names() for name in names()},
        "dependentSchemas": lambda: {name: same() for name in names()},
        **dict.fromkeys(["not", "if"], same),
        **dict.fromkeys(["items", "contains", "additionalProperties", "unevaluatedProperties"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [same() for _ in range(chance.randint(1, 3))]),
        **dict.fromkeys(FAMILIES[0][:4], lambda: chance.choice([-1, 0, 1, 1.5, 6])),
    }
    schema = {}
    for _ in range(chance.randint(1, max(1, 4 - depth))):
        keyword = chance.choice(GENERAL[:3] if depth > 3 else chance.choice([family, family, GENERAL]))
        schema[keyword] = makers.get(keyword, lambda: chance.randint(0, 2))()
        if keyword == "if":
            schema |= {branch: same() for branch in chance.sample(["then", "else"], chance.randint(1, 2))}
    return schema


def spellings(value):
    if not isinstance(value, dict):
        return [json.dumps(value)]
    return [json.dumps(dict(members)) for members in permutations(value.items())]


def check_random_schema(chance):
    """Whether the schema was enforced or shown to be empty, as opposed to refused."""
    family = chance.choice([*FAMILIES, FAMILIES[3]])
    schema = random_schema(chance, family)
    if chance.random() < 0.6:
        schema["type"] = ["number", "string", "array", "object"][FAMILIES.index(family)]
    judge = Draft202012Validator(schema)
    source = json.dumps(schema)
    values = [*SCALARS, *(random_value(chance) for _ in range(40))]
    try:
        grammar = compiled(schema, "json", json_whitespace=1)
    except RequestError as error:
        if "no value meets" in error.reason:
            assert not any(map(judge.is_valid, values)), schema
            return True
        assert error.reason.startswith("the keyword"), (schema, error)
        return False
    for value in values:
        passing = [text for text in spellings(value) if passes(grammar, text)]
        assert bool(passing) == judge.is_valid(value), (schema, value)
        # Only a key that the schema does not expect has to wait for the required ones.
        if passing and isinstance(value, dict) and '"required"' not in source and "dependent" not in source:
            assert passing == spellings(value), (schema, value)
        assert all(map(grammar.accepts, passing)), (schema, value)
    for _ in range(4):
        text = wander(grammar, chance, limit=60)
        if text is not None and not grammar.warnings and _floats_are_exact(text):
            assert judge.is_valid(json.loads(text)) and grammar.accepts(text), (schema, text)
    return True


def _floats_are_exact(text):
    written = []
    json.loads(text, parse_float=written.append, parse_int=written.append)
    return all(len(number) < 15 and "e" not in number.lower() for number in written)


def test_masks_agree_with_jsonschema():
    chance = random.Random(5)
    assert sum(check_random_schema(chance) for _ in range(150)) > 120


def test_number_ranges_are_exact():
    chance = random.Random(6)
    sizes = [0, 1, 9, 10, 99, 100, 105, 1900, 0.5, 0.05, 0.001, 0.25, 1.09, 19.99, 1e-7, 2**63 - 1, 1e22]
    nudges = [Decimal(text) for text in ("0", "0.0", "1", "-1", "0.01", "-0.010", "1e-8", "-1e-8", "90")]
    for _ in range(100):
        low, high = sorted(chance.choice(sizes) * chance.choice([1, -1]) for _ in range(2))
        step = chance.choice([None, None, 0.01, 10, *[3, 0.25, 2.5] * (max(-low, high) < 1e9)])
        open_low, open_high = chance.random() < 0.4, chance.random() < 0.4
        schema = {"type": "number", "exclusiveMinimum" if open_low else "minimum": low}
        schema |= {"exclusiveMaximum" if open_high else "maximum": high} | (
            {"multipleOf": step} if step else {}
        )
        ends = [Decimal(repr(low)), Decimal(repr(high))]
        near = [sign * (end + nudge) for end in ends for nudge in nudges for sign in (1, -1)]
        near += [Decimal(repr(step)) * (end // Decimal(repr(step)) + 1) for end in ends if step]
        valid = {
            number: (number > ends[0] if open_low else number >= ends[0])
            and (number < ends[1] if open_high else number <= ends[1])
            and not (step and Fraction(number) % Fraction(repr(step)))
            for number in near
        }
        try:
            grammar = compiled(schema, "json")
        except RequestError as error:
            assert "no value meets" in error.reason and not any(valid.values()), (schema, error)
            continue
        for number in near:
            text = f"{(number.normalize() if step else number) + 0:f}"
            assert passes(grammar, text) == valid[number], (schema, text)
        for _ in range(5):
            if (text := wander(grammar, chance, limit=30)) is not None:
                assert ends[0] <= Decimal(text) <= ends[1], (schema, text)
