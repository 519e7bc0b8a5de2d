"""Score adapters on labelled rows: validity, accuracy, calibration, and what a person should check."""

import argparse
import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from endpoint.cli.batch import flags
from endpoint.cli.batch.entries import Entry, JobOptions, Record
from endpoint.cli.batch.notes import Notes
from endpoint.cli.batch.output import open_output
from endpoint.cli.batch.rows import read_rows
from endpoint.cli.batch.runner import run_entries
from endpoint.cli.batch.sinks import refuse_to_erase, require_stdout, writing
from endpoint.cli.evaluation.judging import RowOutcome, judge
from endpoint.cli.evaluation.labels import Example, examples_from, label_columns
from endpoint.errors import RequestError, SetupError
from endpoint.request import Request

if TYPE_CHECKING:
    from endpoint.cli.calibrate.promises import Promise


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
    check(args)
    path, job = flags.job_options(args)
    with ExitStack() as stack:
        notes = stack.enter_context(closing(Notes()))
        examples = read_examples(args, job, notes)
        if not examples:
            return 1
        output = stack.enter_context(
            open_output(args.output, flags.output_form(args), resumable=True, overwrite=args.overwrite)
        )

        # Imported late, so that mistakes in the command are reported before these have loaded.
        from endpoint.cli.evaluation.scores import score
        from endpoint.cli.evaluation.table import as_text
        from endpoint.service import Service

        service = stack.enter_context(closing(Service(path, job.settings)))
        info = service.info()
        names = adapter_names(args, info)
        # A row's entries are neighbours, so every adapter is in every batch.
        entries = [for_adapter(example.entry, name) for example in examples for name in names]
        records: list[Record] = []
        run_entries(service, entries, output, notes, collect=records.append)
        outcomes = judge(examples, names, records, notes)

    scores = {name: score(outcomes[name]) for name in names}
    print(json.dumps(scores, indent=2, default=asdict) if args.json else as_text(scores))
    if args.report:
        write_report(args, info["model_id"], outcomes)
    return int(notes.failed)


def write_report(
    args: argparse.Namespace,
    model: str,
    outcomes: Mapping[str, Sequence[RowOutcome]],
    promises: Sequence["Promise"] = (),
) -> None:
    from endpoint.cli.evaluation.report import as_html

    page = as_html(Path(args.input).name, model, outcomes, promises)
    with writing(args.report):
        Path(args.report).write_text(page, encoding="utf-8", errors="backslashreplace")


def check(args: argparse.Namespace) -> None:
    """What would otherwise fail only after the model has answered every row."""
    require_stdout()
    flags.refuse_one_file_twice(args, args.report)
    if args.output == "-":
        raise RequestError("--output", "stdout has the scores; name a file for the answers")
    if args.compare and args.adapter_id:
        raise RequestError("--adapter-id", "cannot be combined with --compare; list it there")
    if args.report and (Path(args.report).is_dir() or not Path(args.report).parent.is_dir()):
        raise RequestError(args.report, "cannot be written; name a file in a folder that exists")
    if args.report and not args.overwrite:
        refuse_to_erase(Path(args.report))
    needed = ["scipy", "matplotlib", "jinja2"] if args.report else ["scipy"]
    if missing := [package for package in needed if not find_spec(package)]:
        raise SetupError(f"this needs {' and '.join(missing)}; run: pip install 'grammar-endpoint[eval]'")


def adapter_names(args: argparse.Namespace, info: Mapping[str, Any]) -> list[str]:
    loaded = info["adapters"]
    names = flags.names_in(args.compare) or [args.adapter_id or info["default_adapter"]]
    for name in names:
        if name not in loaded:
            remedy = f"use one of {', '.join(loaded)}, or load it with --adapters {name}=PATH"
            raise RequestError("--compare", f"{name!r} is not being served; {remedy}")
    return names


def read_examples(args: argparse.Namespace, job: JobOptions, notes: Notes) -> list[Example]:
    columns = label_columns(flags.names_in(args.expected))
    keep = list(dict.fromkeys([*job.keep, *(column.name for column in columns)]))
    samples = any(getattr(args, name) is not None for name in flags.SAMPLING_FLAGS)
    options = dict(job.options)
    if not samples and args.alignment in (None, "mask"):
        # The scores must be repeatable, whatever the checkpoint recommends for chat.
        options["do_sample"] = False
    job = replace(job, keep=keep, options=options)
    rows = read_rows(args.input, job.prompt_column, keep, notes, args.encoding)
    entries = job.entries_for_rows(rows, notes)
    if any(entry.request.n != 1 or entry.call.batch for entry in entries):
        raise RequestError("n", "a row has one label, so it takes one prompt and one sample")
    if args.probabilities is None:
        entries = [replace(entry, request=_with_confidence(entry.request)) for entry in entries]
    return examples_from(entries, rows, columns, notes)


def _with_confidence(request: Request) -> Request:
    has_odds = request.constraint is not None and request.constraint.kind in ("choice", "json")
    if has_odds and request.tools is None:
        return replace(request, probabilities=True)
    return request


def for_adapter(entry: Entry, name: str) -> Entry:
    return replace(entry, request=replace(entry.request, adapter=name), label=entry.label | {"adapter": name})
