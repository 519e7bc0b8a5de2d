"""Writing rules in llguidance's Lark without changing their language.

Its lexer is greedy and never backs up, so `[a-z]+` followed by `"end"` would match nothing as two lexemes.
A grammar without recursion therefore becomes one lexeme, and any other gets one lexeme per character,
except for runs that provably compete with nothing.
"""

import json
from collections.abc import Iterable

from endpoint.decoding.rules import Characters, Item, Rule, survey
from endpoint.decoding.runs import separate_runs
from endpoint.errors import RequestError
from endpoint.settings import Settings


def rules_to_lark(rules: list[Rule], start: int, settings: Settings) -> str:
    """`rules` must be pruned."""
    order, depth, _, recursive = survey(rules, start)
    if depth > settings.max_grammar_depth:
        reason = f"rules nest {depth} deep, above max_grammar_depth ({settings.max_grammar_depth})"
        raise RequestError("grammar", f"{reason}; replace chains of rules with repetition")
    prefix = "r" if recursive else "T"
    rules, runs = separate_runs(rules, order) if recursive else (rules, set())
    lines = [f"start: {prefix}{start}"]
    for number in survey(rules, start).order if runs else order:
        alternatives = [" ".join(_item(item, prefix) for item in items) or '""' for items in rules[number]]
        if number in runs:
            alternatives[0] = alternatives[0].removesuffix("/") + "+/"
        lines.append(f"{prefix}{number}: {' | '.join(alternatives)}")
    return "\n".join(lines)


def choices_to_lark(choices: Iterable[str]) -> str:
    return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, dict.fromkeys(choices)))}"


def literal(text: str) -> str:
    """A Lark string that matches exactly `text`."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def character_class(ranges: Characters) -> str:
    """A regex for one character of a set that is not empty."""
    parts = (escaped(low) if low == high else f"{escaped(low)}-{escaped(high)}" for low, high in ranges)
    return f"[{''.join(parts)}]"


def escaped(point: int) -> str:
    return chr(point) if point < 128 and chr(point).isalnum() else f"\\x{{{point:x}}}"


def quantifier(item: Item) -> str:
    short = {(1, 1): "", (0, 1): "?", (0, None): "*", (1, None): "+"}
    return short.get((item.low, item.high), f"{{{item.low},{'' if item.high is None else item.high}}}")


def _item(item: Item, prefix: str) -> str:
    if isinstance(item.symbol, int):
        body = f"{prefix}{item.symbol}"
    elif isinstance(item.symbol, tuple):
        body = f"/{character_class(item.symbol)}/"
    elif prefix == "T" or len(item.symbol) == 1:
        body = literal(item.symbol)
    else:
        body = " ".join(map(literal, item.symbol))
        body = f"({body})" if quantifier(item) else body
    return body + quantifier(item)
