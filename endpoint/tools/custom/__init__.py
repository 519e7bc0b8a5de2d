"""OpenAI's custom tools, whose input is one text.

No open model was trained on them, so each is a function with one string argument, in the model's own format.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from endpoint.errors import RequestError
from endpoint.events import Call, Event, Finished, ToolCall
from endpoint.grammar.json_schema.compile import WriterFactory
from endpoint.grammar.json_schema.writing import Productions, Writer
from endpoint.grammar.lark import quantifier
from endpoint.grammar.loops import loops_for_tails
from endpoint.grammar.regex import Group
from endpoint.grammar.rules import Item, Rule, survey
from endpoint.request.constraint import Constraint
from endpoint.request.tools import Tools
from endpoint.settings import Settings
from endpoint.tools.custom.lark_reader import parse_lark

_OPENING = re.compile(r'[^:]*:\s*"')
# As much of a JSON string as can be decoded. Half of a surrogate pair waits for the other.
_DECODABLE = re.compile(r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}\\u\w{4})*+')


def holding_input(factory: WriterFactory, grammar: Constraint, settings: Settings) -> WriterFactory:
    """Makes writers whose strings are the texts of `grammar`."""

    def new_writer(productions: Productions) -> Writer:
        productions.write_string = partial(_input_rule, grammar, settings)
        return factory(productions)

    return new_writer


def _input_rule(grammar: Constraint, settings: Settings, writer: Writer) -> Rule:
    terminals = writer.terminals
    if grammar.kind == "regex":
        content = terminals.regex(grammar.source, search=False)
        if content is None or not terminals.is_inhabited(content):
            raise RequestError("grammar", "the regex matches no text; check its anchors and classes")
        return [[writer.quoted(content)]]
    rules, start = parse_lark(grammar.source, settings, writer.budget)
    if survey(rules, start).depth > settings.max_grammar_depth:
        raise RequestError(
            "grammar", f"rules nest deeper than max_grammar_depth ({settings.max_grammar_depth})"
        )
    rules = loops_for_tails(rules)
    graph = survey(rules, start)
    # As for GBNF: one lexeme if nothing recurses, and else one for each character, since the lexer is greedy.
    names: dict[int, int | str] = {}

    def translated(item: Item) -> Item:
        if isinstance(item.symbol, int):
            return item._replace(symbol=names[item.symbol])
        assert isinstance(item.symbol, tuple)
        name = terminals.regex(str(item.symbol), search=False, parsed=Group([[item.symbol]]))
        assert name is not None
        return item._replace(symbol=name)

    if not graph.recursive:
        for number in graph.order:
            options = (map(translated, items) for items in rules[number])
            bodies = (" ".join(f"{item.symbol}{quantifier(item)}" for item in items) for items in options)
            names[number] = terminals.define(" | ".join(body or '""' for body in bodies))
        return [[writer.quoted(str(names[start]))]]
    first = len(writer.productions.rules)
    names.update((number, first + place) for place, number in enumerate(graph.order))
    for number in graph.order:
        writer.rule([list(map(translated, items)) for items in rules[number]])
    return [writer.quoted_rule(Item(names[start]))]


class _InputReader:
    """Takes the pieces of {"input": "..."}, and gives those of the text."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_begun = False

    def feed(self, piece: str) -> str:
        self._unread += piece
        if not self._has_begun:
            if not (opening := _OPENING.match(self._unread)):
                return ""
            self._has_begun, self._unread = True, self._unread[opening.end() :]
        found = _DECODABLE.match(self._unread)
        assert found is not None
        self._unread = self._unread[found.end() :]
        return json.loads(f'"{found[0]}"', strict=False)


def unwrapping_inputs(tools: Tools, emit: Callable[[Event], None]) -> Callable[[Event], None]:
    """Passes a request's events on, with the text itself as the arguments of each custom call."""
    names = {tool.name for tool in tools.offered if tool.custom}
    readers: dict[tuple[int, int], _InputReader] = {}

    def unwrapped(call: Call) -> Call:
        if call.name not in names:
            return call
        return replace(call, arguments=_InputReader().feed(call.arguments), custom=True)

    def emit_unwrapped(event: Event) -> None:
        if isinstance(event, ToolCall):
            if event.name in names:
                readers[event.index, event.call] = _InputReader()
            if reader := readers.get((event.index, event.call)):
                event = replace(event, arguments=reader.feed(event.arguments), custom=True)
        elif isinstance(event, Finished):
            event = replace(event, tool_calls=tuple(map(unwrapped, event.tool_calls)))
        emit(event)

    return emit_unwrapped if names else emit
