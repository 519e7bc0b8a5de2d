"""Say what would be loaded, and what is wrong, before anything is deployed."""

import argparse

from endpoint.cli import options
from endpoint.cli.check.report import Report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Given a grammar and no model, it checks the grammar alone and downloads nothing."
    parser.add_argument("--no-weights", action="store_true", help="read only the configs and the tokenizer")
    options.add_grammar_flags(parser)
    options.add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    path, settings = options.settings_from(args)
    names = (args.grammar, args.schema, args.regex and "--regex", args.choice and "--choice")
    constrained = any(name is not None for name in names)
    report = Report()
    with report.section():
        if constraint := options.constraint_from(args):
            from endpoint.cli.check.grammar import check_grammar

            check_grammar(constraint, next(filter(None, names), "--regex"), settings, report)
    if path or settings.model or settings.base_model or not constrained:
        from endpoint.cli.check.model import check_model

        with report.section():
            check_model(path, settings, report, weights=not (args.no_weights or report.problems))
    report.fact("result", report.verdict())
    return 1 if report.problems else 0
