"""Make a model or adapter folder into a repository that Inference Endpoints runs."""

import argparse
import os
import re
import shlex
from dataclasses import fields
from pathlib import Path

import endpoint
from endpoint.cli import options
from endpoint.errors import SetupError
from endpoint.settings import Settings, load_settings

_NEXT_STEPS = """
Check it:
  endpoint check --model {folder}
Upload it:
  hf upload {repo} {folder} . --private \\
    {exclusions}
Deploy it (this is billed; `hf endpoints hardware` lists other machines):
  hf endpoints deploy {name} --repo {repo} --framework pytorch --task custom \\
    --accelerator gpu --instance-type nvidia-l4 --instance-size x1 --region us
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
    from endpoint.cli.pack.repository import pack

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
    name = re.sub(r"[^a-z0-9]+", "-", (args.repo or folder.name).rpartition("/")[2].lower())[:32].strip("-")
    name = name or "endpoint"
    repo = shlex.quote(args.repo or f"YOUR_NAME/{name}")
    exclusions = shlex.join(word for pattern in packed.exclusions for word in ("--exclude", pattern))
    print(_NEXT_STEPS.format(folder=shlex.quote(str(folder)), repo=repo, name=name, exclusions=exclusions))
    return 0
