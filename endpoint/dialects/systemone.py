"""/v1/systemone, as `transformers serve` answers it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from endpoint.dialects.answers import answer
from endpoint.dialects.exchange import Deployment, Exchange, Fault, Json, Wire
from endpoint.dialects.fields import PICTURES, Fields
from endpoint.dialects.openai import envelope
from endpoint.dialects.results import warnings_of
from endpoint.errors import RequestError
from endpoint.events import LabelOdds, Reply
from endpoint.request import Image, Question, Request, State
from endpoint.request.options import request_arguments
from endpoint.request.questions import (
    MOST_LABELS,
    MOST_QUESTIONS,
    as_label,
    check_count,
    check_keys,
    check_total,
    json_text,
)
from endpoint.values import as_choice, as_text, shown


def _error(fault: Fault) -> tuple[int, Json]:
    """Clients of transformers read `detail`."""
    status, body = envelope.WIRE.error(fault)
    return status, body | {"detail": fault.message}


WIRE = Wire(_error)


def parse(payload: object, deployment: Deployment) -> Exchange:
    fields = Fields(payload)
    fields.refuse_misplaced(PICTURES, "send assets")
    options = fields.options("decisions")
    images = _assets(fields.raw("assets", {}), deployment.settings.max_images)
    given = _object(fields.raw("questions"), "questions")
    check_count("questions", len(given), 1, MOST_QUESTIONS)
    questions = tuple(_question(name, value, images) for name, value in given.items())
    check_total("questions", questions)
    state = _content(fields.raw("state"), "state")
    arguments = request_arguments({"max_time": deployment.settings.max_time_limit} | options)
    arguments["adapter"] = deployment.chosen(options.get("model"), options.get("adapter_id"))
    request = Request("", questions=questions, state=State(state, images), **arguments)

    def render(replies: list[Reply]) -> Json:
        [reply] = replies
        pairs = zip(questions, reply.samples[0].finished.answers, strict=True)
        body = {
            "model": request.adapter or deployment.name,
            "answers": {question.name: _answer(question, odds) for question, odds in pairs},
            "usage": {"input_tokens": reply.started.prompt_tokens, "output_tokens": 0},
        }
        return body | ({"warnings": warnings} if (warnings := warnings_of(reply)) else {})

    return Exchange(
        [request], render, field_names={"inputs": "state", "messages": "state", "images": "assets"}
    )


def _object(value: object, field: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise RequestError(field, "is missing" if value is None else f"must be an object, not {shown(value)}")
    return value


def _content(value: object, field: str) -> Any:
    """Text, an object or a list. It stays as it is, since a model's own template may look inside it."""
    if isinstance(value, Mapping | list):
        json_text(field, value)
        return value
    if not isinstance(value, str):
        raise RequestError(field, f"must be a string, an object or a list, not {shown(value)}")
    return as_text(field, value)


def _optional(value: object, field: str) -> Any:
    return None if value is None else _content(value, field)


def _assets(value: object, most: int) -> dict[str, Image]:
    assets = _object(value, "assets")
    if len(assets) > most:
        raise RequestError("assets", f"there are {len(assets)} and max_images is {most}; send fewer")
    if "" in assets:
        raise RequestError("assets", "has an empty name; name each by the text that stands for it")
    return {
        name: Image(
            as_text(f"assets.{name}.data_base64", _object(asset, f"assets.{name}").get("data_base64"))
        )
        for name, asset in assets.items()
    }


def _question(name: str, value: object, images: Mapping[str, Image]) -> Question:
    field = f"questions.{as_text('questions', name)[:60]}"
    given = _object(value, field)
    check_keys(given, field, "type", "instructions", "criteria")
    kind = as_choice(f"{field}.type", given.get("type"), ("noul", "choice", "score"))
    instructions = _optional(given.get("instructions"), f"{field}.instructions")
    criteria, field = given.get("criteria"), f"{field}.criteria"
    question = Question("predicate", instructions, (True, False), (None, None), name, images)
    if kind == "noul":
        criteria = _object({} if criteria is None else criteria, field)
        check_keys(criteria, field, "true", "false")
        descriptions = (_optional(criteria.get(key), f"{field}.{key}") for key in ("true", "false"))
        return replace(question, descriptions=tuple(descriptions))
    if kind == "choice":
        criteria = _object(criteria, field)
        check_count(field, len(criteria), 1, MOST_LABELS)
        labels = tuple(as_label(field, label) for label in criteria)
        descriptions = (_optional(criteria[label], f"{field}.{label}") for label in labels)
        return replace(question, kind="choice", labels=labels, descriptions=tuple(descriptions))
    if not isinstance(criteria, list):
        raise RequestError(field, f"must be a list of levels, lowest first, not {shown(criteria)}")
    check_count(field, len(criteria), 1, MOST_LABELS)
    levels = tuple(_content(level, f"{field}[{place}]") for place, level in enumerate(criteria))
    return replace(question, kind="score", labels=("",) * len(levels), descriptions=levels)


def _answer(question: Question, odds: LabelOdds) -> Json:
    found = answer(question, odds)
    del found["name"]
    if question.kind == "predicate":
        return {"noul": found.pop("probability"), **found, "type": "noul"}
    found["probabilities"] = {str(each["value"]): each["probability"] for each in found["probabilities"]}
    if question.kind == "score":
        found["legend"] = {str(level): text for level, text in enumerate(question.descriptions)}
    return found
