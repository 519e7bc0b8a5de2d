"""A job's records as a CSV file for a spreadsheet."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from endpoint.cli.batch.answers import fields_of
from endpoint.cli.batch.entries import free_name
from endpoint.cli.batch.sinks import replacing

# A spreadsheet runs a cell that begins like this as a formula.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


def write_sheet(path: Path, records: Callable[[], Iterable[Mapping[str, Any]]]) -> None:
    """The records are read twice, first for the names of the columns."""
    plain: dict[str, None] = {}
    computed: dict[str, None] = {}
    for record in records():
        plain |= dict.fromkeys(
            key for key in record if key not in ("probabilities", "fields", "answers", "usage")
        )
        computed |= dict.fromkeys(_odds(record))
    titles = [free_name(name, plain) if name in computed else name for name in plain]
    # Excel reads UTF-8 only after a byte order mark.
    with replacing(path, "utf-8-sig") as file:
        # With every cell in quotes, no choice of separator can make a formula of part of one.
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(map(_cell, [*titles, *computed]))
        for record in records():
            writer.writerow(map(_cell, [*map(record.get, plain), *map(_odds(record).get, computed)]))


def _odds(record: Mapping[str, Any]) -> dict[str, Any]:
    """A cell for each choice's probability, and for each field or question and its probability."""
    cells: dict[str, Any] = {}
    if odds := record.get("probabilities"):
        cells["probability"] = odds.get(record["generated_text"])
        cells |= {f"probability {choice}": share for choice, share in odds.items()}
    for pointer, found in record.get("fields", {}).items():
        cells[pointer or "/"] = found["value"]
        cells[f"probability {pointer or '/'}"] = found["probability"]
    for name, found in fields_of(record.get("answers", ())).items():
        cells |= {name if key == "value" else f"{key} {name}": value for key, value in found.items()}
    return cells


def _cell(value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value
