import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from endpoint.errors import OverloadedError, RequestError
from endpoint.grammar import limits
from endpoint.grammar.grammar import GrammarCache
from endpoint.request.constraint import Constraint
from endpoint.settings import Settings
from tests.masks import END, TOKENIZER, VOCABULARY, compiled, cpu_time_under, passes, schema_of


def token(text):
    (only,) = TOKENIZER.encode(text)
    return only


def lark(source):
    return GrammarCache(VOCABULARY, Settings()).get(Constraint("lark", source))


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        ('root ::= "hello world"', "ebnf", "hello world"),
        ('root ::= "hello world" | "(" root', "ebnf", "hello world"),
        ("hello world", "regex", "hello world"),
        (["hello world"], "choice", "hello world"),
        ({"const": "hello world"}, "json", '"hello world"'),
    ],
)
def test_every_tokenization_passes(value, kind, text):
    def count(matcher, rest):
        mask, total = matcher.allowed(), 0
        assert mask[END] == matcher.complete == (not rest)
        for number, piece in enumerate(VOCABULARY.pieces):
            if rest.startswith(piece):
                assert mask[number]
                twin = matcher.copy()
                twin.consume(number)
                total += count(twin, rest[len(piece) :])
        return total or 1

    assert count(compiled(value, kind).matcher(), text.encode()) > 10


@pytest.mark.parametrize(
    ("value", "kind"),
    [("root ::= .*", "ebnf"), ('"(?!a).*', "regex"), ({"type": "string", "not": {"pattern": "a$"}}, "json")],
)
def test_special_tokens_are_never_text(value, kind):
    matcher = compiled(value, kind).matcher()
    matcher.consume(token('"'))
    assert matcher.allowed()[[0, 1, token("<")]].tolist() == [False, False, True]
    with pytest.raises(RequestError, match="does not allow"):
        matcher.consume(1)


def test_a_refused_token_changes_nothing():
    matcher = compiled(["a"], "choice").matcher()
    for wrong in (token("b"), -1, VOCABULARY.size + ord("a")):
        with pytest.raises(RequestError, match="does not allow"):
            matcher.consume(wrong)
    matcher.allowed()[:] = False
    assert matcher.allowed().nonzero()[0].tolist() == [token("a")]
    matcher.consume(token("a"))
    assert matcher.complete and matcher.allowed().nonzero()[0].tolist() == [END]


def test_choices_are_taken_literally():
    choices = ["car", "cart", "", 'a"\\/.*\n\0\x7f', "é🦜", "T0", "car"]
    grammar = compiled(choices, "choice")
    assert all(passes(grammar, text) and grammar.accepts(text) for text in choices)
    assert not any(passes(grammar, text) or grammar.accepts(text) for text in ("ca", "carts", "é"))


def test_branches():
    grammar = compiled(["a", "ab", "é"], "choice")
    assert grammar.branches(b"ab") == [({0x61, 0xC3}, False), ({0x62}, True), (set(), True)]
    assert grammar.branches(b"\xc3xy")[1:] == [({0xA9}, False), (set(), False), (set(), False)]


def test_lark_embeds_schemas_and_special_tokens():
    tags = {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}
    schema = {"properties": {"tags": tags, "n": {"multipleOf": 3}}, "required": ["tags"], "type": "object"}
    one, other = (f"%lark {{\n{schema_of(value).lark}\n}}" for value in (schema, {"type": "boolean"}))
    grammar = lark(f'start: <[1]> one ";" other\none: {one}\nother: {other}')
    for arguments, valid in (('["b", "a"], "n": 6', True), ('["a", "a"]', False), ('[], "n": 7', False)):
        text = f'<|im_start|>{{"tags": {arguments}}};true'
        assert passes(grammar, text) == valid


def test_the_cache_drops_the_least_recently_used():
    cache = GrammarCache(VOCABULARY, Settings(grammar_cache_mb=1))
    constraints = [Constraint("regex", f"a{{{count}}}") for count in range(40)]
    kept, dropped = cache.get(constraints[0]), cache.get(constraints[1])
    for constraint in constraints[2:]:
        assert cache.get(constraints[0]) is kept
        cache.get(constraint)
    assert cache.get(constraints[1]) is not dropped
    none = GrammarCache(VOCABULARY, Settings(grammar_cache_mb=0))
    assert none.get(constraints[0]) is not none.get(constraints[0])


def test_the_cache_counts_what_a_lexer_builds_with_use():
    cache = GrammarCache(VOCABULARY, Settings(grammar_cache_mb=3))
    constraints = [
        Constraint("json", f'{{"type": "string", "maxLength": {2000 + number}}}') for number in range(8)
    ]
    grammars = [cache.get(constraint) for constraint in constraints]
    assert [cache.get(constraint) for constraint in constraints] == grammars
    for grammar in grammars:
        assert passes(grammar, f'"{"the lazy dog " * 30}"')
    assert cache.get(constraints[-1]) is grammars[-1]
    assert cache.get(constraints[3]) is not grammars[3]


@pytest.mark.parametrize(
    ("value", "kind", "revision"),
    [
        ('root ::= "0" | "1" root', "ebnf", 1),
        (["a", "b"], "choice", 1),
        (r"\d+\s", "regex", 1),
        ({"type": "array", "items": {"enum": [1, 2]}}, "json", 1),
        ({"type": "object", "properties": {"a": {"type": "null"}}, "additionalProperties": False}, "json", 1),
        ({"type": "object", "properties": {"a": {}, "b": {}}, "additionalProperties": False}, "json", 2),
        ({"type": "string", "format": "duration"}, "json", 2),
        (r"\S+", "regex", 2),
    ],
)
def test_only_grammars_whose_masks_changed_have_a_new_revision(value, kind, revision):
    assert compiled(value, kind).revision == revision


def test_threads_share_a_cache_and_its_grammars():
    cache = GrammarCache(VOCABULARY, Settings())

    def use(number):
        grammar = cache.get(Constraint("json", f'{{"type": "string", "pattern": "^a{{{number % 3}}}$"}}'))
        text = f'"{"a" * (number % 3)}"'
        return grammar.accepts(text) and passes(grammar, text) and not grammar.accepts('"aaaa"')

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(use, range(200)))


def test_a_long_text_does_not_run_the_lexer_dry():
    grammar = compiled({"type": "string", "pattern": "b$", "maxLength": 10**6}, "json")
    assert grammar.accepts(f'"{"a" * 20_000}b"')


def test_a_sequence_that_breaks_the_lexer_harms_no_other():
    hard = "".join(f"(?=.*{letter}.{{9}})" for letter in "abcdefghijklmnopqrst") + ".{30}"
    grammar = compiled(f"xyz[0-9]|!!!!!!!!!!!!!!!!!!!!(?:{hard})?", "regex")
    bystander, culprit = grammar.matcher(), grammar.matcher()
    bystander.consume(token("x"))
    with pytest.raises(RequestError, match="too complex"):
        for _ in range(30):
            culprit.allowed()
            culprit.consume(token("!"))
    assert bystander.allowed().nonzero()[0].tolist() == [token("y")]
    assert passes(grammar, "xyz1") and grammar.accepts("xyz1")


def chain(length):
    links = "".join(f'r{number} ::= "a" r{number + 1}\n' for number in range(length))
    return f'root ::= r0\n{links}r{length} ::= "b"'


def references(length, link):
    definitions = {f"d{number}": link({"$ref": f"#/$defs/d{number + 1}"}) for number in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


@pytest.mark.parametrize(
    ("make", "kind", "setting", "limit"),
    [
        (lambda size: "é" * 40 + "a" * (size - 80), "regex", "max_grammar_bytes", 100),
        (lambda rules: chain(rules - 2), "ebnf", "max_grammar_rules", 50),
        (lambda depth: chain(depth - 2), "ebnf", "max_grammar_depth", 500),
        (
            lambda depth: f'root ::= {"(" * (depth - 1)}"a"{")" * (depth - 1)}',
            "ebnf",
            "max_grammar_depth",
            500,
        ),
        (nested, "json", "max_schema_depth", 64),
        (lambda depth: references(depth - 1, lambda one: one), "json", "max_schema_depth", 64),
    ],
)
def test_limits_hold_just_past_their_value(make, kind, setting, limit):
    assert compiled(make(limit), kind, **{setting: limit}).matcher().allowed().any()
    with pytest.raises(RequestError, match=setting):
        compiled(make(limit + 1), kind, **{setting: limit})


@pytest.mark.parametrize(
    ("make", "kind", "setting"),
    [
        (lambda: chain(20_000), "ebnf", "max_grammar_rules"),
        (lambda: "root ::= " + "(" * 100_000, "ebnf", "max_grammar_depth"),
        (lambda: references(600, lambda one: {"type": "array", "items": one}), "json", "max_grammar_depth"),
        (lambda: references(5000, lambda one: {"allOf": [one]}), "json", "max_schema_depth"),
    ],
)
def test_what_would_crash_llguidance_is_refused(make, kind, setting):
    with pytest.raises(RequestError, match=setting):
        compiled(make(), kind)


def test_a_crash_of_the_compiler_is_a_refusal():
    with pytest.raises(RequestError, match="too deeply nested to compile"):
        compiled(chain(20_000), max_grammar_rules=10**6, max_grammar_depth=10**6, max_compile_time=30.0)


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ("root ::= " + '[ab]? "c"? ' * 8000, "ebnf"),
        (references(30, lambda one: {"anyOf": [one, one]}), "json"),
        ({"type": "array", "contains": {"type": "null"}, "maxItems": 10**9}, "json"),
    ],
    ids=["in llguidance", "in multiplying out", "in writing"],
)
def test_compiling_stops_on_time(value, kind):
    with cpu_time_under(1), pytest.raises(RequestError, match="max_compile_time"):
        compiled(value, kind, max_compile_time=0.4)


def test_a_trial_that_gets_no_cpu_is_not_blamed_on_the_grammar(monkeypatch):
    words = [f"word {number}" for number in range(2000)]
    with monkeypatch.context() as patch:
        patch.setattr(limits, "_WAIT_PER_CPU_SECOND", 1e-6)
        with pytest.raises(OverloadedError, match="too busy"):
            compiled(words, "choice")
    assert passes(compiled(words, "choice"), "word 1999")


def test_a_trial_runs_from_any_folder(monkeypatch, tmp_path, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [tmp_path, *sys.path])
    assert passes(compiled([f"name {number}" for number in range(2000)], "choice"), "name 7")
    assert not caplog.records


def test_one_slow_mask_is_forgiven_and_the_next_is_not():
    matcher = compiled("root ::= root root | [a-z ]", max_mask_time=1e-9).matcher()
    assert matcher.allowed()[token("a")]
    matcher.consume(token("a"))
    with pytest.raises(RequestError, match="max_mask_time"):
        matcher.allowed()
