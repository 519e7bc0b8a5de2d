"""Compiles a grammar with no model, and draws a few of its strings."""

import json
import random
import re
import time
from collections.abc import Iterator
from itertools import islice

from transformers import ByT5Tokenizer

from endpoint.cli.check.examples import derivations, walks
from endpoint.cli.check.report import Report
from endpoint.errors import RequestError
from endpoint.grammar.gbnf import parse_gbnf
from endpoint.grammar.grammar import Grammar, GrammarCache
from endpoint.grammar.limits import Budget
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request.constraint import Constraint
from endpoint.settings import Settings

_KINDS = {"ebnf": "GBNF", "json": "JSON Schema", "regex": "regular expression", "choice": "list of choices"}
_EXAMPLES, _TRIES, _SECONDS = 5, 200, 5.0


def check_grammar(constraint: Constraint, name: str, settings: Settings, report: Report) -> None:
    # One token for each byte, and no files to download.
    tokenizer = ByT5Tokenizer(extra_ids=0)
    vocabulary = Vocabulary(tokenizer, len(tokenizer), ())
    try:
        grammar = GrammarCache(vocabulary, settings).get(constraint)
        report.fact("grammar", f"{name} compiles as {_KINDS[constraint.kind]}")
        for warning in grammar.warnings:
            report.warn(f"{name}: {warning.removeprefix('grammar: ')}")
        rng = random.Random(0)
        if constraint.kind == "ebnf":
            rules, start, _ = parse_gbnf(constraint.source, settings, Budget(settings))
            examples = _examples(grammar, derivations(rules, start, rng))
        else:
            examples = _examples(grammar, walks(grammar, vocabulary, rng))
    except RequestError as error:
        excerpt = _excerpt(constraint.source, error.reason) if constraint.kind == "ebnf" else ""
        report.problem(f"{name}: {error.reason}{excerpt}")
        return
    if examples:
        quoted = constraint.kind != "json"
        report.fact("examples", "\n".join(_printable(text, quoted) for text in examples))
    else:
        report.warn(f"{name}: no example was found by chance; see that its conditions can all be met")


def _excerpt(source: str, reason: str) -> str:
    found = re.match(r"line (\d+), column (\d+)", reason)
    lines = source.split("\n")
    if not found or int(found[1]) > len(lines):
        return ""
    column = int(found[2]) - 1
    start = max(column - 60, 0)
    line = lines[int(found[1]) - 1][start : column + 40].replace("\t", " ")
    return f"\n  {line}\n  {' ' * (column - start)}^"


def _printable(text: str, quoted: bool) -> str:
    shown = json.dumps(text, ensure_ascii=False) if quoted else re.sub(r"[\t\r\n]", " ", text)
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in shown)


def _examples(grammar: Grammar, candidates: Iterator[str | None]) -> list[str]:
    deadline, found = time.monotonic() + _SECONDS, set[str]()
    for text in islice(candidates, _TRIES):
        if text is not None and text not in found and grammar.accepts(text):
            found.add(text)
        if len(found) == _EXAMPLES or time.monotonic() > deadline:
            break
    return sorted(found, key=lambda text: (len(text), text))
