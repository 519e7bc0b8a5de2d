"""Reading GBNF as transformers-GAD, transformers-CFG and llama.cpp write it."""

import re
from typing import NamedTuple, NoReturn

from endpoint.errors import RequestError
from endpoint.grammar.limits import Budget
from endpoint.grammar.rules import (
    ANY_CHARACTER,
    LAST_CHARACTER,
    MAX_COUNT,
    Characters,
    Item,
    Rule,
    characters,
    prune,
    repeated,
)
from endpoint.settings import Settings
from endpoint.values import shown

_BLANK = re.compile(r"(?:\s+|#[^\r\n]*)*+")
_NAME = re.compile(r"[\w-]+")
_COUNTS = re.compile(r"\{\s*+([0-9]*+)\s*+(,?)\s*+([0-9]*+)\s*+\}")
_PLAIN_TEXT = re.compile(r'[^"\\]+')
_CODE_POINT = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8}))")
_LOW_SURROGATE = re.compile(r"\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_LINE_BREAK = re.compile(r"\r\n?|\n")
# A line break, and then what a line of a grammar starts with.
_NEXT_LINE = re.compile(r"[\r\n]\s*+(?:\||[\w-]++\s*+::=)")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_MAX_WARNINGS = 20


class ParsedGrammar(NamedTuple):
    rules: list[Rule]
    start: int
    warnings: tuple[str, ...]


def parse_gbnf(text: str, settings: Settings, budget: Budget) -> ParsedGrammar:
    """The rules come back pruned, and the language of `root` is not empty."""
    return _GbnfParser(text.removeprefix("\ufeff"), settings, budget).parse()


class _GbnfParser:
    def __init__(self, text: str, settings: Settings, budget: Budget) -> None:
        self._text = text
        self._settings = settings
        self._budget = budget
        self._at = 0
        self._rules: list[Rule] = []
        self._numbers: dict[str, int] = {}
        self._first_seen: dict[str, int] = {}
        self._defined: dict[str, int] = {}
        # Text and classes may hold line breaks, so a missing quote or bracket shows only further on. These
        # are the openings that have run past their line, with the places that they reached.
        self._multiline: dict[int, int] = {}

    def parse(self) -> ParsedGrammar:
        notes = []
        self._skip_blanks()
        while self._at < len(self._text):
            place, name = self._at, self._rule_head()
            if name is None:
                self._fail('expected a rule, as in root ::= "yes" | "no"')
            if name in self._defined:
                notes.append((place, f"rule {shown(name)} is defined again; the last definition counts"))
            self._defined[name] = place
            number = self._number(name, place)
            self._rules[number] = self._body()
        if "root" not in self._defined:
            self._fail("there is no rule named root; give the start rule that name", 0)

        undefined = {name: place for name, place in self._first_seen.items() if name not in self._defined}
        rules, start = prune(self._rules), self._numbers["root"]
        if not rules[start]:
            for name, place in undefined.items():
                self._fail(f"rule {shown(name)} is not defined, and root matches no text; define it", place)
            reason = "root matches no text, because none of its alternatives can finish; add one that does"
            self._fail(reason, self._defined["root"])
        if (opening := self._runaway()) is not None:
            notes.append(
                (opening, f"this {self._text[opening]} takes in the next line; is it closed too late?")
            )
        for name, place in undefined.items():
            notes.append((place, f"rule {shown(name)} is never defined, so it matches nothing"))
        warnings = [f"grammar: {self._position(place)}: {note}" for place, note in notes[:_MAX_WARNINGS]]
        if len(notes) > _MAX_WARNINGS:
            warnings.append(f"grammar: {len(notes) - _MAX_WARNINGS} more warnings are left out")
        return ParsedGrammar(rules, start, tuple(warnings))

    def _rule_head(self) -> str | None:
        """Takes `name ::=` if it comes next. Only that ends a rule, so line breaks are free."""
        start = self._at
        if name := self._take(_NAME):
            self._skip_blanks()
            if self._text.startswith("::=", self._at):
                self._at += 3
                return name[0]
        self._at = start
        return None

    def _body(self) -> Rule:
        rule: Rule = [[]]
        enclosing: list[tuple[Rule, int]] = []
        while True:
            self._budget.check()
            self._skip_blanks()
            place = self._at
            if place == len(self._text) or self._rule_head() is not None:
                self._at = place
                if enclosing:
                    self._fail("this ( is never closed; add a )", enclosing[-1][1])
                return rule
            letter = self._text[place]
            if letter == "(":
                enclosing.append((rule, place))
                if len(enclosing) > (limit := self._settings.max_grammar_depth):
                    self._fail(f"groups nest more than {limit} deep (max_grammar_depth); flatten them")
                rule = [[]]
                self._at += 1
            elif letter == ")":
                if not enclosing:
                    self._fail("this ) closes nothing; remove it or put it in quotes")
                self._rules.append(rule)
                rule = enclosing.pop()[0]
                rule[-1].append(Item(len(self._rules) - 1))
                self._at += 1
            elif letter == "|":
                rule.append([])
                self._at += 1
            elif letter in "*+?{":
                if not rule[-1]:
                    self._fail(f"{letter} has nothing before it to repeat; to match it, put it in quotes")
                rule[-1][-1] = repeated(self._rules, rule[-1][-1], *self._counts())
            else:
                rule[-1].append(Item(self._symbol()))

    def _symbol(self) -> int | str | Characters:
        place, letter = self._at, self._text[self._at]
        if letter == '"':
            return self._literal()
        if letter == "[":
            return self._character_class()
        if letter == ".":
            self._at += 1
            return ANY_CHARACTER
        if name := self._take(_NAME):
            return self._number(name[0], place)
        if letter in ":=":
            self._fail(f"unexpected {letter!r}; a rule is written name ::= body")
        if letter == "<":
            self._fail("unexpected '<'; write rule names without angle brackets, and tokens as quoted text")
        self._fail(f"unexpected {letter!r}; text to match goes in straight double quotes")

    def _counts(self) -> tuple[int, int | None]:
        place = self._at
        if self._text[place] in _REPEATS:
            self._at += 1
            return _REPEATS[self._text[place]]
        found = self._take(_COUNTS)
        if not found or not (found[1] or found[3]) or (found[3] and not found[2]):
            self._fail("a count is written {3}, {3,} or {3,5}", place)
        if any(len(digits) > 10 or int(digits or 0) > MAX_COUNT for digits in (found[1], found[3])):
            self._fail(f"a count cannot be above {MAX_COUNT}; use * or +", place)
        low = int(found[1] or 0)
        high = int(found[3]) if found[3] else None if found[2] else low
        if high is not None and high < low:
            self._fail(f"the count {found[0]} runs backwards; put the smaller number first", place)
        return low, high

    def _literal(self) -> str:
        opening = self._at
        self._at += 1
        parts = []
        while not self._text.startswith('"', self._at):
            if self._at == len(self._text):
                first = next((place for place in self._multiline if self._text[place] == '"'), opening)
                self._fail('this " is never closed; write \\" for a quote inside text', first)
            if plain := self._take(_PLAIN_TEXT):
                # A file's line endings must not change its language.
                parts.append(plain[0].replace("\r\n", "\n"))
                if opening in self._multiline or _LINE_BREAK.search(plain[0]):
                    self._multiline[opening] = self._at
                continue
            place, point = self._at, self._character()
            if 0xD800 <= point <= 0xDFFF:
                self._fail("this is half of a surrogate pair; write the character as \\U0001F600", place)
            parts.append(chr(point))
        self._at += 1
        return "".join(parts)

    def _character_class(self) -> Characters:
        opening = self._at
        negated = self._text.startswith("[^", opening)
        self._at += 2 if negated else 1
        ranges = []
        while not self._text.startswith("]", self._at):
            if self._at == len(self._text):
                self._fail("this [ is never closed; add a ]", opening)
            place = self._at
            if opening in self._multiline or self._text[place] in "\r\n":
                self._multiline[opening] = place + 1
            low = high = self._character()
            if self._text.startswith("-", self._at) and self._text[self._at + 1 : self._at + 2] not in "]":
                self._at += 1
                high = self._character()
                if high < low:
                    self._fail("this range runs backwards; swap its ends, or write \\- for a hyphen", place)
            ranges.append((low, high))
        self._at += 1
        return characters(ranges, negated)

    def _character(self) -> int:
        place = self._at
        if self._text[place] != "\\":
            self._at += 2 if self._text.startswith("\r\n", place) else 1
            return ord(self._text[self._at - 1])
        if escape := self._take(_CODE_POINT):
            point = int(escape[1] or escape[2] or escape[3], 16)
            if 0xD800 <= point < 0xDC00 and (second := self._take(_LOW_SURROGATE)):
                return 0x10000 + ((point - 0xD800) << 10) + int(second[1], 16) - 0xDC00
            if point > LAST_CHARACTER:
                self._fail(f"{escape[0]} is beyond Unicode, which ends at \\U0010FFFF", place)
            return point
        letter = self._text[place + 1 : place + 2]
        if not letter or (letter.isalnum() and letter not in _ESCAPES):
            known = r"\n, \r, \t, \x41, \u00e9, \U0001F600, or a backslash before punctuation"
            self._fail(f"\\{letter} is not an escape; use {known}")
        self._at += 2
        return ord(_ESCAPES.get(letter, letter))

    def _number(self, name: str, place: int) -> int:
        if name not in self._numbers:
            if len(self._numbers) == (limit := self._settings.max_grammar_rules):
                self._fail(f"there are more than {limit} rules (max_grammar_rules); merge some", place)
            self._numbers[name] = len(self._rules)
            self._first_seen[name] = place
            self._rules.append([])
        return self._numbers[name]

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self._text, self._at)
        if found:
            self._at = found.end()
        return found

    def _skip_blanks(self) -> None:
        self._take(_BLANK)

    def _runaway(self) -> int | None:
        """The first quote or bracket that has swallowed what looks like the grammar's next line."""
        spans = self._multiline.items()
        return next((opening for opening, end in spans if _NEXT_LINE.search(self._text, opening, end)), None)

    def _position(self, place: int) -> str:
        lines = _LINE_BREAK.split(self._text[:place])
        return f"line {len(lines)}, column {len(lines[-1]) + 1}"

    def _fail(self, reason: str, place: int | None = None) -> NoReturn:
        if (opening := self._runaway()) is not None:
            missing = "a quote" if self._text[opening] == '"' else "a ]"
            reason = f"this {self._text[opening]} is not closed on its line; {missing} is missing here"
            place = opening
        raise RequestError("grammar", f"{self._position(self._at if place is None else place)}: {reason}")
