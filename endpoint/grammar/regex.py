"""Reading the regular expressions that Python and JavaScript have in common."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal, NoReturn

import numpy as np
import regex  # type: ignore[import-untyped, unused-ignore]

from endpoint.errors import RequestError
from endpoint.grammar.limits import Budget
from endpoint.grammar.rules import ANY_CHARACTER, LAST_CHARACTER, MAX_COUNT, Characters, characters
from endpoint.values import shown


@dataclass(frozen=True)
class Group:
    alternatives: "list[list[Expression]]"


@dataclass(frozen=True)
class Repeat:
    body: "Expression"
    low: int
    high: int | None


@dataclass(frozen=True)
class Lookahead:
    body: Group
    wanted: bool


Expression = Characters | Group | Repeat | Lookahead | Literal["start", "end", "boundary", "no boundary"]

_MAX_NESTING = 50
WORD = characters([(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)])
_CLASSES = {"d": [(0x30, 0x39)], "w": list(WORD)}
_SHARED_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_JAVASCRIPT_SPACES = _SHARED_SPACES + "\ufeff"
_EITHER_SPACES = _JAVASCRIPT_SPACES + "\x1c\x1d\x1e\x1f\x85"
_ESCAPES = {"n": 10, "r": 13, "t": 9, "f": 12, "v": 11, "a": 7, "b": 8}
_REPEAT = re.compile(r"[*+?]|\{(?=,?[0-9])([0-9]*)(,?)([0-9]*)\}")
_OPENING = re.compile(r"\((?:\?(?:(?P<look>[=!])|P?<\w+>|(?P<on>[isu]*)(?:-(?P<off>[is]+))?:)|(?!\?))")
_FLAGS = re.compile(r"\(\?([isu]+)\)")
_ANCHOR = re.compile(r"[$^]|\\[AZz]")
_BOUNDARY = re.compile(r"\\[bB]")
_CODE_POINT = re.compile(r"\\(?:x(\w{2})|u(\w{4})|U(\w{8})|[xu]\{(\w{1,8})\}|(0)(?![0-9]))", re.ASCII)
_LOW_SURROGATE = re.compile(r"\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_CONTROL = re.compile(r"\\c([a-zA-Z])")
_PROPERTY = re.compile(r"\\([pP])(?:\{([\w= -]{1,60})\}|([A-Z]))")
_SET_SYNTAX = re.compile(r"\[:\^?[a-z]+:\]|(?:&&|--)\[")


def parse_regex(source: str, budget: Budget, in_schema: bool = False) -> Group:
    """Where the two dialects differ, a schema's patterns follow JavaScript and other regexes Python."""
    return _RegexParser(source, budget, in_schema).parse()


def has_assertion(expression: Expression) -> bool:
    if isinstance(expression, Group):
        return any(has_assertion(part) for parts in expression.alternatives for part in parts)
    return (
        has_assertion(expression.body)
        if isinstance(expression, Repeat)
        else not isinstance(expression, tuple)
    )


class _RegexParser:
    def __init__(self, source: str, budget: Budget, in_schema: bool) -> None:
        self._source = source
        self._budget = budget
        self._in_schema = in_schema
        self._at = 0

    def parse(self) -> Group:
        flags = self._take(_FLAGS)
        group = self._group(set(flags[1] if flags else ""), 0)
        if self._at < len(self._source):
            self._fail("this ) closes nothing; write \\) to match it")
        return group

    def _group(self, flags: set[str], depth: int) -> Group:
        if depth > _MAX_NESTING:
            self._fail(f"groups nest more than {_MAX_NESTING} deep; flatten them")
        alternatives: list[list[Expression]] = [[]]
        while self._next() not in ("", ")"):
            self._budget.check()
            if self._next() == "|":
                self._at += 1
                alternatives.append([])
            else:
                alternatives[-1].append(self._repeated(self._atom(flags, depth)))
        return Group(alternatives)

    def _repeated(self, body: Expression) -> Expression:
        place, found = self._at, self._take(_REPEAT)
        if not found:
            return body
        if found[1] is None:
            low, high = int(found[0] == "+"), 1 if found[0] == "?" else None
        elif any(len(digits) > 10 or int(digits or 0) > MAX_COUNT for digits in (found[1], found[3])):
            self._fail(f"a count cannot be above {MAX_COUNT}; use * or +", place)
        else:
            low = int(found[1] or 0)
            high = int(found[3]) if found[3] else None if found[2] else low
        if high is not None and high < low:
            self._fail("this count runs backwards; put the smaller number first", place)
        if self._next() == "+":
            self._fail("possessive repeats are not supported; remove the +")
        if self._next() == "?":  # Laziness changes which match is found, not whether there is one.
            self._at += 1
        if (high is None or high > 1) and has_assertion(body):
            self._fail("an anchor, \\b or a lookahead inside a repeat is not supported; move it out", place)
        return Repeat(body, low, high)

    def _atom(self, flags: set[str], depth: int) -> Expression:
        place, letter = self._at, self._next()
        if letter == "(":
            opening = self._take(_OPENING) or self._refuse_group()
            group = self._group((flags | set(opening["on"] or "")) - set(opening["off"] or ""), depth + 1)
            if not self._next():
                self._fail("this ( is never closed; add a )", place)
            self._at += 1
            return Lookahead(group, opening["look"] == "=") if opening["look"] else group
        if anchor := self._take(_ANCHOR):
            return "start" if anchor[0] in ("^", "\\A") else "end"
        if boundary := self._take(_BOUNDARY):
            return "boundary" if boundary[0] == "\\b" else "no boundary"
        if self._take(_REPEAT):
            self._fail(f"{letter} has nothing before it to repeat; write \\{letter} to match it", place)
        if letter == ".":
            self._at += 1
            breaks = "\n\r\u2028\u2029" if self._in_schema else "\n"
            return ANY_CHARACTER if "s" in flags else characters(((ord(c), ord(c)) for c in breaks), True)
        if letter == "[":
            return self._class(flags)
        found = self._member()
        if isinstance(found, tuple):
            return found
        return characters(_with_cases([(found, found)]) if "i" in flags else [(found, found)])

    def _refuse_group(self) -> NoReturn:
        if self._source.startswith(("(?<=", "(?<!"), self._at):
            self._fail("lookbehind is not supported; match that text instead")
        if self._source.startswith("(?P=", self._at):
            self._fail("backreferences are not supported; use a GBNF grammar or list the cases")
        known = "(?:...), (?=...), (?!...), a named group, or the flags (?i) and (?s) at the start"
        self._fail(f"{self._source[self._at : self._at + 4]} is not supported; use {known}")

    def _class(self, flags: set[str]) -> Characters:
        opening = self._at
        negated = self._source.startswith("[^", opening)
        self._at = first = opening + 1 + negated
        ranges: list[tuple[int, int]] = []
        classes: set[Characters] = set()
        while self._next() != "]" or (self._at == first and not self._in_schema):
            place = self._at
            if not self._next():
                self._fail("this [ is never closed; add a ]", opening)
            if self._take(_SET_SYNTAX):
                self._fail("POSIX classes and set operations are not supported; list the characters", place)
            members = [self._member(negated)]
            if self._next() == "-" and self._source[self._at + 1 : self._at + 2] not in "]":
                self._at += 1
                low, high = members[0], self._member(negated)
                if isinstance(low, int) and isinstance(high, int):
                    if high < low:
                        self._fail("this range runs backwards; swap its ends, or write \\-", place)
                    ranges.append((low, high))
                    continue
                members += [ord("-"), high]
            ranges += [(member, member) for member in members if isinstance(member, int)]
            classes.update(member for member in members if isinstance(member, tuple))
        self._at += 1
        ranges = _with_cases(ranges) if "i" in flags else ranges
        return characters([*ranges, *(span for members in classes for span in members)], negated)

    def _member(self, in_negated_class: bool = False) -> int | Characters:
        """One character, or the set that an escape such as \\d stands for."""
        place = self._at
        self._budget.check()
        if self._next() != "\\":
            self._at += 1
            return ord(self._source[place])
        if found := self._take(_PROPERTY):
            try:
                return characters(_with_property(found[2] or found[3]), found[1] == "P")
            except regex.error:
                self._fail(f"{found[0]} is not a Unicode property; check its spelling", place)
        if found := self._take(_CODE_POINT):
            digits = next(filter(None, found.groups()))
            if not re.fullmatch("[0-9a-fA-F]+", digits) or (point := int(digits, 16)) > LAST_CHARACTER:
                self._fail(f"{found[0]} is not a character; use hexadecimal digits up to 10FFFF", place)
            if 0xD800 <= point < 0xDC00 and (second := self._take(_LOW_SURROGATE)):
                return 0x10000 + ((point - 0xD800) << 10) + int(second[1], 16) - 0xDC00
            return point
        if self._in_schema and (found := self._take(_CONTROL)):
            return ord(found[1]) % 32
        letter = self._source[place + 1 : place + 2]
        self._at += 2
        if letter in ("s", "S"):
            return characters(self._spaces(excluded=(letter == "S") != in_negated_class), letter == "S")
        if letter.isascii() and letter.lower() in _CLASSES:
            return characters(_CLASSES[letter.lower()], letter.isupper())
        if letter.isdigit() or letter == "k":
            self._fail("backreferences and octal escapes are not supported; spell the text out", place)
        if not letter or (letter.isascii() and letter.isalpha() and letter not in _ESCAPES):
            self._fail(f"\\{letter} is not a supported escape; write \\\\ to match a backslash", place)
        return _ESCAPES.get(letter, ord(letter))

    def _spaces(self, excluded: bool) -> list[tuple[int, int]]:
        """A `regex` grammar may be checked in either dialect, so it writes only what both accept."""
        spaces = _EITHER_SPACES if excluded else _SHARED_SPACES
        return [(ord(space), ord(space)) for space in (_JAVASCRIPT_SPACES if self._in_schema else spaces)]

    def _next(self) -> str:
        return self._source[self._at : self._at + 1]

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self._source, self._at)
        if found:
            self._at = found.end()
        return found

    def _fail(self, reason: str, place: int | None = None) -> NoReturn:
        where = f"{'pattern' if self._in_schema else 'regex'} {shown(self._source)}"
        column = (self._at if place is None else place) + 1
        raise RequestError("grammar", f"{where}, character {column}: {reason}")


@cache
def _all_characters() -> str:
    return np.arange(LAST_CHARACTER + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@lru_cache(maxsize=64)
def _with_property(name: str) -> Characters:
    return tuple((run.start(), run.end() - 1) for run in regex.finditer(rf"\p{{{name}}}+", _all_characters()))


@cache
def _case_pairs() -> list[tuple[int, int]]:
    """The letters that change case one to one."""
    letters = map(chr, range(0x20000))
    return [
        (ord(c), ord(c.swapcase())) for c in letters if c.swapcase() != c and c.swapcase()[0].swapcase() == c
    ]


def _with_cases(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    spans = characters(ranges)
    return ranges + [
        (other, other) for low, high in spans for one, other in _case_pairs() if low <= one <= high
    ]
