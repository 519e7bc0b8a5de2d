"""JSON that the token budget would cut is steered to a valid ending."""

import json

import jsonschema
import pytest

from endpoint import EndpointHandler
from tests.conftest import REAL_MODEL
from tests.masks import TOKENIZER

TEXT = {"type": "string"}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = [
    record(title=TEXT, body=TEXT),
    record(
        a=TEXT,
        b={"type": "array", "items": record(c=TEXT, d={"type": "integer", "minimum": 17}), "minItems": 1},
    ),
    record(a=TEXT, when={"type": "string", "format": "date"}, kind={"enum": ["é", "x y"]}),
    record(a=TEXT, b={"type": "string", "minLength": 6}, c={"type": "string", "pattern": "^[a-z]+@[a-z]+$"}),
    {"type": "object", "properties": {"a": TEXT, "z": {"type": ["number", "null"]}}, "required": ["a", "z"]},
    {"type": "array", "items": {}},
    record(a=TEXT, share={"type": "number", "exclusiveMinimum": 0}, to={"type": "string", "format": "email"}),
]


@pytest.fixture(scope="module")
def handler(tiny_folder):
    with EndpointHandler(tiny_folder, json_whitespace=2) as handler:
        yield handler


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_random_model_always_closes(handler, schema):
    grammar = {"type": "json", "value": schema}
    items = handler(
        {"inputs": "hi", "grammar": grammar, "n": 16, "seed": 0, "max_new_tokens": 64, "details": True}
    )
    for item in items:
        jsonschema.validate(json.loads(item["generated_text"]), schema)
        assert item["valid"]
        assert item["details"]["generated_tokens"] <= 64
    assert "length" in {item["finish_reason"] for item in items}


def test_a_value_that_fits_is_left_alone(handler):
    payload = {
        "inputs": "hi",
        "grammar": {"type": "json", "value": record(a={"type": "boolean"})},
        "n": 8,
        "seed": 1,
    }
    roomy = handler(payload | {"max_new_tokens": 500})
    assert handler(payload | {"max_new_tokens": 25}) == roomy
    assert {item["finish_reason"] for item in roomy} == {"eos_token"}


@pytest.mark.parametrize("budget", [20, 400])
@pytest.mark.parametrize(
    "number",
    [
        {"type": "integer", "minimum": 1},
        {"type": "number"},
        {"type": "integer", "minimum": 1, "multipleOf": 3},
    ],
)
def test_json_closes_though_the_model_repeats_a_zero(handler, number, budget):
    """With little room it is closed in time, and with more the bound on digits ends the number."""
    schema = record(a=number, b=TEXT | {"maxLength": 1})
    biases = {TOKENIZER.encode(text)[0]: bias for text, bias in (("a", 70), ("0", 60), ("1", 40), (".", 50))}
    payload = {"inputs": "hi", "grammar": {"type": "json", "value": schema}, "logit_bias": biases}
    [item] = handler(payload | {"max_new_tokens": budget, "temperature": 0})
    jsonschema.validate(json.loads(item["generated_text"]), schema)
    assert "000" in item["generated_text"]
    assert item["valid"] and (budget == 20 or item["finish_reason"] == "eos_token")


def test_when_no_ending_fits_the_text_is_not_valid(handler):
    [item] = handler({"inputs": "hi", "grammar": {"type": "json", "value": SCHEMAS[1]}, "max_new_tokens": 5})
    assert (item["finish_reason"], item["valid"]) == ("length", False)


@pytest.mark.real_model
def test_100_essays_validate_at_40_tokens():
    schema = record(title=TEXT, essay=TEXT, conclusion=TEXT)
    payload = {"inputs": "Write a long essay about the sea.", "grammar": {"type": "json", "value": schema}}
    with EndpointHandler(REAL_MODEL, max_time=600) as handler:
        items = handler(payload | {"n": 100, "seed": 0, "max_new_tokens": 40})
    for item in items:
        jsonschema.validate(json.loads(item["generated_text"]), schema)
    assert sum(item["finish_reason"] == "length" and item["valid"] for item in items) > 50


def test_a_branch_that_can_close_is_closed_though_another_never_could(handler):
    schema = {"anyOf": [{"type": "array", "minItems": 500, "items": TEXT}, record(a=TEXT)]}
    payload = {"inputs": "hi", "grammar": {"type": "json", "value": schema}, "n": 24, "seed": 0}
    items = handler(payload | {"max_new_tokens": 40, "temperature": 3})
    assert items == handler(payload | {"max_new_tokens": 40, "temperature": 3})
    found = {(item["generated_text"].lstrip()[0], item["valid"]) for item in items}
    assert found == {("[", False), ("{", True)}


@pytest.mark.real_model
def test_an_ending_of_long_words_that_just_fits_is_found():
    keys = "id recommendations category requirements classification responsibilities name"
    keys += " characteristics country"
    grammar = {"type": "json", "value": record(**dict.fromkeys(keys.split(), TEXT))}
    with EndpointHandler(REAL_MODEL, json_whitespace=0) as handler:
        items = handler({"inputs": "hi", "grammar": grammar, "n": 4, "seed": 0, "max_new_tokens": 32})
    assert all(item["valid"] for item in items)
