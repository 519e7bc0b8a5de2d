"""Packing and drafting must really happen, and must not change the answers."""

import itertools

import pytest
import torch

from endpoint import EndpointHandler, RequestError
from endpoint.decoding.drafting import Drafter
from endpoint.decoding.sample import SampleState
from endpoint.decoding.task import Task
from endpoint.dialects.handler import parse
from endpoint.engine.batching import Batching
from endpoint.engine.job import Job
from endpoint.events import Ended, Failed
from endpoint.grammar.grammar import GrammarCache
from endpoint.grammar.matcher import Matcher
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request import Sampling
from endpoint.request.constraint import parse_constraint
from endpoint.settings import Settings
from tests import tiny
from tests.calls import settled, token_ids
from tests.decoding.test_closing import TEXT, record
from tests.toy import fit


def test_a_16_bit_checkpoint_is_packed_and_gives_the_same_logprobs(half_precision):
    payload, found = {"inputs": "hello world", "details": True, "max_new_tokens": 16}, {}
    for packing in (True, False):
        with EndpointHandler(half_precision[0], device="cpu", packed_weights=packing) as handler:
            assert handler.info()["packed_layers"] == (15 if packing else 0)
            assert handler.info()["layers"] == {"c" if packing else "torch": 15}
            found[packing] = [token["logprob"] for token in handler(payload)[0]["details"]["tokens"]]
    assert found[True] == pytest.approx(found[False], abs=1e-4)


def overlap(monkeypatch):
    """Later handlers compute their masks during a pass, as on a GPU."""
    monkeypatch.setattr(Batching, "overlaps", property(lambda _: True, lambda *_: None), raising=False)


SCHEMA = {
    "type": "object",
    "properties": {"the quick brown fox": {"type": "boolean"}, "lazy": {"type": "string"}},
}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.7, "top_k": 3},
        {"grammar": 'root ::= ("a" | "b")+', "alignment": "mask", "top_n_tokens": 2},
        {"grammar": {"type": "json", "value": SCHEMA | {"required": list(SCHEMA["properties"])}}, "top_k": 2},
        {"grammar": {"type": "choice", "value": ["é🦜很 the lazy dog", "é🦜 no"]}, "temperature": 1},
    ],
)
def test_drafting_changes_no_sample(tiny_folder, options):
    found = {}
    for drafts in (0, 9):
        with EndpointHandler(tiny_folder, draft_tokens=drafts, cache_tokens=200) as handler:
            payload = {"inputs": ["abba baab", "ab"], "max_new_tokens": 50, "details": True} | options
            items = [reply[0] for seed in range(4) for reply in handler(payload | {"seed": seed})]
            found[drafts] = [token_ids(item) for item in items], settled(handler)["computed_tokens"]
    assert found[9][0] == found[0][0]
    assert found[9][1] > found[0][1], "nothing was drafted"


def test_right_drafts_save_forward_passes(tiny_folder):
    with EndpointHandler(tiny_folder) as handler:
        [item] = handler({"inputs": "hi", "logit_bias": {"100": 100}, "max_new_tokens": 60, "details": True})
        assert token_ids(item) == [100] * 60
        assert settled(handler)["forward_passes"] < 20


def test_drafting_leaves_the_sampled_distribution_as_it_was(tiny_folder):
    """The toy is the tiny model held to two tokens, and its prompt makes every step guess."""
    model, ids = tiny.make_model(), tiny.make_tokenizer().encode("~^~~^^~^^^~~~")
    pair, truth = sorted(set(ids)), {}
    for path in itertools.product((0, 1), repeat=4):
        with torch.no_grad():
            logits = model(torch.tensor([ids + [pair[side] for side in path]])).logits[0, -5:-1, pair]
        truth[tuple(pair[side] for side in path)] = float((logits / 2).softmax(-1)[range(4), path].prod())
    payload = {"inputs": "~^~~^^~^^^~~~", "template": "raw", "grammar": "root ::= [~^]+", "details": True}
    payload |= {"alignment": "mask", "temperature": 2, "min_new_tokens": 4, "max_new_tokens": 4}
    with EndpointHandler(tiny_folder, max_batch_size=1) as handler:
        drawn = [tuple(token_ids(item)) for item in handler(payload | {"n": 1000, "seed": 0})]
        assert settled(handler)["forward_passes"] < 2700, "right drafts saved few of the 3,000 passes"
    assert fit(drawn, truth) > 0.01
    assert fit(drawn, dict.fromkeys(truth, 1)) < 1e-6


@pytest.mark.parametrize(
    "grammar", ['root ::= ([a-z] "~~~")+ "!"', {"type": "json", "value": SCHEMA}], ids=["forced runs", "JSON"]
)
def test_masks_computed_during_a_pass_change_no_sample(tiny_folder, monkeypatch, grammar):
    payload = {"inputs": ["a", "b"], "grammar": grammar, "n": 4, "seed": 3, "max_new_tokens": 40}
    payload["alignment"] = "mask"
    allowed, masks, by_the_decoder = SampleState.allowed, [], []
    monkeypatch.setattr(SampleState, "allowed", lambda sample: masks.append(1) or allowed(sample))
    # On a busy machine, any mask may seem slow and be left to another thread.
    monkeypatch.setattr("endpoint.engine.job._PATIENCE", 60)
    take_turn = Job.take_turn

    def counted(job, *arguments):
        before = len(masks)
        take_turn(job, *arguments)
        by_the_decoder.append(len(masks) - before)

    monkeypatch.setattr(Job, "take_turn", counted)
    with EndpointHandler(tiny_folder, device="cpu") as handler:
        expected = handler(payload)
        settled(handler)
        assert sum(by_the_decoder) == len(masks)
    overlap(monkeypatch)
    with EndpointHandler(tiny_folder, device="cpu") as handler:
        assert handler(payload) == expected
        settled(handler)
        assert sum(by_the_decoder) < len(masks)


def test_a_mask_that_fails_during_a_pass_fails_its_own_request_alone(tiny_folder, monkeypatch):
    def refuse(matcher):
        raise RequestError("grammar", "is too complex")

    calls = [
        parse({"inputs": "a", "max_new_tokens": 5, "grammar": g}, Settings())
        for g in ("root ::= [a-z]+", None)
    ]
    overlap(monkeypatch)
    with EndpointHandler(tiny_folder, device="cpu", draft_tokens=0) as handler:
        monkeypatch.setattr(Matcher, "allowed_bits", refuse)
        events = list(handler.service.stream([call.requests[0] for call in calls]))
        assert [(e.item, type(e)) for e in events if isinstance(e, Ended | Failed)] == [
            (0, Failed),
            (1, Ended),
        ]
        settled(handler)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('{"from": "x",', ' "to": "'),
        ('{\n\t"from": "x",', '\n\t"to": "'),
        ('{\n   "from": "x",\n ', '  "to": "'),
        ('{"from": "Uni', "ted States"),
        ('{"from": "~^', ""),
    ],
)
def test_drafts_follow_the_layout_so_far_and_quote_the_prompt(written, expected):
    tokenizer = tiny.make_tokenizer()
    vocabulary = Vocabulary(tokenizer, len(tokenizer), [2])
    schema = record(**{"from": TEXT, "to": TEXT})
    grammar = GrammarCache(vocabulary, Settings()).get(parse_constraint({"type": "json", "value": schema}))
    prompt = tuple(tokenizer.encode("The United States"))
    sample = SampleState(task := Task(vocabulary, prompt, Sampling(), 99, 0, grammar, json=True))
    for token in tokenizer.encode(written):
        sample.push(token)
    draft = Drafter(task).draft(sample, sample.allowed(), 20)
    assert tokenizer.decode(draft) == expected
