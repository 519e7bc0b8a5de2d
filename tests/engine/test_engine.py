import gc
import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from endpoint import EndpointHandler, GenerationError, OverloadedError
from endpoint.dialects.handler import parse
from endpoint.engine.job import Job
from endpoint.engine.prefixes import RESERVED_SLOTS, PrefixTree, Sequence
from endpoint.events import Ended, Failed, Finished, Token
from endpoint.settings import Settings
from tests import tiny
from tests.calls import greedy_ids, plain_greedy, settled, token_ids
from tests.passes import held_at_pass, on_forward

LONG = {"inputs": "hello", "min_new_tokens": 900, "max_new_tokens": 900}
PROMPTS = [" ".join(str(7 * i + j) for j in range(1 + 5 * i)) for i in range(7)]


PATHS = {"native": {"native": "on"}, "torch": {"native": "off"}, "generate": {"engine": "generate"}}


@pytest.fixture(params=PATHS)
def handler(request, tiny_folder):
    with EndpointHandler(tiny_folder, device="cpu", **PATHS[request.param]) as handler:
        yield handler


@pytest.fixture(params=["native", "torch"])
def pooled(request, tiny_folder):
    """Without drafting, so that tokens and passes can be counted."""
    with EndpointHandler(
        tiny_folder, prefill_chunk=32, draft_tokens=0, device="cpu", **PATHS[request.param]
    ) as handler:
        yield handler


def test_greedy_equals_generate(handler):
    model = tiny.make_model()
    assert greedy_ids(handler, PROMPTS) == [plain_greedy(model, prompt) for prompt in PROMPTS]
    options = {"repetition_penalty": 1.8, "min_new_tokens": 20, "max_new_tokens": 20}
    [item] = handler({"inputs": "hello", "template": "raw", "details": True, **options})
    assert token_ids(item) == plain_greedy(model, "hello", **options)


def test_batched_equals_alone(handler):
    grammars = [None, "root ::= [a-z]{3,9}", {"type": "json", "value": {"type": "boolean"}}]
    payloads = [
        {"inputs": prompt, "seed": i, "n": 1 + i % 3, "temperature": 0.5 + i / 5, "max_new_tokens": 10 + i}
        | {"grammar": grammars[i % 3], "top_p": 0.9 if i % 2 else None}
        for i, prompt in enumerate(PROMPTS)
    ]

    def texts(payload):
        return [item["generated_text"] for item in handler(payload)]

    with ThreadPoolExecutor(len(payloads)) as threads:
        together = list(threads.map(texts, payloads))
    assert together == [texts(payload) for payload in payloads]


def test_a_seed_gives_the_same_samples_on_both_paths(tiny_folder):
    payload = {"inputs": "hi", "seed": 5, "n": 4, "max_new_tokens": 10, "response_style": "strings"}
    with EndpointHandler(tiny_folder) as pooled, EndpointHandler(tiny_folder, engine="generate") as plain:
        assert pooled(payload) == plain(payload) != pooled(payload | {"seed": 6})
        assert len(set(pooled(payload))) == 4


def test_a_batch_shares_forward_passes(pooled):
    pooled(
        {"inputs": [f"{i}" for i in range(16)], "template": "raw", "min_new_tokens": 20, "max_new_tokens": 20}
    )
    assert settled(pooled)["forward_passes"] == 20


def test_samples_and_later_requests_share_a_prefill(pooled):
    payload = {
        "inputs": "a b c d e f " * 30,
        "n": 8,
        "min_new_tokens": 2,
        "max_new_tokens": 2,
        "details": True,
    }
    widths = []
    on_forward(pooled, lambda ids, _: widths.append(ids.shape[1]))
    length = pooled(payload)[0]["details"]["prompt_tokens"]
    first = settled(pooled)["computed_tokens"]
    assert length < first <= length + 8
    assert max(widths) == 32
    pooled(payload)
    assert settled(pooled)["computed_tokens"] - first <= 1 + 8


def test_a_batch_computes_its_common_prefix_once(pooled):
    prompts = ["x y z " * 40 + str(i) for i in range(8)]
    assert greedy_ids(pooled, prompts, 3) == [
        plain_greedy(tiny.make_model(), prompt, 3) for prompt in prompts
    ]
    assert settled(pooled)["computed_tokens"] < 2 * len(tiny.make_tokenizer().encode(prompts[0]))


def test_a_long_prefill_does_not_hold_up_a_running_stream(pooled):
    payloads = {
        "inputs": ["hi", "a b c d e f " * 50],
        "template": "raw",
        "min_new_tokens": 5,
        "max_new_tokens": 5,
    }
    assert [event.item for event in pooled.stream(payloads) if isinstance(event, Token)] == [0] * 5 + [1] * 5


def test_a_small_pool_changes_nothing_but_speed(tiny_folder, pooled):
    payload = {"inputs": PROMPTS[:5], "n": 3, "seed": 1, "max_new_tokens": 40, "response_style": "strings"}
    with EndpointHandler(tiny_folder, cache_tokens=130, max_batch_size=4, device="cpu") as small:
        assert small.info()["max_total_tokens"] == 130
        assert small(payload) == pooled(payload)
        assert settled(small)["slots_total"] == 130


def test_tokens_arrive_while_generation_runs(handler):
    passes = []
    on_forward(handler, lambda ids, _: passes.append(ids))
    with held_at_pass(handler, 3):
        events = handler.stream(LONG | {"min_new_tokens": 9, "max_new_tokens": 9})
        assert any(isinstance(event, Token) for event in events)
        assert len(passes) <= 3
    assert isinstance(list(events)[-1], Ended)


@pytest.mark.parametrize("read", [0, 5])
def test_closing_a_stream_cancels_it_and_returns_its_slots(handler, read):
    with held_at_pass(handler, 10):
        events = handler.stream(LONG | {"n": 3})
        for _ in range(read):
            next(events)
        events.close()
    del events
    assert settled(handler)["forward_passes"] < 450
    assert handler({"inputs": "hi", "max_new_tokens": 1})[0]["finish_reason"] == "length"


def test_the_deadline_ends_running_and_queued_requests(tiny_folder):
    with EndpointHandler(tiny_folder, max_batch_size=1) as handler:
        on_forward(handler, lambda *_: time.sleep(0.02))
        replies = handler(LONG | {"inputs": ["a", "b"], "max_time": 0.5, "grammar": "root ::= [a-z]{5000}"})
        assert [(item["finish_reason"], item["valid"]) for [item] in replies] == [("time", False)] * 2
        assert replies[1][0]["generated_text"] == ""
        settled(handler)


def test_a_batch_has_one_deadline_however_long_its_inputs_take_to_prepare(tiny_folder, monkeypatch):
    with EndpointHandler(tiny_folder, max_batch_size=1) as handler:
        prepare = handler.service.preparer.prepare
        monkeypatch.setattr(handler.service.preparer, "prepare", lambda r: time.sleep(0.6) or prepare(r))
        on_forward(handler, lambda *_: time.sleep(0.02))
        replies = handler(LONG | {"inputs": ["a", "b"], "max_time": 0.5, "grammar": "root ::= [a-z]{5000}"})
        assert [item["finish_reason"] for [item] in replies] == ["time"] * 2
        # The second input is queued behind the first, so any text of its own means a later deadline.
        assert replies[1][0]["generated_text"] == ""


@pytest.mark.parametrize("fault", ["exception", "nan", "out of memory"])
def test_a_fault_fails_only_its_own_request(handler, fault):
    prompts, poison = ["red", "green ~", "blue"], tiny.make_tokenizer().encode("~")[0]
    expected = greedy_ids(handler, prompts[::2])

    def sabotage(ids, logits):
        if fault == "nan":
            batch = handler.service.loaded.adapters.router.batch
            rows = (
                [poison in each.tokens for each in batch.segments for _ in range(each.logit_rows)]
                if batch
                else []
            )
            logits[0, rows if batch else (ids == poison).any()] = torch.nan
        elif (ids == poison).any():
            raise (RuntimeError if fault == "exception" else torch.OutOfMemoryError)("injected")

    hook = on_forward(handler, sabotage)
    events = list(handler.stream({"inputs": prompts, "template": "raw", "max_new_tokens": 12}))
    assert sorted((e.item, type(e)) for e in events if isinstance(e, Ended | Failed)) == [
        (0, Ended),
        (1, Failed),
        (2, Ended),
    ]
    assert [
        [e.token.id for e in events if isinstance(e, Token) and e.item == item] for item in (0, 2)
    ] == expected
    with pytest.raises(GenerationError, match="NaN" if fault == "nan" else "injected"):
        handler({"inputs": "~"})
    settled(handler)
    hook.close()
    assert greedy_ids(handler, prompts[1:2]) == [plain_greedy(tiny.make_model(), prompts[1])]


def test_a_lost_device_fails_every_request(pooled, monkeypatch):
    def lost(*args, **kwargs):
        raise RuntimeError("CUDA error: device lost")

    on_forward(pooled, lambda *_: monkeypatch.setattr(torch, "zeros", lost) or lost())
    events = list(pooled.stream({"inputs": ["a"] * 40}))
    assert sorted(event.item for event in events if isinstance(event, Failed)) == list(range(40))
    assert not pooled.service.healthy
    with pytest.raises(GenerationError, match="device lost"):
        pooled({"inputs": "hi"})


def test_a_full_queue_refuses(tiny_folder):
    with EndpointHandler(tiny_folder, max_batch_size=1, max_queue=1) as handler:
        with held_at_pass(handler, 1):
            streams = [handler.stream({"inputs": "hi", "max_new_tokens": 2}) for _ in range(2)]
            with pytest.raises(OverloadedError, match="max_queue"):
                handler({"inputs": "hi"})
        assert all(isinstance(list(stream)[-2], Finished) for stream in streams)


def test_closing_fails_running_requests_and_frees_the_model(tiny_folder):
    handler = EndpointHandler(tiny_folder)
    model, events = weakref.ref(handler.service.loaded.model), handler.stream(LONG | {"n": 100})
    handler.close()
    handler.close()
    assert isinstance(list(events)[-1], Failed)
    with pytest.raises(GenerationError, match="closed"):
        handler({"inputs": "hi"})
    gc.collect()
    assert model() is None


ACTIONS = st.tuples(
    st.integers(0, 3), st.sampled_from(["grow", "commit", "release"]), st.lists(st.integers(0, 1), max_size=4)
)


@given(st.lists(ACTIONS, max_size=80))
def test_slots_always_hold_their_own_prefix_and_all_return(actions):
    tree, contents = PrefixTree(12), {}
    sequences = [Sequence(i % 2, [0]) for i in range(4)]
    for which, action, tokens in actions:
        sequence = sequences[which]
        if action == "grow":
            sequence.tokens += tokens
            tree.reuse(sequence)
            tree.allocate(sequence)
        elif action == "commit":
            for place in range(sequence.cached, len(sequence.slots)):
                contents[sequence.slots[place]] = sequence.namespace, sequence.tokens[: place + 1]
            tree.commit(sequence, len(sequence.slots) - sequence.cached)
        else:
            tree.release(sequence)
            sequence.tokens = [0, *tokens]
        held = {slot for sequence in sequences for slot in sequence.slots}
        assert tree.available == 12 - len(held)
        assert held <= set(range(RESERVED_SLOTS, RESERVED_SLOTS + 12))
        for sequence in sequences:
            for place in range(sequence.cached):
                assert contents[sequence.slots[place]] == (sequence.namespace, sequence.tokens[: place + 1])
    for sequence in sequences:
        tree.release(sequence)
    everything = Sequence("new", [1] * 12)
    assert tree.allocate(everything)
    assert len(set(everything.slots)) == 12


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch_size": 1},
        {"max_batch_size": 2},
        {"cache_tokens": 100},
        {"cache_tokens": 100, "native": "off"},
    ],
)
def test_every_decoder_gets_the_logits_of_the_path_it_asked_for(tiny_folder, monkeypatch, options):
    model, answer, errors, rng = tiny.make_model(), Job.receive, [], random.Random(0)

    def checked(job, path, logits):
        plain = model(torch.tensor([[*job.prompt.ids, *path]])).logits[0, -1]
        errors.append(float((plain - torch.tensor(logits)).abs().max()))
        answer(job, path, logits)

    grammars = ['root ::= "~~" [~!] [~!]', 'root ::= ("ab" | "a")+', 'root ::= "red " ("green" | "blue")']
    payloads = [
        {"inputs": rng.choice(["~~~~!~~!!", "abab red green"]), "template": "raw", "seed": seed}
        | {"grammar": rng.choice(grammars), "n": rng.choice([1, 3, 5]), "max_new_tokens": rng.choice([4, 9])}
        | {
            "alignment": rng.choice(["mask"] * 4 + ["asap", "exact", "smc"]),
            "max_attempts": 12,
            "particles": 3,
        }
        | {"details": rng.random() < 0.5, "distinct": rng.random() < 0.2, "temperature": rng.choice([0.1, 1])}
        for seed in range(40)
    ]
    monkeypatch.setattr(Job, "receive", checked)
    with EndpointHandler(tiny_folder, device="cpu", **options) as handler, ThreadPoolExecutor(3) as threads:
        assert all([*map(handler, payloads[:25]), *threads.map(handler, payloads[25:])])
        settled(handler)
    assert max(errors) < 1e-3


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "#"{900}',
        {"type": "json", "value": {"type": "array", "minItems": 900, "items": {"type": "string"}}},
    ],
    ids=["forced text", "search for an ending"],
)
def test_work_that_needs_no_logits_lets_others_run(pooled, grammar):
    [busy] = parse(
        {"inputs": "a", "grammar": grammar, "temperature": 0, "max_new_tokens": 900}, Settings()
    ).requests
    [light] = parse({"inputs": "b", "max_new_tokens": 3, "min_new_tokens": 3}, Settings()).requests
    busy_tokens = 0
    for event in pooled.service.stream([busy, light]):
        if isinstance(event, Finished):
            break
        busy_tokens += isinstance(event, Token) and event.item == 0
    assert event.item == 1
    assert busy_tokens < (200 if isinstance(grammar, str) else 1)
