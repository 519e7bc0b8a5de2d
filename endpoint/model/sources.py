"""A folder or a Hub repository, seen as a list of files."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import errors as hub_errors

from endpoint import values
from endpoint.errors import RequestError, SetupError
from endpoint.files import read_text

log = logging.getLogger(__name__)

MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_TOKEN_VARIABLES = ("HF_TOKEN", "HF_HUB_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_WEIGHTS = re.compile(r"(model|pytorch_model)[^/]*\.(safetensors|bin)")
_HUB_TIMEOUT = 30
_LISTED = 8
_SAMPLES, _SAMPLE_BYTES = 1024, 16_384

_T = TypeVar("_T")


@dataclass(frozen=True)
class Source:
    # What transformers is given: an absolute folder or a Hub id.
    location: str
    files: frozenset[str]
    revision: str | None = None
    # The Hub commit; None for a folder.
    sha: str | None = None
    # The Hub did not answer, so only what was downloaded before can be used.
    cached_only: bool = False

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.files

    @property
    def holds_model(self) -> bool:
        return self.is_adapter or MODEL_CONFIG in self.files

    @property
    def weight_files(self) -> list[str]:
        return sorted(filter(_WEIGHTS.fullmatch, self.files))

    @property
    def options(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        if self.sha is None:
            return {}
        return {"revision": self.revision, "token": _token(), "local_files_only": self.cached_only}

    def path(self, name: str) -> Path:
        """Downloads the file if it has to."""
        if self.sha is None:
            return Path(self.location, name)
        return Path(huggingface_hub.hf_hub_download(self.location, name, **self.options))

    def json(self, name: str) -> dict[str, Any]:
        """The file's object, or an empty one if there is no such file."""
        if name not in self.files:
            return {}
        try:
            found = values.parse_json(f"{self.location}/{name}", read_text(self.path(name)))
        except RequestError as error:
            raise SetupError(str(error)) from None
        if not isinstance(found, dict):
            raise SetupError(f"{self.location}/{name} must hold a JSON object")
        return found

    def weights_digest(self) -> str:
        """Large local files are sampled, since reading them twice would double the time to start."""
        if self.sha:
            return self.sha
        digest = hashlib.sha256()
        for name in [MODEL_CONFIG, *self.weight_files]:
            size = self.path(name).stat().st_size
            with self.path(name).open("rb") as file:
                for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()


def find_source(name: str, revision: str | None = None) -> Source:
    folder = Path(name).expanduser()
    if os.path.isdir(folder):
        return Source(os.path.abspath(folder), _files_in(folder))
    refuse_gguf(name, [name] if os.path.exists(folder) or not is_hub_id(name) else [])
    if os.path.exists(folder):
        raise SetupError(f"{name!r} is a file; give the folder that holds it")
    if not is_hub_id(name):
        raise SetupError(f"{name!r} is neither a folder on this machine nor a Hub id")
    try:
        info = huggingface_hub.model_info(name, revision=revision, token=_token(), timeout=_HUB_TIMEOUT)
    except Exception as error:
        return _from_cache(name, revision, error)
    return Source(name, frozenset(file.rfilename for file in info.siblings or ()), revision, info.sha)


def refuse_gguf(name: str, files: Collection[str]) -> None:
    if any(file.lower().endswith(".gguf") for file in files) and not any(map(_WEIGHTS.fullmatch, files)):
        raise SetupError(
            f"{name!r} is in GGUF, llama.cpp's format, which is not served; use the model that it was made "
            "from, with quantization = 4bit if it must be as small"
        )


def holds_no_model(name: str, remedy: str) -> SetupError:
    """For a folder such as a trainer's output, the remedy names the checkpoints in it."""
    folder = Path(name).expanduser()
    inner = {
        file.parent.name for config in (MODEL_CONFIG, ADAPTER_CONFIG) for file in folder.glob(f"*/{config}")
    }
    if inner:
        # By length first, so that checkpoint-1000 follows checkpoint-900.
        names = sorted(inner, key=lambda each: (len(each), each))
        earlier = f"{len(names) - _LISTED} more, " if len(names) > _LISTED else ""
        remedy = f"give one of the folders in it: {earlier}{', '.join(names[-_LISTED:])}"
    return SetupError(f"{name!r} holds neither {MODEL_CONFIG} nor {ADAPTER_CONFIG}; {remedy}")


def is_jinja(chat_template: str) -> bool:
    """Otherwise the setting names a file."""
    return "{{" in chat_template or "{%" in chat_template


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None


def explained(subject: str, action: Callable[[], _T]) -> _T:
    """Runs `action`. Any failure becomes a `SetupError` with no access token in its text or its causes."""
    try:
        return action()
    except Exception as error:
        message = str(error)
        if not isinstance(error, SetupError):
            message = f"{subject}: {type(error).__name__}: {message.strip()}"
        failure = SetupError(_without_tokens(message)).with_traceback(error.__traceback__)
    # Outside the `except`, so that the original error does not travel along as the context.
    raise failure


def _from_cache(name: str, revision: str | None, error: Exception) -> Source:
    for file in (ADAPTER_CONFIG, MODEL_CONFIG):
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(name, file, revision=revision), str):
            snapshot = Path(cached).parent
            log.warning("the Hub did not give %s (%s); using the download cache", name, type(error).__name__)
            return Source(name, _files_in(snapshot), revision, snapshot.name, cached_only=True)
    if isinstance(error, hub_errors.RevisionNotFoundError):
        raise SetupError(f"{name!r} has no revision {revision!r}; check the revision setting")
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        raise SetupError(
            f"{name!r} is neither a folder on this machine nor a Hub repository that can be read; "
            "check the spelling, or set HF_TOKEN if it is private or gated"
        )
    raise SetupError(
        f"{name!r} is neither a folder on this machine nor in the download cache, "
        f"and the Hub did not give it ({type(error).__name__}: {error})"
    )


def _files_in(folder: Path) -> frozenset[str]:
    return frozenset(entry.name for entry in folder.iterdir() if entry.is_file())


def _token() -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in _TOKEN_VARIABLES)), None)


def _without_tokens(text: str) -> str:
    for variable in _TOKEN_VARIABLES:
        for part in os.environ.get(variable, "").split():
            text = text.replace(part, "***")
    return re.sub(r"\bhf_[A-Za-z0-9]{20,}", "***", text)
