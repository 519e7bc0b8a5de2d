"""Sets and keys: nothing is repeated, nothing valid is masked, and no way leads to a dead end."""

import json
import random
from functools import cache
from itertools import permutations, product

import pytest
from jsonschema import Draft202012Validator

from endpoint import EndpointHandler
from endpoint.errors import RequestError
from endpoint.grammar.grammar import GrammarCache
from endpoint.grammar.json_schema.compile import Schema
from endpoint.grammar.limits import Budget
from endpoint.grammar.spelling import takes
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request.constraint import Constraint
from endpoint.settings import Settings
from endpoint.tools.notations import Bracketed
from endpoint.tools.writer_variants import writer_for
from tests import tiny
from tests.masks import END, TOKENIZER, compiled, passes, schema_of, wander

STRING = {"type": "string"}
LETTER = {"type": "string", "pattern": "^(a|ab|b)$"}
BOOLEAN = {"type": "boolean"}
# Tokens that end one item and start the next, as real vocabularies have.
STRADDLING = [
    '",',
    '","',
    '","a',
    '","a"',
    '"a"',
    'b",',
    '["a","a',
    '"]',
    "],[",
    '"],["a',
    "},{",
    '{"a":',
    ",1",
]
STRADDLING += [
    "1,1",
    "10",
    'true,"',
    '":true,"a',
    "true},",
    '"a":true,"a"',
    "[[],",
    "ab",
    '"ab',
    '\\/"',
    "]]",
]


def unique(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


def closed(required=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*required],
        "additionalProperties": False,
    }


@cache
def straddling():
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(STRADDLING)
    vocabulary = Vocabulary(tokenizer, len(tokenizer), [END])
    return vocabulary, GrammarCache(vocabulary, Settings(json_whitespace=0))


def lists(texts, longest, brackets="[]"):
    every = (one for length in range(longest + 1) for one in product(texts, repeat=length))
    return [brackets[0] + ",".join(one) + brackets[1] for one in every]


def without_repeated_keys(members):
    if len(dict(members)) < len(members):
        raise ValueError
    return dict(members)


def is_valid(schema, text):
    try:
        return Draft202012Validator(schema).is_valid(
            json.loads(text, object_pairs_hook=without_repeated_keys)
        )
    except ValueError:
        return False


LETTERS = ['"a"', '"ab"', '"b"']
FLAGS = [f"{key}:{value}" for key in LETTERS for value in ("true", "false")]
TRUE = {"const": True}
PAIRS = [(f'"a":{items}', flag) for items in lists(LETTERS, 2) for flag in FLAGS[4:]]
FINITE = {
    "strings": (unique(LETTER), lists(LETTERS, 4)),
    "counted strings": (unique(LETTER, minItems=3), lists(LETTERS, 4)),
    "numbers": (
        unique({"anyOf": [{"enum": [1, 10, 2.0]}, LETTER]}, maxItems=2),
        lists(["1", "10", "2", "2.0", *LETTERS], 2),
    ),
    "objects": (
        unique(closed(["a", "b"], a=BOOLEAN, b=TRUE)),
        lists(lists([*FLAGS[:2], FLAGS[4]], 2, "{}")[4:], 3),
    ),
    "sets of sets": (
        unique(unique({"type": "string", "pattern": "^ab?$"}), maxItems=2),
        lists(lists(LETTERS[:2], 2), 2),
    ),
    "lists in a set": (
        unique({"type": "array", "items": {"const": 1}, "maxItems": 2}),
        lists(lists(["1"], 2), 4),
    ),
    "a tuple": (unique(LETTER, prefixItems=[{"const": "a"}, {"const": 1}]), lists([*LETTERS, "1"], 5)),
    "contains": (unique(LETTER, contains={"const": "b"}, maxItems=2), lists(LETTERS, 3)),
    "keys": (
        {"type": "object", "propertyNames": LETTER, "additionalProperties": TRUE, "minProperties": 2},
        lists(FLAGS[::2], 4, "{}"),
    ),
    "a set in one branch": (
        {
            "anyOf": [
                closed("ab", a=unique(LETTER, maxItems=2), b=TRUE),
                closed("ab", a={"type": "array", "items": LETTER, "maxItems": 2}, b={"const": False}),
            ]
        },
        ["{" + ",".join(order) + "}" for pair in PAIRS for order in permutations(pair)],
    ),
}


@pytest.mark.parametrize("name", FINITE)
def test_every_mask_is_exact(name):
    schema, candidates = FINITE[name]
    vocabulary, grammars = straddling()
    texts = {text.encode() for text in candidates if is_valid(schema, text)}
    prefixes = {text[:length] for text in texts for length in range(len(text) + 1)}
    assert len(texts) > 3
    tokens = [token for token, piece in enumerate(vocabulary.pieces) if token not in vocabulary.special]
    risky = [token for token in tokens if vocabulary.pieces[token].decode(errors="replace") in STRADDLING]
    seen = {b""}
    pending = [(b"", grammars.get(Constraint("json", json.dumps(schema))).matcher())]
    for data, matcher in pending:
        expected = [token for token in tokens if data + vocabulary.pieces[token] in prefixes]
        assert matcher.allowed().nonzero()[0].tolist() == [END] * (data in texts) + expected, data
        assert not any(takes(matcher, token) for token in risky if token not in expected), data
        for token in reversed(expected):
            if (longer := data + vocabulary.pieces[token]) not in seen:
                seen.add(longer)
                pending.append((longer, matcher.copy()))
                pending[-1][1].consume(token)
    assert seen == prefixes


@pytest.mark.parametrize(
    ("items", "valid", "invalid"),
    [
        (STRING, ['["a", "ab", "", "é", "\\u00e8", "\\\\", "\\""]'], ['["a", "b", "a"]', '["", ""]']),
        (
            STRING,
            ['["🦜", "\\ud83e\\udd9d"]'],
            ['["a", "\\u0061"]', '["\\ud83e\\udd9c", "🦜"]', '["/", "\\/"]'],
        ),
        ({"type": "number"}, ["[1, 10, 1.5, -1, 0.1, 1e2]"], ["[1, 1.0]", "[100, 1e2 ]", "[0, -0.0]"]),
        ({"type": "integer"}, [f"[{2**64}, {2**64 + 1}]"], ["[7, 8, 7]"]),
        (
            {},
            ['[1, true, "1", [1], [true], {"a": 1}, {"a": true}, null, [], {}]'],
            ["[[], []]", "[null, null]"],
        ),
        ({}, ["[[1, 2], [2, 1], [1, 1]]"], ['[{"a": 1, "b": [2]}, { "b": [2.0], "a": 1 }]']),
        ({"enum": [f"n{number}" for number in range(200)]}, ['["n1", "n10", "n199"]'], ['["n199", "n199"]']),
    ],
)
def test_values_are_compared_as_json_schema_does(items, valid, invalid):
    grammar = compiled(unique(items), "json")
    for text in valid + invalid:
        assert passes(grammar, text) == grammar.accepts(text) == (text in valid), text


def test_a_way_that_could_only_repeat_is_closed_early():
    def allows(schema, text):
        return compiled(schema, "json").matcher().allows_text(text.encode())

    short = unique(STRING | {"maxLength": 2})
    assert allows(short, '["ab", "a') and not allows(short, '["ab", "ab')
    assert not allows(short, '["ab", "a\\u0062')
    prices = unique({"type": "number", "multipleOf": 0.25, "minimum": 0, "maximum": 9})
    assert allows(prices, "[1.25, 1.") and not allows(prices, "[1.25, 1.2")
    shares = unique({"type": "number", "minimum": 0, "maximum": 1})
    assert allows(shares, "[1, 0." + "9" * 16) and not allows(shares, "[1, 0." + "9" * 17)
    numbers = unique({"type": "number"})
    assert allows(numbers, "[0, 9e999, 1e-99") and not allows(numbers, "[0, 9e999, 1e-999")
    assert not allows(numbers, "[9e999, 1e400")
    people = unique(closed(["name", "ok"], name=STRING, ok=BOOLEAN))
    start = '[{"name": "Ada", "ok": true}, {"name": "Ada", "ok": '
    assert allows(people, start + "f") and not allows(people, start + "t")


@pytest.mark.parametrize(
    "schema",
    [
        unique({"type": "string", "pattern": "^[01]{1,2}$"}, minItems=6),
        unique({"type": "integer", "minimum": 0, "maximum": 70}, minItems=12, maxItems=14),
        unique(closed(a=BOOLEAN, b=unique({"type": "string", "pattern": "^[xy]$"})), minItems=4),
        {"type": "object", "patternProperties": {"^[a-c]$": BOOLEAN}, "additionalProperties": False},
    ],
)
def test_random_walks_end_valid(schema):
    chance = random.Random(1)
    texts = [wander(compiled(schema, "json", json_whitespace=1), chance, limit=400) for _ in range(6)]
    assert all(is_valid(schema, text) for text in texts)


def test_a_set_that_must_outgrow_its_values_is_refused():
    with pytest.raises(RequestError, match="'uniqueItems' at # may leave no new value"):
        compiled(unique(LETTER, minItems=4), "json")
    with pytest.raises(RequestError, match="no value meets"):
        compiled({"type": "object", "propertyNames": LETTER, "minProperties": 4}, "json")


def test_an_unnamed_key_comes_once():
    grammar = compiled({"type": "object"}, "json")
    assert passes(grammar, '{"a": {"a": 1, "b": [{"a": 2}, {"a": 2}]}, "ab": 1, "": 2}')
    for text in ('{"a": 1, "b": 2, "a": 1}', '{"a": [{"\\n": 1, "\\n": 2}]}', '{"": 1, "": 2}'):
        assert not passes(grammar, text) and not grammar.accepts(text)


def test_a_set_is_kept_inside_other_text():
    vocabulary, grammars = straddling()
    arguments = schema_of(closed(["tags"], tags=unique(STRING))).lark
    grammar = grammars.get(Constraint("lark", f"start: /[^;]*;/ call call\ncall: %lark {{\n{arguments}\n}}"))
    prose = 'say ["a", "a"] or {"tags": [" ;'
    assert grammar.accepts(prose + '{"tags": ["a", "b"]}{"tags": ["a"]}')
    assert not grammar.accepts(prose + '{"tags": ["a"]}{"tags": ["b", "b"]}')
    matcher = grammar.matcher()
    assert matcher.consume_text(prose.encode() + b'{"tags": ["a", "a')
    assert not matcher.allowed()[vocabulary.pieces.index(b'"]')]


@pytest.mark.parametrize("alignment", ["mask", "asap"])
def test_a_model_that_loves_one_word_writes_it_once(tiny_folder, alignment):
    schema = closed(
        ["tags", "ok"], tags=unique(STRING | {"maxLength": 2}, minItems=5, maxItems=6), ok=BOOLEAN
    )
    biases = {TOKENIZER.encode(text)[0]: bias for text, bias in (("a", 30), ('"', 31))}
    payload = {"inputs": "hi", "grammar": {"type": "json", "value": schema}, "logit_bias": biases}
    with EndpointHandler(tiny_folder, json_whitespace=0) as handler:
        items = handler(payload | {"alignment": alignment, "n": 3, "seed": 0, "max_new_tokens": 100})
    for item in items:
        assert item["valid"] and is_valid(schema, item["generated_text"])
        assert {"", "a", "aa"} <= set(json.loads(item["generated_text"])["tags"])


def test_a_slash_is_the_same_with_an_escape():
    vocabulary, grammars = straddling()
    matcher = grammars.get(Constraint("json", json.dumps(unique(STRING)))).matcher()
    escaped = vocabulary.pieces.index(b'\\/"')
    assert matcher.consume_text(b'["a/","') and matcher.allowed()[escaped]
    assert matcher.consume_text(b"a") and not matcher.allowed()[escaped]


def test_pydantic_sets():
    pydantic = pytest.importorskip("pydantic")
    grammar = compiled(pydantic.TypeAdapter(dict[str, set[str]]).json_schema(), "json")
    assert passes(grammar, '{"a": ["x", "y"], "b": ["x"]}') and not passes(grammar, '{"a": ["x", "x"]}')


QUOTE = '<|"|>'
GEMMA = Bracketed(assign=":", brackets="{}", quote=QUOTE)
FUNCTION_GEMMA = Bracketed(assign=":", brackets="{}", quote="<escape>")
PYTHON = Bracketed(assign="=", brackets="()")


@pytest.mark.parametrize(
    ("notation", "items", "start", "new", "repeat"),
    [
        (GEMMA, STRING, '{tags:[~a"],[~,~~,~a"],[', "b~]}", "~"),
        (GEMMA, LETTER, "{tags:[~a~,~b~,~a", "b~]}", "~"),
        (GEMMA, LETTER, "{tags:[~a~,~b~,~ab~", "]}", ","),
        (GEMMA, closed("ab", a=STRING, b=BOOLEAN), "{tags:[{a:~x~,b:true},{b:true,a:~x", "y~}]}", "~"),
        (GEMMA, {"type": "object"}, "{tags:[{a:1,a", "b:1}]}", ":"),
        (FUNCTION_GEMMA, STRING, "{tags:[~a>~,~<~,~a>", "b~]}", "~"),
        (PYTHON, STRING, """(tags=["it's", 'it\\'s""", " not'])", "'"),
        (PYTHON, {}, "(tags=[true, None, ", "False])", "T"),
    ],
)
def test_sets_in_the_dialects_of_tool_calls(notation, items, start, new, repeat):
    tokenizer = tiny.make_tokenizer()
    quote = notation.quote or QUOTE
    tokenizer.add_tokens([quote], special_tokens=True)
    writer = writer_for(notation, {quote: tokenizer.convert_tokens_to_ids(quote)})
    schema = Schema(json.dumps(closed(["tags"], tags=unique(items))), Settings(), Budget(Settings()), writer)
    grammars = GrammarCache(Vocabulary(tokenizer, len(tokenizer), [END]), Settings())
    grammar = grammars.get(Constraint("lark", schema.lark))
    start, new, repeat = (text.replace("~", quote) for text in (start, new, repeat))
    assert passes(grammar, start + new, tokenizer) and passes(grammar, start + new)
    matcher = grammar.matcher()
    for token in tokenizer.encode(start):
        matcher.consume(token)
    (token,) = tokenizer.encode(repeat)
    assert not matcher.allowed()[token] and not takes(matcher, token)
    assert not matcher.allows_text(repeat.encode())
