"""Writing calls as a model would, for templates that do not write them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from endpoint.prompt.turns import Markup, Part
from endpoint.tools.families import CallFormat
from endpoint.tools.notations import Bracketed, Notation, Tagged


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def written_calls(style: CallFormat, functions: Sequence[Mapping[str, Any]]) -> list[Part]:
    """Each function has a `name` and `arguments`. These stay text, and only the format's own is markup."""
    before, between, after = style.listing or ("", "\n", "")
    parts: list[Part] = [Markup(before)]
    for number, function in enumerate(functions):
        if number:
            parts.append(Markup(between))
        parts += _call(style, function)
    return [*parts, Markup(after)]


def _call(style: CallFormat, function: Mapping[str, Any]) -> list[Part]:
    # The space only keeps the two words of the example apart.
    example = style.calls[0].replace("NAME ARGS", "NAMEARGS")
    before_name, before_arguments, after = re.split(r"NAME|(?<!\[)ARGS", example)
    name = as_json(function["name"])[1:-1]
    arguments = _arguments(style.notation, function["arguments"])
    return [Markup(before_name), name, Markup(before_arguments), *arguments, Markup(after)]


def _arguments(notation: Notation | None, arguments: Mapping[str, Any]) -> list[Part]:
    if notation is None:
        return [as_json(arguments)]
    if isinstance(notation, Tagged):
        return [part for key, value in arguments.items() for part in _tagged(notation, key, value)]
    return _members(notation, arguments, notation.brackets)


def _tagged(notation: Tagged, key: str, value: Any) -> list[Part]:
    text = value if isinstance(value, str) else as_json(value)
    middle = notation.key_close + notation.value_open + notation.padding
    end = notation.padding + notation.value_close + "\n"
    return [Markup(notation.key_open), key, Markup(middle), text, Markup(end)]


def _members(notation: Bracketed, members: Mapping[str, Any], brackets: str) -> list[Part]:
    items = [[key + notation.assign, *_value(notation, value)] for key, value in members.items()]
    return _enclosed(notation, items, brackets)


def _value(notation: Bracketed, value: Any) -> list[Part]:
    if not notation.quote:
        return [repr(value) if value is None or isinstance(value, bool) else as_json(value)]
    if isinstance(value, str):
        return [Markup(notation.quote), value, Markup(notation.quote)]
    if isinstance(value, Mapping):
        return _members(notation, value, "{}")
    if isinstance(value, list | tuple):
        return _enclosed(notation, [_value(notation, item) for item in value], "[]")
    return [as_json(value)]


def _enclosed(notation: Bracketed, items: list[list[Part]], brackets: str) -> list[Part]:
    comma = "," if notation.quote else ", "
    parts = [part for item in items for part in (comma, *item)]
    return [brackets[0], *parts[1:], brackets[1]]
