"""Decides what to write into a folder, and writes all of it or nothing."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from endpoint.calibration import read_calibration
from endpoint.cli.check.files import is_inside
from endpoint.cli.pack import advice, contents
from endpoint.cli.pack.ledger import Ledger
from endpoint.errors import SetupError
from endpoint.files import read_text
from endpoint.model.precision import named_device, named_dtype
from endpoint.model.sources import (
    ADAPTER_CONFIG,
    MODEL_CONFIG,
    Source,
    find_source,
    holds_no_model,
    is_hub_id,
    is_jinja,
    refuse_gguf,
)
from endpoint.settings import SECRETS, SETTINGS_FILE, Settings, load_settings
from endpoint.values import canonical_name

_CARD, _SPARE_CARD = "README.md", "model_card.md"
_CALIBRATION = "calibration.json"
_HANDLER, _REQUIREMENTS = "handler.py", "requirements.txt"


@dataclass(frozen=True)
class Packed:
    notes: list[str]
    warnings: list[str]
    # Patterns of the files that an upload should leave out.
    exclusions: list[str]
    # As the host will read them.
    settings: Settings


def pack(folder: Path, given: Mapping[str, Any], force: bool) -> Packed:
    """`given` are settings for endpoint.toml."""
    if folder.exists() and not folder.is_dir():
        raise SetupError(f"{folder} is a file; give a model folder, an adapter folder or a new folder")
    for secret in given.keys() & SECRETS:
        raise SetupError(
            f"{secret} would be uploaded with the folder; set the secret ENDPOINT_{secret.upper()} instead"
        )
    source = find_source(str(folder)) if folder.is_dir() else Source(str(folder), frozenset())
    saved = _saved_settings(folder)
    settings = saved | {name: _portable(name, value, folder) for name, value in given.items()}
    _check_model(source, settings, given)
    carried = _carry_calibration(settings, folder)
    # Loading is what reads these two, and on a host it would fail after the billing has begun.
    named_dtype(str(settings.get("dtype") or "auto"))
    named_device(str(settings.get("device") or "auto"))

    ledger, notes, warnings = Ledger(folder), list[str](), list[str]()
    shipped = contents.code_files()
    files = dict(shipped)
    if contents.PACKAGE.parent.resolve() == folder.resolve():
        # The folder's own copy is running. Were its edits in the ledger, an upgrade would undo them.
        files = {name: data for name, data in files.items() if name == _HANDLER or not ledger.is_users(name)}
    files |= carried
    added = set[str]()
    if (folder / _REQUIREMENTS).is_file() and ledger.is_users(_REQUIREMENTS):
        added = contents.added_requirements(read_text(folder / _REQUIREMENTS))
    if _has_requirements(folder / _REQUIREMENTS) and ledger.is_users(_REQUIREMENTS):
        warnings += advice.about_requirements(added)
    else:
        files[_REQUIREMENTS] = contents.requirements()
        ours = set(map(contents.package_of, contents.requirement_lines(files[_REQUIREMENTS].decode())))
        if dropped := sorted(line for line in added if contents.package_of(line) not in ours):
            warnings.append(
                f"{_REQUIREMENTS} no longer has {advice.listed(dropped)}; add what the model needs"
            )
    if settings != saved or SETTINGS_FILE not in source.files:
        files[SETTINGS_FILE] = contents.settings_file(settings)
    notes += [
        f"The setting {name} was {value!r}, and is now {settings[name]!r}."
        for name, value in saved.items()
        if settings[name] != value
    ]

    model = source
    if not source.holds_model and advice.is_carried(settings["model"], folder):
        model = find_source(str(folder / settings["model"]))
    base = settings.get("base_model") if model.holds_model else settings["model"]
    if model.is_adapter:
        base = base or model.json(ADAPTER_CONFIG).get("base_model_name_or_path")
    on_hub = advice.is_on_hub(base, folder)
    card = contents.model_card(base if on_hub else None, model.is_adapter)
    keeps_card = not force and ledger.is_users(_CARD, card)
    if not keeps_card:
        files[_CARD] = card
    elif ledger.is_users(_SPARE_CARD, card):
        notes.append(f"Kept your {_CARD} and {_SPARE_CARD}; --force makes this endpoint's card the {_CARD}.")
    else:
        files[_SPARE_CARD] = card
        notes.append(f"Kept your {_CARD}. The card for this endpoint is {_SPARE_CARD}; --force swaps it in.")
    if keeps_card:
        warnings += advice.about_card(folder / _CARD)
    # Only a setting's path starts at the folder. One that an adapter records starts at the working directory.
    is_carried = "base_model" in settings and advice.is_carried(base, folder)
    if (model.is_adapter or not model.holds_model) and not (on_hub or is_carried):
        flag = "--base-model" if model.is_adapter else "--model"
        warnings.append(f"the host cannot load {base!r}, which is not on the Hub; pack with {flag} ID")
    warnings += advice.about_paths(settings, folder)
    if model.holds_model:
        warnings += advice.about_weights(model)
    loaded = [os.path.relpath(model.path(name), folder) for name in model.files if _is_loaded(name)]
    loaded += [settings["calibration"]] if settings.get("calibration") else []
    warnings += advice.about_ignored(folder, {*files, *loaded, _REQUIREMENTS, SETTINGS_FILE})

    conflicts = ledger.conflicts(files)
    if conflicts and not force:
        raise SetupError(_refusal(conflicts, keeps_card))
    notes += [f"Your {name} is now {ledger.set_aside(name)}." for name in conflicts]
    edited = [name for name in ledger.stale(files) if ledger.is_users(name) and name not in shipped]
    if force:
        notes += [f"Your {name} is now {ledger.set_aside(name)}." for name in edited]
    elif edited:
        warnings.append(f"this release no longer has {advice.listed(edited)}, which you edited; remove that")
    ledger.write(files)
    # This machine's ENDPOINT_* variables do not travel with the folder.
    here = load_settings(str(folder))
    on_host = Settings(**{name: getattr(here, name) for name in settings})
    return Packed(notes, warnings, advice.upload_exclusions(settings, folder), on_host)


def _carry_calibration(settings: dict[str, Any], folder: Path) -> dict[str, bytes]:
    """The file to copy in, if it is outside. Left to itself, a GPU would pick a precision that voids it."""
    if not settings.get("calibration"):
        return {}
    file = folder / settings["calibration"]
    weights = read_calibration(str(file)).weights
    for name, value, read in (
        ("quantization", weights.quantization, str),
        ("dtype", weights.dtype, named_dtype),
    ):
        if settings.get(name, "auto") == "auto":
            settings[name] = value
        elif read(settings[name]) != read(value):
            remedy = f"pack with --{name} {value}, or calibrate again with --{name} {settings[name]}"
            raise SetupError(f"calibration: {file} was fitted on {weights}; {remedy}")
    if file.is_relative_to(folder) and is_inside(file, folder):
        settings["calibration"] = file.relative_to(folder).as_posix()
        return {}
    settings["calibration"] = _CALIBRATION
    return {_CALIBRATION: file.read_bytes()}


def _is_loaded(name: str) -> bool:
    return name.startswith(
        ("adapter_", "chat_template", "decision", "model", "pytorch_model", "tokenizer")
    ) or (name.endswith(MODEL_CONFIG))


def _refusal(conflicts: list[str], keeps_card: bool) -> str:
    remedy = "edit it yourself, or " * (conflicts == [SETTINGS_FILE])
    also = f"replaces your {_CARD} too and " * keeps_card
    return (
        f"packing would overwrite your {advice.listed(conflicts)}, so nothing was written; "
        f"{remedy}pass --force, which {also}keeps each as NAME.orig"
    )


def _saved_settings(folder: Path) -> dict[str, Any]:
    if not (folder / SETTINGS_FILE).is_file():
        return {}
    load_settings(str(folder))  # Refuses now what the host would refuse at startup.
    saved = {
        canonical_name(key): value for key, value in tomllib.loads(read_text(folder / SETTINGS_FILE)).items()
    }
    for secret in saved.keys() & SECRETS:
        raise SetupError(
            f"the {secret} in {SETTINGS_FILE} would be uploaded; move it to ENDPOINT_{secret.upper()}"
        )
    if "adapters" in saved and not isinstance(saved["adapters"], dict):
        saved["adapters"] = dict(load_settings(adapters=saved["adapters"]).adapters)
    return saved


def _portable(name: str, value: Any, folder: Path) -> Any:
    """A flag's path starts at the working directory, and a path in endpoint.toml at the folder."""
    if name == "adapters":
        return {key: _portable("an adapter", path, folder) for key, path in value.items()}
    if name == "calibration":
        return os.path.abspath(os.path.expanduser(value))
    if name not in ("model", "base_model", "an adapter", "chat_template"):
        return list(value) if isinstance(value, tuple) else value
    is_template = name == "chat_template"
    if is_template and is_jinja(value):
        return value
    path = Path(os.path.abspath(os.path.expanduser(value)))
    if os.path.isfile(path) if is_template else os.path.isdir(path):
        # Either may have been reached through a link.
        for inner, outer in ((path, folder), (path.parent.resolve() / path.name, folder.resolve())):
            if inner.is_relative_to(outer):
                return inner.relative_to(outer).as_posix()
        return str(path)
    if is_template:
        raise SetupError(f"chat_template {value!r} is neither a file on this machine nor Jinja text")
    if os.path.exists(path):
        raise SetupError(f"{name} {value!r} is a file; give the folder that holds it")
    if not is_hub_id(value):
        raise SetupError(f"{name} {value!r} is neither a folder on this machine nor a Hub id")
    return value


def _check_model(source: Source, settings: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if source.holds_model and settings.get("model", ".") != "." and "model" in given:
        remedy = "use --base-model to name its base" if source.is_adapter else "leave it out"
        raise SetupError(f"{source.location} holds its own model, so --model would be unused; {remedy}")
    if not source.holds_model and settings.get("model") in (None, "", "."):
        refuse_gguf(source.location, source.files)
        raise holds_no_model(
            source.location, "save a model or an adapter there, or name one on the Hub with --model"
        )


def _has_requirements(file: Path) -> bool:
    """A user may add packages to ours."""
    needed = contents.requirement_lines(contents.requirements().decode())
    return file.is_file() and needed <= contents.requirement_lines(read_text(file))
