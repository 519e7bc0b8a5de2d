"""Thoughts through the handler and the engine, on a random model whose template opens one."""

import pytest
import torch

from endpoint import EndpointHandler
from tests import tiny
from tests.families import tokenizer_of

TOKENIZER = tokenizer_of(
    tiny.CHATML.replace("assistant\n", "assistant\n<think>\n"), also="</think>", markers="added"
)
PROMPT = TOKENIZER.apply_chat_template(
    [{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False
)
CHOICE = {"inputs": "Hi", "grammar": {"type": "choice", "value": ["red", "green", "blue"]}}


@pytest.fixture(scope="module")
def model():
    return tiny.make_model(vocab_size=len(TOKENIZER))


@pytest.fixture(scope="module")
def handler(model, tmp_path_factory):
    with EndpointHandler(tiny.save(tmp_path_factory.mktemp("thinks"), model, TOKENIZER)) as handler:
        yield handler


def test_info_names_the_formats(handler):
    assert (handler.info()["reasoning_format"], handler.info()["tool_format"]) == ("think", "generic")


def test_every_token_of_each_sample_is_scored_after_all_those_before_it(handler, model):
    items = handler(CHOICE | {"n": 3, "seed": 1, "max_reasoning_tokens": 6, "details": True})
    assert len({item["reasoning_content"] for item in items}) == 3
    for item in items:
        assert item["generated_text"] in ("red", "green", "blue")
        prompt, tokens = TOKENIZER.encode(PROMPT), item["details"]["tokens"]
        ids = [token["id"] for token in tokens]
        assert TOKENIZER.decode(ids[6:]).endswith(f"</think>\n\n{item['generated_text']}<|im_end|>")
        with torch.no_grad():
            logprobs = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        expected = [float(row[token]) for row, token in zip(logprobs, ids, strict=True)]
        assert [token["logprob"] for token in tokens] == pytest.approx(expected, abs=1e-3)


def test_probabilities_are_given_a_closed_thought_or_the_one_that_was_asked_for(handler):
    (closed,) = handler(CHOICE | {"probabilities": True})
    (raw,) = handler(CHOICE | {"probabilities": True, "inputs": PROMPT + "\n</think>\n\n", "template": "raw"})
    assert "reasoning_content" not in closed
    assert closed["probabilities"] == pytest.approx(raw["probabilities"], abs=1e-4)
    (thought,) = handler(CHOICE | {"probabilities": True, "max_reasoning_tokens": 6})
    assert thought["reasoning_content"]
    assert thought["valid_probability"] != pytest.approx(closed["valid_probability"], rel=0.01, abs=0)


def test_a_kept_trie_never_mixes_thoughts(handler):
    handler.reset_alignment()
    for _ in range(2):
        handler(CHOICE | {"alignment": "asap"})
    assert handler.info()["stats"]["tries"] == 1
    thoughts = set()
    for _ in range(3):
        (item,) = handler(CHOICE | {"alignment": "asap", "max_reasoning_tokens": 12, "details": True})
        thoughts.add(tuple(token["id"] for token in item["details"]["tokens"][:12]))
    assert handler.info()["stats"]["tries"] == 1 + len(thoughts)


def test_stop_token_ids_and_special_tokens_reach_the_decoder(handler):
    start = TOKENIZER.convert_tokens_to_ids("<|im_start|>")
    steered = {"inputs": "Hi", "template": "raw", "logit_bias": {start: 100}, "max_new_tokens": 2}
    assert handler(steered)[0]["generated_text"] == ""
    assert handler(steered | {"skip_special_tokens": False})[0]["generated_text"] == "<|im_start|>" * 2
    assert handler(steered | {"stop_token_ids": [start]})[0]["finish_reason"] == "stop_sequence"
