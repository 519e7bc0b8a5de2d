"""Make a model or adapter folder into a repository that Inference Endpoints runs."""

import argparse
import os
import shlex
import textwrap
from dataclasses import fields
from pathlib import Path

import endpoint
from endpoint.cli import options
from endpoint.errors import SetupError
from endpoint.settings import Settings, load_settings

# The upload deletes what is under endpoint/ on the Hub and not here, such as an earlier release's modules.
_NEXT_STEPS = """
Check it:
  endpoint check --model {folder}
Upload it:
  hf upload {repo} {folder} . --private --delete 'endpoint/*' \\
    {exclusions}
Deploy it (this is billed; `hf endpoints hardware` lists other machines):
{deploy}
A private or gated base also needs `--secrets HF_TOKEN`."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Settings given as flags go into endpoint.toml. Run it again to upgrade the folder."
    parser.add_argument("folder", help="a model or adapter folder or, with --model, an empty or new one")
    parser.add_argument("--repo", metavar="USER/NAME", help="the Hub repository, for the printed commands")
    parser.add_argument(
        "--force", action="store_true", help="replace your files and README.md, keeping NAME.orig"
    )
    options.add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    from endpoint.cli.check.placement import quoted_repo
    from endpoint.cli.pack.repository import pack
    from endpoint.cli.pack.survey import survey

    folder = Path(os.path.abspath(Path(args.folder).expanduser()))
    flags = {each.name: value for each in fields(Settings) if (value := getattr(args, each.name))}
    read = load_settings(**flags)
    try:
        packed = pack(folder, {name: getattr(read, name) for name in flags}, args.force)
    except OSError as error:
        raise SetupError(f"cannot write to {error.filename or folder}: {error.strerror}") from None
    print(f"Packed {args.folder} with grammar-endpoint {endpoint.__version__}.", *packed.notes, sep="\n")
    for warning in packed.warnings:
        print(f"Warning: {warning}.")
    placement, unknown = survey(folder, packed.settings)
    heading = "Hosts, as far as the configs could be read:" if unknown else "Hosts:"
    print("", heading, _indented(placement.hosts()), sep="\n")
    if gpus := placement.gpus():
        print("GPUs, estimated:", _indented(gpus), sep="\n")
    for reason in unknown:
        print(f"{reason}.")
    steps = _NEXT_STEPS.format(
        folder=shlex.quote(str(folder)),
        repo=quoted_repo(folder.name, args.repo),
        exclusions=shlex.join(word for pattern in packed.exclusions for word in ("--exclude", pattern)),
        deploy=_indented(placement.command(folder.name, args.repo)),
    )
    print(steps)
    return 0


def _indented(text: str) -> str:
    return textwrap.indent(text, "  ")
