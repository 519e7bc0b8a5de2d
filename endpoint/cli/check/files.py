"""What a folder's files show without being loaded."""

import os
from pathlib import Path
from typing import Any

from endpoint.model.llava import OriginalLlavaConfig
from endpoint.model.sources import Source

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def lfs_pointers(source: Source) -> list[str]:
    """The files that a clone made without Git LFS has only a stand-in for."""

    def is_pointer(name: str) -> bool:
        with source.path(name).open("rb") as file:
            return file.read(len(_LFS_POINTER)) == _LFS_POINTER

    names = () if source.sha else sorted(source.files)
    return [name for name in names if os.access(source.path(name), os.R_OK) and is_pointer(name)]


def stray_tower(config: Any, folder: Path) -> str | None:
    """A warning, if the original LLaVA's image encoder is a folder that a host would not find."""
    if not isinstance(config, OriginalLlavaConfig) or not Path(config.tower_location).is_dir():
        return None
    if not os.path.isabs(config.mm_vision_tower) and is_inside(Path(config.tower_location), folder):
        return None
    return (
        f"a host will not have the image encoder {config.mm_vision_tower!r}; set mm_vision_tower in "
        "config.json to its Hub id, or to a relative path inside the model's folder"
    )


def is_inside(path: Path, folder: Path) -> bool:
    """Whether an upload of `folder` carries `path`. It follows links to files, but not to folders."""
    real = path.resolve() if path.is_dir() else path.parent.resolve()
    return real.is_relative_to(folder.resolve())
