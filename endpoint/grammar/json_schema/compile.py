"""JSON Schemas as Lark. Every keyword is enforced or refused by name.

llguidance's own schema compiler is not used, except for `multipleOf`. It refuses `not`, `if`, dependencies
and most of `oneOf`, rounds large integers, and lets a key such as "\\u0061" escape the schema of "a".
"""

import json

from endpoint.errors import RequestError
from endpoint.grammar.json_schema.arrays import array_rule
from endpoint.grammar.json_schema.objects import object_rule
from endpoint.grammar.json_schema.reading import Reader
from endpoint.grammar.json_schema.shapes import Condition, Unenforceable, term_of
from endpoint.grammar.json_schema.validation import Validator
from endpoint.grammar.json_schema.writing import Writer
from endpoint.grammar.lark import quantifier
from endpoint.grammar.limits import Budget
from endpoint.grammar.loops import loops_for_tails
from endpoint.grammar.rules import Item, prune, survey
from endpoint.settings import Settings
from endpoint.values import parse_json

_RULES = {"object": object_rule, "array": array_rule, "string": Writer.string, "number": Writer.number}


class Schema:
    """A schema's grammar, and a check of finished text that does not rest on that grammar."""

    def __init__(self, source: str, settings: Settings, budget: Budget) -> None:
        self._validator = Validator()
        writer = Writer(self._validator, budget, settings.json_whitespace)
        try:
            reader = Reader(parse_json("grammar", source), settings, budget)
            for pattern in reader.patterns():
                self._validator.prepare(pattern, budget)
            self._root = reader.root
            self.lark = _write(writer, Condition(reader.root), settings)
        except RecursionError:
            raise RequestError("grammar", "the schema is nested too deeply to compile; flatten it") from None
        listed = reader.listed_values()
        self.listed_values = tuple(value for value in listed if not isinstance(value, dict | list))
        # The texts that the schema spells out.
        self.mentions = (json.dumps(listed, ensure_ascii=False), *reader.patterns())
        self.warnings = (*reader.warnings, *writer.warnings)
        self.pattern_count = self._validator.pattern_count

    def accepts(self, text: str) -> bool:
        try:
            return self._validator.accepts(self._root, json.loads(text))
        except (ValueError, RecursionError):
            return False


def _write(writer: Writer, root: Condition, settings: Settings) -> str:
    writer.value(term_of([root]))
    for term, number in writer.unwritten:
        for shape in writer.solver.solve(term):
            for fact in shape.all(Unenforceable):
                raise fact.origin.refusal(fact.keyword, fact.reason)
            writer.rules[number] += (
                writer.constants(shape.values) if shape.values else _RULES[shape.kind](writer, shape)
            )
    rules = prune(writer.rules)
    if not rules[0]:
        raise RequestError(
            "grammar", "no value meets this schema; look for keywords that contradict each other"
        )
    rules = loops_for_tails(rules)
    found = survey(rules, 0)
    if found.stack > settings.max_grammar_depth:
        reason = f"nests {found.stack} rules deep, above max_grammar_depth ({settings.max_grammar_depth})"
        raise RequestError("grammar", f"{reason}; shorten its chains of $ref and its counted lists")

    def atom(item: Item) -> str:
        return (f"r{item.symbol}" if isinstance(item.symbol, int) else str(item.symbol)) + quantifier(item)

    lines = ["start: r0", *writer.raw_rules]
    for number in found.order:
        alternatives = (" ".join(map(atom, items)) or '""' for items in rules[number])
        lines.append(f"r{number}: {' | '.join(dict.fromkeys(alternatives))}")
    return "\n".join([*lines, *writer.terminals.definitions("\n".join(lines))])
