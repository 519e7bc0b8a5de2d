"""A deployment's options: arguments, then `ENDPOINT_*` variables, then `endpoint.toml`, then defaults."""

import difflib
import logging
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from endpoint import values
from endpoint.errors import RequestError, SetupError
from endpoint.files import read_text
from endpoint.request import Alignment, Template

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SETTINGS_FILE = "endpoint.toml"
# The threads on which the server checks requests and compiles their grammars.
VALIDATION_WORKERS = 8
ToolFormat = Literal[
    "auto",
    "xml",
    "glm",
    "hermes",
    "gemma4",
    "functiongemma",
    "harmony",
    "mistral",
    "mistral_list",
    "deepseek_v3",
    "deepseek_v31",
    "lfm2",
    "llama3",
    "generic",
]
ResponseStyle = Literal["generated_text", "strings", "prediction"]
# These are never shown, and never written into a folder that is to be uploaded.
SECRETS = ("api_key", "admin_key")


class Default(int):
    """A number that nobody chose, which the engine may replace with one that suits the device."""


@dataclass(frozen=True)
class Settings:
    """docs/settings.md describes each one."""

    # What to load
    model: str | None = None
    base_model: str | None = None
    adapters: Mapping[str, str] = field(default_factory=dict)
    revision: str | None = None
    trust_remote_code: bool = False
    chat_template: str | None = None
    calibration: str | None = field(default=None, kw_only=True)
    quantization: Literal["auto", "none", "4bit", "8bit"] = "auto"
    device: str = "auto"
    dtype: str = "auto"

    # How to run it
    compile: Literal["auto", "on", "off"] = "auto"
    engine: Literal["auto", "batching", "generate"] = "auto"
    native: Literal["auto", "on", "off"] = "auto"
    triton: Literal["auto", "on", "off"] = field(default="auto", kw_only=True)
    packed_weights: bool = True
    max_batch_size: int = Default(32)
    prefill_chunk: int | None = None
    draft_tokens: int | None = None

    # Defaults for requests
    template: Template | None = None
    alignment: Alignment | None = None
    response_style: ResponseStyle = "generated_text"
    max_new_tokens: int = 512
    max_time: float = 30.0
    json_whitespace: int = 20
    image_splitting: bool = True
    tool_format: ToolFormat = "auto"

    # Ceilings on requests
    max_new_tokens_limit: int | None = None
    max_time_limit: float = 3600.0
    max_total_tokens: int | None = None
    max_prompt_chars: int = 1_000_000
    max_inputs: int = 256
    max_n: int = 1000
    max_samples: int = field(default=8192, kw_only=True)
    max_stop_strings: int = 64
    max_stop_chars: int = 1000
    max_grammar_bytes: int = 1_000_000
    max_quote_chars: int = field(default=200_000, kw_only=True)
    max_grammar_rules: int = 10_000
    max_grammar_depth: int = 500
    max_schema_depth: int = 64
    max_compile_time: float = 1.5
    max_mask_time: float = 0.25
    max_images: int = 8
    max_image_bytes: int = 20_000_000
    max_image_pixels: int = 40_000_000
    image_hosts: tuple[str, ...] = ()
    max_queue: int = 1024

    # Memory
    cache_tokens: int | None = None
    grammar_cache_mb: float = 256.0
    trie_cache_mb: float = 256.0

    # The server
    served_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 32_000_000
    max_total_body_bytes: int = field(default=1_000_000_000, kw_only=True)
    max_connections: int = field(default=2048, kw_only=True)
    max_client_wait: float = field(default=75.0, kw_only=True)
    max_json_depth: int = 200
    stream_special_tokens: bool = False
    drain_time: float = 30.0
    controller_url: str | None = None
    worker_url: str | None = None
    strict_models: bool = False
    adapter_folder: str | None = None
    admin_key: str | None = field(default=None, repr=False)


_TYPES: dict[str, Any] = {setting.name: setting.type for setting in fields(Settings)}
_MAY_BE_ZERO = {"json_whitespace", "max_images", "draft_tokens", "drain_time", "grammar_cache_mb"}


def load_settings(path: str = "", /, **arguments: object) -> Settings:
    """The settings for the model at `path`. Arguments that are None count as absent."""
    chosen = _from_environment() | _read(arguments, "argument")
    for folder in (path, chosen.get("model")):
        if folder and (file := Path(folder).expanduser() / SETTINGS_FILE).is_file():
            return Settings(**_from_file(file) | chosen)
    return Settings(**chosen)


def _from_environment() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for variable, value in os.environ.items():
        name = variable.lower().removeprefix("endpoint_")
        if name == variable.lower() or not value.strip():
            continue
        if name in _TYPES:
            found |= _read({name: value}, variable)
        elif meant := difflib.get_close_matches(name, _TYPES, n=1, cutoff=0.9):
            # Without its setting, the server would run with no key, or answer with no adapter.
            raise SetupError(f"{variable} is not a setting; unset it, or write ENDPOINT_{meant[0].upper()}")
        else:
            # Not an error: hosts set variables such as ENDPOINT_URL for their own purposes.
            log.warning("%s is not a setting and is unused; %s", variable, values.suggestion(name, _TYPES))
    return found


def _from_file(file: Path) -> dict[str, Any]:
    try:
        found = _read(tomllib.loads(read_text(file)), str(file))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{file} is not valid TOML: {error}") from None
    except RequestError as error:
        raise SetupError(str(error)) from None

    def beside_file(value: str) -> str:
        # The hosts start us in another directory, so a relative path must be the file's own.
        candidate = file.parent / value
        return str(candidate) if os.path.exists(candidate) else value

    for name in found.keys() & {"model", "base_model", "chat_template", "calibration", "adapter_folder"}:
        found[name] = beside_file(found[name])
    if "adapters" in found:
        found["adapters"] = {name: beside_file(path) for name, path in found["adapters"].items()}
    return found


def _read(given: Mapping[str, object], origin: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for spelling, value in given.items():
        name = values.canonical_name(spelling)
        if name not in _TYPES:
            raise SetupError(f"{origin}: {spelling!r} is not a setting; {values.suggestion(name, _TYPES)}")
        if value is None or value == "":
            continue
        try:
            converted = _convert(name, _TYPES[name], value)
        except RequestError as error:
            raise SetupError(f"{origin}: {error.field} {error.reason}") from None
        if found.setdefault(name, converted) != converted:
            raise SetupError(f"{origin}: {name} is given twice with different values; keep one")
    return found


def _convert(name: str, kind: Any, value: object) -> Any:
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal:
        if name in ("compile", "triton") and values.canonical_name(value) != "auto":
            return "on" if values.as_bool(name, value) else "off"
        return values.as_choice(name, value, get_args(kind))
    if get_origin(kind) is Mapping:
        return _as_paths_by_name(name, value)
    if get_origin(kind) is tuple:
        parts = (part.strip() for text in values.as_texts(name, value) for part in text.split(","))
        return tuple(filter(None, parts))
    if kind is bool:
        return values.as_bool(name, value)
    if kind is str:
        if name in SECRETS and not isinstance(value, str):
            raise RequestError(name, "must be a string; put it in quotes")
        # torch.dtype, torch.device and Path objects mean what they print as.
        if isinstance(value, os.PathLike) or name in ("device", "dtype"):
            value = str(value)
        return values.as_text(name, value)
    number = values.as_int(name, value) if kind is int else values.as_float(name, value)
    if number < 0 or (number == 0 and name not in _MAY_BE_ZERO):
        raise RequestError(name, f"must be above 0, not {number}")
    return number


def _as_paths_by_name(name: str, value: object) -> dict[str, str]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = values.parse_json(name, value)
    elif isinstance(value, str):
        pairs = [part.partition("=") for part in value.split(",") if part.strip()]
        value = {key.strip(): path.strip() for key, _, path in pairs}
        if len(value) < len(pairs):
            raise RequestError(name, "uses one name twice")
    if not isinstance(value, Mapping) or not all(key and path for key, path in value.items()):
        raise RequestError(name, 'must map names to paths, as in {"sql": "org/sql-lora"} or sql=org/sql-lora')
    return {str(key): _convert(name, str, path) for key, path in value.items()}
