"""The `endpoint` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

import endpoint
from endpoint.cli import generate, serve
from endpoint.cli.bench import command as bench
from endpoint.cli.calibrate import command as calibrate
from endpoint.cli.check import command as check
from endpoint.cli.evaluation import command as evaluation
from endpoint.cli.pack import command as pack
from endpoint.errors import GenerationError, RequestError, SetupError

_COMMANDS = {
    "generate": generate,
    "eval": evaluation,
    "calibrate": calibrate,
    "serve": serve,
    "check": check,
    "pack": pack,
    "bench": bench,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="endpoint", description=endpoint.__doc__)
    parser.add_argument("--version", action="version", version=endpoint.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        # Abbreviated flags would stop working as soon as a later release adds a similar one.
        module.configure(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        return int(_COMMANDS[args.command].run(args))
    except (RequestError, SetupError, GenerationError) as error:
        print(f"endpoint {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
