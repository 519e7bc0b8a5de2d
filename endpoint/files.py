"""Reading text files."""

import json
from pathlib import Path

from endpoint.errors import RequestError

_REMEDY = "save it as UTF-8"


def decode_text(name: str, data: bytes, encoding: str | None = None, remedy: str = _REMEDY) -> str:
    """Unicode as `json.loads` takes it, unless `encoding` is given. Every line ending becomes a newline."""
    try:
        text = data.decode(encoding or json.detect_encoding(data)).removeprefix("\ufeff")
    except LookupError:
        raise RequestError("encoding", f"{encoding!r} is not known; name one such as cp1252") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RequestError(
            name, f"line {line} is not {encoding or error.encoding.upper()}; {remedy}"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | Path, encoding: str | None = None, remedy: str = _REMEDY) -> str:
    try:
        return decode_text(str(path), Path(path).read_bytes(), encoding, remedy)
    except OSError as error:
        raise RequestError(str(path), f"cannot be read: {error.strerror}") from None
