"""Writing rules in llguidance's Lark without changing their language.

Its lexer is greedy and never backs up, so `[a-z]+` followed by `"end"` would match nothing as two lexemes.
A grammar without recursion therefore becomes one lexeme, and any other gets one lexeme per character,
except for runs that provably compete with nothing.
"""

import json
from collections.abc import Iterable

from endpoint.errors import RequestError
from endpoint.grammar.lexemes import separate_runs
from endpoint.grammar.loops import loops_for_tails
from endpoint.grammar.rules import Characters, Item, Rule, survey
from endpoint.settings import Settings


def rules_to_lark(rules: list[Rule], start: int, settings: Settings, one_lexeme: bool = True) -> str:
    """`rules` must be pruned. Without `one_lexeme`, they stay rules even if none is recursive."""
    depth = survey(rules, start).depth
    if depth > settings.max_grammar_depth:
        reason = f"rules nest {depth} deep, above max_grammar_depth ({settings.max_grammar_depth})"
        raise RequestError("grammar", f"{reason}; replace chains of rules with repetition")
    rules = loops_for_tails(rules)
    order, _, _, recursive = survey(rules, start)
    as_rules = bool(recursive) or not one_lexeme
    prefix = "r" if as_rules else "T"
    rules, runs = separate_runs(rules, order) if as_rules else (rules, set())
    lines = [f"start: {prefix}{start}"]
    # llguidance has room for 65,000 symbols, and spends one on each mention of a lexeme, so each gets a rule.
    lexemes: dict[str, str] = {}

    def atom(symbol: int | str | Characters) -> str:
        if isinstance(symbol, int):
            return f"{prefix}{symbol}"
        if as_rules and isinstance(symbol, str) and len(symbol) > 1:
            return f"({' '.join(map(atom, symbol))})"
        lexeme = literal(symbol) if isinstance(symbol, str) else f"/{character_class(symbol)}/"
        return lexemes.setdefault(lexeme, f"c{len(lexemes)}") if as_rules else lexeme

    for number in survey(rules, start).order if runs else order:
        alternatives = [
            " ".join(atom(i.symbol) + quantifier(i) for i in items) or '""' for items in rules[number]
        ]
        if number in runs and isinstance(ranges := rules[number][0][0].symbol, tuple):
            alternatives[0] = f"/{character_class(ranges)}+/"
        lines.append(f"{prefix}{number}: {' | '.join(alternatives)}")
    return "\n".join([*lines, *(f"{name}: {lexeme}" for lexeme, name in lexemes.items())])


def choices_to_lark(choices: Iterable[str]) -> str:
    return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, dict.fromkeys(choices)))}"


def literal(text: str) -> str:
    """A Lark string that matches exactly `text`."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def character_class(ranges: Characters) -> str:
    """A regex for one character of a set that is not empty."""
    parts = (_escaped(low) if low == high else f"{_escaped(low)}-{_escaped(high)}" for low, high in ranges)
    return f"[{''.join(parts)}]"


def _escaped(point: int) -> str:
    return chr(point) if point < 128 and chr(point).isalnum() else f"\\x{{{point:x}}}"


def quantifier(item: Item) -> str:
    short = {(1, 1): "", (0, 1): "?", (0, None): "*", (1, None): "+"}
    return short.get((item.low, item.high), f"{{{item.low},{'' if item.high is None else item.high}}}")
