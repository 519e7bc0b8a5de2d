"""Whether each answer is right, field by field, and how sure the model was."""

import json
import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from endpoint.cli.batch.answers import fields_of
from endpoint.cli.batch.entries import Record
from endpoint.cli.batch.notes import Notes
from endpoint.cli.batch.rows import matching
from endpoint.cli.evaluation.labels import Example
from endpoint.cli.evaluation.schema import constraint_of, listed_at, properties_of
from endpoint.values import as_bool, shown

# The keys that lead to a field. With none it is the whole answer.
KeyPath = tuple[str, ...]
# The request failed, or its text is not valid.
_NO_ANSWER = object()


@dataclass(frozen=True)
class FieldOutcome:
    """Values are given as text, in one spelling for each."""

    expected: str
    # None if there is no answer.
    found: str | None
    confidence: float | None
    # None if the answer is not calibrated.
    accepted: bool | None

    @property
    def right(self) -> bool:
        return self.found == self.expected


@dataclass(frozen=True)
class RowOutcome:
    example: Example
    # By JSON Pointer: every field that some row labels.
    fields: dict[str, FieldOutcome]
    # None with no grammar.
    valid: bool | None
    cut_off: bool
    # It is right, and has no other field.
    exact: bool
    confidence: float | None

    @property
    def right(self) -> bool:
        return all(field.right for field in self.fields.values())


def judge(
    examples: Sequence[Example], names: Sequence[str], records: Sequence[Record], notes: Notes
) -> dict[str, list[RowOutcome]]:
    """Each adapter's outcome on each example. A row that it did not answer counts as wrong."""
    by_entry = {(record["line"], record["adapter"]): record for record in records}
    paths = list(dict.fromkeys(path for example in examples for path in _paths(example.label))) or [()]
    replies = {}
    for name in names:
        replies[name] = [_RowAnswer(example, by_entry.get((example.line, name), {})) for example in examples]
    answers = [answer for name in names for answer in replies[name]]
    readers = {path: _LabelReader(path, answers, notes) for path in paths}

    outcomes: dict[str, list[RowOutcome]] = {name: [] for name in names}
    for place, example in enumerate(examples):
        expected = {}
        for path in paths:
            options = {option for name in names for option in replies[name][place].options(path)}
            expected[path] = readers[path].read(example, sorted(options))
        for name in names:
            outcomes[name].append(replies[name][place].outcome(expected))
    return outcomes


class _RowAnswer:
    def __init__(self, example: Example, record: Record) -> None:
        self._example = example
        if "answers" in record:
            fields = fields_of(record["answers"])
            text = json.dumps({name: field["value"] for name, field in fields.items()})
            by_pointer = {pointer_of((name,)): field for name, field in fields.items()}
            record = {"generated_text": text, "valid": True, "fields": by_pointer}
        self._record = record
        self._odds: Mapping[str, Any] = record.get("fields") or {}
        self._constraint = constraint_of(example.entry.request)
        self._grammar = self._constraint.kind if self._constraint else None
        self.value = self._parse()

    def _parse(self) -> Any:
        if not self._record or self._record.get("valid") is False:
            return _NO_ANSWER
        text = self._record["generated_text"]
        if self._grammar != "json" and not isinstance(self._example.label, dict | list):
            return text
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return _NO_ANSWER

    def options(self, path: KeyPath) -> list[str]:
        """The values that the grammar allows there, if they are few and known."""
        constraint = self._constraint
        if constraint and constraint.kind == "choice" and not path:
            return _choices(constraint.source)
        listed = ["null" if value is None else value for value in listed_at(constraint, path)]
        # These have the booleans too, and the values of a field that an earlier one has narrowed.
        scored = self._odds.get(pointer_of(path), {}).get("probabilities", ())
        return [spelt(option) for option in (*listed, *scored)]

    def outcome(self, expected: Mapping[KeyPath, str]) -> RowOutcome:
        answered = self.value is not _NO_ANSWER
        fields = {}
        for path, label in expected.items():
            found = spelt(_at(self.value, path)) if answered else None
            accepted = self._odds.get(pointer_of(path), self._record).get("accepted")
            fields[pointer_of(path)] = FieldOutcome(label, found, self._confidence([path]), accepted)
        unlabelled = [path for path in _paths(self.value) if not _within(path, list(expected))]
        return RowOutcome(
            self._example,
            fields,
            valid=bool(self._record.get("valid")) if self._grammar else None,
            cut_off=self._record.get("finish_reason") in ("length", "time"),
            exact=all(field.right for field in fields.values()) and not unlabelled,
            confidence=self._confidence(list(expected)),
        )

    def _confidence(self, paths: Sequence[KeyPath]) -> float | None:
        """Each scalar's probability is given those before it, so their product is that of them all."""
        if self.value is _NO_ANSWER:
            return None
        if choices := self._record.get("probabilities"):
            return choices.get(self._record["generated_text"])
        starts = tuple(f"{pointer_of(path)}/" for path in paths)
        factors = [odds["probability"] for at, odds in self._odds.items() if f"{at}/".startswith(starts)]
        return math.prod(factors) if factors else None


@lru_cache(maxsize=16)
def _choices(source: str) -> list[str]:
    return [spelt(choice) for choice in json.loads(source)]


def _paths(value: Any, above: KeyPath = ()) -> Iterator[KeyPath]:
    """The fields of a value. A list is one field."""
    if not isinstance(value, dict):
        yield above
        return
    if not value and above:
        yield above
    for key, part in value.items():
        yield from _paths(part, (*above, key))


def _within(path: KeyPath, others: Sequence[KeyPath]) -> bool:
    return any(path[: len(other)] == other for other in others)


def _at(value: Any, path: KeyPath) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def pointer_of(path: KeyPath) -> str:
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in path)


def spelt(value: Any) -> str:
    """Null, an absent key and an empty cell are spelt alike, as a table cannot tell them apart."""
    value = _normal(value)
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _normal(value: Any) -> Any:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).strip()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list):
        return [_normal(part) for part in value]
    if isinstance(value, dict):
        return {key: _normal(part) for key, part in value.items()}
    return value


class _LabelReader:
    """Spells one field's labels as its answers are spelt. A cell is text, so the answers give the type."""

    def __init__(self, path: KeyPath, answers: Sequence[_RowAnswer], notes: Notes) -> None:
        self._path = path
        self._notes = notes
        values = [_at(answer.value, path) for answer in answers if answer.value is not _NO_ANSWER]
        self._kind = _kind_of(values)
        self._answered = set(map(spelt, values))

    def read(self, example: Example, options: Sequence[str]) -> str:
        label = spelt(_at(example.label, self._path))
        if label and self._is_unknown_field(example):
            self._warn(
                example, " is for no field of the schema, and no answer has it, so eval counts a mistake"
            )
            return label
        if label and self._kind != "text":
            try:
                label = _typed(label, self._kind)
            except ValueError:
                self._warn(example, f", {shown(label)}, is not {self._kind}, so no answer can be right")
                return label
        if not options or label in self._answered:
            return label
        if not label:
            if "null" not in options:
                self._warn(example, " is empty, and no answer leaves it out, so eval counts a mistake")
            return label
        option = _option_for(label, options)
        if option is None:
            self._warn(example, f", {shown(label)}, is not in the grammar, so no answer can be right")
            return label
        # A field's options are named by text, which hides whether this one is null or a string.
        is_field = bool(self._path) and not example.entry.request.questions
        is_null = option == "null" and is_field and option not in self._answered
        return "" if is_null else option

    def _is_unknown_field(self, example: Example) -> bool:
        properties = properties_of(constraint_of(example.entry.request))
        if not self._path or not properties or any(self._answered):
            return False
        return self._path[0] not in properties

    def _warn(self, example: Example, fault: str) -> None:
        name = f"the label of {pointer_of(self._path)}" if self._path else "the label"
        self._notes.warn(example.line, name + fault)


def _kind_of(values: Sequence[Any]) -> str:
    types = {type(value) for value in values if value is not None}
    if not types or str in types:
        return "text"
    if types == {bool}:
        return "true or false"
    return "a number" if types <= {int, float} else "JSON"


def _option_for(label: str, options: Sequence[str]) -> str | None:
    """The one option that is the label in another letter case, or the same number in another spelling."""
    found = [options[place] for place in matching(label, options)]
    if not found and (number := _number(label)) is not None:
        found = [option for option in options if _number(option) == number]
    return found[0] if len(found) == 1 else None


def _number(text: str) -> str | None:
    try:
        return _typed(text, "a number")
    except ValueError:
        return None


def _typed(label: str, kind: str) -> str:
    """Spreadsheets write TRUE, 12.0 and 1E+03."""
    if label == "null":
        return ""
    if kind == "true or false":
        return spelt(as_bool("label", label))
    if kind == "JSON":
        return spelt(json.loads(label))
    with suppress(ValueError):
        return spelt(int(label))
    return spelt(float(label))
