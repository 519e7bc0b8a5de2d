"""A caller's image, in any of the forms we take, as RGB pixels. Limits are checked before decoding."""

import base64
import io
import re
from contextlib import suppress
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps

from endpoint.errors import RequestError
from endpoint.prompt.download import download
from endpoint.settings import Settings
from endpoint.values import shown

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_FORMS = "send base64 or a data URL of a PNG, JPEG, WebP or GIF file"
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")


def read_image(source: Any, field: str, settings: Settings) -> PIL.Image.Image:
    try:
        if not (is_callers := isinstance(source, PIL.Image.Image)):
            source = PIL.Image.open(io.BytesIO(_file_bytes(source, field, settings)), formats=_FORMATS)
        width, height = source.size
        if width * height > settings.max_image_pixels:
            raise _too_many_pixels(field, f"{width} x {height} pixels", settings)
        if not width * height:
            raise RequestError(field, "has no pixels; send an image of at least 1 x 1")
        picture = source.copy() if is_callers else source
        picture.load()
        # Pillow turns it before it writes the tags anew, which fails on any that a camera got wrong.
        with suppress(Exception):
            PIL.ImageOps.exif_transpose(picture, in_place=True)
        return _as_rgb(picture)
    except RequestError:
        raise
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise _too_many_pixels(field, "too many pixels", settings) from None
    except PIL.UnidentifiedImageError:
        raise RequestError(field, f"is corrupt or not an image that can be decoded; {_FORMS}") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        reason = f"is a corrupt image that cannot be decoded ({str(error)[:100]}); send the whole file"
        raise RequestError(field, reason) from None


def _too_many_pixels(field: str, size: str, settings: Settings) -> RequestError:
    limit = f"max_image_pixels is {settings.max_image_pixels}"
    return RequestError(field, f"is too large: it has {size} and {limit}; scale it down")


def _file_bytes(source: Any, field: str, settings: Settings) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        _check_size(len(source), field, settings)
        return bytes(source)
    if not isinstance(source, str):
        raise RequestError(field, f"cannot be {shown(source)}; {_FORMS}")
    text = source.strip()
    if re.match(r"https?://", text, re.IGNORECASE):
        return download(text, field, settings)
    if text[:5].lower() == "data:":
        header, _, text = text.partition(",")
        if not header.lower().endswith(";base64"):
            raise RequestError(field, "is a data URL without base64; send data:image/png;base64,...")
    digits = text.translate(_URL_SAFE)
    _check_size(len(digits) * 3 // 4, field, settings)
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise RequestError(field, f"is not valid base64, and file paths are never read; {_FORMS}") from None


def _check_size(size: int, field: str, settings: Settings) -> None:
    if size > settings.max_image_bytes:
        limit = f"max_image_bytes is {settings.max_image_bytes}"
        raise RequestError(field, f"is too large: it has {size} bytes and {limit}; send a smaller file")


def _as_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a depth map white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
        white = max(float(values.max()), 1.0 if image.mode == "F" else 65535.0)
        image = PIL.Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if image.mode in ("RGBA", "RGBa", "LA", "PA") or "transparency" in image.info:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
