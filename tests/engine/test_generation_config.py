"""A checkpoint's penalties and bans are applied to free text as `generate` applies them."""

from dataclasses import replace
from functools import cache

import pytest

from endpoint import EndpointHandler
from endpoint.engine import batching
from endpoint.engine.device import trial
from endpoint.model.generation_config import stated_sampling
from tests import tiny
from tests.calls import greedy_ids, plain_greedy, settled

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
            patch.setattr(batching, "choose_sampler", lambda *given: trial.choose_sampler(*given[:2], "on"))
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
