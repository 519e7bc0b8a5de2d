"""Finding the repeats, such as the inside of a quoted string, that may safely be read as one lexeme.

With one lexeme per character, a mask there costs a parser step for every byte of the vocabulary. A run of
one character set is a hundred times cheaper, and exact if nothing else can take those characters.
"""

from collections import defaultdict
from itertools import count

from endpoint.grammar.rules import Characters, Item, Rule

# Past this many steps the search gives up, which costs speed and nothing else.
_MAX_WORK = 100_000


def separate_runs(rules: list[Rule], order: list[int]) -> tuple[list[Rule], set[int]]:
    """The same language, and the rules whose first alternative may be a greedy run of its character set.

    `order` lists the rules in use and ends with the start rule.
    """
    rewritten = [[list(items) for items in rule] for rule in rules]
    work = sum(len(i.symbol) if isinstance(i.symbol, str) else 1 for n in order for a in rules[n] for i in a)
    for items in (items for number in order for items in rewritten[number]):
        for index, item in enumerate(items):
            if work < _MAX_WORK and item.high is None and item.low <= 1 and (body := _run_body(rules, item)):
                items[index] = item._replace(symbol=len(rewritten))
                rewritten.append(body)
                work += sum(map(len, body))
    candidates = range(len(rules), len(rewritten))
    if not candidates or work >= _MAX_WORK:
        return rules, set()
    runs = _Automaton(rewritten, [*order, *candidates]).uncontested(order[-1], candidates)
    return (rewritten, runs) if runs else (rules, set())


def _run_body(rules: list[Rule], item: Item) -> Rule | None:
    """What `item` repeats, with the alternative that is its widest single character set first."""
    body = [[Item(item.symbol)]]
    while len(body) == 1 and len(body[0]) == 1 and isinstance(inner := body[0][0].symbol, int):
        if body[0][0] != Item(inner):
            return None
        body = rules[inner]

    def width(items: list[Item]) -> int:
        if len(items) == 1 and isinstance(ranges := items[0].symbol, tuple) and items[0] == Item(ranges):
            return _first_bytes(ranges).bit_count()
        return 0

    body = sorted(body, key=width, reverse=True)
    return body if width(body[0]) else None


def _unrolled(item: Item) -> list[Item]:
    """Small counts, as in the four digits of an escape, must not pass for loops."""
    if item.high is None or item.high > 8:
        return [item]
    return [Item(item.symbol, int(index < item.low)) for index in range(item.high)]


def _first_bytes(ranges: Characters) -> int:
    """As a bit set. The lexer commits to a character at its first byte."""
    bits = 0
    for low, high in ranges:
        bits |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return bits


class _Automaton:
    """Accepts more than the grammar does, since a rule may return to any of its callers."""

    def __init__(self, rules: list[Rule], used: list[int]) -> None:
        # Rule n is entered at state 2n and left at 2n + 1. A state that reads leads to the next number.
        fresh = count(2 * len(rules), 2)
        self._skips: dict[int, list[int]] = defaultdict(list)
        self._reads: dict[int, int] = {}
        self._after_call: dict[int, int] = {}
        self._work = 0
        for number in used:
            for items in rules[number]:
                before = 2 * number
                for symbol, low, high in (copy for item in items for copy in _unrolled(item)):
                    entry = last = next(fresh)
                    after = next(fresh)
                    if isinstance(symbol, int):
                        last = 2 * symbol + 1
                        self._skips[entry].append(2 * symbol)
                        self._after_call[symbol] = after
                    else:
                        sets = (
                            [symbol] if isinstance(symbol, tuple) else [((ord(c), ord(c)),) for c in symbol]
                        )
                        for ranges in sets:
                            reader = next(fresh)
                            self._skips[last].append(reader)
                            self._reads[reader], last = _first_bytes(ranges), reader + 1
                    self._skips[before] += [entry] if low else [entry, after]
                    self._skips[last] += [after] if high == 1 else [after, entry]
                    before = after
                self._skips[before].append(2 * number + 1)

    def uncontested(self, start: int, candidates: range) -> set[int]:
        contested: set[int] = set()
        pending = [self._readers([2 * start])]
        seen = set(pending)
        for readers in pending:
            groups = {
                frozenset(r for r in readers if self._reads[r] >> byte & 1) for byte in self._bytes(readers)
            }
            for group in groups:
                contested |= group if len(group) > 1 else set()
                if (following := self._readers([reader + 1 for reader in group])) not in seen:
                    seen.add(following)
                    pending.append(following)
            if self._work > _MAX_WORK:
                return set()
        runs = set()
        for number in candidates:
            (reader,) = self._readers([self._skips[2 * number][0]])
            # The same repeat may also come twice in a row, and a greedy run would take both.
            later = self._readers([self._after_call[number]]) if self._work <= _MAX_WORK else [reader]
            if reader not in contested and not any(self._reads[reader] & self._reads[one] for one in later):
                runs.add(number)
        return runs

    def _bytes(self, readers: frozenset[int]) -> set[int]:
        """The bytes at which some reader's answer changes; between them, all bytes act alike."""
        edges = 0
        for reader in readers:
            edges |= self._reads[reader] ^ self._reads[reader] << 1
        self._work += len(readers) * edges.bit_count() // 8
        return {byte for byte in range(edges.bit_length()) if edges >> byte & 1}

    def _readers(self, states: list[int]) -> frozenset[int]:
        reached, pending = set(states), list(states)
        while pending:
            fresh = [state for state in self._skips[pending.pop()] if state not in reached]
            reached.update(fresh)
            pending += fresh
        self._work += len(reached)
        return frozenset(reached & self._reads.keys())
