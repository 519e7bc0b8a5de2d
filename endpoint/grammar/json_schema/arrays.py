"""Rules for arrays."""

from collections.abc import Callable, Hashable
from itertools import product
from typing import Any

from endpoint.grammar.json_schema.nodes import identity
from endpoint.grammar.json_schema.numbers import whole_values
from endpoint.grammar.json_schema.shapes import (
    NEVER,
    Condition,
    Contains,
    Items,
    Shape,
    Size,
    Term,
    Unique,
    term_of,
)
from endpoint.grammar.json_schema.unordered import PARAMETER_BITS, Unordered
from endpoint.grammar.json_schema.variety import count_values, is_endless
from endpoint.grammar.json_schema.writing import Writer
from endpoint.grammar.rules import Item, Rule
from endpoint.grammar.token_table import Mark

# The rule for an item that meets a term.
ItemRule = Callable[[Term], Item]


def array_rule(writer: Writer, shape: Shape) -> Rule:
    size = shape.size()
    wanted = list(shape.all(Contains))
    edges = [*(fact.stop or fact.start for fact in shape.all(Items)), *(fact.start for fact in wanted)]
    # From this index on, all items are alike.
    alike = max(edges, default=0)
    if shape.item(alike) == (NEVER,):
        size = shape.having(Size(most=alike)).size()
    may_be_empty = not size.least and not any(fact.least for fact in wanted)
    if size.most is not None and size.most < max(size.least, 1):
        return writer.enclosed("[]", [], may_be_empty)

    unique = None if size.most == 1 else next(shape.all(Unique), None)
    is_uniform = not alike and not wanted
    if unique and is_uniform and (contents := _set_of_few_values(writer, shape, size)) is not None:
        return writer.enclosed("[]", contents, may_be_empty)
    opening_mark = None
    item_mark = Mark.AGAIN if writer.productions.has_sets else None
    if unique:
        _check_set(writer, shape, unique, size, alike)
        opening_mark = Mark.MANY if is_uniform and is_endless(writer, shape.item(0)) else Mark.FEW
        item_mark = Mark.ONCE

    def item(term: Term) -> Item:
        marked = writer.marked(item_mark)
        return writer.rule([[writer.value(term), *marked]]) if marked else writer.value(term)

    if wanted:
        contents = _counting(writer, shape, item, size, alike)
    else:
        contents = _plain(writer, shape, item, size, alike)
    return writer.enclosed("[]", contents, may_be_empty, opening_mark)


def _plain(writer: Writer, shape: Shape, item: ItemRule, size: Size, alike: int) -> Rule:
    placed = max(1, alike if size.most is None else min(alike, size.most))
    tail = []
    if size.most is None or size.most > placed:
        most = None if size.most is None else size.most - placed
        tail = writer.listed(item(shape.item(placed)), size.least - placed, most)
    for index in range(placed - 1, 0, -1):
        writer.budget.check()
        tail = [writer.comma, item(shape.item(index)), *tail]
        if index >= size.least:
            tail = [writer.rule([tail, []])]
    return [[item(shape.item(0)), *tail]]


def _counting(writer: Writer, shape: Shape, item: ItemRule, size: Size, alike: int) -> Rule:
    """One rule for each length so far and each count of wanted items, as far as those matter."""
    wanted = list(shape.all(Contains))
    top = max(alike, size.least, 1) if size.most is None else size.most
    start = (0, (0,) * len(wanted))
    rules: dict[tuple[int, tuple[int, ...]], Rule] = {start: []}
    symbols = {}
    pending = [start]
    for state in pending:
        length, counts = state
        if length >= max(size.least, 1) and all(n >= f.least for n, f in zip(counts, wanted, strict=True)):
            rules[state].append([])
        if length == size.most:
            continue
        for moves in product(*(_moves(f, length, n) for n, f in zip(counts, wanted, strict=True))):
            writer.budget.check()
            after = (min(length + 1, top), tuple(count for count, _ in moves))
            if after not in rules:
                rules[after] = []
                symbols[after] = writer.rule(rules[after])
                pending.append(after)
            term = term_of([*shape.item(length), *(one for _, conditions in moves for one in conditions)])
            rules[state].append([*[writer.comma] * (length > 0), item(term), symbols[after]])
    return rules[start]


def _moves(fact: Contains, index: int, count: int) -> list[tuple[int, list[Condition]]]:
    """Each count that the next item can lead to, and what that asks of the item."""
    if index < fact.start or (fact.most is None and count >= fact.least):
        return [(count, [])]
    if fact.most is None:
        return [(count, []), (count + 1, [fact.condition])]
    missed = (count, [Condition(fact.condition.node, not fact.condition.wanted)])
    return [missed, (count + 1, [fact.condition])] if count < fact.most else [missed]


def _few_values(writer: Writer, shape: Shape) -> list[Any] | None:
    found: dict[Hashable, Any] = {}
    for item in writer.solver.solve(shape.item(0)):
        if item.values is not None:
            found |= {key: writer.solver.values[key] for key in item.values}
        elif (numbers := whole_values(item, PARAMETER_BITS)) is not None:
            found |= {identity(number): number for number in numbers}
        else:
            return None
    return list(found.values()) if len(found) <= PARAMETER_BITS else None


def _set_of_few_values(writer: Writer, shape: Shape, size: Size) -> Rule | None:
    """The grammar can keep count of a few values by itself. None if there are too many for that."""
    values = _few_values(writer, shape)
    if values is None:
        return None
    if len(values) < max(size.least, 1):
        return []
    rules = [writer.rule([writer.constant(value)]) for value in values]
    elements = Unordered(writer.comma, required=[], optional=rules, size=size)
    return writer.any_order(elements, [rules]) if elements.fits else None


def _check_set(writer: Writer, shape: Shape, unique: Unique, size: Size, alike: int) -> None:
    """The matcher keeps the current item new. The items that have to follow must never lack a new value."""
    for term, needed in _demands(writer, shape, size, alike):
        if needed > 1 and 0 < count_values(writer, term, needed) < needed:
            reason = f"may leave no new value for an item that has to be there; allow {needed} or more values"
            raise unique.origin.refusal("uniqueItems", f"{reason}, or lower minItems")


def _demands(writer: Writer, shape: Shape, size: Size, alike: int) -> list[tuple[Term, int]]:
    """Each kind of item that may have to be written, and how many values it needs so as never to run out."""
    wanted = list(shape.all(Contains))
    matches = sum(fact.least for fact in wanted)
    # An array may have to grow to this length, whatever it starts with.
    length = max(size.least, alike + matches if matches else 0)
    demands = []
    for index in range(min(length, alike + 1)):
        term = shape.item(index)
        earlier = sum(bool(writer.solver.solve(term_of([*term, *shape.item(one)]))) for one in range(index))
        needed = earlier + (length - alike if index == alike else 1)
        demands.append((term, needed))
        for moves in product(*(_moves(fact, index, 0) for fact in wanted)):
            conditions = [condition for _, asked in moves for condition in asked]
            # Every earlier match counts towards a lone `contains`, so it needs no values to spare.
            is_lone_match = len(wanted) == 1 and conditions == [wanted[0].condition]
            demands.append((term_of([*term, *conditions]), earlier + matches if is_lone_match else needed))
    return demands
