"""Fit a question's odds to labelled rows, and find the threshold that keeps the error below a limit."""

import argparse
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from endpoint.calibration import Calibration, Weights
from endpoint.cli.batch import flags
from endpoint.cli.batch.entries import Record
from endpoint.cli.batch.notes import Notes
from endpoint.cli.batch.output import open_output
from endpoint.cli.batch.runner import run_entries
from endpoint.cli.batch.sinks import beside, claimed, refuse_to_erase, replacing
from endpoint.cli.evaluation import command as evaluation
from endpoint.cli.evaluation.judging import judge
from endpoint.errors import RequestError
from endpoint.values import as_float


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Here --output is the calibration file, which --calibration then names."
    parser.add_argument(
        "--max-error", metavar="E", required=True, help="the most error among accepted answers, such as 0.05"
    )
    evaluation.configure(parser)


def run(args: argparse.Namespace) -> int:
    max_error = _max_error(args.max_error)
    _check(args)
    # Imported late, so that a missing scipy is explained and other mistakes are reported quickly.
    from endpoint.cli.calibrate import promises

    path, job = flags.job_options(args)
    # The odds to fit are the model's own, also in a folder that was packed with an earlier calibration.
    job = replace(job, settings=replace(job.settings, calibration=None))
    file = Path(args.output)
    with ExitStack() as stack:
        stack.enter_context(claimed(file))
        notes = stack.enter_context(closing(Notes()))
        examples = evaluation.read_examples(args, job, notes)
        if not examples:
            return 1
        promises.require_rows(args.input, examples, max_error)
        # The answers wait here, so that an interrupted run goes on.
        answers = beside(file, "answers")
        output = stack.enter_context(open_output(str(answers), "jsonl", resumable=True, overwrite=True))

        from endpoint.service import Service

        service = stack.enter_context(closing(Service(path, job.settings)))
        info = service.info()
        (name,) = evaluation.adapter_names(args, info)
        examples = [replace(each, entry=evaluation.for_adapter(each.entry, name)) for each in examples]
        entries = [example.entry for example in examples]
        records: list[Record] = []
        run_entries(service, entries, output, notes, collect=records.append)
        answers.unlink(missing_ok=True)
        if not records:
            raise RequestError("--input", "no row was answered, so there is nothing to fit")
        outcomes = judge(examples, [name], records, notes)[name]
        found = promises.find(service, outcomes, records, max_error, notes)

    model = (
        info["model_id"] if name == info["default_adapter"] else f"the adapter {name} of {info['model_id']}"
    )
    weights = Weights(info["adapter_fingerprints"][name], model, info["quantization"], info["dtype"])
    calibration = Calibration(max_error, weights, tuple(each.question for each in found))
    print(promises.as_json(found) if args.json else "\n\n".join(map(str, found)))
    passed = [each.question.threshold is not None for each in found]
    if any(passed):
        with replacing(file) as written:
            written.write(calibration.as_json())
    if args.report:
        evaluation.write_report(args, info["model_id"], {name: outcomes}, found)
    if not any(passed):
        raise RequestError("--max-error", f"cannot be promised from these rows, so {file} was not written")
    return int(notes.failed or not all(passed))


def _max_error(text: str) -> float:
    share = as_float("--max-error", text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 < share < 1:
        raise RequestError("--max-error", f"must be above 0 and below 1, such as 0.05 or 5%, not {text}")
    return share


def _check(args: argparse.Namespace) -> None:
    if args.output is None or Path(args.output).is_dir() or args.output == "-":
        raise RequestError("--output", "must name the calibration file to write, such as calibration.json")
    evaluation.check(args)
    if not args.overwrite:
        refuse_to_erase(Path(args.output))
    if not (args.questions or len(set(args.choice or ())) > 1) or args.probabilities is False:
        reason = "is missing: only the odds of labels can be calibrated; give it, or --choice for each label"
        raise RequestError("--questions", reason)
    if len(flags.names_in(args.compare)) > 1:
        raise RequestError("--compare", "a calibration holds for one adapter; run it for each")
    if args.calibration:
        raise RequestError("--calibration", "applies a file; name the one to write with --output")
