"""What decoders can be asked to do, on a toy model and with no engine."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from endpoint.decoding.decode import decode
from endpoint.decoding.protocol import TimeUp, ask, gather
from endpoint.decoding.questions import Score
from endpoint.decoding.tokens import EMPTY_PATH, TokenMask
from endpoint.events import Finished, Started, collect
from endpoint.request import Sampling
from tests.decoding.test_closing import record
from tests.toy import END, SAMPLERS, Toy, fit, texts

BITS = "root ::= [01] [01] [01]?"
METHODS = ["mask", "asap", "exact", "smc"]
TOKENS = st.lists(st.integers(0, 2), max_size=6)


@pytest.fixture(params=SAMPLERS, scope="module")
def toy(request):
    return Toy(["0", "1", "x", "#"], sampler=request.param)


def ids(sample):
    return [event.token.id for event in sample.tokens]


@given(TOKENS, TOKENS)
def test_paths_are_equal_when_their_tokens_are(first, second):
    one, other = EMPTY_PATH.then(*first), EMPTY_PATH.then(*second)
    assert (one == other) == (first == second) == (one in {other})
    assert (list(one), list(other)) == (first, second)
    assert list(one.prefix(2)) + one.after(2) == first


def test_a_long_path_is_compared_and_freed_without_recursion():
    assert EMPTY_PATH.then(*range(50_000)) == EMPTY_PATH.then(*range(50_000))


@given(st.lists(st.booleans(), min_size=1, max_size=40))
def test_a_packed_mask_holds_the_same_tokens(flags):
    mask = TokenMask(TokenMask.of(np.array(flags)).bits, len(flags))
    allowed = np.flatnonzero(flags).tolist()
    assert mask.flags.tolist() == flags == [token in mask for token in range(len(flags))]
    assert mask.few(3) == (allowed if len(allowed) <= 3 else None)


def test_scores_are_the_models_own(toy):
    mask = TokenMask.of(np.array([False, True, False, True, False]))
    paths = [(), (1,), (1, 2)]
    questions = [Score(path=EMPTY_PATH.then(*path), tokens=[0, 3], mask=mask, top=3) for path in paths]
    for path, scores in zip(paths, toy.drive(gather(map(ask, questions), width=2)), strict=True):
        odds = toy.odds(path)
        assert np.exp(scores.logprobs) == pytest.approx(odds[[0, 3]], rel=1e-5)
        assert math.exp(scores.mass) == pytest.approx(odds[1] + odds[3], rel=1e-5)
        assert [token for token, _ in scores.top] == sorted([1, 3], key=lambda token: -odds[token])


def test_masked_samples_fit_the_renormalised_odds(toy):
    odds = toy.odds((), temperature=0.7)
    reply = toy.sample(
        "root ::= [01x]", "mask", 400, sampling=Sampling(do_sample=True, temperature=0.7), width=500
    )
    assert fit(texts(reply), {"0": odds[1], "1": odds[2], "x": odds[3]}) > 0.001


def test_exact_samples_from_a_start_are_given_that_start(toy):
    start = (3, 4)
    truth = {toy.pieces[token]: toy.odds(start)[token] * toy.odds((*start, token))[END] for token in (1, 2)}
    reply = toy.sample("root ::= [01]", "exact", 300, start=EMPTY_PATH.then(*start), max_new_tokens=2)
    assert fit(texts(reply), truth) > 0.001
    assert {sample.finished.generated_tokens for sample in reply.samples} == {2}


def test_one_sample_can_be_drawn_apart_from_the_others(toy):
    alone = [texts(toy.sample(BITS, "mask", 1, first_sample=number))[0] for number in range(8)]
    assert alone == texts(toy.sample(BITS, "mask", 8))


@pytest.mark.parametrize("overlaps", [False, True])
def test_asking_for_logprobs_or_records_changes_no_sample(toy, overlaps):
    grammar = 'root ::= ("#" [01])+ "#x"'
    options = {"max_new_tokens": 70, "sampling": Sampling(do_sample=True, logit_bias=((3, -5.0),))}
    plain = texts(toy.sample(grammar, "mask", 3, **options))
    assert max(map(len, plain)) > 32
    for extra in ({}, {"logprobs": 0}, {"records": True}):
        assert texts(toy.sample(grammar, "mask", 3, overlaps=overlaps, **options, **extra)) == plain


def test_a_review_sees_where_the_mask_overruled_the_model_and_adds_to_the_reply(toy):
    overruled = []

    def review(sample):
        for place, step in enumerate(sample.steps[:2]):
            odds = toy.odds(tuple(sample.path.prefix(place)))
            assert (step.record is None) == (odds.argmax() in (1, 2))
            if step.record:
                overruled.append(step)
                expected = math.log(odds[1] + odds[2]), odds.argmax(), math.log(odds.max())
                assert step.record == pytest.approx(expected, abs=1e-5)
        scores = yield from ask(Score(path=sample.path.prefix(1), tokens=[END]))
        sample.extras["logprob"] = scores.logprobs[0]
        sample.warnings.append("reviewed")

    events = [Started(prompt_tokens=1, seed=0)]
    toy.drive(decode(toy.task(BITS, "mask", 20, records=True, width=4), None, events.append, review))
    [reply] = collect(events)
    assert overruled
    assert texts(reply) == texts(toy.sample(BITS, "mask", 20))
    assert reply.ended.warnings == ("reviewed",)
    for sample in reply.samples:
        assert sample.finished.logprob == pytest.approx(
            math.log(toy.odds(tuple(ids(sample)[:1]))[END]), abs=1e-5
        )


def test_the_deadline_sends_samples_whose_review_has_not_ended(toy):
    def endless(sample):
        while True:
            yield from ask(Score(path=sample.path))

    events = []
    decoder = decode(replace(toy.task(BITS, "mask", 6), width=2), None, events.append, endless)
    toy.drive(decoder, steps=30)
    with pytest.raises(StopIteration):
        decoder.throw(TimeUp())
    assert [event.valid for event in events if isinstance(event, Finished)] == [True] * 6
    assert "max_time" in events[-1].warnings[0]


@pytest.mark.parametrize("method", METHODS)
def test_a_stop_token_ends_a_complete_text_and_adds_nothing(toy, method):
    reply = toy.sample(BITS, method, 60, stop_token_ids=frozenset({4}))
    endings = {(ids(sample)[-1], sample.finished.finish_reason) for sample in reply.samples}
    assert endings == {(4, "stop_sequence"), (END, "eos_token")}
    assert all(
        sample.finished.valid and "#" not in sample.finished.generated_text for sample in reply.samples
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_budget_of_nothing_gives_empty_samples_and_asks_nothing(method):
    toy = Toy(["0", "1"])
    reply = toy.sample(BITS, method, 2, max_new_tokens=0)
    assert [(sample.finished.finish_reason, sample.tokens) for sample in reply.samples] == [
        ("length", [])
    ] * 2
    assert toy.calls == 0


JSON_PIECES = [*'{}[]:,"abokn.0125-', "Ġ", "Ċ", "ĠĠ", "true", "false", "Ġtrue", '":', '":Ġ', "Ġ}", '{"', "1Ġ"]
FLAG = {"type": "boolean"}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (record(ok=FLAG), [{"ok": True}, {"ok": False}]),
        (record(a=FLAG, b={"const": 0}), [{"a": True, "b": 0}, {"a": False, "b": 0}]),
        (record(n={"enum": [1, 12, 1.5]}), [{"n": 1}, {"n": 12}, {"n": 1.5}]),
        ({"enum": ["a b", "ab", 1, True]}, ["a b", "ab", 1, True]),
    ],
)
def test_distinct_json_is_distinct_values(method, schema, values):
    letters = sorted(set("truefals") - set(JSON_PIECES))
    reply = Toy(JSON_PIECES + letters).sample(
        {"type": "json", "value": schema},
        method,
        6,
        distinct=True,
        json=True,
        max_new_tokens=200,
        max_attempts=40,
    )
    found = [json.dumps(json.loads(text), sort_keys=True) for text in texts(reply)]
    assert sorted(found) == sorted(map(json.dumps, values))
    assert reply.ended.exhausted
