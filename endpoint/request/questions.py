"""The `questions` of a decision, as OpenAI's /v1/decisions defines them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from endpoint.errors import RequestError
from endpoint.request import Image, Question, placeholder
from endpoint.request.messages import DETAILS
from endpoint.request.value_types import BOOLEAN, STRING, ValueType, array, either, record
from endpoint.values import as_choice, as_object, as_text, parse_json, shown, suggestion

MOST_QUESTIONS = 400
MOST_LABELS = 255
MOST_LABELS_IN_ALL = 10_000
LONGEST_LABEL = 500
# For each type with labels: the field that lists them, and the field of each that holds it.
_LABELS = {"choice": ("choices", "value"), "score": ("levels", "label")}


def parse_questions(value: object, field: str = "questions") -> tuple[Question, ...]:
    """A list of questions, or its JSON text."""
    value = parse_json(field, value) if isinstance(value, str) else value
    entries = _list(value, field)
    check_count(field, len(entries), 1, MOST_QUESTIONS)
    questions = tuple(_question(entry, f"{field}[{place}]") for place, entry in enumerate(entries))
    check_total(field, questions)
    return questions


def check_count(field: str, count: int, least: int, most: int) -> None:
    if not least <= count <= most:
        raise RequestError(field, f"must have between {least} and {most} entries, not {count}")


def check_total(field: str, questions: Sequence[Question]) -> None:
    if (total := sum(len(question.labels) for question in questions)) > MOST_LABELS_IN_ALL:
        reason = f"have {total} labels in all, over the limit of {MOST_LABELS_IN_ALL}; ask fewer at once"
        raise RequestError(field, reason)


def as_label(field: str, value: object) -> str:
    if len(label := as_text(field, value)) > LONGEST_LABEL:
        reason = f"has {len(label)} characters, over the limit of {LONGEST_LABEL}; move some to a description"
        raise RequestError(field, reason)
    return label


def json_text(field: str, value: object) -> str:
    """An object or a list as the model reads it."""
    if not isinstance(value, Mapping | list):
        raise RequestError(field, f"must be an object or a list, not {shown(value)}")
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(field, f"must hold only JSON values: {error}") from None
    return as_text(field, text)


def parse_part(value: object, field: str) -> str | Image:
    """One part of an input message, or of a question's instructions."""
    part = as_object(field, value)
    kinds = ("input_text", "input_json", "input_image", "output_text", "refusal")
    match as_choice(f"{field}.type", part.get("type"), kinds):
        case "input_json":
            return json_text(f"{field}.data", part.get("data"))
        case "input_image":
            detail = as_choice(f"{field}.detail", part.get("detail", "auto"), DETAILS)
            return Image(as_text(f"{field}.image_url", part.get("image_url")), low_detail=detail == "low")
        case kind:
            key = "refusal" if kind == "refusal" else "text"
            return as_text(f"{field}.{key}", part.get(key))


def _list(value: object, field: str) -> Sequence[object]:
    if not isinstance(value, list | tuple):
        raise RequestError(field, "is missing" if value is None else f"must be a list, not {shown(value)}")
    return value


def check_keys(given: Mapping[str, Any], field: str, *known: str) -> None:
    """A misspelt description would change the answer and go unnoticed."""
    for key in given:
        if key not in known:
            name = str(key)[:60]
            raise RequestError(f"{field}.{name}", f"is not read here; {suggestion(name, known)}")


def _question(value: object, field: str) -> Question:
    given = as_object(field, value)
    kind = as_choice(f"{field}.type", given.get("type"), ("predicate", "choice", "score"))
    check_keys(given, field, "type", "name", "instructions", *_LABELS.get(kind, ())[:1])
    name = as_text(f"{field}.name", given["name"]) if "name" in given else None
    instructions, images = _instructions(given.get("instructions"), f"{field}.instructions")
    if kind == "predicate":
        return Question("predicate", instructions, (True, False), (None, None), name, images)
    list_key, label_key = _LABELS[kind]
    entries = _list(given.get(list_key), f"{field}.{list_key}")
    check_count(f"{field}.{list_key}", len(entries), 2, MOST_LABELS)
    labels: list[str | bool] = []
    descriptions = []
    for place, entry in enumerate(entries):
        at = f"{field}.{list_key}[{place}]"
        option = as_object(at, entry)
        check_keys(option, at, label_key, "description")
        label = option.get(label_key)
        if not (kind == "choice" and isinstance(label, bool)):
            label = as_label(f"{at}.{label_key}", label)
        if kind == "choice" and label in labels:
            raise RequestError(f"{at}.value", f"repeats {shown(label)}; each choice must be unique")
        labels.append(label)
        descriptions.append(as_text(f"{at}.description", option.get("description", "")) or None)
    return Question(
        "choice" if kind == "choice" else "score",
        instructions,
        tuple(labels),
        tuple(descriptions),
        name,
        images,
    )


def _instructions(value: object, field: str) -> tuple[str, dict[str, Image]]:
    if value is None:
        raise RequestError(field, "is missing; say what is asked")
    if not isinstance(value, list | tuple):
        return as_text(field, value), {}
    images = {}
    texts = []
    for place, entry in enumerate(value):
        if isinstance(part := parse_part(entry, f"{field}[{place}]"), Image):
            # Named by its content, since a model's template may put all the questions into one prompt.
            name = placeholder(hashlib.sha256(f"{part.low_detail} {part.source}".encode()).hexdigest())
            images[name] = part
            part = name
        texts.append(part)
    return "\n".join(texts), images


PARTS = either(
    STRING,
    array(
        either(
            record("type", "text", type={"enum": ["input_text", "output_text"]}, text=STRING),
            record("type", "data", type={"const": "input_json"}, data={"type": ["object", "array"]}),
            record(
                "type",
                "image_url",
                type={"const": "input_image"},
                image_url=STRING,
                detail={"enum": [*DETAILS]},
            ),
        )
    ),
)
_ASKED = {"instructions": PARTS, "name": STRING}
_COUNT = {"minItems": 2, "maxItems": MOST_LABELS}
_CHOICES = array(record("value", value=either(STRING, BOOLEAN), description=STRING)) | _COUNT
_LEVELS = array(record("label", label=STRING, description=STRING)) | _COUNT
_QUESTION = either(
    record("type", "instructions", type={"const": "predicate"}, **_ASKED),
    record("type", "instructions", "choices", type={"const": "choice"}, **_ASKED, choices=_CHOICES),
    record("type", "instructions", "levels", type={"const": "score"}, **_ASKED, levels=_LEVELS),
)
QUESTIONS = ValueType(
    array(_QUESTION) | {"minItems": 1, "maxItems": MOST_QUESTIONS},
    lambda name, value: parse_questions(value, name),
)
