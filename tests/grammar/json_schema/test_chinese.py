"""Chinese keys and listed values are written as characters, and never as escapes."""

import json

import pytest

from tests.families import FAMILIES, ONE_PER_TOOL_FORMAT, model_of
from tests.masks import compiled, passes
from tests.scripted import calls_of, tool

VALUE = {"城市": "北京", "标签": ["晴😀"]}
PROPERTIES = {"城市": {"enum": ["北京", "上海"]}, "标签": {"const": ["晴😀"]}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}


def test_the_masks_take_characters_however_the_schema_spells_them():
    grammar = compiled(json.dumps(SCHEMA, ensure_ascii=True), "json")
    text = json.dumps(VALUE, ensure_ascii=False)
    assert passes(grammar, text)
    for word in ("城市", "北京", "晴😀"):
        assert not passes(grammar, text.replace(word, json.dumps(word)[1:-1]))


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
