"""The rules and terminals of one schema's grammar, and those of its values that hold no others."""

import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from endpoint.grammar.json_schema import formats
from endpoint.grammar.json_schema.numbers import number_lark
from endpoint.grammar.json_schema.shapes import Except, Pattern, Quote, Shape, Size, Term
from endpoint.grammar.json_schema.solving import Solver
from endpoint.grammar.json_schema.source import TRIMMED
from endpoint.grammar.json_schema.unordered import Unordered
from endpoint.grammar.json_schema.validation import Validator
from endpoint.grammar.lark import literal, quantifier
from endpoint.grammar.limits import Budget
from endpoint.grammar.rules import Item, Rule
from endpoint.grammar.terminals import Terminals
from endpoint.grammar.token_table import Mark

# Any spelling of one character; half of a surrogate pair is not one.
_SPELLED_CHARACTER = (
    r'/[^"\\\x00-\x1F]|\\(["\\\/bfnrt]|u([0-9a-cefA-CEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}'
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))/"
)
_QUOTE = literal('"')


class Productions:
    """One schema's grammar so far. Writers of several syntaxes may add to it."""

    def __init__(self, validator: Validator, budget: Budget, whitespace: int, has_sets: bool) -> None:
        self.validator = validator
        self.budget = budget
        self.solver = Solver(validator, budget)
        self.whitespace = whitespace
        # Whether the schema has uniqueItems anywhere. Arrays that allow repeats then have to say so.
        self.has_sets = has_sets
        self.rules: list[Rule] = []
        self.terminals: list[Terminals] = []
        self.unwritten: list[tuple[Writer, Term, int]] = []
        # The rules that are written out as lists in any order, once it is known which elements are possible.
        self.unordered: dict[int, Unordered] = {}
        self.key_orders: list[list[str]] = []
        # Whether some key or constant may be written with its characters outside ASCII as escapes.
        self.has_escapes = False
        # Writes every string in place of `Writer.string`, for a language that no schema can state.
        self.write_string: Callable[[Writer], Rule] | None = None
        self.warnings: list[str] = []


class Writer:
    """Each JSON token is a lexeme, which is safe with a greedy lexer because punctuation follows each.

    A string symbol in these rules is a Lark atom. Whitespace belongs to the punctuation beside it.
    A subclass may write another syntax.
    """

    def __init__(self, productions: Productions, terminals: Terminals | None = None) -> None:
        self.productions = productions
        self.validator = productions.validator
        self.budget = productions.budget
        self.solver = productions.solver
        self.terminals = terminals or Terminals(self.budget, in_json=True)
        productions.terminals.append(self.terminals)
        self._rules: dict[Term, Item] = {}
        self._marks: dict[Mark, Item] = {}
        self._space = rf"[ \t\n\r]{{0,{productions.whitespace}}}" if productions.whitespace else ""
        self.comma = self._punctuation(f"{self._space},{self._space}")
        self.colon = self._punctuation(f"{self._space}:{self._space}")

    def rule(self, alternatives: Rule) -> Item:
        self.budget.check()
        self.productions.rules.append(alternatives)
        return Item(len(self.productions.rules) - 1)

    def root(self, term: Term) -> Item:
        """The rule for the whole text."""
        return self.value(term)

    def value(self, term: Term) -> Item:
        """The rule for a term, to be written later so that recursion in the schema causes none here."""
        if term not in self._rules:
            self.productions.unwritten.append((self, term, len(self.productions.rules)))
            self._rules[term] = self.rule([])
        return self._rules[term]

    def marked(self, mark: Mark | None) -> list[Item]:
        """A place where the mark may stand. It is a rule, since llguidance spends symbols on each mention."""
        if mark is None:
            return []
        if mark not in self._marks:
            self._marks[mark] = self.rule([[Item(mark.value)], []])
        return [self._marks[mark]]

    def member(self, key: str, term: Term) -> list[Item]:
        """`key` is a terminal for what stands between the quotes."""
        return [self.quoted(key), self.colon, self.value(term)]

    def marked_member(self, key: str, term: Term, mark: Mark) -> list[Item]:
        first, *rest = self.member(key, term)
        return [first, *self.marked(mark), *rest]

    def any_order(self, elements: Unordered, fixed_order: Rule) -> Rule:
        """`fixed_order` is the same list in one order. It shows whether any list is possible at all."""
        if not elements.fits:
            return fixed_order
        item = self.rule(fixed_order)
        self.productions.unordered[len(self.productions.rules) - 1] = elements
        return [[item]]

    def enclosed(self, brackets: str, contents: Rule, may_be_empty: bool, mark: Mark | None = None) -> Rule:
        """An object or an array around any of `contents`, none of which is empty."""
        opening, closing, bare = self._brackets(brackets)
        empty = [[opening, bare]] if may_be_empty else []
        return [[opening, *self.marked(mark), self.rule(contents), closing], *empty]

    def listed(self, element: Item, least: int, most: int | None) -> list[Item]:
        """Between `least` and `most` elements, each after a comma."""
        return [Item(self.rule([[self.comma, element]]).symbol, max(least, 0), most)]

    def constants(self, keys: tuple[Hashable, ...]) -> Rule:
        values = [self.solver.values[key] for key in keys]
        if isinstance(values[0], dict | list):
            return [self.constant(value) for value in values]
        return [[Item(self.terminals.define(" | ".join(map(self._spellings, values))))]]

    def constant(self, value: Any) -> list[Item]:
        self.budget.check()
        if not isinstance(value, dict | list):
            return [Item(self.terminals.define(self._spellings(value)))]
        if isinstance(value, list):
            repeatable = self.marked(Mark.AGAIN if self.productions.has_sets else None)
            elements = [self.rule([self.constant(item) + repeatable]) for item in value]
        else:
            elements = [self.rule([self.constant_member(*member)]) for member in value.items()]
        contents = [[item for element in elements for item in (self.comma, element)][1:]] if value else []
        if isinstance(value, dict) and len(value) > 1:
            contents = self.any_order(Unordered(self.comma, elements, []), contents)
        return [self.rule(self.enclosed("[]" if isinstance(value, list) else "{}", contents, not value))]

    def constant_member(self, name: str, value: Any) -> list[Item]:
        return [*self.constant(name), self.colon, *self.constant(value)]

    def number(self, shape: Shape) -> Rule:
        atom = number_lark(shape, self.terminals)
        return [[Item(atom)]] if atom else []

    def string(self, shape: Shape) -> Rule:
        if any(shape.all(Pattern)) or any(shape.all(Except)) or any(shape.all(Quote)):
            content = self.content(shape)
        else:
            content = self._run(self.terminals.define(_SPELLED_CHARACTER), shape.size())
        return [[self.quoted(content)]] if content else []

    def quoted(self, content: str) -> Item:
        return Item(self.terminals.define(f"{_QUOTE} {content} {_QUOTE}"))

    def quoted_rule(self, content: Item) -> list[Item]:
        """A string whose content is a rule, with one lexeme for each character."""
        quote = Item(self.terminals.define(_QUOTE))
        return [quote, content, quote]

    def content(self, shape: Shape) -> str | None:
        """What may stand between the quotes, each character in one spelling. None if nothing may."""
        if shape.values is not None:
            return self.texts([self.solver.values[key] for key in shape.values])
        is_quote, source = any(shape.all(Quote)), self.validator.source
        if is_quote and source is None:
            return self.terminals.anything
        wanted: list[str] = []
        unwanted = [self.texts([*fact.values]) for fact in shape.all(Except)]
        for fact in shape.all(Pattern):
            if name := self.terminals.regex(fact.source, search=True, parsed=formats.parsed(fact.source)):
                (wanted if fact.wanted else unwanted).append(name)
            elif fact.wanted:
                return None
        size = shape.size()
        # Asking whether any string is left means compiling, which a lone format or quote can do without.
        is_plain = not unwanted and (
            not wanted if is_quote else len(wanted) == 1 and size == Size() and _has_format(shape)
        )
        if is_quote and source is not None:
            if not source.has_quote(size.least, size.most):
                return None
            wanted.append(self.terminals.define(source.terminal(self.terminals.in_json)))
            wanted += filter(None, [self.terminals.regex(TRIMMED, search=False)])
        if not wanted or size != Size():
            wanted.append(self._run(self.terminals.character, size))
        name = self.terminals.define(" & ".join([*wanted, *(f"~{name}" for name in unwanted)]))
        return name if is_plain or self.terminals.is_inhabited(name) else None

    def texts(self, texts: Sequence[str]) -> str:
        return self.terminals.define(
            " | ".join(literal(json.dumps(t, ensure_ascii=False)[1:-1]) for t in texts)
        )

    def names(self, texts: Sequence[str]) -> str:
        """Like `texts`, in every spelling that a model may have learned."""
        plain = self.texts(texts)
        escaped = [literal(spelling[1:-1]) for text in texts for spelling in self._escaped(text)]
        return self.terminals.define(" | ".join([plain, *escaped])) if escaped else plain

    def _spellings(self, value: object) -> str:
        texts = [json.dumps(value, ensure_ascii=False), *self._escaped(value)]
        if isinstance(value, float) and value.is_integer():
            texts.append(str(int(value)))
        return " | ".join(map(literal, texts))

    def _escaped(self, value: object) -> list[str]:
        """A model that was trained on what `json.dumps` writes by default knows only that spelling."""
        if not isinstance(value, str) or value.isascii() or not self.terminals.in_json:
            return []
        self.productions.has_escapes = True
        return [json.dumps(value)]

    def _run(self, character: str, size: Size) -> str:
        counts = quantifier(Item("", size.least, size.most))
        return self.terminals.define('""' if size.most == 0 else character + counts)

    def _brackets(self, pair: str) -> tuple[Item, Item, Item]:
        """The third closes an empty value, whose one run of whitespace the opening has taken."""
        opening = self._punctuation(rf"\{pair[0]}{self._space}")
        return opening, self._punctuation(rf"{self._space}\{pair[1]}"), Item(literal(pair[1]))

    def _punctuation(self, regex: str) -> Item:
        return Item(self.terminals.define(f"/{regex}/"))


def _has_format(shape: Shape) -> bool:
    return any(formats.parsed(fact.source) for fact in shape.all(Pattern))
