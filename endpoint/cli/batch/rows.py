"""The rows of a CSV or JSON Lines file, with the columns that a command names."""

import csv
import io
import itertools
import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from endpoint.cli.batch.notes import Notes
from endpoint.errors import RequestError
from endpoint.files import read_text
from endpoint.values import parse_json, shown

_SEPARATORS = ",;\t|"
# A separator that no text holds, so that a file of one column keeps the commas in its cells.
_NO_SEPARATOR = "\x1f"
# A title and the details of an export may stand above the header.
_HEADER_WITHIN = 20
_NOT_TEXT = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet", ".arrow", ".gz", ".zip")


@dataclass(frozen=True)
class InputRow:
    # The line of the file on which the row begins.
    line: int
    # The named columns that the row has, under the names that the command gave them.
    cells: dict[str, Any] = field(default_factory=dict)
    # A JSON line's whole value.
    value: Any = None


def read_rows(
    path: str, prompt_column: str | None, columns: Sequence[str], notes: Notes, encoding: str | None = None
) -> list[InputRow]:
    """The rows that can be read. Each of the others is reported to `notes`."""
    suffix = Path(path).suffix.lower()
    if suffix in _NOT_TEXT:
        raise RequestError(path, f"a {suffix} file cannot be read; save it as CSV or JSON Lines")
    text = read_text(path, encoding, "save it as UTF-8, or name its encoding, as in --encoding cp1252")
    if not text.strip():
        raise RequestError(path, "is empty; put one JSON value or one CSV row on each line")
    names = list(dict.fromkeys([prompt_column, *columns] if prompt_column else columns))
    if suffix in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith(("{", "[{", '["', "[\n")):
        return _json_rows(path, text, names, notes)
    if prompt_column:
        return _csv_rows(path, text, names, notes)
    if suffix in (".csv", ".tsv"):
        first = shown(text.lstrip().partition("\n")[0])
        raise RequestError("--prompt-column", f"must name the column of prompts; {path} begins {first}")
    return _json_rows(path, text, names, notes)


def loose(name: str) -> str:
    """A name without what a person does not see or mind: outer spaces, letter case and Unicode form."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def matching(name: str, present: Sequence[str]) -> list[int]:
    """The places of `name`. Those that are spelt exactly so hide the others."""
    exact = [place for place, other in enumerate(present) if other == name]
    return exact or [place for place, other in enumerate(present) if loose(other) == loose(name)]


def _no_such_column(path: str, name: str, present: Iterable[str]) -> RequestError:
    listed = [shown(other) for other in present if other.strip()]
    columns = ", ".join(listed[:12]) + (" and more" if len(listed) > 12 else "")
    return RequestError(path, f"has no column {shown(name)}; its columns are {columns or 'not named'}")


def _json_rows(path: str, text: str, names: list[str], notes: Notes) -> list[InputRow]:
    _refuse_one_document(path, text, wants_objects=bool(names))
    rows = []
    present: dict[str, None] = {}
    # Not `splitlines`, which also breaks at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = parse_json("the line", line)
        except RequestError as error:
            notes.fail(number, str(error).replace("at line 1, ", "at "))
            continue
        keys = list(value) if isinstance(value, dict) else []
        present |= dict.fromkeys(keys)
        cells = {name: value[keys[places[0]]] for name in names if (places := matching(name, keys))}
        rows.append(InputRow(number, cells, value))
    for name in names:
        if rows and not any(name in row.cells for row in rows):
            raise _no_such_column(path, name, present)
    return rows


def _refuse_one_document(path: str, text: str, *, wants_objects: bool) -> None:
    """Read by lines, an indented document would give errors and a few stray prompts."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return
    if "\n" in text.strip() or (wants_objects and isinstance(document, list)):
        each = ".[]" if isinstance(document, list) else "."
        raise RequestError(path, f"is one JSON document; put each row on one line, as jq -c '{each}' does")


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    separator: str
    # Whether a space follows each separator, and so is no part of a cell.
    spaced: bool

    @property
    def last_line(self) -> int:
        return self.line + sum(name.count("\n") for name in self.names)


def _csv_rows(path: str, text: str, names: list[str], notes: Notes) -> list[InputRow]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    header = _find_header(text, names)
    if header is None:
        raise _no_such_column(path, names[0], ())
    places = {}
    for name in names:
        found = matching(name, header.names)
        if not found:
            raise _no_such_column(path, name, header.names)
        if len(found) > 1:
            raise RequestError(path, f"has {len(found)} columns named {shown(name)}; rename all but one")
        places[name] = found[0]
    if header.line > next(_records(text, header.separator))[0]:
        notes.warn(header.line, "this is the header, and the lines above it are left out")

    try:
        records = list(_records(text, header.separator, header.spaced, after=header.last_line))
    except csv.Error as error:
        remedy = 'close the quote, and write a quote inside a quoted cell as ""'
        raise RequestError(path, f"{error}; {remedy}") from None
    if not records:
        raise RequestError(path, "has a header and no rows")
    width = len(header.names)
    named = max(place for place, name in enumerate(header.names) if name.strip()) + 1
    # Some programs end every row but the header with a separator.
    padded = all(len(cells) > width and not any(cells[width:]) for _, cells in records)
    rows = []
    for line, cells in records:
        if len(cells) > width and not padded:
            remedy = f"put quotes around a cell that holds {header.separator!r}"
            notes.fail(line, f"has more cells than the header has names; {remedy}")
            continue
        if len(cells) < named:
            notes.warn(line, "has fewer cells than the header; the last ones count as empty")
        cells += [""] * (width - len(cells))
        rows.append(InputRow(line, {name: cells[place] for name, place in places.items()}))
    return rows


def _records(
    text: str, separator: str, spaced: bool = False, after: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """The records that are not blank, each with its first line. After a header they must be valid CSV."""
    lines = itertools.islice(io.StringIO(text), after, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=after > 0)
    line = after + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = after + reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"the row on line {line} is not valid CSV ({error})") from None


def _find_header(text: str, names: list[str]) -> _Header | None:
    """The row and the separator that give the most of the named columns. Knowing them, we need not guess."""
    candidates = []
    for separator in _SEPARATORS + _NO_SEPARATOR:
        records = list(itertools.islice(_records(text, separator), 2 * _HEADER_WITHIN))
        for place, (line, cells) in enumerate(records[:_HEADER_WITHIN]):
            spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            if spaced:
                cells = [cell.strip().strip('"') for cell in cells]
            if len(cells) <= 1 and separator != _NO_SEPARATOR:
                continue
            found = sum(bool(matching(name, cells)) for name in names)
            rank = (found, _heads_a_table(cells, records[place + 1 :]), -line, len(cells))
            candidates.append((rank, _Header(line, cells, separator, spaced)))
    return max(candidates, key=lambda pair: pair[0])[1] if candidates else None


def _heads_a_table(cells: list[str], below: list[tuple[int, list[str]]]) -> bool:
    """In a file of one column, a prompt with a comma in it may look like a header. Few rows below it do."""
    with_several_cells = sum(len(others) > 1 for _, others in below)
    return len(cells) > 1 and with_several_cells > len(below) / 2
