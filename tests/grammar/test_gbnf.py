import json
import random
import re
from itertools import product

import pytest

from endpoint.errors import RequestError
from endpoint.grammar.gbnf import parse_gbnf
from endpoint.grammar.grammar import GrammarCache
from endpoint.grammar.lark import rules_to_lark
from endpoint.grammar.limits import Budget
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request.constraint import Constraint
from endpoint.settings import Settings
from tests.conftest import SHARED, needs_shared
from tests.masks import compiled, cpu_time_under, passes, wander
from tests.recognizer import Recognizer


@pytest.mark.parametrize(
    ("text", "valid", "invalid"),
    [
        ('root ::= my_rule my-rule # done\nmy_rule ::= "a"\nmy-rule ::= "b"', ["ab"], ["aa", "bb"]),
        ('root ::= A a\nA ::= "x"\na ::= "y"', ["xy"], ["xx"]),
        ('root ::= start 1a\nstart ::= "s"\n1a ::= "t"', ["st"], ["s"]),
        ('\ufeffroot ::= "a"\r\n  | "b"\r\n  "c"\r\n', ["a", "bc"], ["b", "ac"]),
        ('root ::=\n  "a" |\n (\n"b"\n)', ["a", "b"], [""]),
        ('root ::= | "a"', ["", "a"], ["aa"]),
        ('root ::= x |\nx ::= "a"', ["", "a"], ["aa"]),
        ('root ::= root "+1" | "1"', ["1", "1+1+1"], ["1+", "+1"]),
        ('root ::= root root | "a"', ["aaaaa"], [""]),
        ('root ::= "(" root ")" | ""', ["", "((()))"], ["(()", "())"]),
        ("root ::= n n\nn ::= [0-9]+", ["12"], ["1"]),
        ('root ::= n d | "(" root\nn ::= [a-z]+\nd ::= "end"', ["abend", "(endend"], ["end"]),
        ('root ::= ("a" | "ab") "bc"', ["abc", "abbc"], ["ab"]),
        (r"root ::= [a\-z] [+-] [-x] [\]\\]", ["-+-]", "z-x\\"], ["b+-]"]),
        ("root ::= [^a] .", ["^\n", "é🦜"], ["ab", "b"]),
        (r'root ::= "\x41\u00e9\U0001F600\ud83d\ude00\[\"\\\t#\x7f"', ['Aé😀😀["\\\t#\x7f'], ["A"]),
        ('root ::= "a\r\nb"', ["a\nb"], ["a\r\nb"]),
        ('root ::= "é🦜很" [а-я]', ["é🦜很ж"], ["é🦜很z"]),  # noqa: RUF001
        (
            'root ::= "ab"{2} "c"{1,} "d"{,2} "e"{0} "f"{ 1, 2 }',
            ["ababcf", "ababccddff"],
            ["abcf", "ababcef"],
        ),
        ('root ::= "a"+? ("b"*)*', ["", "aab"], ["ba"]),
        ('root ::= "a" [] | "b" | loop\nloop ::= "c" loop', ["b"], ["a", "c"]),
        ('root ::= ""', [""], ["a"]),
        ('root ::= n n | "(" root\nn ::= [0-9]+', ["12", "(123"], ["1"]),
        ('root ::= [a-z]* "!" | "a?" | "(" root', ["a?", "ab!"], ["ab?"]),
        ('root ::= [aé]+ "è" | "(" root', ["aéè"], ["aé"]),
    ],
)
def test_dialects(text, valid, invalid):
    grammar = compiled(text)
    for string in valid + invalid:
        assert passes(grammar, string) == grammar.accepts(string) == (string in valid), string


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('root ::= "a"\r\n  "b', 'line 2, column 3: this " is never closed'),
        ('root ::= ("a"\nx ::= "b"', "line 1, column 10: this ( is never closed"),
        ('root ::= "a")', "line 1, column 13: this ) closes nothing"),
        ("root ::= [a-", "line 1, column 10: this [ is never closed"),
        ("root ::= [z-a]", "line 1, column 11: this range runs backwards"),
        ('root ::= "a"{3,2}', "line 1, column 13: the count {3,2} runs backwards"),
        ('root ::= "a"{99999999999}', "a count cannot be above"),
        ("root ::= *", "line 1, column 10: * has nothing before it"),
        (r"root ::= [\d]", r"line 1, column 11: \d is not an escape"),
        (r'root ::= "\ud800"', "half of a surrogate pair"),
        ("root ::= 'a'", "double quotes"),
        ('root = "a"', "line 1, column 1: expected a rule"),
        ('start ::= "a"', "no rule named root"),
        ('\nroot ::= "a" missing', "line 2, column 14: rule 'missing' is not defined"),
        ('root ::= "a" root', "root matches no text"),
    ],
)
def test_errors_give_place_and_cause(text, message):
    with pytest.raises(RequestError, match=re.escape(message)) as raised:
        compiled(text)
    assert raised.value.field == "grammar"


def test_the_inside_of_a_string_is_one_lexeme():
    settings = Settings()
    source = 'root ::= "[" root* "]" | "/" char* "/"\nchar ::= "~" [a~] | [^/~]'
    rules, start, _ = parse_gbnf(source, settings, Budget(settings))
    assert rules_to_lark(rules, start, settings).count("]+/") == 1
    assert passes(compiled(source), "[/a]~~é///]") and not passes(compiled(source), "/a~b/")


def test_a_recursive_grammar_may_hold_a_long_word_list():
    words = " | ".join(f'"{number:020}"' for number in range(4000))
    grammar = compiled(f'root ::= "(" root ")" | {words}', max_compile_time=10.0)
    assert passes(grammar, f"({3999:020})") and not passes(grammar, f"({4000:020})")


@pytest.mark.parametrize(
    "rules",
    [
        'text ::= [a-z] text | ""',
        "text ::= ([a-z] text)?",
        'text ::= "a" more | ""\nmore ::= [a-z] (text | "!")',
    ],
)
def test_right_recursion_stays_quick(rules):
    grammar = compiled(f'root ::= "(" root ")" | text\n{rules}')
    with cpu_time_under(0.5):
        assert grammar.accepts(f"({'a' * 2000})")


def test_what_overwhelms_the_lexer_goes_to_the_parser():
    doublings = "".join(f"r{level + 1} ::= r{level} r{level}\n" for level in range(30))
    grammar = compiled(f'root ::= r30 | r1\nr0 ::= "ab"\n{doublings}', max_compile_time=10.0)
    assert passes(grammar, "abab") and not passes(grammar, "ababab")


def test_undefined_and_redefined_rules_warn():
    grammar = compiled('root ::= x | "b" missing\nx ::= "old"\nx ::= "a"')
    assert [passes(grammar, text) for text in ("a", "old", "b")] == [True, False, False]
    assert grammar.branches(b"") == [({ord("a")}, False)]
    redefined, undefined = grammar.warnings
    assert "line 3, column 1: rule 'x' is defined again" in redefined
    assert "line 1, column 18: rule 'missing' is never defined" in undefined


@needs_shared
def test_public_grammars():
    files = sorted((SHARED / "grammars").rglob("*.cases.json"))
    assert len(files) == 38
    for file in files:
        cases = json.loads(file.read_text())
        grammar = compiled((file.parent / cases["grammar"]).read_bytes().decode())
        assert [text for text in cases["valid"] if not passes(grammar, text)] == [], file
        assert [text for text in cases["invalid"] if passes(grammar, text)] == [], file


def random_grammar(chance):
    """The same grammar as GBNF and in the recognizer's form. The rule `z` is never defined."""
    names = ["root", "x", "y"][: chance.randint(1, 3)]
    plain = {}

    def helper(bodies):
        name = f"_{len(plain)}"
        plain[name] = bodies
        return name

    def atom(depth):
        kind = chance.random()
        if kind < 0.4:
            text = "".join(chance.choices("abé", k=chance.randint(0, 3)))
            return f'"{text}"', [frozenset(letter) for letter in text]
        if kind < 0.55:
            letters = "".join(chance.sample("abé", chance.randint(1, 2)))
            return f"[{letters}]", [frozenset(letters)]
        if kind < 0.82 or depth == 2:
            name = chance.choice([*names, *names, "z"])
            return name, [name]
        text, bodies = choice(depth + 1)
        return f"({text})", [helper(bodies)]

    def item(depth):
        text, body = atom(depth)
        counts = {
            "*": (0, None),
            "+": (1, None),
            "?": (0, 1),
            "{2}": (2, 2),
            "{0,2}": (0, 2),
            "{2,}": (2, None),
        }
        while chance.random() < 0.3:
            suffix, (low, high) = chance.choice([*counts.items(), ("{0}", (0, 0))])
            name = helper([body * count for count in range(low, (low if high is None else high) + 1)])
            if high is None:
                plain[name].append([name, *body])
            text, body = text + suffix, [name]
        return text, body

    def choice(depth):
        options = [[item(depth) for _ in range(chance.randint(0, 3))] for _ in range(chance.randint(1, 3))]
        text = " | ".join(" ".join(text for text, _ in items) for items in options)
        return text, [[symbol for _, body in items for symbol in body] for items in options]

    lines = []
    for name in names:
        text, plain[name] = choice(0)
        lines.append(f"{name} ::= {text}")
    return "\n".join(lines), plain


def test_masks_equal_an_independent_recognizer():
    words = ["".join(letters) for length in (1, 2, 3) for letters in product("abé", repeat=length)]
    pieces = [*(word.encode() for word in words), b"</s>"]
    end = len(words)
    vocabulary = object.__new__(Vocabulary)
    vars(vocabulary).update(size=len(pieces), pieces=pieces, special={end}, end_tokens={end})
    vars(vocabulary).update(texts=dict(enumerate(pieces[:end])), nameable=set(), strips_leading_space=False)
    grammars, chance, compared = GrammarCache(vocabulary, Settings()), random.Random(1), 0
    for _ in range(150):
        source, plain = random_grammar(chance)
        recognizer = Recognizer(plain)
        if recognizer.is_empty:
            with pytest.raises(RequestError, match="matches no text"):
                grammars.get(Constraint("ebnf", source))
            continue
        matcher, text = grammars.get(Constraint("ebnf", source)).matcher(), ""
        while len(text) < 6:
            expected = [recognizer.is_prefix(text + word) for word in words]
            assert matcher.allowed().tolist() == [*expected, recognizer.accepts(text)], (source, text)
            compared += 1
            if not any(expected):
                break
            token = chance.choice([token for token, possible in enumerate(expected) if possible])
            matcher.consume(token)
            text += words[token]
    assert compared > 300


def test_mangled_grammars_work_or_are_refused_with_a_position():
    chance, worked = random.Random(2), 0
    junk = [*'"[]()|*+?{},.^-\\#\n\r\0/ 9é🦜', "::=", "\\x", "\\u12", "\\ud800", "\\U00110000", "{1,", "root"]
    for _ in range(2000):
        source = random_grammar(chance)[0]
        for _ in range(chance.randint(1, 3)):
            place = chance.randrange(len(source) + 1)
            source = source[:place] + chance.choice(junk) + source[place + chance.randint(0, 2) :]
        try:
            grammar = compiled(source)
        except RequestError as error:
            assert re.match(r"line \d+, column \d+: ", error.reason), source
            continue
        text = wander(grammar, chance, limit=8)
        assert text is None or grammar.accepts(text), source
        worked += 1
    assert 100 < worked < 1900


SIX_LINES = """root ::= greeting " " name end
greeting ::= "hello" | "good morning"
name ::= [A-Z] [a-z]+
end ::= "." | "!"
    | "?" more
more ::= "" | "\\n" root"""


@pytest.mark.parametrize("place", [place for place, letter in enumerate(SIX_LINES) if letter == '"'])
def test_a_missing_quote_is_blamed_on_its_own_line(place):
    line = 1 + SIX_LINES[:place].count("\n")
    with pytest.raises(RequestError, match=f"^grammar: line {line}, column"):
        compiled(SIX_LINES[:place] + SIX_LINES[place + 1 :])


def test_a_class_that_swallows_the_next_rule_warns():
    (warning,) = compiled("root ::= [a-z\nname ::= [0-9]").warnings
    assert "line 1, column 10: this [ takes in the next line" in warning
