"""A model may spell keys and listed values as `json.dumps` does. The reply has characters all the same."""

import itertools
import json

import pytest

from tests.families import FAMILIES, ONE_PER_TOOL_FORMAT, model_of
from tests.masks import compiled, passes
from tests.scripted import SAMPLED, calls_of, tool

VALUE = {"城市": "北京", "标签": ["晴😀"]}
PROPERTIES = {"城市": {"enum": ["北京", "上海"]}, "标签": {"const": ["晴😀"]}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}


def test_the_masks_take_characters_however_the_schema_spells_them():
    grammar = compiled(json.dumps(SCHEMA, ensure_ascii=True), "json")
    text = json.dumps(VALUE, ensure_ascii=False)
    assert passes(grammar, text)
    for word in ("城市", "北京", "晴😀"):
        assert passes(grammar, text.replace(word, json.dumps(word)[1:-1]))
    assert not passes(grammar, json.dumps(VALUE | {"城市": "北海"}))


@pytest.mark.parametrize("escapes", [False, True])
@pytest.mark.parametrize("city", ["Zürich", "上海"])
def test_the_reply_has_the_value_that_was_meant_in_characters(escapes, city):
    properties = PROPERTIES | {
        "城市": {"enum": ["Zug", "Zürich", "北京", "上海"]},
        "note": {"type": "string"},
    }
    value = VALUE | {"城市": city, "note": 'é \\u00e9 "\x01'}
    grammar = {"type": "json", "value": SCHEMA | {"properties": properties}}
    script = json.dumps(value, ensure_ascii=escapes)
    finished = model_of("mistral").one(script, grammar=grammar, probabilities=True)
    assert finished.valid
    assert finished.generated_text == json.dumps(value, ensure_ascii=False)
    assert finished.fields["/城市"].value == city
    assert finished.fields["/城市"].probabilities[city] > 0.99


def test_a_call_and_an_answer_beside_tools_have_what_was_meant_in_characters():
    model = model_of("qwen2_5")
    options = {"tools": [tool("tide", ["城市"], 城市=PROPERTIES["城市"])], "enable_thinking": False}
    call = json.dumps({"name": "tide", "arguments": {"城市": "上海"}})
    finished = model.one(f"<tool_call>\n{call}\n</tool_call>", **options)
    assert finished.tool_calls[0].arguments == '{"城市": "上海"}'
    finished = model.one(json.dumps(VALUE), grammar={"type": "json", "value": SCHEMA}, **options)
    assert finished.valid
    assert finished.generated_text == json.dumps(VALUE, ensure_ascii=False)


def test_another_spelling_is_no_new_item_of_a_set():
    schema = {"type": "array", "items": {"enum": ["Zug", "Zürich", "北京"]}, "uniqueItems": True}
    grammar = compiled(json.dumps(schema), "json")
    assert passes(grammar, r'["Z\u00fcrich", "北京", "Zug"]')
    assert not passes(grammar, r'["Z\u00fcrich", "Zürich"]')
    for seed in range(5):
        options = {"grammar": {"type": "json", "value": schema}, "sampling": SAMPLED, "seed": seed}
        finished = model_of("mistral").one(r'["Zürich", "Z\u00fcrich", "\u5317\u4eac", "北京"]', **options)
        assert finished.valid


def test_distinct_need_not_try_every_spelling_to_find_that_it_has_all_values():
    schema = {"type": "array", "items": {"enum": ["北京", "上海"]}, "minItems": 3, "maxItems": 3}
    scripts = [json.dumps(each, ensure_ascii=False) for each in itertools.product(["北京", "上海"], repeat=3)]
    options = {"grammar": {"type": "json", "value": schema}, "sampling": SAMPLED, "distinct": True}
    reply = model_of("mistral").reply(scripts, n=9, max_attempts=40, **options)
    assert len(reply.samples) == 8
    assert reply.ended.exhausted


@pytest.mark.parametrize("budget", range(45, 75, 4))
def test_a_reply_in_escapes_is_closed_early(budget):
    options = {"grammar": {"type": "json", "value": SCHEMA}, "max_new_tokens": budget}
    finished = model_of("mistral").one(json.dumps(VALUE, indent=4), **options)
    assert finished.valid
    assert "\\" not in finished.generated_text


def test_a_reply_that_is_closed_early_has_characters():
    options = {"grammar": {"type": "json", "value": SCHEMA}, "max_new_tokens": 45}
    finished = model_of("mistral").one("{" + " " * 20, **options)
    assert finished.valid
    assert "\\" not in finished.generated_text


@pytest.mark.parametrize("name", ONE_PER_TOOL_FORMAT)
def test_tools_are_shown_and_called_in_characters(name):
    model = model_of(name)
    options = {"tools": [tool("tide", ["城市"], 城市=PROPERTIES["城市"])], "enable_thinking": False}
    prompt = model.tokenizer.decode(list(model.prepare(**options).task.prompt))
    assert "城市" in prompt
    assert "\\u" not in prompt
    finished = model.one(FAMILIES[name].calls, choice="tide", max_new_tokens=150, **options)
    assert calls_of(finished)[0][1]["城市"] in ("北京", "上海")
    assert "\\" not in finished.tool_calls[0].arguments
