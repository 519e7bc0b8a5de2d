"""Context-free rules in a flat form: every group is a rule of its own, so nothing here recurses."""

from collections.abc import Iterable
from typing import NamedTuple

# Sorted, disjoint and inclusive ranges of code points.
Characters = tuple[tuple[int, int], ...]

LAST_CHARACTER = 0x10FFFF
MAX_COUNT = 2**31 - 1
_ENCODABLE: Characters = ((0, 0xD7FF), (0xE000, LAST_CHARACTER))


class Item(NamedTuple):
    """A rule's number, a literal text or one character of a set, `low` to `high` times."""

    symbol: int | str | Characters
    low: int = 1
    high: int | None = 1


Rule = list[list[Item]]


def characters(ranges: Iterable[tuple[int, int]], negated: bool = False) -> Characters:
    """Surrogates are left out, since no text holds them."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    if negated:
        starts = [0, *(high + 1 for _, high in merged)]
        merged = list(zip(starts, [*(low - 1 for low, _ in merged), LAST_CHARACTER], strict=True))
    clipped = ((max(low, first), min(high, last)) for low, high in merged for first, last in _ENCODABLE)
    return tuple((low, high) for low, high in clipped if low <= high)


ANY_CHARACTER = characters((), negated=True)


def repeated(rules: list[Rule], item: Item, low: int, high: int | None) -> Item:
    if (item.low, item.high) != (1, 1):
        rules.append([[item]])
        return Item(len(rules) - 1, low, high)
    return Item(item.symbol, low, high)


def references(rule: Rule) -> list[int]:
    return [item.symbol for items in rule for item in items if isinstance(item.symbol, int)]


def prune(rules: list[Rule]) -> list[Rule]:
    """The same language without dead ends. A rule that can never finish has no alternatives left."""
    finishes = [False] * len(rules)
    waiting: list[list[tuple[int, set[int]]]] = [[] for _ in rules]
    ready = []
    for number, rule in enumerate(rules):
        for items in rule:
            if any(item.symbol == () and item.low for item in items):
                continue
            needs = {item.symbol for item in items if item.low and isinstance(item.symbol, int)}
            for needed in needs:
                waiting[needed].append((number, needs))
            if not needs:
                ready.append(number)
    for number in ready:
        if not finishes[number]:
            finishes[number] = True
            for user, needs in waiting[number]:
                needs.discard(number)
                if not needs:
                    ready.append(user)

    def possible(item: Item) -> bool:
        return finishes[item.symbol] if isinstance(item.symbol, int) else item.symbol != ()

    return [
        [
            [item for item in items if possible(item) and item.high != 0 and item.symbol != ""]
            for items in rule
            if all(possible(item) or not item.low for item in items)
        ]
        for rule in rules
    ]


class RuleGraph(NamedTuple):
    order: list[int]  # The rules in use, each after those it refers to as far as cycles permit.
    depth: int  # The longest chain of references that closes no cycle.
    stack: int  # The longest chain that a depth-first walk has to hold, which may be far shorter.
    recursive: set[int]  # The rules that are part of a cycle or lead to one.


def survey(rules: list[Rule], start: int) -> RuleGraph:
    depths: dict[int, int] = {}
    recursive = set()
    seen, stack = {start}, 1
    path = [(start, iter(references(rules[start])))]
    while path:
        number, children = path[-1]
        child = next((child for child in children if child not in seen), None)
        if child is not None:
            seen.add(child)
            path.append((child, iter(references(rules[child]))))
            stack = max(stack, len(path))
            continue
        path.pop()
        used = references(rules[number])
        if any(child not in depths or child in recursive for child in used):
            recursive.add(number)
        depths[number] = 1 + max((depths.get(child, 0) for child in used), default=0)
    return RuleGraph(list(depths), depths[start], stack, recursive)
