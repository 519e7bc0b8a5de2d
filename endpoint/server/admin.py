"""Loading and unloading adapters over HTTP: who may, and from where."""

import os
from pathlib import Path
from typing import Protocol

from starlette.datastructures import Headers

from endpoint.dialects.exchange import Fault, Json
from endpoint.dialects.fields import Fields
from endpoint.errors import RequestError
from endpoint.server.access import bears_key
from endpoint.server.faults import Refusal
from endpoint.settings import Settings
from endpoint.values import as_text, shown

_OFF = Fault(
    "forbidden", 403, "adapters cannot be changed; start the server with adapter_folder and admin_key"
)
_NO_KEY = Fault("unauthorized", 401, "the admin key is missing or wrong; send `Authorization: Bearer <key>`")


class AdapterHost(Protocol):
    """Where a change takes effect: in this process, or on every replica. Both methods block."""

    def load_adapter(self, name: str, path: str) -> str:
        """Returns the digest of the weights."""

    def unload_adapter(self, name: str) -> None: ...


def is_enabled(settings: Settings) -> bool:
    return bool(settings.adapter_folder and (settings.admin_key or "").strip())


def authorize(headers: Headers, settings: Settings) -> None:
    if not is_enabled(settings):
        raise Refusal(_OFF)
    if not bears_key(headers, str(settings.admin_key)):
        raise Refusal(_NO_KEY)


def load(payload: object, host: AdapterHost, settings: Settings) -> Json:
    fields = Fields(payload)
    name = as_text("lora_name", fields.raw("lora_name"))
    folder = confined(as_text("lora_path", fields.raw("lora_path")), settings)
    return {"lora_name": name, "fingerprint": host.load_adapter(name, str(folder))}


def unload(payload: object, host: AdapterHost, settings: Settings) -> Json:
    name = as_text("lora_name", Fields(payload).raw("lora_name"))
    host.unload_adapter(name)
    return {"lora_name": name}


def confined(path: str, settings: Settings) -> Path:
    """The folder that `path` names, once it and all that it holds are known to lie in `adapter_folder`."""
    root = Path(os.path.realpath(os.path.expanduser(str(settings.adapter_folder))))
    try:
        folder = Path(os.path.realpath(root / path))
        # Before anything else, so that the reply does not tell what exists outside.
        if not folder.is_relative_to(root):
            raise RequestError(
                "lora_path", f"{shown(path)} leads out of adapter_folder; copy the adapter into it"
            )
        if not folder.is_dir():
            raise RequestError("lora_path", f"{shown(path)} is not a folder in adapter_folder")
        _check_contents(folder, root)
    except RequestError:
        raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RequestError("lora_path", f"{shown(path)} cannot be read: {cause}") from None
    return folder


def _check_contents(folder: Path, root: Path) -> None:
    unread = [folder]
    # Links may lead in a circle.
    seen = {folder}
    while unread:
        for entry in unread.pop().iterdir():
            target = Path(os.path.realpath(entry))
            name = shown(str(entry.relative_to(root)))
            if not target.is_relative_to(root):
                raise RequestError(
                    "lora_path", f"{name} is a link out of adapter_folder; replace it with a copy"
                )
            if target.is_dir() and target not in seen:
                seen.add(target)
                unread.append(target)
