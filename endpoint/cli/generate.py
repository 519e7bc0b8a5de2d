"""Generate text for a prompt, or for each row of a CSV or JSON Lines file."""

import argparse
import os
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from endpoint.cli.batch import flags
from endpoint.cli.batch.entries import Entry, JobOptions
from endpoint.cli.batch.notes import Notes
from endpoint.cli.batch.output import Form, open_output
from endpoint.cli.batch.rows import read_rows
from endpoint.cli.batch.runner import run_entries
from endpoint.cli.batch.sinks import claimed
from endpoint.errors import RequestError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", help="one user turn, or with --template raw the whole prompt")
    parser.add_argument(
        "--state", metavar="FILE", help="resume what alignment learned from FILE, and save it"
    )
    flags.add_flags(parser, needs_input=False)


def run(args: argparse.Namespace) -> int:
    if (args.prompt is None) == (args.input is None):
        raise RequestError("prompt", "give either a prompt or --input FILE")
    if args.state and args.input:
        raise RequestError("--state", "belongs to one prompt; leave out --input")
    if args.input is None and (args.prompt_column or args.keep):
        raise RequestError("--input", "is missing; --prompt-column and --keep name its columns")
    flags.refuse_one_file_twice(args, args.state)
    path, job = flags.job_options(args)

    with ExitStack() as stack:
        notes = stack.enter_context(closing(Notes()))
        entries = _entries(args, job, notes)
        if not entries:
            return 1
        if args.state:
            stack.enter_context(claimed(Path(args.state)))
        has_state = bool(args.state) and os.path.exists(args.state)
        output = stack.enter_context(
            open_output(
                args.output or "-",
                _form(args),
                resumable=bool(args.input),
                overwrite=args.overwrite,
                append=has_state,
            )
        )

        # Imported late, so that mistakes in the command are reported before torch has loaded.
        from endpoint.cli.batch.state import as_learned, kept_trie
        from endpoint.service import Service

        service = stack.enter_context(closing(Service(path, job.settings)))
        trie = None
        if args.state:
            request = as_learned(service, entries[0].request, Path(args.state))
            entries = [replace(entries[0], request=request)]
            trie = stack.enter_context(kept_trie(service, request, Path(args.state)))
        run_entries(service, entries, output, notes, trie=trie)
        return int(notes.failed)


def _entries(args: argparse.Namespace, job: JobOptions, notes: Notes) -> list[Entry]:
    if args.input is None:
        return [job.entry_for_prompt(args.prompt)]
    rows = read_rows(args.input, job.prompt_column, job.keep, notes, args.encoding)
    return job.entries_for_rows(rows, notes)


def _form(args: argparse.Namespace) -> Form:
    if args.output or args.input or args.details or args.probabilities or args.questions or args.calibration:
        return flags.output_form(args)
    return "text"
