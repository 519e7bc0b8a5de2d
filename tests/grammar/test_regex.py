import json
import random
import re
from itertools import product

import pytest

from endpoint.errors import RequestError
from tests.masks import compiled, passes, wander


@pytest.mark.parametrize(
    ("source", "valid", "invalid"),
    [
        ("a|bc", ["a", "bc"], ["ac", "abc", "xa", "a\n"]),
        (r"^\d{3}-\w+?$", ["123-a_b"], ["12-a", "१२३-a"]),
        (r"\Aa/b\Z", ["a/b"], ["a"]),
        ("", [""], ["a"]),
        (r"\b\d{3}-\d{4}\b", ["555-1234"], ["555-123", " 555-1234"]),
        (r".*\bcat\b.*", ["cat", "a cat!"], ["cats", "a_cat"]),
        (r".\B.", ["--", "ab"], ["a-", "-a"]),
        ("a.", ["aé", "a\r"], ["a\n"]),
        ("(?s)a.", ["a\n"], ["a"]),
        ("(?i)é[^a](?-i:c)", ["Ébc"], ["éAc", "ébC"]),
        (r"[]a][\w-.]x{,2}y{z}", ["]-xxy{z}"], ["a,y{z}"]),
        (r"(?P<n>\p{Lu})\P{L}\u00e9\x41", ["Ж1éA"], ["ж1éA"]),
        (r"(?=.*\d)(?!.*x)\w{2,3}", ["a1"], ["ab", "1x"]),
        (r"[\s\S]T0\n", ["\nT0\n"], ["T0"]),
    ],
)
def test_whole_text_matches(source, valid, invalid):
    grammar = compiled(source, "regex")
    assert [text for text in valid + invalid if passes(grammar, text)] == valid


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (r"(a)\1", "character 4: backreferences"),
        ("(?<=a)b", "character 1: lookbehind"),
        (r"a\bb", "matches no text"),
        (r"(a\b)+", "inside a repeat"),
        ("a++", "possessive"),
        ("(?m)^a", "(?m) is not supported"),
        ("[[:alpha:]]", "POSIX"),
        ("(a$)+", "inside a repeat"),
        ("(a", "never closed"),
        ("a)", "closes nothing"),
        ("*a", "nothing before it"),
        (r"\p{Nonsense}", "not a Unicode property"),
        ("a^b", "matches no text"),
        ("(?=a)b", "matches no text"),
        ("(" * 60 + ")" * 60, "nest more than"),
    ],
)
def test_refusals(source, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        compiled(source, "regex")


def random_regex(chance, depth=0, assertions=True):
    def part():
        repeat = chance.choice(["", "", "", "*", "+", "?", "{2}", "{0,2}"])
        kind = chance.random()
        if kind < 0.2 and assertions:
            inner = random_regex(chance, 2)
            return chance.choice(["^", "$", "^", "$", r"\b", r"\b", r"\B", f"(?={inner})", f"(?!{inner})"])
        if kind < 0.4 and depth < 2:
            return f"({random_regex(chance, depth + 1, assertions and repeat in '?')}){repeat}"
        return chance.choice(["a", "b", '"', "[ab]", "[^a]", "."]) + repeat

    lengths = [chance.randint(0, 3) for _ in range(chance.choice([1, 1, 2]))]
    return "|".join("".join(part() for _ in range(length)) for length in lengths)


def test_regexes_and_patterns_agree_with_python():
    chance = random.Random(3)
    texts = ["".join(letters) for length in range(4) for letters in product('ab"', repeat=length)]
    for _ in range(80):
        source = random_regex(chance)
        strict = source.replace("$", r"\Z").replace(r"\B", r"(?!\b)")  # Python's \B fails on "".
        for kind, value, spell, judge in (
            ("regex", source, str, re.fullmatch),
            ("json", {"type": "string", "pattern": source}, json.dumps, re.search),
        ):
            expected = [text for text in texts if judge(strict, text)]
            try:
                grammar = compiled(value, kind)
            except RequestError as error:
                assert not expected and re.search("matches no text|no value meets", error.reason), source
                continue
            assert [text for text in texts if passes(grammar, spell(text))] == expected, (kind, source)
            assert all(grammar.accepts(spell(text)) for text in expected), (kind, source)
            wander(grammar, chance, limit=10)


def test_mangled_regexes_work_or_are_refused():
    chance, worked = random.Random(4), 0
    parts = [*"ab()[]{}|*+?^$.\\-,/\n\0é1dpux", "(?", "(?i)", "\\p{", "\\x{", "\\ud800", "{1,2}", "[^"]
    for _ in range(1000):
        source = "".join(chance.choices(parts, k=chance.randint(1, 7)))
        try:
            wander(compiled(source, "regex"), chance, limit=4)
            worked += 1
        except RequestError as error:
            assert error.reason.startswith("regex "), source
    assert worked > 100


@pytest.mark.parametrize("source", [r"\S", r"[^\s]", r"\s", r"[^\S]"])
def test_a_regex_writes_no_character_that_the_dialects_class_differently(source):
    grammar = compiled(source, "regex")
    assert not any(map(grammar.accepts, "\ufeff\x85\x1c"))
    assert grammar.accepts("a") != grammar.accepts("\u2003")
