"""Say what would be loaded, and what is wrong, before anything is deployed."""

import argparse

from endpoint.calibration import read_calibration
from endpoint.cli import options
from endpoint.cli.check.report import Report
from endpoint.request import Request


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Given a grammar and no model or prompt, it checks the grammar alone and downloads nothing."
    )
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--no-weights", action="store_true", help="read only the configs and the tokenizer")
    depth.add_argument("--prompt", metavar="TEXT", help="run this under the grammar, and show the warnings")
    options.add_grammar_flags(parser)
    options.add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    path, settings = options.settings_from(args)
    names = (args.grammar, args.schema, args.regex and "--regex", args.choice and "--choice")
    constrained = any(name is not None for name in names)
    report = Report()
    constraint = None
    with report.section():
        if constraint := options.constraint_from(args):
            from endpoint.cli.check.grammar import check_grammar

            check_grammar(constraint, next(filter(None, names), "--regex"), settings, report)
    if settings.calibration:
        with report.section():
            report.fact("calibration", str(read_calibration(settings.calibration)))
    if path or settings.model or settings.base_model or args.prompt is not None or not constrained:
        from endpoint.cli.check.model import check_model

        with report.section():
            # The seed makes a second check show the same reply.
            request = None if args.prompt is None else Request(args.prompt, constraint=constraint, seed=0)
            check_model(path, settings, report, request, weights=not (args.no_weights or report.problems))
    report.fact("result", report.verdict())
    return 1 if report.problems else 0
