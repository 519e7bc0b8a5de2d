"""JSON Schemas as Lark."""

import json
from typing import Any

from endpoint.settings import Settings


def schema_expression(schema: Any, settings: Settings, field: str = "grammar") -> str:
    """A Lark expression for the JSON texts that `schema` accepts. Refusals name `field`."""
    options: dict[str, object] = {"whitespace_flexible": False}
    if settings.json_whitespace:
        options["whitespace_pattern"] = rf"[\x20\x0A\x0D\x09]{{1,{settings.json_whitespace}}}"
    return "%json " + json.dumps(({} if schema is True else schema) | {"x-guidance": options})
