"""Reading the Lark that OpenAI's custom tools take. It describes a language of characters, with no lexer."""

import re
from typing import NoReturn

from endpoint.errors import RequestError
from endpoint.grammar.limits import Budget
from endpoint.grammar.regex import Expression, Group, Repeat, parse_regex
from endpoint.grammar.rules import MAX_COUNT, Item, Rule, characters, prune, repeated
from endpoint.settings import Settings
from endpoint.values import shown

_MAX_NESTING = 50
_COMMENT = r"(?://|#)[^\n]*"
_SPACE = re.compile(rf"(?:[ \t\r]+|{_COMMENT})*+")
_BLANK = re.compile(rf"(?:\s+|{_COMMENT})*+")
_HEAD = re.compile(r"[?!]{0,2}(\w+)(?:\.-?\d+)?[ \t]*:")
_BAR = re.compile(rf"{_BLANK.pattern}\|")
_NAME = re.compile(r"\w+")
_ALIAS = re.compile(r"->[ \t]*(\w+)")
_TEXT = re.compile(r'"((?:[^"\\\n]|\\.)*+)"(i?)')
_REGEX = re.compile(r"/((?:[^/\\\n]|\\.)++)/([a-z]*)")
_ESCAPE = re.compile(
    r'\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U(00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|([nrtf"\\]))'
)
_COUNT = r"[ \t]*(\d{0,9})[ \t]*"
_REPEAT = re.compile(rf"[?*+]|~(?= *\d){_COUNT}(?:(\.\.){_COUNT})?|\{{(?=[ ,]*\d){_COUNT}(?:(,){_COUNT})?\}}")
_IMPORT = re.compile(r"%import[ \t]+common[ \t]*(?:\.(\w+)|\(([\w\s,]+)\))")
_FLOAT = r"(?:\d+[eE][+-]?\d+|(?:\d+\.\d*|\.\d+)(?:[eE][+-]?\d+)?)"
# The terminals of Lark's common.lark.
_COMMON = {
    "DIGIT": r"\d",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "DECIMAL": r"\d+\.\d*|\.\d+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": rf"{_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[+-]?(?:{_FLOAT}|\d+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": r"[a-zA-Z_]\w*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": "--.*",
}


def parse_lark(text: str, settings: Settings, budget: Budget) -> tuple[list[Rule], int]:
    """The pruned rules, and the number of the start. Each symbol is a rule or a set of characters."""
    return _LarkParser(text, settings, budget).parse()


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def _unescaped(found: re.Match[str]) -> str:
    digits = found[1] or found[2] or found[3]
    return (
        chr(int(digits, 16)) if digits else dict(zip("nrtf", "\n\r\t\f", strict=True)).get(found[4], found[4])
    )


class _LarkParser:
    def __init__(self, text: str, settings: Settings, budget: Budget) -> None:
        self._text = text
        self._settings = settings
        self._budget = budget
        self._at = 0
        # Rule 0 is what %ignore names.
        self._rules: list[Rule] = [[]]
        self._numbers: dict[str, int] = {}
        self._undefined: dict[str, int] = {}

    def parse(self) -> tuple[list[Rule], int]:
        while self._take(_BLANK) and self._at < len(self._text):
            if found := self._take(_IMPORT):
                self._import(found)
            elif self._take("%ignore"):
                self._rules[0] += self._alternatives(in_rule=False, depth=0)
            elif found := self._take(_HEAD):
                self._define(found[1], self._alternatives(not _is_terminal(found[1]), depth=0))
            else:
                self._fail('expected a rule such as start: "yes" | "no", %ignore or %import common')
        for name, place in self._undefined.items():
            self._at = place
            self._fail(f"{shown(name)} is not defined; define it, or import it from common")
        if "start" not in self._numbers:
            self._fail("there is no rule named start; give the first rule that name")
        rules = prune(self._rules)
        if not rules[self._numbers["start"]]:
            self._fail("start matches no text, because none of its alternatives can finish")
        return rules, self._numbers["start"]

    def _import(self, found: re.Match[str]) -> None:
        alias = self._take(_ALIAS) if found[1] else None
        for name in _NAME.findall(found[1] or found[2]):
            if name not in _COMMON:
                self._fail(f"common has no {shown(name)}; it has {', '.join(_COMMON)}")
            self._define(alias[1] if alias else name, [[self._regex(_COMMON[name])]])

    def _define(self, name: str, rule: Rule) -> None:
        number = self._number(name)
        if self._undefined.pop(name, None) is None:
            self._fail(f"{shown(name)} is defined twice; keep one")
        self._rules[number] = rule

    def _number(self, name: str) -> int:
        if name not in self._numbers:
            if len(self._numbers) == (limit := self._settings.max_grammar_rules):
                self._fail(f"there are over max_grammar_rules ({limit}) rules; use fewer")
            self._numbers[name] = len(self._rules)
            self._undefined[name] = self._at
            self._rules.append([])
        return self._numbers[name]

    def _alternatives(self, in_rule: bool, depth: int) -> Rule:
        if depth > _MAX_NESTING:
            self._fail(f"groups nest more than {_MAX_NESTING} deep; flatten them")
        rule: Rule = [[]]
        while True:
            if item := self._atom(in_rule, depth):
                rule[-1].append(self._repeated(item))
            elif self._take(_BAR):
                rule.append([])
            elif not self._take(_ALIAS):
                return rule

    def _atom(self, in_rule: bool, depth: int) -> Item | None:
        if opening := self._take("[(\\[]"):
            group = self._added(self._alternatives(in_rule, depth + 1))
            closing = ")" if opening[0] == "(" else "]"
            if not self._take(rf"\s*\{closing}"):
                self._fail(f"expected {closing}")
            return group if closing == ")" else Item(group.symbol, 0, 1)
        if found := self._take(_NAME):
            item = Item(self._number(found[0]))
            if not _is_terminal(found[0]):
                return item
        elif found := self._take(_TEXT):
            item = self._literal(found)
        elif found := self._take(_REGEX):
            item = self._regex(found[1], found[2])
        else:
            return None
        return self._added([[Item(0, 0, None), item]]) if in_rule else item

    def _literal(self, found: re.Match[str]) -> Item:
        text = _ESCAPE.sub(_unescaped, found[1])
        if not self._take(r"\.\."):
            return self._regex(re.escape(text), found[2])
        last = _ESCAPE.sub(_unescaped, end[1]) if (end := self._take(_TEXT)) else ""
        if len(text) != 1 or len(last) != 1 or last < text:
            self._fail('a range goes from one character to a later one, as in "a".."z"')
        return Item(characters([(ord(text), ord(last))]))

    def _repeated(self, item: Item) -> Item:
        found = self._take(_REPEAT)
        if found is None:
            return item
        if found[0] in "?*+":
            return repeated(self._rules, item, int(found[0] == "+"), 1 if found[0] == "?" else None)
        first, dots, last = found.group(1, 2, 3) if found[0][0] == "~" else found.group(4, 5, 6)
        low = int(first or 0)
        high = int(last) if last else None if dots else low
        if low > (MAX_COUNT if high is None else high):
            self._fail("a count's second number cannot be below its first")
        return repeated(self._rules, item, low, high)

    def _regex(self, source: str, flags: str = "") -> Item:
        return self._item(parse_regex(f"(?{flags}){source}" if flags else source, self._budget))

    def _item(self, expression: Expression) -> Item:
        if isinstance(expression, Group):
            return self._added([list(map(self._item, parts)) for parts in expression.alternatives])
        if isinstance(expression, Repeat):
            return repeated(self._rules, self._item(expression.body), expression.low, expression.high)
        if not isinstance(expression, tuple):
            self._fail("a terminal cannot hold an anchor or a lookahead; remove it")
        return Item(expression)

    def _added(self, rule: Rule) -> Item:
        self._rules.append(rule)
        return Item(len(self._rules) - 1)

    def _take(self, pattern: re.Pattern[str] | str) -> re.Match[str] | None:
        self._budget.check()
        space = _SPACE.match(self._text, self._at)
        assert space is not None
        if found := re.compile(pattern).match(self._text, space.end()):
            self._at = found.end()
        return found

    def _fail(self, reason: str) -> NoReturn:
        line = self._text.count("\n", 0, self._at) + 1
        raise RequestError("grammar", f"line {line}: {reason}")
