"""Print samples for a prompt, or for each line of a JSON Lines file."""

import argparse
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from endpoint.cli import options
from endpoint.dialects import handler as inference
from endpoint.errors import RequestError
from endpoint.files import read_text
from endpoint.request import Request
from endpoint.settings import Settings
from endpoint.values import canonical_name, parse_json

if TYPE_CHECKING:
    from endpoint.decoding.aligned.trie import Trie
    from endpoint.service import Service

_VALUE_FLAGS = ("temperature", "top_p", "top_k", "min_p", "seed", "adapter_id", "max_attempts", "particles")
_OPTIONS = (*_VALUE_FLAGS, "n", "stop", "distinct", "details", "template", "alignment", "max_new_tokens")
_FOREVER = 1e9


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", help="one user turn, or with --template raw the whole prompt")
    parser.add_argument(
        "--input", metavar="FILE", help="JSON Lines: a payload, a string or messages on each line"
    )
    parser.add_argument("--output", metavar="FILE", help="write JSON Lines as samples finish; - for stdout")
    parser.add_argument(
        "--state", metavar="FILE", help="resume what alignment learned from FILE, and save it"
    )
    parser.add_argument("-n", help="how many samples")
    parser.add_argument(
        "--distinct", action="store_true", default=None, help="no two samples have the same text"
    )
    parser.add_argument("--details", action="store_true", default=None, help="add tokens to the JSON output")
    parser.add_argument(
        "--stop", action="append", metavar="TEXT", help="end before this text; may be repeated"
    )
    for name in _VALUE_FLAGS:
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="VALUE")
    options.add_grammar_flags(parser)
    options.add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    if (args.prompt is None) == (args.input is None):
        raise RequestError("prompt", "give either a prompt or --input FILE")
    if args.state and args.input:
        raise RequestError("--state", "belongs to one prompt; leave out --input")
    files = [
        os.path.realpath(f) for f in (args.input, args.output, args.state, args.grammar, args.schema) if f
    ]
    if len(set(files)) < len(files):
        raise RequestError("--output", "one file is named twice, and would be overwritten; name another")
    path, settings = options.settings_from(args)
    # The ceilings protect a server from its callers. Here the caller owns the machine.
    own_time = args.max_time is not None or settings.max_time != Settings().max_time
    settings = replace(
        settings,
        max_n=sys.maxsize,
        max_time_limit=_FOREVER,
        max_time=settings.max_time if own_time else _FOREVER,
    )
    flags = {name: getattr(args, name) for name in _OPTIONS} | {"grammar": options.constraint_from(args)}
    calls, unreadable = _read_calls(args, flags, settings)

    from endpoint.cli.output import Runs
    from endpoint.service import Service

    with ExitStack() as stack:
        service = stack.enter_context(closing(Service(path, settings)))
        resuming = bool(args.state) and os.path.exists(args.state)
        trie = (
            stack.enter_context(_kept(service, calls[0][1].requests[0], Path(args.state)))
            if args.state
            else None
        )
        runs = Runs(
            service, trie, args.output or ("-" if args.input or args.details else None), append=resuming
        )
        return stack.enter_context(closing(runs)).run(calls) or int(unreadable > 0)


def _read_calls(
    args: argparse.Namespace, flags: dict[str, Any], settings: Settings
) -> tuple[list[tuple[int | None, inference.Call]], int]:
    """Each call with its line number, and how many lines were bad."""
    # Also with --input, so that a bad flag is reported once and not for every line.
    alone = inference.parse({"inputs": args.prompt or "", **flags}, settings)
    if args.input is None:
        return [(None, alone)], 0
    calls: list[tuple[int | None, inference.Call]] = []
    # Not `splitlines`, which also breaks at characters that JSON allows inside a string.
    lines = [
        (number, line) for number, line in enumerate(read_text(args.input).split("\n"), 1) if line.strip()
    ]
    if not lines:
        raise RequestError(args.input, "is empty; put one JSON value on each line")
    for number, line in lines:
        try:
            calls.append((number, _line_call(parse_json("the line", line), flags, settings)))
        except RequestError as error:
            print(f"line {number}: {str(error).replace('at line 1, ', 'at ')}", file=sys.stderr)
    return calls, len(lines) - len(calls)


def _line_call(value: object, flags: dict[str, Any], settings: Settings) -> inference.Call:
    """What a line says outranks the flags."""
    payload = value if isinstance(value, Mapping) else {"inputs": value}
    nested = [part for key, part in payload.items() if canonical_name(key) == "parameters"]
    own = {
        inference.option_name(key)
        for part in (payload, *nested)
        if isinstance(part, Mapping)
        for key in part
        if part[key] is not None
    }
    defaults = {name: flag for name, flag in flags.items() if name not in own and flag is not None}
    call = inference.parse({**payload, **defaults}, settings)
    if call.best_of > 1:
        raise RequestError(
            "best_of", "is not available here, where samples are written as they finish; use n"
        )
    return call


@contextmanager
def _kept(service: "Service", request: Request, file: Path) -> Iterator["Trie"]:
    from endpoint.decoding.aligned.file import load_trie, save_trie

    if request.distinct:
        raise RequestError("--state", "cannot be combined with --distinct, which prunes what it learns")
    setup = service.setup_of(request)
    with service.tries.use(None) as trie:
        if file.exists():
            load_trie(file, trie, setup)
        # Saved now as well: a bad path fails early, and after a crash the same seed draws new samples.
        save_trie(file, trie, setup, trie.runs + 1)
        try:
            yield trie
        finally:
            service.close()  # The trie is the model thread's until that ends.
            save_trie(file, trie, setup, trie.runs)
