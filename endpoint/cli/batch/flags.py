"""The flags that `generate`, `eval` and `calibrate` share, and what they mean."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from endpoint.cli import options
from endpoint.cli.batch.answers import read_questions
from endpoint.cli.batch.entries import JobOptions
from endpoint.cli.batch.output import Form
from endpoint.cli.batch.runner import FOREVER
from endpoint.errors import RequestError
from endpoint.settings import Settings
from endpoint.values import parse_json

SAMPLING_FLAGS = ("temperature", "top_p", "top_k", "min_p")
_VALUES = {
    **dict.fromkeys(SAMPLING_FLAGS, "as in transformers"),
    "seed": "the same seed gives the same samples",
    "adapter_id": "a named adapter, or base",
    "max_attempts": "the most attempts of exact and distinct",
    "particles": "how many particles smc keeps",
    "reasoning_effort": "for the chat template; none turns thinking off",
    "max_reasoning_tokens": "close the thought after this many tokens",
}
_SWITCHES = {
    "enable_thinking": "whether a reasoning model thinks first",
    "continue_final_message": "go on with the last assistant message",
    "add_generation_prompt": "whether to open a new assistant turn",
    "skip_special_tokens": "whether to leave special tokens out of the text",
}
_OTHERS = ("n", "stop", "distinct", "details", "probabilities", "template", "alignment", "max_new_tokens")


def add_flags(parser: argparse.ArgumentParser, *, needs_input: bool) -> None:
    files = parser.add_argument_group("files")
    files.add_argument("--input", metavar="FILE", required=needs_input, help="CSV or JSON Lines")
    files.add_argument("--prompt-column", metavar="NAME", help="the column or key that holds the prompts")
    files.add_argument("--keep", metavar="A,B", action="append", help="copy these columns to the output")
    files.add_argument("--encoding", metavar="NAME", help="of an input that is not Unicode, such as cp1252")
    files.add_argument("--output", metavar="FILE", help="JSON Lines, or CSV by its name; - for stdout")
    files.add_argument("--overwrite", action="store_true", help="replace files that hold other results")

    request = parser.add_argument_group("requests")
    request.add_argument("--system", metavar="TEXT", help="a system message before each prompt")
    request.add_argument("--questions", metavar="FILE.json", help="a list of questions to ask of each prompt")
    request.add_argument("-n", help="how many samples")
    request.add_argument("--distinct", action="store_true", default=None, help="no two samples are the same")
    request.add_argument("--details", action="store_true", default=None, help="add tokens to the output")
    request.add_argument(
        "--probabilities",
        action=argparse.BooleanOptionalAction,
        help="the odds of each choice, or the confidence in each field of a schema",
    )
    request.add_argument("--stop", action="append", metavar="TEXT", help="end before this; may be repeated")
    request.add_argument("--stop-token-ids", metavar="ID,ID", help="end at any of these tokens")
    request.add_argument("--chat-template-kwargs", metavar="JSON", help="variables for the chat template")
    for name, description in _VALUES.items():
        request.add_argument(_flag(name), metavar="VALUE", help=description)
    for name, description in _SWITCHES.items():
        request.add_argument(_flag(name), metavar="BOOL", nargs="?", const="true", help=description)
    options.add_grammar_flags(parser)
    options.add_settings_flags(parser)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def names_in(lists: Sequence[str] | None) -> list[str]:
    """The names in a flag that may be repeated and may hold several."""
    names = (name.strip() for text in lists or () for name in text.split(","))
    return list(dict.fromkeys(filter(None, names)))


def job_options(args: argparse.Namespace) -> tuple[str, JobOptions]:
    """The model's path, and what to do with each row."""
    path, settings = options.settings_from(args)
    has_time_limit = args.max_time is not None or settings.max_time != Settings().max_time
    # The ceilings protect a server from its callers. Here the caller owns the machine.
    settings = replace(settings, max_n=sys.maxsize, max_samples=sys.maxsize, max_time_limit=FOREVER)
    if not has_time_limit:
        settings = replace(settings, max_time=FOREVER)
    chosen: dict[str, Any] = {name: getattr(args, name) for name in (*_VALUES, *_SWITCHES, *_OTHERS)}
    chosen["grammar"] = options.constraint_from(args)
    if args.questions is not None:
        chosen["questions"] = read_questions(args.questions)
    if args.calibration and args.choice and args.probabilities is None:
        chosen["probabilities"] = True
    if args.chat_template_kwargs is not None:
        chosen["chat_template_kwargs"] = parse_json("--chat-template-kwargs", args.chat_template_kwargs)
    if args.stop_token_ids is not None:
        chosen["stop_token_ids"] = names_in([args.stop_token_ids])
    return path, JobOptions(settings, chosen, args.system, args.prompt_column, names_in(args.keep))


def output_form(args: argparse.Namespace) -> Form:
    """Only a job that reads columns writes a table. Any other writes JSON Lines under any name."""
    has_columns = args.prompt_column or args.keep
    return "csv" if has_columns and Path(args.output or "").suffix.lower() == ".csv" else "jsonl"


def refuse_one_file_twice(args: argparse.Namespace, *others: str | None) -> None:
    names = (args.input, args.output, args.grammar, args.schema, args.questions, args.calibration, *others)
    files = [os.path.realpath(name) for name in names if name]
    if len(set(files)) < len(files):
        raise RequestError("--output", "one file is named twice, and would be overwritten; name another")
