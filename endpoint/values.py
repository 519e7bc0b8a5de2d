"""Reading values as people type them, for payloads and settings alike."""

import difflib
import json
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from endpoint.errors import RequestError

Choice = TypeVar("Choice", bound=str)

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


def shown(value: object) -> str:
    """A value as an error message quotes it: short, whatever was sent."""
    if isinstance(value, dict | list | tuple):
        return "an object" if isinstance(value, dict) else "a list"
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def canonical_name(name: object) -> str:
    """`Max-New-Tokens` and `maxNewTokens` both mean `max_new_tokens`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name).strip()).lower().replace("-", "_")


def suggestion(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = difflib.get_close_matches(name[:100], names, n=1, cutoff=0.5)
    return f"did you mean {nearest[0]!r}?" if nearest else f"the known names are {', '.join(names)}"


def as_bool(field: str, value: object) -> bool:
    if isinstance(value, str | bool) or value in (0, 1):
        parsed = _BOOLEANS.get(str(value).strip().lower())
        if parsed is not None:
            return parsed
    raise RequestError(field, f"must be true or false, not {shown(value)}")


def as_float(field: str, value: object) -> float:
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        try:
            if math.isfinite(number := float(value)):
                return number
        except (ValueError, OverflowError):
            pass
    raise RequestError(field, f"must be a finite number, not {shown(value)}")


def as_int(field: str, value: object) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?\d{1,30}(\.0*)?\s*", value):
        return int(value.partition(".")[0])
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise RequestError(field, f"must be a whole number, not {shown(value)}")


def as_text(field: str, value: object) -> str:
    if not isinstance(value, str):
        raise RequestError(field, f"must be a string, not {shown(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        reason = f"has half of a surrogate pair at character {error.start}; send valid Unicode"
        raise RequestError(field, reason) from None
    return value


def as_texts(field: str, value: object) -> tuple[str, ...]:
    """One string, or a list of them."""
    return tuple(as_text(field, item) for item in (value if isinstance(value, list | tuple) else [value]))


def as_object(field: str, value: object) -> dict[str, Any]:
    """Null counts as absent."""
    if not isinstance(value, Mapping):
        raise RequestError(field, f"must be an object, not {shown(value)}")
    return {key: part for key, part in value.items() if part is not None}


def check_range(field: str, value: float | None, low: float, high: float | None = None) -> None:
    if value is not None and (value < low or (high is not None and value > high)):
        bounds = f"at least {low}" if high is None else f"between {low} and {high}"
        raise RequestError(field, f"must be {bounds}, not {shown(value)}")


def as_choice(field: str, value: object, choices: Iterable[Choice]) -> Choice:
    by_name = {canonical_name(choice): choice for choice in choices}
    for name in (canonical_name(value), canonical_name(value.lower())) if isinstance(value, str) else ():
        if name in by_name:
            return by_name[name]
    raise RequestError(field, f"must be one of {', '.join(by_name.values())}, not {shown(value)}")


def parse_json(field: str, text: str) -> Any:
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        reason = f"is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"
    except RecursionError:
        reason = "is nested too deeply"
    except ValueError:
        reason = "holds a number with too many digits"
    raise RequestError(field, reason)
