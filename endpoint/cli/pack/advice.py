"""What would go wrong between a packed folder and a running endpoint."""

import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load

from endpoint.cli.check.files import is_inside, lfs_pointers
from endpoint.cli.pack import contents
from endpoint.errors import SetupError
from endpoint.model.sources import Source, explained, is_hub_id, is_jinja

_HOSTS_OWN = {"fastapi", "starlette", "uvicorn", "torch", "transformers"}
_NEVER_UPLOADED = ["*.pyc", "*.orig", ".env", ".venv/*"]
_CHECKPOINTS = "checkpoint-*"
# What trainers keep to resume or to chart a run. It is often several times the size of the weights.
_TRAINING_FILES = (
    *("optimizer*.pt", "optimizer*.bin", "scheduler.pt", "scheduler.bin", "scaler.pt", "rng_state*.pth"),
    *("random_states_*.pkl", "trainer_state.json", "training_args.bin", "pytorch_model_fsdp*"),
    *("optimizer_0/*", "global_step*/*", "zero_to_fp32.py", "latest", "runs/*", "wandb/*"),
)


def listed(names: list[str]) -> str:
    return ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)


def is_on_hub(name: object, folder: Path) -> bool:
    return (
        isinstance(name, str) and is_hub_id(name) and not (os.path.exists(name) or (folder / name).exists())
    )


def is_carried(path: object, folder: Path) -> bool:
    """Whether a path in endpoint.toml still leads somewhere on the host."""
    if not isinstance(path, str) or not path or os.path.isabs(path):
        return False
    return os.path.exists(folder / path) and is_inside(folder / path, folder)


def about_paths(settings: Mapping[str, Any], folder: Path) -> Iterator[str]:
    for name, path in settings.get("adapters", {}).items():
        if not (is_on_hub(path, folder) or is_carried(path, folder)):
            yield f"the adapter {name!r} is outside the folder; move it in, or give its Hub id"
    template = settings.get("chat_template")
    if template and not is_jinja(template) and not is_carried(template, folder):
        yield f"the host will not have the chat template {template!r}; move it into the folder"


def about_weights(model: Source) -> Iterator[str]:
    if pointers := lfs_pointers(model):
        yield (
            f"Git LFS has not fetched {listed(pointers)}, and `hf upload` would send pointers in their "
            "place; run `git lfs pull` first, or use `git push`"
        )
    stem = "adapter_model." if model.is_adapter else ""
    weights = (name for name in model.files if name.endswith((".safetensors", ".bin")))
    if not any(name.startswith(stem) and name != "training_args.bin" for name in weights):
        yield f"{model.location} has no weights, so the endpoint will not start; save them there"


def about_card(card: Path) -> Iterator[str]:
    """peft writes the base's path on the training machine into its card."""
    try:
        metadata = explained(f"the metadata of {card.name} cannot be read", lambda: metadata_load(card))
    except SetupError as error:
        yield str(error)
        return
    named = (metadata or {}).get("base_model") or []
    for name in named if isinstance(named, list) else [named]:
        if not is_hub_id(str(name)):
            yield f"the Hub refuses a card whose base_model is {name!r}; correct it in {card.name}"


def about_requirements(added: Iterable[str]) -> Iterator[str]:
    if risky := sorted(line for line in added if contents.package_of(line) in _HOSTS_OWN):
        yield f"requirements.txt has {listed(risky)}, and changing the host's own packages can stop it"


def about_ignored(folder: Path, names: Iterable[str]) -> Iterator[str]:
    """`hf upload` obeys the folder's .gitignore as git does, and a line such as `model/` is common."""
    if not (folder / ".gitignore").is_file():
        return
    try:
        # A repository of our own, since the folder need not be a clone.
        with tempfile.TemporaryDirectory() as repository:
            subprocess.run(["git", "init", "--quiet", "--bare", repository], capture_output=True, check=True)
            git = ["git", "--git-dir", repository, "--work-tree", ".", "check-ignore", "--stdin", "-z"]
            paths = b"\0".join(map(os.fsencode, names))
            found = subprocess.run(git, cwd=folder, input=paths, capture_output=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return
    if ignored := sorted(map(os.fsdecode, filter(None, found.split(b"\0")))):
        yield f".gitignore keeps {listed(ignored)} out of the upload; remove the lines that match them"


def upload_exclusions(settings: Mapping[str, Any], folder: Path) -> list[str]:
    """A trainer's files stay behind, and so do its checkpoints, except those that the settings name."""
    paths = [settings.get("model"), settings.get("base_model"), *settings.get("adapters", {}).values()]
    paths.append(settings.get("chat_template"))
    carried = {Path(os.path.normpath(path)) for path in paths if path and is_carried(path, folder)}
    used = {path.parts[0] for path in carried if path.parts}
    saved = {each.name for each in folder.glob(_CHECKPOINTS)}
    checkpoints = [f"{name}/*" for name in sorted(saved - used)] if saved & used else [_CHECKPOINTS]
    training = []
    for inner in sorted(carried | {Path()}):
        for name in _TRAINING_FILES:
            pattern = (inner / name).as_posix()
            holds_a_model = any(fnmatch(f"{path.as_posix()}/", pattern) for path in carried)
            if any((folder / inner).glob(name)) and not holds_a_model:
                training.append(pattern)
    return _NEVER_UPLOADED + checkpoints + training
