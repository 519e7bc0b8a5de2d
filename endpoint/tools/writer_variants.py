"""Grammars for arguments that are not JSON.

These give the JSON Schema compiler another syntax, so every keyword holds just as it does in JSON.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from endpoint.errors import RequestError
from endpoint.grammar.json_schema.compile import WriterFactory, shape_rule
from endpoint.grammar.json_schema.shapes import Shape, Term
from endpoint.grammar.json_schema.writing import Productions, Writer
from endpoint.grammar.lark import literal
from endpoint.grammar.rules import Item, Rule
from endpoint.grammar.terminals import Terminals
from endpoint.grammar.token_table import Mark
from endpoint.tools.notations import Bracketed, Notation, Tagged
from endpoint.values import shown

AnyNotation = TypeVar("AnyNotation", bound=Notation)

_ANY = "/(?s:.*)/"
_GAP = r"/[ \n]{1,2}/"
# The names that a model may make up, where a schema allows others than its own.
_BARE_KEY = r"""/[^ \t\r\n<>"'=:,(){}\[\]]+/"""
_TAGGED_KEY = r"/[^<>\n]+/"
_SINGLE_QUOTED = r"""/'([^'\\]|\\['"\\nrt])*'/"""


def writer_for(notation: Notation | None, tokens: Mapping[str, int]) -> WriterFactory:
    """`tokens` has the markers that are special tokens."""
    if notation is None:
        return Writer
    if isinstance(notation, Tagged):
        return partial(TaggedWriter, notation, tokens)
    return partial(_QuoteMarkWriter if notation.quote else _PythonCall, notation, tokens)


def _python_constants(writer: Writer, keys: tuple[Hashable, ...]) -> Rule:
    values = [writer.solver.values[key] for key in keys]
    names = [repr(value) for value in values if value is None or isinstance(value, bool)]
    return [[Item(writer.terminals.define(literal(name)))] for name in names]


class BareKeys(Writer, Generic[AnyNotation]):
    """Keys, and the strings that this writer writes itself, have no escapes."""

    def __init__(self, notation: AnyNotation, tokens: Mapping[str, int], productions: Productions) -> None:
        super().__init__(productions, Terminals(productions.budget, prefix="S"))
        self._notation = notation
        self._tokens = tokens
        # The text of each terminal that has only one.
        self._names: dict[str, str] = {}
        self.required_keys: list[str] = []

    def marked_member(self, key: str, term: Term, mark: Mark) -> list[Item]:
        if mark is Mark.REQUIRED:
            self.required_keys.append(self._names[key].join(self._notation.key_form))
        return super().marked_member(key, term, mark)

    def texts(self, texts: Sequence[str]) -> str:
        terminal = self.terminals.define(" | ".join(map(literal, texts)))
        if len(texts) == 1:
            self._names[terminal] = texts[0]
        return terminal

    def constants(self, keys: tuple[Hashable, ...]) -> Rule:
        values = [self.solver.values[key] for key in keys]
        return [[self.quoted(self.texts(values))]] if isinstance(values[0], str) else super().constants(keys)

    def string(self, shape: Shape) -> Rule:
        content = self.content(shape)
        return [[self.quoted(content)]] if content else []

    def _key(self, key: str, made_up: str, end: str) -> str:
        """A terminal for those of the keys that can be told from the `end` behind them."""
        if key not in self._names:
            return self.terminals.define(f"{key} & {made_up}")
        name = self._names[key]
        if end in name or name != name.strip() or not name or name[0] in "\"'(){}[],:":
            reason = f"the name {shown(name)} cannot be written in this model's tool format; rename it"
            raise RequestError("grammar", reason)
        return key

    def _marker(self, marker: str) -> Item:
        options = [[Item(self.terminals.define(literal(marker)))]]
        if marker in self._tokens:
            options.append([Item(f"<[{self._tokens[marker]}]>")])
        return self.rule(options)

    def _up_to(self, text: str, marker: str, then: str = "") -> Item:
        """`text`, which ends at the first `marker`. The lexer never backs up, so the two are one lexeme."""
        text = self.terminals.define(f"{text} & ~({_ANY} {literal(marker)} {_ANY})")
        options = [[Item(self.terminals.define(f"{text} {literal(marker)} {then}"))]]
        if marker in self._tokens:
            options.append([Item(text), Item(f"<[{self._tokens[marker]}]>")])
        return self.rule(options)


class TaggedWriter(BareKeys[Tagged]):
    """Also tells the reader of a reply which types each argument may have, as `5` and `"5"` look alike."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # A value that is no string is JSON.
        self._values = Writer(self.productions)
        self.comma = self.rule([[]])
        self._gap = Item(self.terminals.define(_GAP), 0, 1)
        self._shapes: list[Shape] = []
        self._only_text: dict[str, bool] = {}

    def only_text(self, name: str) -> bool:
        return self._only_text.get(name, False)

    def allows(self, name: str, value: Any) -> bool:
        terms = (self._term_of(shape, name) for shape in self._shapes)
        return any(
            all(self.validator.accepts(node, value) == wanted for node, wanted in term) for term in terms
        )

    def root(self, term: Term) -> Item:
        self._shapes = list(self.solver.solve(term))
        for name in {name for shape in self._shapes for name in shape.names()}:
            terms = [self._term_of(shape, name) for shape in self._shapes]
            kinds = {value.kind for each in terms for value in self.solver.solve(each)}
            self._only_text[name] = kinds == {"string"}
        return self.value(term)

    def enclosed(self, brackets: str, contents: Rule, may_be_empty: bool, mark: Mark | None = None) -> Rule:
        return [[self.rule(contents)], []] if may_be_empty else [[self.rule(contents)]]

    def member(self, key: str, term: Term) -> list[Item]:
        options: Rule = []
        for shape in self.solver.solve(term):
            if shape.kind == "string":
                options += shape_rule(self, shape)
                continue
            constants = _python_constants(self, shape.values or ())
            options.append([self.rule(shape_rule(self._values, shape) + constants), *self._value_end()])
        return self._tagged(key, [self.rule(options)])

    def constant_member(self, name: str, value: Any) -> list[Item]:
        if isinstance(value, str):
            return self._tagged(self.texts([name]), [self.quoted(self.texts([value]))])
        return self._tagged(self.texts([name]), [*self._values.constant(value), *self._value_end()])

    def quoted(self, content: str) -> Item:
        """The string and the tag that ends it."""
        if padding := self._notation.padding and literal(self._notation.padding):
            # The reader drops one padding, so a string that ends like it needs its own.
            content = self.terminals.define(f"({content} {padding}) | ({content} & ~({_ANY} {padding}))")
        return self._up_to(content, self._notation.value_close)

    def quoted_rule(self, content: Item) -> list[Item]:
        padding = [Item(self.terminals.define(literal(each))) for each in self._notation.padding]
        return [content, *padding, self._marker(self._notation.value_close)]

    def _tagged(self, key: str, value: list[Item]) -> list[Item]:
        notation = self._notation
        key = self._key(key, _TAGGED_KEY, notation.key_close)
        # The greedy lexer gives the padding to the key, so that all kinds of value start at the same place.
        padding = f"{literal(notation.padding)}?" if notation.padding else ""
        items = [
            self.rule([[self._marker(notation.key_open), self._up_to(key, notation.key_close, padding)]])
        ]
        if notation.value_open:
            items += [self._gap, self._marker(notation.value_open)]
        return [*items, *value, self._gap]

    def _value_end(self) -> list[Item]:
        return [self._gap, self._marker(self._notation.value_close)]

    def _term_of(self, shape: Shape, name: str) -> Term:
        return shape.member(name, {each for each in shape.patterns() if self.validator.matches(each, name)})


class _BracketedWriter(BareKeys[Bracketed]):
    @cached_property
    def _values(self) -> Writer:
        return self

    def member(self, key: str, term: Term) -> list[Item]:
        return [self._assigned(key), self._values.value(term)]

    def constant_member(self, name: str, value: Any) -> list[Item]:
        return [self._assigned(self.texts([name])), *self._values.constant(value)]

    def _assigned(self, key: str) -> Item:
        assign = self._notation.assign
        return Item(self.terminals.define(f'{self._key(key, _BARE_KEY, assign)} {literal(assign)} " "?'))


class _QuoteMarkWriter(_BracketedWriter):
    """Bare keys at every depth, and strings between two copies of a marker."""

    def constants(self, keys: tuple[Hashable, ...]) -> Rule:
        # Gemma 4's template writes null as None.
        return super().constants(keys) + _python_constants(self, keys)

    def constant(self, value: Any) -> list[Item]:
        return [self.quoted(self.texts([value]))] if isinstance(value, str) else super().constant(value)

    def quoted(self, content: str) -> Item:
        quote = self._notation.quote
        return self.rule([[self._marker(quote), self._up_to(content, quote)]])

    def quoted_rule(self, content: Item) -> list[Item]:
        return [self._marker(self._notation.quote), content, self._marker(self._notation.quote)]


class _PythonValues(Writer):
    """JSON, and also single quotes and Python's names for the constants."""

    def constants(self, keys: tuple[Hashable, ...]) -> Rule:
        values = [self.solver.values[key] for key in keys]
        if isinstance(values[0], str):
            return [[self.quoted(self.names(values))]]
        return super().constants(keys) + _python_constants(self, keys)

    def string(self, shape: Shape) -> Rule:
        # A string with no constraint may also hold double quotes and line breaks as they are.
        free = [] if shape.facts else [[Item(self.terminals.define(_SINGLE_QUOTED))]]
        return super().string(shape) + free

    def quoted(self, content: str) -> Item:
        single = self.terminals.define(f"/'/ ({content} & /[^']*/) /'/")
        return self.rule([[super().quoted(content)], [Item(single)]])


class _PythonCall(_BracketedWriter):
    """Keyword arguments."""

    @cached_property
    def _values(self) -> Writer:
        return _PythonValues(self.productions)

    def enclosed(self, brackets: str, contents: Rule, may_be_empty: bool, mark: Mark | None = None) -> Rule:
        return super().enclosed(self._notation.brackets, contents, may_be_empty)
