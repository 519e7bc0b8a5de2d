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


def decode_text(name: str, data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with every kind of line ending turned into a newline."""
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RequestError(name, f"line {line} is neither UTF-8 nor UTF-16; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | Path) -> str:
    try:
        return decode_text(str(path), Path(path).read_bytes())
    except OSError as error:
        raise RequestError(str(path), f"cannot be read: {error.strerror}") from None
