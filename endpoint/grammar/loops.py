"""Turning right recursion into repetition.

An Earley parser revisits every open level of `text ::= letter text | ""` at each letter, so masks would
slow down as the text grows. `letter*` costs the same throughout.
"""

from collections import defaultdict

from endpoint.grammar.rules import Item, Rule, survey

# Solving a larger cycle could make the grammar far larger and deeper.
_MAX_CYCLE = 8


def loops_for_tails(rules: list[Rule]) -> list[Rule]:
    """The same language, from pruned rules. New rules are added at the end."""
    rules = list(rules)

    def grouped(alternatives: Rule) -> Item:
        rules.append(alternatives)
        return Item(len(rules) - 1)

    for cycle in _tail_cycles(rules):
        # For each rule: what comes before each rule of the cycle that it ends in, or before its end (None).
        solved: dict[int, dict[int | None, list[Item]]] = {}
        for number in cycle:
            leads: dict[int | None, Rule] = defaultdict(list)
            for items in rules[number]:
                tail = _tail(items) if _tail(items) in cycle else None
                leads[tail].append(items if tail is None else items[:-1])
                if tail is not None and not items[-1].low:
                    leads[None].append(items[:-1])
            for earlier, onward in solved.items():
                if earlier in leads:
                    before = grouped(leads.pop(earlier))
                    for tail, items in onward.items():
                        leads[tail].append([before, *items])
            loop = [grouped(leads.pop(number))._replace(low=0, high=None)] if number in leads else []
            solved[number] = {tail: [*loop, grouped(options)] for tail, options in leads.items()}
            rules[number] = [
                items + ([] if to is None else [Item(to)]) for to, items in solved[number].items()
            ]
    return rules


def _tail(items: list[Item]) -> int | None:
    return items[-1].symbol if items and isinstance(items[-1].symbol, int) and items[-1].high == 1 else None


def _tail_cycles(rules: list[Rule]) -> list[list[int]]:
    """Groups of rules that end in one another, by Kosaraju's algorithm."""
    tails = [[tail for items in rule if (tail := _tail(items)) is not None] for rule in rules]
    callers = defaultdict(list)
    for number, targets in enumerate(tails):
        for tail in targets:
            callers[tail].append(number)
    graph = [[list(map(Item, targets))] for targets in (*tails, range(len(rules)))]
    cycles, placed = [], {len(rules)}
    for first in reversed(survey(graph, len(rules)).order):
        if first in placed:
            continue
        placed.add(first)
        members = [first]
        for member in members:
            members += [caller for caller in dict.fromkeys(callers[member]) if caller not in placed]
            placed.update(callers[member])
        if 1 < len(members) <= _MAX_CYCLE or (len(members) == 1 and first in tails[first]):
            cycles.append(members)
    return cycles
