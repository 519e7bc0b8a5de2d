"""Decides what to write into a folder, and writes all of it or nothing."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from endpoint.errors import SetupError
from endpoint.files import read_text
from endpoint.model.sources import ADAPTER_CONFIG, Source, find_source, is_hub_id
from endpoint.packing import contents
from endpoint.packing.ledger import Ledger
from endpoint.settings import SETTINGS_FILE, load_settings
from endpoint.values import canonical_name

_CARD, _SPARE_CARD, _REQUIREMENTS = "README.md", "model_card.md", "requirements.txt"


def pack(folder: Path, given: Mapping[str, Any], force: bool) -> list[str]:
    """`given` are settings for endpoint.toml. Returns notes for the user."""
    if folder.exists() and not folder.is_dir():
        raise SetupError(f"{folder} is a file; give a model folder, an adapter folder or a new folder")
    if "api_key" in given:
        raise SetupError("api_key would be uploaded with the folder; set the secret ENDPOINT_API_KEY instead")
    source = find_source(str(folder)) if folder.is_dir() else Source(str(folder), frozenset())
    saved = _saved_settings(folder)
    settings = saved | {name: _portable(name, value, folder) for name, value in given.items()}
    _check_model(source, settings, given)

    ledger, notes = Ledger(folder), list[str]()
    files = contents.code_files()
    if not _has_requirements(folder / _REQUIREMENTS) or not ledger.is_users(_REQUIREMENTS):
        files[_REQUIREMENTS] = contents.requirements()
    if settings != saved or SETTINGS_FILE not in source.files:
        files[SETTINGS_FILE] = contents.settings_file(settings)

    recorded = source.json(ADAPTER_CONFIG).get("base_model_name_or_path")
    base = settings.get("base_model", recorded) if source.holds_model else settings["model"]
    on_hub = (
        isinstance(base, str) and is_hub_id(base) and not (os.path.exists(base) or (folder / base).exists())
    )
    card = contents.model_card(base if on_hub else None, source.is_adapter)
    if force or not ledger.is_users(_CARD, card):
        files[_CARD] = card
    else:
        if not ledger.is_users(_SPARE_CARD, card):
            files[_SPARE_CARD] = card
        notes.append(f"Kept your {_CARD}. The card for this endpoint is {_SPARE_CARD}; --force swaps it in.")
        notes += _card_warnings(folder / _CARD)
    if (source.is_adapter or not source.holds_model) and not on_hub and not _is_inside(base, folder):
        flag = "--base-model" if source.is_adapter else "--model"
        notes.append(f"Warning: the host cannot load {base!r}, which is not on the Hub; pack with {flag} ID.")
    for name, path in settings.get("adapters", {}).items():
        if os.path.isabs(path):
            notes.append(
                f"Warning: the adapter {name!r} is outside the folder; move it in, or give its Hub id."
            )

    obstacles = ledger.obstacles(files)
    if obstacles and not force:
        listed = ", ".join(obstacles[:8]) + f" and {len(obstacles) - 8} more" * (len(obstacles) > 8)
        raise SetupError(
            f"packing would overwrite your {listed}, so nothing was written; "
            "pass --force, which keeps each as NAME.orig"
        )
    notes += [f"Your {name} is now {ledger.set_aside(name)}." for name in obstacles]
    ledger.write(files)
    return notes


def _saved_settings(folder: Path) -> dict[str, Any]:
    if not (folder / SETTINGS_FILE).is_file():
        return {}
    load_settings(str(folder))  # Refuses now what the host would refuse at startup.
    saved = {
        canonical_name(key): value for key, value in tomllib.loads(read_text(folder / SETTINGS_FILE)).items()
    }
    if "api_key" in saved:
        raise SetupError(f"the api_key in {SETTINGS_FILE} would be uploaded; move it to ENDPOINT_API_KEY")
    if "adapters" in saved and not isinstance(saved["adapters"], dict):
        saved["adapters"] = dict(load_settings(adapters=saved["adapters"]).adapters)
    return saved


def _portable(name: str, value: Any, folder: Path) -> Any:
    """A flag's path starts at the working directory, and a path in endpoint.toml at the folder."""
    if name == "adapters":
        return {key: _portable("an adapter", path, folder) for key, path in value.items()}
    if name not in ("model", "base_model", "an adapter", "chat_template"):
        return list(value) if isinstance(value, tuple) else value
    if os.path.exists(path := Path(value).expanduser()):
        path = Path(os.path.abspath(path))
        return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else str(path)
    if name != "chat_template" and not is_hub_id(value):
        raise SetupError(f"{name} {value!r} is neither a folder on this machine nor a Hub id")
    return value


def _check_model(source: Source, settings: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if source.holds_model and settings.get("model", ".") != "." and "model" in given:
        remedy = "use --base-model to name its base" if source.is_adapter else "leave it out"
        raise SetupError(f"{source.location} holds its own model, so --model would be unused; {remedy}")
    if not source.holds_model and settings.get("model") in (None, "", "."):
        raise SetupError(
            f"{source.location} holds neither config.json nor {ADAPTER_CONFIG}; "
            "save a model or an adapter there, or name one on the Hub with --model"
        )


def _has_requirements(file: Path) -> bool:
    """A user may add packages to ours."""
    needed = contents.requirement_lines(contents.requirements().decode())
    return file.is_file() and needed <= contents.requirement_lines(read_text(file))


def _is_inside(path: object, folder: Path) -> bool:
    return isinstance(path, str) and bool(path) and not os.path.isabs(path) and (folder / path).is_dir()


def _card_warnings(card: Path) -> list[str]:
    """peft writes the base's path on the training machine into its card."""
    text = card.read_text(errors="replace") if card.is_file() else ""
    found = re.search(r"^base_model: *['\"]?([^\s'\"\[]+)", text.partition("\n---")[0], re.MULTILINE)
    if found and not is_hub_id(found[1]):
        return [f"Warning: the Hub refuses a card whose base_model is {found[1]!r}; correct it in {_CARD}."]
    return []
