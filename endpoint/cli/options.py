"""Flags that several commands share."""

import argparse
from dataclasses import fields

from endpoint.errors import RequestError
from endpoint.files import read_text
from endpoint.request.constraint import Constraint, choice_constraint, parse_constraint, schema_constraint
from endpoint.settings import DEFAULT_MODEL, Settings, load_settings

_SETTINGS = {setting.name: setting for setting in fields(Settings) if setting.name != "model"}
_HELP = {
    "base_model": "load this base instead of the one that an adapter records",
    "adapters": "more adapters, as name=path,name=path",
    "quantization": "auto, none, 4bit or 8bit",
    "compile": "auto, on or off",
    "device": "such as cpu or cuda:0",
    "dtype": "such as bfloat16",
    "template": "chat or raw",
    "alignment": "mask, asap, exact or smc",
    "calibration": "a file from `endpoint calibrate`, which marks each answer accepted or not",
    "max_new_tokens": "the most tokens in a sample",
    "max_time": "the most seconds for a request",
}


def add_settings_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings", "Every setting is a flag, also those not listed here.")
    group.add_argument("--model", help=f"a model folder, adapter folder or Hub id (default: {DEFAULT_MODEL})")
    for name, setting in _SETTINGS.items():
        switch = {"nargs": "?", "const": "true"} if setting.type is bool else {}
        flag, description = f"--{name.replace('_', '-')}", _HELP.get(name, argparse.SUPPRESS)
        group.add_argument(flag, metavar="VALUE", help=description, **switch)  # type: ignore[arg-type]


def settings_from(args: argparse.Namespace) -> tuple[str, Settings]:
    path = args.model or ""
    return path, load_settings(path, **{name: getattr(args, name) for name in _SETTINGS})


def add_grammar_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--grammar", metavar="FILE", help="a GBNF grammar whose start rule is root")
    group.add_argument("--schema", metavar="FILE", help="a JSON Schema")
    group.add_argument("--regex", metavar="PATTERN", help="a pattern for the whole text")
    group.add_argument("--choice", metavar="TEXT", action="append", help="one allowed text; repeat the flag")


def constraint_from(args: argparse.Namespace) -> Constraint | None:
    if args.grammar is not None:
        if constraint := parse_constraint(read_text(args.grammar), args.grammar):
            return constraint
        raise RequestError(args.grammar, "is empty; write a grammar in it, or leave out --grammar")
    if args.schema is not None:
        return schema_constraint(read_text(args.schema), args.schema)
    if args.regex is not None:
        return parse_constraint({"type": "regex", "value": args.regex}, "--regex")
    return choice_constraint(args.choice, "--choice") if args.choice else None
