"""The answers to `--questions` as the fields of one JSON object, which tables and scores already know."""

from collections.abc import Mapping, Sequence
from typing import Any

from endpoint.errors import RequestError
from endpoint.files import read_text
from endpoint.request.questions import parse_questions
from endpoint.values import parse_json, shown


def read_questions(path: str) -> Any:
    """The list as the handler takes it."""
    questions = parse_json(path, read_text(path))
    if not isinstance(questions, list):
        raise RequestError(path, f"must hold a list of questions, not {shown(questions)}")
    names = names_of([question.name for question in parse_questions(questions, path)])
    for name in names:
        if names.count(name) > 1:
            raise RequestError(path, f"has several questions named {shown(name)}; rename all but one")
    return questions


def names_of(names: Sequence[str | None]) -> list[str]:
    return [name or f"question {number}" for number, name in enumerate(names, 1)]


def probabilities_of(answer: Mapping[str, Any]) -> list[tuple[str | bool, float]]:
    """Each label with its probability, in the question's order."""
    if answer["type"] == "predicate":
        return [(True, answer["probability"]), (False, 1 - answer["probability"])]
    return [(each.get("label", each["value"]), each["probability"]) for each in answer["probabilities"]]


def fields_of(answers: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """By each question's name: its likeliest label, that label's probability, and any verdict or score."""
    fields = {}
    for name, answer in zip(names_of([answer["name"] for answer in answers]), answers, strict=True):
        value, probability = max(probabilities_of(answer), key=lambda pair: pair[1])
        fields[name] = {"value": value, "probability": probability}
        fields[name] |= {key: answer[key] for key in ("score", "accepted") if key in answer}
    return fields
