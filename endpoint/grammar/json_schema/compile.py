"""JSON Schemas as Lark. Every keyword is enforced or refused by name.

llguidance's own schema compiler is not used, except for `multipleOf`. It refuses `not`, `if`, dependencies
and most of `oneOf`, rounds large integers, and lets a key such as "\\u0061" escape the schema of "a".
"""

import json
from collections.abc import Callable
from contextlib import suppress

from endpoint.errors import RequestError
from endpoint.grammar.json_schema.arrays import array_rule
from endpoint.grammar.json_schema.objects import object_rule
from endpoint.grammar.json_schema.reading import Reader
from endpoint.grammar.json_schema.shapes import Condition, Quote, Shape, Unenforceable, term_of
from endpoint.grammar.json_schema.source import Source
from endpoint.grammar.json_schema.validation import Validator, read_json
from endpoint.grammar.json_schema.writing import Productions, Writer
from endpoint.grammar.lark import quantifier
from endpoint.grammar.limits import Budget
from endpoint.grammar.loops import loops_for_tails
from endpoint.grammar.rules import Item, Rule, prune, survey
from endpoint.settings import Settings
from endpoint.values import parse_json

WriterFactory = Callable[[Productions], Writer]


class Schema:
    """A schema's grammar, and a check of finished text that does not rest on that grammar."""

    def __init__(
        self,
        text: str,
        settings: Settings,
        budget: Budget,
        writer: WriterFactory = Writer,
        source: Source | None = None,
    ) -> None:
        """Without a `source`, a quote may be any string."""
        self._validator = Validator(source)
        try:
            reader = Reader(parse_json("grammar", text), settings, budget)
            patterns = self._prepare_patterns(reader, budget)
            self._root = reader.root
            productions = Productions(
                self._validator, budget, settings.json_whitespace, reader.uses("uniqueItems")
            )
            self.writer = writer(productions)
            self.has_quotes = reader.uses("quote")
            self.lark = _write(self.writer, Condition(reader.root), settings)
        except RecursionError:
            raise RequestError("grammar", "the schema is nested too deeply to compile; flatten it") from None
        listed = reader.listed_values()
        self.listed_values = tuple(value for value in listed if not isinstance(value, dict | list))
        # The texts that the schema spells out.
        self.mentions = (json.dumps(listed, ensure_ascii=False), *patterns)
        self.warnings = (*reader.warnings, *dict.fromkeys(productions.warnings))
        self.key_orders = tuple(map(tuple, productions.key_orders))
        self.has_escapes = productions.has_escapes
        self.pattern_count = self._validator.pattern_count

    def _prepare_patterns(self, reader: Reader, budget: Budget) -> list[str]:
        patterns = []
        for node, keyword, pattern in reader.patterns():
            try:
                self._validator.prepare(pattern, budget)
            except RequestError as error:
                raise node.refusal(keyword, f"is refused: {error.reason}") from None
            patterns.append(pattern)
        return patterns

    def accepts(self, text: str) -> bool:
        """A second opinion on a text that the grammar has taken."""
        try:
            return self._validator.accepts(self._root, read_json(text))
        except ValueError:
            return False
        except RecursionError:
            # Python cannot follow a value this deep. The grammar can, so its word stands.
            return True

    def quotes(self, text: str) -> list[tuple[str, str]]:
        """The JSON Pointer and the value of each quote. A text that is not valid has none."""
        if self.has_quotes and self.accepts(text):
            with suppress(RecursionError):
                return list(self._validator.quotes(self._root, read_json(text)))
        return []


def shape_rule(writer: Writer, shape: Shape) -> Rule:
    for fact in shape.all(Unenforceable):
        raise fact.origin.refusal(fact.keyword, fact.reason)
    if shape.values:
        return writer.constants(shape.values)
    match shape.kind:
        case "object":
            return object_rule(writer, shape)
        case "array":
            return array_rule(writer, shape)
        case "string" if any(shape.all(Quote)) and writer.validator.source is None:
            # Quotes are drafted under this grammar, and their limits must not cut a draft short.
            return writer.string(Shape("string"))
        case "string" if writer.productions.write_string:
            return writer.productions.write_string(writer)
        case "string":
            return writer.string(shape)
    return writer.number(shape)


def _write(writer: Writer, root: Condition, settings: Settings) -> str:
    productions = writer.productions
    start = writer.root(term_of([root])).symbol
    assert isinstance(start, int)
    for author, term, number in productions.unwritten:
        for shape in writer.solver.solve(term):
            productions.rules[number] += shape_rule(author, shape)
    rules = prune(productions.rules)
    if not rules[start] and writer.validator.source is not None:
        raise RequestError("quote_from", "has no stretch that the schema's quotes allow; let them be null")
    if not rules[start]:
        raise RequestError(
            "grammar", "no value meets this schema; look for keywords that contradict each other"
        )
    unordered = {
        number: elements.keeping(lambda item: isinstance(item.symbol, int) and bool(rules[item.symbol]))
        for number, elements in productions.unordered.items()
        if rules[number]
    }
    for number, elements in unordered.items():
        # This stands in for the list while the rules are surveyed. The last item keeps it from having a tail.
        rules[number] = [[*elements.parts(), Item('""')]]
    rules = loops_for_tails(rules)
    found = survey(rules, start)
    if found.stack > settings.max_grammar_depth:
        reason = f"nests {found.stack} rules deep, above max_grammar_depth ({settings.max_grammar_depth})"
        raise RequestError("grammar", f"{reason}; shorten its chains of $ref and its counted lists")

    def atom(item: Item) -> str:
        return (f"r{item.symbol}" if isinstance(item.symbol, int) else str(item.symbol)) + quantifier(item)

    lines = [f"start: r{start}"]
    for number in found.order:
        if number in unordered:
            lines += unordered[number].lark(f"r{number}", atom)
            continue
        alternatives = (" ".join(map(atom, items)) or '""' for items in rules[number])
        lines.append(f"r{number}: {' | '.join(dict.fromkeys(alternatives))}")
    for terminals in productions.terminals:
        lines += terminals.definitions("\n".join(lines))
    return "\n".join(lines)
