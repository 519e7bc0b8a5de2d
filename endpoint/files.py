"""Reading text files however they were saved."""

import codecs
from pathlib import Path

from endpoint.errors import RequestError

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(name: str, data: bytes, encoding: str | None = None) -> str:
    """UTF-8, UTF-16 or UTF-32 unless `encoding` names another, with every line ending made a newline."""
    try:
        text = data.decode(encoding or _unicode_form(data)).removeprefix("\ufeff")
    except LookupError:
        raise RequestError("encoding", f"{encoding!r} is not known; name one such as cp1252") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        expected = f"not {encoding}" if encoding else "neither UTF-8 nor UTF-16"
        raise RequestError(name, f"line {line} is {expected}; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _unicode_form(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if b"\0" in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"


def read_text(path: str | Path, encoding: str | None = None) -> str:
    try:
        return decode_text(str(path), Path(path).read_bytes(), encoding)
    except OSError as error:
        raise RequestError(str(path), f"cannot be read: {error.strerror}") from None
