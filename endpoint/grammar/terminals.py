"""Regular languages as Lark terminals, which llguidance can also intersect and complement."""

import json
import re
from typing import NamedTuple

from endpoint.errors import RequestError
from endpoint.grammar.lark import character_class, literal, quantifier
from endpoint.grammar.limits import Budget, byte_tokenizer
from endpoint.grammar.program import Program
from endpoint.grammar.regex import (
    WORD,
    Expression,
    Group,
    Lookahead,
    Repeat,
    has_assertion,
    parse_regex,
)
from endpoint.grammar.rules import ANY_CHARACTER, Characters, Item, characters
from endpoint.values import shown

_ESCAPED_IN_JSON: Characters = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))
_MAX_ASSERTIONS = 100


class _Texts(NamedTuple):
    lark: str
    has_empty: bool


# What the rest of the text must be: at the very start, after a word character, and after any other.
# None is the empty language.
_Rest = tuple[_Texts | None, ...]
_EMPTY_TEXT = _Texts('""', True)


class Terminals:
    """A growing set of definitions.

    With `in_json`, each character has the one spelling that `json.dumps` gives it. Only then do the
    complement and the intersection of spellings agree with those of the strings they stand for.
    """

    def __init__(self, budget: Budget, in_json: bool = False, prefix: str = "T") -> None:
        self._prefix = prefix
        self._name = re.compile(rf"\b{prefix}([0-9]{{1,9}})\b")
        self._budget = budget
        self.in_json = in_json
        self._names: dict[str, str] = {}
        self._bodies: list[str] = []
        self._sets: dict[Characters, str] = {}
        self._regexes: dict[tuple[str, bool], str | None] = {}
        self._inhabited: dict[str, bool] = {}
        self._assertions = 0
        self.character = self._set(ANY_CHARACTER)
        self.anything = self.define(f"{self.character}*")

    def define(self, body: str) -> str:
        if body not in self._names:
            self._names[body] = f"{self._prefix}{len(self._bodies)}"
            self._bodies.append(body)
        return self._names[body]

    def definitions(self, used_by: str) -> list[str]:
        """The Lark lines for the terminals that `used_by` needs."""
        needed: dict[int, str] = {}
        pending = [used_by]
        while pending:
            for number in map(int, self._name.findall(pending.pop())):
                if number < len(self._bodies) and number not in needed:
                    needed[number] = self._bodies[number]
                    pending.append(needed[number])
        return [f"{self._prefix}{number}: {body}" for number, body in needed.items()]

    def grammar(self, name: str) -> str:
        return "\n".join([f"start: {name}", *self.definitions(name)])

    def compiled(self, name: str) -> Program:
        """Its tokens are bytes."""
        return Program(self.grammar(name), byte_tokenizer(), self._budget)

    def is_inhabited(self, name: str) -> bool:
        if name not in self._inhabited:
            # The second alternative keeps llguidance from calling an empty language an error.
            program = self.compiled(self.define(f'"a" {name} | "b"'))
            self._inhabited[name] = bool(program.start().compute_logit_bias()[ord("a")])
        return self._inhabited[name]

    def regex(self, source: str, search: bool, parsed: Group | None = None) -> str | None:
        """The texts that match as a whole or, with `search`, anywhere. None if there are plainly none."""
        if (source, search) not in self._regexes:
            expression = parsed or parse_regex(source, self._budget, in_schema=search)
            around = _Texts(self.anything, True) if search else _EMPTY_TEXT
            self._assertions = 0
            rest = self._before(expression, (around,) * 3)
            first = self._followed(around, rest)[0]
            self._regexes[source, search] = first and self.define(first.lark)
        return self._regexes[source, search]

    def _before(self, expression: Expression, rest: _Rest) -> _Rest:
        """`expression` followed by `rest`. Working backwards turns an assertion into an intersection."""
        self._budget.check()
        if not has_assertion(expression):
            return self._followed(self._plain(expression), rest)
        if isinstance(expression, Group):
            results = [self._sequence(parts, rest) for parts in expression.alternatives]
            return tuple(self._either(list(options)) for options in zip(*results, strict=True))
        if isinstance(expression, Repeat):
            options: list[list[Expression]] = [[expression.body]] if expression.high else []
            return self._before(Group(options if expression.low else [*options, []]), rest)
        if expression == "start":
            return rest[0], None, None
        if expression == "end":
            return tuple(_EMPTY_TEXT if one and one.has_empty else None for one in rest)
        self._assertions += 1
        if self._assertions > _MAX_ASSERTIONS:
            reason = f"a regex has over {_MAX_ASSERTIONS} lookaheads and word boundaries; use fewer"
            raise RequestError("grammar", reason)
        anything = _Texts(self.anything, True)
        if isinstance(expression, Lookahead):
            seen = self._before(expression.body, (anything,) * 3)
            return tuple(self._both(*pair, expression.wanted) for pair in zip(rest, seen, strict=True))
        word_next, wanted = self._join(self._plain(WORD), anything), expression == "boundary"
        return tuple(
            self._both(one, word_next, wanted != after_word)
            for one, after_word in zip(rest, (False, True, False), strict=True)
        )

    def _followed(self, plain: _Texts | None, rest: _Rest) -> _Rest:
        """`plain` followed by the part of `rest` that its last character calls for."""
        if plain is None or len(set(rest)) == 1:
            return (self._join(plain, rest[0]),) * 3
        _, after_word, after_other = rest
        if after_word == after_other:
            joined = self._join(plain, after_word)
            if not plain.has_empty:
                return (joined,) * 3
            return self._either([rest[0], self._join(self._filled(plain), after_word)]), joined, joined
        filled = self._filled(plain)
        word_last = self._join(_Texts(self.anything, True), self._plain(WORD))
        endings = [
            self._join(self._both(filled, word_last, True), after_word),
            self._join(self._both(filled, word_last, False), after_other),
        ]
        return tuple(self._either([one if plain.has_empty else None, *endings]) for one in rest)

    def _sequence(self, parts: list[Expression], rest: _Rest) -> _Rest:
        run: list[Expression] = []
        for part in reversed(parts):
            if has_assertion(part):
                rest, run = self._before(part, self._before(Group([run[::-1]]), rest)), []
            else:
                run.append(part)
        return self._before(Group([run[::-1]]), rest)

    def _plain(self, expression: Expression) -> _Texts | None:
        self._budget.check()
        if isinstance(expression, Group):
            return self._either([self._join(*map(self._plain, parts)) for parts in expression.alternatives])
        if isinstance(expression, Repeat):
            body = self._plain(expression.body)
            if body is None or body == _EMPTY_TEXT or expression.high == 0:
                return _EMPTY_TEXT if body or not expression.low else None
            counts = quantifier(Item("", expression.low, expression.high))
            return _Texts(self.define(body.lark + counts), body.has_empty or not expression.low)
        assert isinstance(expression, tuple)
        return _Texts(self._set(expression), False) if expression else None

    def _set(self, ranges: Characters) -> str:
        if ranges not in self._sets:
            plain, escapes = ranges, []
            if self.in_json:
                plain = characters([*characters(ranges, negated=True), *_ESCAPED_IN_JSON], negated=True)
                points = (p for low, high in ranges if low <= 0x5C for p in range(low, min(high, 0x5C) + 1))
                escapes = [json.dumps(chr(p))[1:-1] for p in points if p < 0x20 or chr(p) in '"\\']
            options = [*map(re.escape, escapes), *([character_class(plain)] if plain else [])]
            single = len(ranges) == 1 and ranges[0][0] == ranges[0][1] and not escapes
            self._sets[ranges] = (
                literal(chr(ranges[0][0])) if single else self.define(f"/{'|'.join(options)}/")
            )
        return self._sets[ranges]

    def _join(self, *parts: _Texts | None) -> _Texts | None:
        kept = [part for part in parts if part and part != _EMPTY_TEXT]
        if None in parts:
            return None
        if len(kept) < 2:
            return kept[0] if kept else _EMPTY_TEXT
        return _Texts(self.define(" ".join(p.lark for p in kept)), all(p.has_empty for p in kept))

    def _either(self, options: list[_Texts | None]) -> _Texts | None:
        kept = list(dict.fromkeys(filter(None, options)))
        if len(kept) < 2:
            return kept[0] if kept else None
        return _Texts(self.define(" | ".join(o.lark for o in kept)), any(o.has_empty for o in kept))

    def _both(self, one: _Texts | None, other: _Texts | None, wanted: bool) -> _Texts | None:
        if one is None or other is None:
            return None if wanted else one
        body = f"{one.lark} & {'' if wanted else '~'}{other.lark}"
        return _Texts(self.define(body), one.has_empty and other.has_empty == wanted)

    def _filled(self, language: _Texts) -> _Texts | None:
        """The language without the empty text."""
        if language == _EMPTY_TEXT:
            return None
        something = _Texts(self.define(f"{self.character}+"), False)
        return something if language.lark == self.anything else self._both(language, something, True)


def regex_to_lark(source: str, budget: Budget) -> str:
    terminals = Terminals(budget)
    name = terminals.regex(source, search=False)
    if name is None or not terminals.is_inhabited(name):
        raise RequestError("grammar", f"regex {shown(source)} matches no text; check its anchors and classes")
    return terminals.grammar(name)
