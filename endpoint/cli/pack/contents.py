"""The files of a packed repository."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import endpoint

PACKAGE = Path(endpoint.__file__).absolute().parent
_TEMPLATES = Path(__file__).absolute().with_name("templates")
# Python, editors and an earlier `pack --force` leave these beside the package's files.
_LITTER = (".pyc", ".orig", ".tmp", "~")
_SETTINGS_HEADER = """\
# This deployment's settings. ENDPOINT_* variables outrank them. Some that are often wanted:
#   base_model = "org/model"   the base to load instead of the one that an adapter records
#   quantization = "none"      auto, none, 4bit or 8bit
#   max_new_tokens = 512       the default for a request
"""


def code_files() -> dict[str, bytes]:
    """The handler and the package, by their path in the repository."""
    files = {"handler.py": (_TEMPLATES / "handler.txt").read_bytes()}
    for file in sorted(PACKAGE.rglob("*")):
        if file.is_file() and not file.name.startswith(".") and not file.name.endswith(_LITTER):
            files[f"endpoint/{file.relative_to(PACKAGE).as_posix()}"] = file.read_bytes()
    return files


def requirements() -> bytes:
    return (_TEMPLATES / "requirements.txt").read_bytes()


def requirement_lines(text: str) -> set[str]:
    return {re.sub(r"#.*|\s", "", line) for line in text.splitlines()} - {""}


def added_requirements(text: str) -> set[str]:
    """The lines of a requirements.txt that are not ours."""
    return requirement_lines(text) - requirement_lines(requirements().decode())


def package_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower()


def settings_file(settings: Mapping[str, Any]) -> bytes:
    lines = [f"{name} = {_toml(value)}\n" for name, value in settings.items()]
    return (_SETTINGS_HEADER + "".join(lines)).encode()


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(part)}" for key, part in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def model_card(base: str | None, is_adapter: bool) -> bytes:
    """`base` is a Hub id: the Hub refuses a card that names anything else."""
    _, metadata, body = (_TEMPLATES / "model_card.md").read_text(encoding="utf-8").split("---\n", 2)
    if is_adapter:
        metadata = metadata.replace("library_name: transformers", "library_name: peft")
    if base:
        metadata += f"base_model: {json.dumps(base)}\n"
    return f"---\n{metadata}---\n{body}".encode()
