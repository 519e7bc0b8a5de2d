"""A checkpoint's penalties and bans are applied to free text as `generate` applies them."""

import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers

from endpoint import EndpointHandler, RequestError
from endpoint.dialects.exchange import Deployment
from endpoint.dialects.openai import completions
from endpoint.engine import batching
from endpoint.engine.device import choice
from endpoint.events import Token
from endpoint.model.generation_config import stated_sampling
from endpoint.model.plan import plan_load
from endpoint.request import Sampling
from endpoint.settings import Settings
from tests import lora, tiny
from tests.calls import greedy_ids, plain_greedy, settled, token_ids

PROMPTS = ["abba baab abba", "a"]
LENGTH = 24
MODEL = tiny.make_model()
FREE = plain_greedy(MODEL, PROMPTS[0], LENGTH)
LAST = tiny.make_tokenizer().encode(PROMPTS[0])[-1]
# A strong bias makes the model repeat itself, which gives the drafter something to copy.
LOOP = [[[70], 9.0], [[70, 71], 30.0], [[71, 72], 30.0]]
ENDS = [[[2], 50.0]]
# Each rule, and what it is added to.
RULES = {
    "repetition": ({"repetition_penalty": 1.8}, {"sequence_bias": LOOP}),
    "n-grams": ({"no_repeat_ngram_size": 4}, {"sequence_bias": LOOP}),
    "single tokens": ({"no_repeat_ngram_size": 1}, {"sequence_bias": LOOP}),
    "the prompt's n-grams": ({"encoder_no_repeat_ngram_size": 1}, {"sequence_bias": [[[LAST], 50.0]]}),
    "bad words": ({"bad_words_ids": [FREE[3:6], [FREE[9]], [2]]}, {}),
    "a bad word begun in the prompt": ({"bad_words_ids": [[LAST, FREE[0]]]}, {}),
    "a bad word in a draft": ({"bad_words_ids": [[72, 70, 71, 72, 70, 71]]}, {"sequence_bias": LOOP}),
    "suppressed": ({"suppress_tokens": [FREE[2], 9999]}, {}),
    "suppressed at first": ({"begin_suppress_tokens": [70]}, {"sequence_bias": [[[70], 50.0]]}),
    "biased": ({"sequence_bias": [[FREE[1:3], -20.0], [[FREE[1], 80], 4.0], [[80], 1.5]]}, {}),
    "new tokens": ({"min_new_tokens": 5}, {"sequence_bias": ENDS}),
    "length": ({"min_length": 20}, {"sequence_bias": ENDS}),
}


@pytest.fixture(scope="module", params=["host", "device", "generate"])
def handler(request, tiny_folder):
    settings = {"engine": "generate"} if request.param == "generate" else {}
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "device":
            patch.setattr(batching, "choose_sampler", lambda *given: choice.choose_sampler(*given[:2], "on"))
        handler = EndpointHandler(tiny_folder, device="cpu", **settings)
    with handler:
        yield handler


def state(handler, monkeypatch, generation):
    preparer = handler.service.preparer
    loaded = replace(preparer._loaded, default_sampling=stated_sampling(generation, {}))
    monkeypatch.setattr(preparer, "_loaded", loaded)


@cache
def generated(name):
    rule, others = RULES[name]
    expected = [plain_greedy(MODEL, prompt, LENGTH, **rule, **others) for prompt in PROMPTS]
    assert expected[0] != plain_greedy(MODEL, PROMPTS[0], LENGTH, **others), "the rule changes nothing"
    return expected


@pytest.mark.parametrize("name", RULES)
def test_free_text_is_what_generate_writes(handler, monkeypatch, name):
    rule, others = RULES[name]
    expected = generated(name)
    state(handler, monkeypatch, rule | others)
    assert greedy_ids(handler, PROMPTS, LENGTH) == expected
    before = settled(handler)
    assert greedy_ids(handler, PROMPTS[:1], LENGTH) == expected[:1]
    if name == "a bad word in a draft" and before.get("drafted_tokens"):
        assert settled(handler)["accepted_draft_tokens"] > before["accepted_draft_tokens"]


@pytest.fixture(scope="module")
def strict(tiny_folder, tmp_path_factory):
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("strict") / "model")
    rules = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [FREE[:2]]}
    lora.edit_json(folder, "generation_config.json", suppress_tokens=[FREE[0]], **rules)
    with EndpointHandler(str(folder), device="cpu") as handler:
        yield handler, transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_the_file_is_followed_unless_the_request_says_otherwise(strict):
    handler, model = strict
    assert greedy_ids(handler, PROMPTS[:1], LENGTH) == [plain_greedy(model, PROMPTS[0], LENGTH)] != [FREE]
    off = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "bad_words_ids": [], "suppress_tokens": []}
    payload = {"inputs": PROMPTS[0], "template": "raw", "max_new_tokens": LENGTH, "details": True}
    assert token_ids(handler(payload | off)[0]) == FREE


def test_an_openai_request_follows_the_file(strict):
    handler, model = strict
    body = {"prompt": PROMPTS[0], "temperature": 0, "max_tokens": LENGTH}
    service = handler.service
    deployment = Deployment("tiny", service.loaded.adapters, frozenset(), service.settings, None)
    events = service.stream(completions.parse(body, deployment).requests)
    written = [each.token.id for each in events if isinstance(each, Token)]
    assert written == plain_greedy(model, PROMPTS[0], LENGTH)


def test_a_grammar_is_free_of_them(strict, tiny_folder):
    payload = {"inputs": "a", "grammar": {"type": "regex", "value": "[ab]{30}"}, "temperature": 0}
    with EndpointHandler(tiny_folder, device="cpu") as plain:
        assert strict[0](payload) == plain(payload) != plain(payload | {"no_repeat_ngram_size": 2})


@pytest.mark.parametrize(
    "option",
    [
        {"bad_words_ids": [5]},
        {"bad_words_ids": [[]]},
        {"bad_words_ids": [[5, 9999]]},
        {"suppress_tokens": [-1]},
        {"begin_suppress_tokens": [9999]},
        {"sequence_bias": [[5, 1.0]]},
        {"sequence_bias": [[[5], "much"]]},
        {"no_repeat_ngram_size": -1},
    ],
)
def test_a_bad_option_is_named(strict, option):
    with pytest.raises(RequestError, match=next(iter(option))):
        strict[0]({"inputs": "a"} | option)


def test_what_transformers_saves_is_read_without_a_warning(tiny_folder, tmp_path, caplog):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    saved = transformers.GenerationConfig(
        sequence_bias={(5, 6): -2.0, (7,): -torch.inf}, repetition_penalty=1.1
    )
    saved.save_pretrained(folder)
    expected = Sampling(repetition_penalty=1.1, sequence_bias=(((5, 6), -2.0), ((7,), -torch.inf)))
    assert plan_load(str(folder), Settings()).default_sampling == expected
    (folder / "generation_config.json").unlink()
    lora.edit_json(folder, "config.json", no_repeat_ngram_size=3)
    assert plan_load(str(folder), Settings()).default_sampling == Sampling(no_repeat_ngram_size=3)
    assert "generation_config.json" not in caplog.text


def test_an_encoder_decoder_is_penalized_for_its_output_alone(tmp_path):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=384, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    rules = {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2, "min_length": 6, "forced_bos_token_id": 90}
    model.generation_config.update(
        sequence_bias=[[[LAST], 9.0], [[2], 7.0]], begin_suppress_tokens=[91], eos_token_id=2, **rules
    )
    ids = tiny.make_tokenizer()(PROMPTS[0], return_tensors="pt").input_ids
    expected = model.generate(ids, max_new_tokens=12)[0, 1:].tolist()
    assert expected[0] == 90
    with EndpointHandler(tiny.save(tmp_path, model), device="cpu") as handler:
        assert greedy_ids(handler, PROMPTS[:1]) == [expected]
