"""Rules for arrays."""

from collections.abc import Hashable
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
    Unique,
    term_of,
)
from endpoint.grammar.json_schema.writing import Writer
from endpoint.grammar.rules import Item, Rule

# An llguidance rule has one parameter of this many bits.
_MAX_UNIQUE_VALUES = 64


def array_rule(writer: Writer, shape: Shape) -> Rule:
    size, wanted = shape.size(), list(shape.all(Contains))
    edges = [*(fact.stop or fact.start for fact in shape.all(Items)), *(fact.start for fact in wanted)]
    # From this index on, all items are alike.
    alike = max(edges, default=0)
    if shape.item(alike) == (NEVER,):
        size = shape.having(Size(most=alike)).size()
    unique = next(shape.all(Unique), None)
    if size.most is not None and size.most < max(size.least, 1):
        contents = []
    elif unique and size.most != 1:
        values = None if alike or wanted else _few_values(writer, shape)
        if values is None:
            reason = f"can be enforced only for items with at most {_MAX_UNIQUE_VALUES} possible values"
            raise unique.origin.refusal("uniqueItems", f"{reason}; list them in an enum, or remove it")
        contents = _distinct(writer, values, size)
    elif wanted:
        contents = _counting(writer, shape, size, wanted, alike)
    else:
        contents = _plain(writer, shape, size, alike)
    return writer.enclosed("[]", contents, not size.least and not any(fact.least for fact in wanted))


def _plain(writer: Writer, shape: Shape, size: Size, alike: int) -> Rule:
    placed = max(1, alike if size.most is None else min(alike, size.most))
    tail = []
    if size.most is None or size.most > placed:
        most = None if size.most is None else size.most - placed
        tail = writer.listed(writer.value(shape.item(placed)), size.least - placed, most)
    for index in range(placed - 1, 0, -1):
        writer.budget.check()
        tail = [writer.comma, writer.value(shape.item(index)), *tail]
        if index >= size.least:
            tail = [writer.rule([tail, []])]
    return [[writer.value(shape.item(0)), *tail]]


def _counting(writer: Writer, shape: Shape, size: Size, wanted: list[Contains], alike: int) -> Rule:
    """One rule for each length so far and each count of wanted items, as far as those matter."""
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
            rules[state].append([*[writer.comma] * (length > 0), writer.value(term), symbols[after]])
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
        elif (numbers := whole_values(item, _MAX_UNIQUE_VALUES)) is not None:
            found |= {identity(number): number for number in numbers}
        else:
            return None
    return list(found.values()) if len(found) <= _MAX_UNIQUE_VALUES else None


def _distinct(writer: Writer, values: list[Any], size: Size) -> Rule:
    """Two parametric rules, whose parameter has a bit for each value used so far."""
    most = len(values) if size.most is None else min(size.most, len(values))
    if most < max(size.least, 1):
        return []
    name = f"unique{len(writer.raw_rules)}"
    spelled = [" ".join(str(item.symbol) for item in writer.constant(value)) for value in values]
    options = (
        f"{value} {name}_rest::set_bit({bit}) %if bit_clear({bit})" for bit, value in enumerate(spelled)
    )
    stop = f'"" %if bit_count_ge(_, {size.least})'
    go_on = f"{writer.comma.symbol} {name}::_ %if bit_count_lt(_, {most})"
    writer.raw_rules += [f"{name}::_: {' | '.join(options)}", f"{name}_rest::_: {stop} | {go_on}"]
    return [[Item(f"{name}::0x0")]]
