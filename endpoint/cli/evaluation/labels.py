"""The right answer of each row, from one column or from a column for each field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from endpoint.cli.batch.entries import Entry
from endpoint.cli.batch.notes import Notes
from endpoint.cli.batch.rows import InputRow, loose, matching
from endpoint.cli.evaluation.schema import constraint_of, properties_of
from endpoint.errors import RequestError
from endpoint.prompt.turns import parts_of
from endpoint.request import Image
from endpoint.values import parse_json, shown


@dataclass(frozen=True)
class LabelColumn:
    name: str
    # The schema's property that it labels, if the command names one.
    field: str | None = None


@dataclass(frozen=True)
class Example:
    entry: Entry
    line: int
    # An object, or the whole answer. A value from a table is still text, whatever type the answers have.
    label: Any

    @property
    def input(self) -> str:
        """The same for rows that are copies, whatever their letter case and spacing."""
        request = self.entry.request
        parts = [part for turn in request.prompt if isinstance(turn, Mapping) for part in parts_of(turn)]
        images = [*request.images, *(part for part in parts if isinstance(part, Image))]
        return " ".join(loose(str(request.prompt)).split()) + "".join(str(each.source) for each in images)


def label_columns(names: Sequence[str]) -> list[LabelColumn]:
    if not names:
        raise RequestError("--expected", "is empty; name the column of right answers")
    parts = [name.partition("=") for name in names]
    return [LabelColumn(column.strip(), field.strip() or None) for column, _, field in parts]


def examples_from(
    entries: Sequence[Entry], rows: Sequence[InputRow], columns: Sequence[LabelColumn], notes: Notes
) -> list[Example]:
    """A row with no label, or one that cannot be read, is reported and left out."""
    cells_by_line = {row.line: row.cells for row in rows}
    examples = []
    # The rows whose columns name no field. If no row is different, the fault is the flag's.
    unplaced: dict[int, RequestError] = {}
    for entry in entries:
        assert entry.line is not None
        cells = cells_by_line[entry.line]
        values = [cells.get(column.name) for column in columns]
        if all(value is None or (isinstance(value, str) and not value.strip()) for value in values):
            notes.fail(entry.line, f"{columns[0].name}: is empty, so the row is left out")
            continue
        try:
            label = _label(columns, values, properties_of(constraint_of(entry.request)))
        except RequestError as error:
            if error.field == "--expected":
                unplaced[entry.line] = error
            else:
                notes.fail(entry.line, str(error))
        else:
            examples.append(Example(entry, entry.line, label))
    for line, refusal in unplaced.items():
        if not examples:
            raise refusal
        notes.fail(line, refusal.reason)
    return examples


def _label(columns: Sequence[LabelColumn], values: Sequence[Any], properties: Sequence[str]) -> Any:
    first = columns[0]
    if len(columns) == 1 and first.field is None:
        value = values[0]
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = _as_object(first.name, value, required=bool(properties))
        names_a_field = bool(matching(first.name, properties))
        is_whole_object = isinstance(value, dict) and (not names_a_field or first.name in value)
        if is_whole_object or not properties:
            return value
        if len(properties) == 1:
            return {properties[0]: value}
    fields = [_field(column, properties) for column in columns]
    for name in fields:
        if fields.count(name) > 1:
            raise RequestError("--expected", f"has several columns for the field {shown(name)}; keep one")
    return dict(zip(fields, values, strict=True))


def _as_object(column: str, text: str, *, required: bool) -> Any:
    try:
        return parse_json(column, text)
    except RequestError:
        if required:
            raise
        return text


def _field(column: LabelColumn, properties: Sequence[str]) -> str:
    name = column.field or column.name
    if not properties:
        return name
    if places := matching(name, properties):
        return properties[places[0]]
    remedy = (
        f"put JSON objects in the column, or write {column.name}=FIELD with one of {', '.join(properties)}"
    )
    raise RequestError(
        "--expected", f"{shown(name)} is no field of the schema and no question's name; {remedy}"
    )
