"""Random strings of a grammar's language. Each generator gives None for a try that led nowhere."""

import math
import random
from collections.abc import Iterator

import numpy as np

from endpoint.grammar.grammar import Grammar
from endpoint.grammar.rules import Characters, Item, Rule
from endpoint.grammar.vocabulary import Vocabulary

_LONGEST = 5000
_CLOSERS = b'"]}'


def derivations(rules: list[Rule], start: int, rng: random.Random) -> Iterator[str | None]:
    """For GBNF. Rules are expanded at random for a while, and then by their quickest way out."""
    exits = _exits(rules)
    while True:
        pending: list[int | str | Characters] = [start]
        text, freedom, steps = "", rng.choice((10, 30, 80)), 0
        while pending and len(text) < _LONGEST and (steps := steps + 1) < 10 * _LONGEST:
            symbol = pending.pop()
            if isinstance(symbol, int):
                free = steps < freedom
                for item in reversed(rng.choice(rules[symbol]) if free else exits[symbol]):
                    count = min(item.low + free * rng.randrange(3), item.high or _LONGEST, _LONGEST)
                    pending += [item.symbol] * count
            else:
                text += symbol if isinstance(symbol, str) else _character(symbol, rng)
        yield None if pending else text


def _exits(rules: list[Rule]) -> dict[int, list[Item]]:
    """For each rule, an alternative that needs only rules whose own exits were found before."""
    exits: dict[int, list[Item]] = {}
    while True:
        known = len(exits)
        for number, rule in reversed(list(enumerate(rules))):
            for items in sorted(rule, key=len) if number not in exits else ():
                if all(item.symbol in exits for item in items if item.low and isinstance(item.symbol, int)):
                    exits.setdefault(number, items)
        if len(exits) == known:
            return exits


def _character(ranges: Characters, rng: random.Random) -> str:
    plain = [chr(code) for low, high in ranges for code in range(max(low, 32), min(high, 126) + 1)]
    readable = [each for each in plain if each.isalnum()] if len(plain) > 62 else plain
    return rng.choice(readable) if readable else chr(rng.randint(*rng.choice(ranges)))


def walks(grammar: Grammar, vocabulary: Vocabulary, rng: random.Random) -> Iterator[str | None]:
    """For any constraint, over a vocabulary of single bytes."""
    while True:
        matcher, text = grammar.matcher(), b""
        while len(text) < _LONGEST:
            tokens = np.flatnonzero(matcher.allowed()).tolist()
            if matcher.complete and (not tokens or rng.random() < 0.3):
                break
            options = [vocabulary.pieces[token][0] for token in tokens]
            (token,) = rng.choices(tokens, [_weight(byte, len(options), len(text)) for byte in options])
            matcher.consume(token)
            text += vocabulary.pieces[token]
        yield text.decode() if matcher.complete else None


def _weight(byte: int, choices: int, length: int) -> float:
    """Prefers letters and digits, and closes strings, arrays and objects sooner as the text grows."""
    in_free_text = choices > 90
    if byte in _CLOSERS and (byte == ord('"') or not in_free_text):
        return math.sqrt(choices) * (0.6 + length / 200)
    if bytes([byte]).isalnum():
        return 0.1 if in_free_text and not bytes([byte]).islower() else 1
    return 1 if 0x20 < byte < 0x7F and not in_free_text else 0.001
