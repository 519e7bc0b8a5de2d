"""Score adapters on labelled rows: validity, accuracy, calibration, and what a person should check."""

import argparse
import json
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from endpoint.cli.batch import flags
from endpoint.cli.batch.destination import Destination, open_destination
from endpoint.cli.batch.feeder import run_orders
from endpoint.cli.batch.notes import Notes
from endpoint.cli.batch.orders import Order, Recipe, Record
from endpoint.cli.batch.rows import read_rows
from endpoint.cli.batch.sinks import StreamSink, require_stdout, unwritable
from endpoint.cli.evaluation.judging import judge
from endpoint.cli.evaluation.labels import Example, LabelColumn, examples_from, label_columns
from endpoint.errors import RequestError, SetupError
from endpoint.request import Request


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--expected",
        metavar="COLUMN",
        required=True,
        action="append",
        help="the column of right answers; under a schema also one for each field, as A,B or COLUMN=FIELD",
    )
    parser.add_argument("--compare", metavar="base,NAME", action="append", help="the adapters to score")
    parser.add_argument("--report", metavar="FILE.html", help="write a report with plots and mistakes")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    flags.add_flags(parser, needs_input=True)


def run(args: argparse.Namespace) -> int:
    _check(args)
    path, recipe = flags.recipe_from(args)
    columns = label_columns(flags.names_in(args.expected))
    with ExitStack() as stack:
        notes = stack.enter_context(closing(Notes()))
        examples = _read_examples(args, recipe, columns, notes)
        if not examples:
            return 1
        destination = Destination()
        if args.output:
            form = flags.output_form(args)
            destination = stack.enter_context(open_destination(args.output, form, resumable=True))

        # Imported late, so that mistakes in the command are reported before these have loaded.
        from endpoint.cli.evaluation.scores import score
        from endpoint.cli.evaluation.table import as_text
        from endpoint.service import Service

        service = stack.enter_context(closing(Service(path, recipe.settings)))
        info = service.info()
        names = flags.names_in(args.compare) or [args.adapter_id or info["default_adapter"]]
        _check_names(names, info["adapters"])
        # A row's orders are neighbours, so every adapter is in every batch.
        orders = [_for_adapter(example.order, name) for example in examples for name in names]
        records: list[Record] = []
        run_orders(service, orders, destination, notes, collect=records.append)
        outcomes = judge(examples, names, records, notes)

    scores = {name: score(outcomes[name]) for name in names}
    as_data = {name: asdict(scores[name]) for name in names}
    StreamSink(None).write(json.dumps(as_data, indent=2) if args.json else as_text(scores), threading.Event())
    if args.report:
        from endpoint.cli.evaluation.report import as_html

        page = as_html(Path(args.input).name, info["model_id"], outcomes, scores)
        try:
            Path(args.report).write_text(page, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise unwritable(args.report, error) from None
    return int(notes.failed)


def _check(args: argparse.Namespace) -> None:
    """What would otherwise fail only after the model has answered every row."""
    require_stdout()
    flags.refuse_one_file_twice(args, args.report)
    if args.output == "-":
        raise RequestError("--output", "stdout has the scores; name a file for the answers")
    if args.compare and args.adapter_id:
        raise RequestError("--adapter-id", "cannot be combined with --compare; list it there")
    if args.report and (Path(args.report).is_dir() or not Path(args.report).parent.is_dir()):
        raise RequestError(args.report, "cannot be written; name a file in a folder that exists")
    needed = ["scipy", "matplotlib", "jinja2"] if args.report else ["scipy"]
    if missing := [package for package in needed if not find_spec(package)]:
        raise SetupError(f"this needs {' and '.join(missing)}; run: pip install 'grammar-endpoint[eval]'")


def _check_names(names: Sequence[str], loaded: Sequence[str]) -> None:
    for name in names:
        if name not in loaded:
            remedy = f"use one of {', '.join(loaded)}, or load it with --adapters {name}=PATH"
            raise RequestError("--compare", f"{name!r} is not being served; {remedy}")


def _read_examples(
    args: argparse.Namespace, recipe: Recipe, columns: Sequence[LabelColumn], notes: Notes
) -> list[Example]:
    keep = list(dict.fromkeys([*recipe.keep, *(column.name for column in columns)]))
    samples = any(getattr(args, name) is not None for name in flags.SAMPLING_FLAGS)
    options = dict(recipe.options)
    if not samples and args.alignment in (None, "mask"):
        # The scores must be repeatable, whatever the checkpoint recommends for chat.
        options["do_sample"] = False
    recipe = replace(recipe, keep=keep, options=options)
    rows = read_rows(args.input, recipe.prompt_column, keep, notes, args.encoding)
    orders = recipe.orders_for_rows(rows, notes)
    if any(order.request.n != 1 or order.call.batch for order in orders):
        raise RequestError("n", "a row has one label, so it takes one prompt and one sample")
    if args.probabilities is None:
        orders = [replace(order, request=_with_confidence(order.request)) for order in orders]
    return examples_from(orders, rows, columns, notes)


def _with_confidence(request: Request) -> Request:
    has_odds = request.constraint is not None and request.constraint.kind in ("choice", "json")
    if has_odds and request.tools is None:
        return replace(request, probabilities=True)
    return request


def _for_adapter(order: Order, name: str) -> Order:
    return replace(order, request=replace(order.request, adapter=name), label=order.label | {"adapter": name})
