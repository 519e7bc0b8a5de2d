import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.truth import BINARY_LANGUAGE, frequencies, total_variation, true_odds
from endpoint import EndpointHandler
from tests.conftest import REAL_MODEL, SHARED, needs_shared
from tests.model.adapters.test_single import needs_cpu_quantization

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def handler():
    with EndpointHandler(REAL_MODEL, device="cpu", max_time=600) as handler:
        yield handler


@pytest.fixture(scope="module")
def plain():
    return AutoModelForCausalLM.from_pretrained(REAL_MODEL).float(), AutoTokenizer.from_pretrained(REAL_MODEL)


def test_every_form_of_input_gives_what_generate_does(handler, plain):
    model, tokenizer = plain
    chat = [{"role": "user", "content": "hi"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    output = model.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), max_new_tokens=40)
    text = tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)
    expected = [{"generated_text": text, "finish_reason": "eos_token"}]
    assert handler.info()["engine"] == "batching"
    assert handler({"inputs": "hi"}) == expected
    assert handler({"inputs": "hi", "max-new-tokens": "40", "max-time": "60", "grammar": ""}) == expected
    assert handler({"inputs": chat}) == expected
    assert handler({"inputs": ["hi", chat]}) == [expected, expected]
    assert handler({"inputs": "hi", "response_style": "strings"}) == [text]
    assert handler({"inputs": "hi", "response_style": "prediction"}) == {"prediction": [text]}


def test_a_schema_gives_an_object_that_parses(handler):
    schema = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
    grammar = {"type": "json", "value": schema | {"additionalProperties": False}}
    [item] = handler({"inputs": "Ada is 36 years old. Give her age as JSON.", "grammar": grammar})
    assert (json.loads(item["generated_text"]), item["valid"]) == ({"age": 36}, True)


@needs_shared
def test_exact_samples_match_the_enumerated_truth(handler, plain):
    prompt = "Generate a random binary string of length 5."
    grammar = (SHARED / "grammars/transformers-GAD/test/binary_len_5_0.ebnf").read_text()
    items = handler({"inputs": prompt, "grammar": grammar, "alignment": "exact", "n": 1000, "seed": 0})
    assert all(item["alignment"]["exact"] for item in items)
    found = frequencies([item["generated_text"] for item in items])
    assert total_variation(found, true_odds(*plain, prompt, BINARY_LANGUAGE)) < 0.06


@needs_cpu_quantization
def test_8_bit_rounding_is_not_taken_for_a_fault_of_the_pool():
    with EndpointHandler(REAL_MODEL, quantization="8bit", device="cpu") as handler:
        assert handler.info()["engine"] == "batching"
        [item] = handler({"inputs": "The capital of France is", "template": "raw", "max_new_tokens": 2})
        assert "Paris" in item["generated_text"]
