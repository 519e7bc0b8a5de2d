import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import re
import socket
import uuid
from typing import Annotated, Literal

import pytest

from endpoint.errors import RequestError
from tests.conftest import SHARED, needs_shared
from tests.masks import compiled, cpu_time_under, passes, schema_of, wander

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
LONGEST_HOST = ".".join(["a" * 63] * 4)[:253]
DRAFT_4 = "http://json-schema.org/draft-04/schema#"


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


@needs_shared
def test_public_schemas():
    rows = [json.loads(line) for line in (SHARED / "schemas.jsonl").read_text().splitlines()]
    passed = 0
    for row in rows:
        try:
            grammar = compiled(row["schema"], "json")
        except RequestError as error:
            assert error.reason.startswith("the keyword"), row["name"]
            continue
        verdicts = [(test["valid"], passes(grammar, dumps(test["data"]))) for test in row["tests"]]
        assert (False, True) not in verdicts, row["name"]
        passed += (True, False) not in verdicts
    assert passed >= 0.99 * len(rows)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (True, [1, "a", {"a": [None]}], []),
        ({"const": 2**60 + 1}, [2**60 + 1], [2**60]),
        (
            {"enum": [1, {"a": [1, {}]}, "\x7f/\n"], "maxLength": 3},
            [1, {"a": [1, {}]}, "\x7f/\n"],
            [True, {}],
        ),
        ({"type": "integer", "format": "int64"}, [2**63 - 1, -(2**63)], [2**63]),
        ({"type": "number", "minimum": 0, "maximum": 1.7e308}, [1e-07, 1e22, 0.5], [-1e-07]),
        ({"$schema": DRAFT_4, "minimum": 0, "exclusiveMinimum": True}, [0.1], [0]),
        ({"type": "number", "multipleOf": 0.01}, [0.07, 19.99, 3], [0.075]),
        ({"type": "integer", "multipleOf": 7, "minimum": 1}, [7, 1001], [0, 8]),
        ({"items": [INTEGER], "additionalItems": False}, [[], [1]], [[1, 2], ["a"]]),
        ({"prefixItems": [INTEGER], "unevaluatedItems": STRING}, [[1, "a"]], [[1, 2]]),
        ({"items": INTEGER | {"minimum": 1, "maximum": 9}, "uniqueItems": True}, [[4, 2, 9]], [[4, 4, 4]]),
        ({"dependencies": {"a": ["b"], "c": {"maxProperties": 1}}}, [{"b": 1}, {"c": 1}], [{"a": 1}]),
        ({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}]),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}, 1]),
        ({"oneOf": [{"const": n, "title": "n"} for n in (*range(2000), 0)]}, [1999], [0, 2000]),
        ({"$defs": {"a/b": INTEGER}, "$ref": "#/$defs/a~1b", "maximum": 1}, [1], [2, "a"]),
        ({"$defs": {"a": {"$anchor": "n", **INTEGER}}, "items": {"$ref": "#n"}}, [[1]], [["a"]]),
        ({"$id": "urn:x", "$defs": {"a": {"$id": "urn:y", **INTEGER}}, "$ref": "urn:y"}, [1], ["a"]),
        (
            {"properties": {"not": INTEGER, "$ref": STRING}, "default": {"$ref": 1}},
            [{"not": 1}],
            [{"$ref": 1}],
        ),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}}, [{"a": {"a": {}}}], [{"a": {"a": 1}}]),
        ({"oneOf": [INTEGER, STRING, INTEGER], "x-guidance": {"coerce_one_of": True}}, ["a"], [1]),
        ({"format": "date"}, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "2024-04-31"]),
        ({"format": "fraction"}, ["-1/3", "2", "0.5"], ["1/0", "1/", "a"]),
        ({"format": "date-time"}, ["2024-12-31T23:59:59.5+01:00"], ["2024-12-31T24:00:00Z", "2024-12-31"]),
        ({"format": "duration"}, ["P1Y2M3DT4S", "PT1H0M2S", "P2W"], ["P", "PT", "P1S", "PT1H2S", "P1Y2D"]),
        (
            {"format": "hostname"},
            [LONGEST_HOST, "r3---a.b", "axn--x"],
            [f"{LONGEST_HOST}a", "xn--X", "a.XN--7a"],
        ),
        ({"format": "email"}, [f"{'a' * 64}@b.c", "a@[IPv6:::1]"], [f"{'a' * 65}@b.c", f"a@{LONGEST_HOST}"]),
        ({"format": "email", "pattern": r"@b\.org$"}, ["a.b@b.org"], ["a@c.org", "a@b.orgs"]),
        ({"format": "idn-hostname"}, ["a-b.c", "a--b"], ["r3---a.b", "xn--X"]),
        ({"pattern": r"^\S+$"}, ["a\x85"], ["a\ufeff", "a\u3000"]),
        ({"pattern": r"^[\s\cA]$"}, ["\ufeff", "\x01"], ["\x85"]),
        ({"format": "email", "maxLength": 9}, ["a.b@c.org"], ["a..b@c.d", "a", "aa.b@c.org"]),
        ({"format": "ipv6"}, ["::", "1::8", "1:2:3:4:5:6:7::", "::ffff:1.2.3.4"], ["1::2::3", "1:2:3"]),
        ({"format": "uri"}, ["https://a.b:1/c?d=%20#e", "urn:a:b"], ["/a", "http://a b", "a:%g"]),
        ({"format": "uri-reference"}, ["/a", "../a?b", ""], ["a b"]),
    ],
)
def test_keywords_are_enforced(schema, valid, invalid):
    grammar, original = compiled(schema, "json"), schema_of(schema)
    for values, expected in ((valid, True), (invalid, False)):
        for text in map(dumps, values):
            assert passes(grammar, text) == grammar.accepts(text) == original.accepts(text) == expected, text


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a": {"not": {"uniqueItems": True}}}}, "'uniqueItems' at #/properties/a/not"),
        ({"format": "shoe-size"}, "'format' at # names 'shoe-size'"),
        ({"$dynamicRef": "#a"}, "'$dynamicRef' at # is not supported"),
        ({"$ref": "#/$defs/missing"}, "'$ref' at # names '#/$defs/missing'"),
        ({"anyOf": [{"$ref": "#"}, INTEGER]}, "leads back to itself"),
        ({"type": "text"}, "'type' at # must be one of"),
        ({"properties": {"a": {"required": True}}}, "'required' at #/properties/a must be a list"),
        ({"properties": {"a": "string"}}, "'properties' at # must hold schemas"),
        ({"properties": {"a/b c": {"type": "interger"}}}, "'type' at #/properties/a~1b%20c must"),
        ({"items": [{}, {"type": "interger"}]}, "'type' at #/items/1 must"),
        (
            {"$ref": "#n", "$defs": {"a": {"$anchor": "n", "pattern": "("}}},
            "'pattern' at #/$defs/a is refused",
        ),
        ({"minLength": -1}, "'minLength' at # must be a whole number"),
        ({"pattern": r"(a)\1"}, "backreferences"),
        (False, "no value meets"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no value meets"),
        ({"type": "string", "pattern": "^aaa$", "maxLength": 2}, "no value meets"),
    ],
)
def test_refusals_name_the_cause(schema, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        compiled(schema, "json")


def test_malformed_schemas_work_or_are_refused():
    chance = random.Random(7)
    keywords = [
        "$ref",
        "$id",
        "id",
        "$schema",
        "$defs",
        "$anchor",
        "type",
        "enum",
        "const",
        "items",
        "prefixItems",
        "additionalItems",
    ]
    keywords += [
        "properties",
        "required",
        "dependencies",
        "pattern",
        "format",
        "minimum",
        "exclusiveMinimum",
        "multipleOf",
    ]
    keywords += [
        "maxItems",
        "minLength",
        "minProperties",
        "allOf",
        "oneOf",
        "not",
        "if",
        "then",
        "unevaluatedItems",
        "contains",
    ]
    scalars = [
        None,
        True,
        False,
        0,
        -1,
        2,
        0.1,
        10**400,
        1e308,
        5e-324,
        2**31 - 1,
        "",
        "#",
        "#/0",
        "#/enum/0",
    ]
    scalars += ["object", "http://[", DRAFT_4]

    def junk(depth):
        kind = chance.random()
        if depth == 0 or (kind < 0.3 and depth < 3):
            return {chance.choice(keywords): junk(depth + 1) for _ in range(chance.randint(1, 2))}
        return (
            [junk(depth + 1) for _ in range(chance.randint(0, 2))] if kind < 0.45 else chance.choice(scalars)
        )

    worked = 0
    for _ in range(800):
        try:
            grammar = compiled(junk(0), "json", max_compile_time=0.2)
        except RequestError:
            continue
        grammar.accepts(wander(grammar, chance, limit=10) or "")
        worked += 1
    assert worked > 100


def test_a_misspelled_keyword_warns():
    (warning,) = compiled({"type": "string", "max_length": 3, "x-note": 1}, "json").warnings
    assert "'max_length' at # has no effect; did you mean 'maxLength'?" in warning


def test_remote_references_are_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        with pytest.raises(RequestError, match="nothing is fetched"):
            compiled({"items": {"$ref": address}}, "json")
        assert compiled({"$schema": address, "$id": address, "items": {"$ref": "#"}}, "json").accepts("[[]]")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_key_cannot_escape_its_schema():
    grammar = compiled({"properties": {"a": INTEGER, "\n": INTEGER}}, "json")
    assert passes(grammar, '{"a": 1, "b": "x"}')
    for text in ('{"a": 1, "a": "x"}', '{"a": 1, "a": 2}', r'{"\u0061": "x"}', r'{"\u000a": "x"}'):
        assert not passes(grammar, text)


def test_repeated_keys_do_not_count_twice():
    grammar = compiled({"type": "object", "minProperties": 2}, "json")
    assert grammar.accepts('{"a": 1, "b": 2}') and not grammar.accepts('{"a": 1, "a": 2}')
    assert not passes(grammar, '{"a": 1, "a": 2}')


def test_escapes_count_as_one_character():
    grammar = compiled({"type": "string", "maxLength": 2}, "json")
    assert passes(grammar, r'"\ud83e\udd9c\/"')
    assert not any(passes(grammar, text) for text in (r'"\ud83e"', r'"\u00e9ab"', '"\n"'))


@pytest.mark.parametrize("limit", [0, 1, 20])
def test_whitespace_is_bounded(limit):
    grammar = compiled({"x-guidance": {"whitespace_pattern": " +"}}, "json", json_whitespace=limit)
    tokens = ["{", '"a"', ":", "[", "1", ",", "[", "]", ",", "{", "}", "]", "}"]
    gap = ("\n " * limit)[:limit]
    assert passes(grammar, gap.join(tokens))
    for place in range(len(tokens) + 1):
        assert not passes(grammar, "".join([*tokens[:place], gap + " ", *tokens[place:]]))


@pytest.mark.parametrize(
    ("schema", "start", "most"),
    [
        ({"type": "integer"}, "", 100),
        ({"type": "number", "minimum": 0}, "0.", 100),
        ({"type": "number"}, "1e", 3),
        ({"type": "integer", "multipleOf": 3}, "", 15),
        ({"type": "integer", "minimum": 1e120}, "", 122),
        ({"format": "duration"}, '"P', 30),
        ({"format": "time"}, '"12:00:00.', 30),
    ],
)
def test_digits_are_bounded(schema, start, most):
    matcher = compiled(schema, "json").matcher()
    assert matcher.consume_text(start.encode() + b"3" * most) and not matcher.allows_text(b"3")


def test_deep_and_long_values_are_valid():
    lists = compiled({"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}}]}, "json")
    for depth in (400, 3000):
        assert lists.accepts("[" * depth + "null" + "]" * depth)
        assert not lists.accepts("[" * depth + "1" + "]" * depth)
    even = compiled({"anyOf": [STRING, INTEGER | {"multipleOf": 2}]}, "json")
    assert even.accepts("2" * 4400) and not even.accepts("2" * 4400 + "1")
    assert not compiled(INTEGER | {"maximum": 1e99}, "json").accepts("1" * 4400)


def test_validation_never_backtracks():
    pattern, text = "^(a+)+$", "a" * 200 + "!"
    schema = {"$schema": DRAFT_4, "patternProperties": {pattern: False}, "items": {"$ref": "#"}}
    grammar = compiled(schema | {"additionalProperties": {"not": {"pattern": pattern}}}, "json")
    with cpu_time_under(1):
        assert grammar.accepts(dumps([{text: text}]))


def test_many_tagged_branches():
    def branch(number):
        properties = {"tag": {"const": number}, "left": {"$ref": "#"}, "name": STRING}
        return {"type": "object", "properties": properties, "required": ["tag"]}

    grammar = compiled({"oneOf": [branch(number) for number in range(150)]}, "json")
    assert passes(grammar, '{"tag": 149, "left": {"tag": 3}}') and not passes(grammar, '{"tag": 150}')


def test_pydantic_accepts_what_its_schema_generates():
    pydantic = pytest.importorskip("pydantic")

    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        kitten: "Cat | None" = None

    class Dog(pydantic.BaseModel, extra="forbid"):
        kind: Literal["dog"]

    colour = enum.Enum("Colour", {"red": "red", "blue": "blue"})
    examples = [
        (
            Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
            {"kind": "cat", "kitten": {"kind": "cat"}},
        ),
        (set[colour], ["blue", "red"]),
        (dict[colour, bool], {"blue": True}),
        (tuple[int, Annotated[str, pydantic.Field(pattern=r"^\d+$", max_length=3)]], [1, "12"]),
        (Annotated[float, pydantic.Field(gt=0, le=1)], 0.25),
        (datetime.date, "2024-02-29"),
        (datetime.datetime, "2024-01-01T00:00:00Z"),
        (ipaddress.IPv6Address, "::1"),
        (ipaddress.IPv4Network, "172.16.0.0/12"),
        (uuid.UUID, str(uuid.UUID(int=1))),
        (pydantic.UUID4, str(uuid.UUID(int=1, version=4))),
        (pathlib.Path, "a/b"),
        (decimal.Decimal, "-1.50"),
    ]
    chance = random.Random(8)
    for annotation, example in examples:
        adapter = pydantic.TypeAdapter(annotation)
        grammar = compiled(adapter.json_schema(), "json")
        assert passes(grammar, dumps(example)), annotation
        # The schema of a decimal lets any string through in some releases.
        for _ in range(0 if annotation is decimal.Decimal else 10):
            if (text := wander(grammar, chance)) is not None:
                adapter.validate_json(text)


def test_schemas_in_zods_style():
    email = r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
    properties = {
        "email": {"type": "string", "format": "email", "pattern": email},
        "id": {"type": "string", "format": "cuid", "pattern": r"^[cC][^\s-]{8,}$"},
        "age": {"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991},
        "note": {"anyOf": [{"not": {}}, STRING]},
        "scores": {
            "type": "object",
            "propertyNames": STRING,
            "additionalProperties": {"$ref": "#/properties/age"},
        },
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    grammar = compiled(schema, "json")
    value = {"email": "a.b@c.org", "id": "c12345678", "age": 3, "note": "", "scores": {"x": 1}}
    assert passes(grammar, dumps(value)) and grammar.accepts(dumps(value))
    for wrong in ({"email": "a@c"}, {"id": "x12345678"}, {"age": 2**53}, {"note": 1}, {"scores": {"x": 0}}):
        assert not passes(grammar, dumps(value | wrong))


def test_several_patterns_define_a_format():
    patterns = [{"pattern": "^a.*"}, {"pattern": ".*z$"}]
    grammar = compiled({"type": "string", "format": "ends_with", "allOf": patterns}, "json")
    assert passes(grammar, '"abz"') and not passes(grammar, '"ab"') and not passes(grammar, '"bz"')
    with pytest.raises(RequestError, match="not a known format"):
        compiled({"type": "string", "format": "ends_with", "allOf": [True, {"minLength": 1}]}, "json")


def test_a_network_has_no_host_bits():
    grammar = compiled({"type": "string", "format": "ipv4network"}, "json")
    for prefix in range(33):
        for address in ("0.0.0.0", "10.0.0.0", "192.168.4.0", "255.255.255.254"):
            aligned = int(ipaddress.IPv4Address(address)) % 2 ** (32 - prefix) == 0
            assert passes(grammar, f'"{address}/{prefix}"') == aligned
