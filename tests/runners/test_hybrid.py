"""Models with recurrent layers, in the batch."""

import itertools
import random
import threading
import time
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from transformers import cache_utils

from endpoint import EndpointHandler
from endpoint.layers.batch import Segment
from endpoint.layers.pool import Pool
from endpoint.runners import memory
from endpoint.runners.forward import ModelForward
from endpoint.runners.hybrid.cache import HybridCache
from endpoint.runners.hybrid.runner import HybridRunner
from tests import lora, tiny
from tests.calls import greedy_ids, plain_greedy, settled
from tests.runners.built import runner_of
from tests.runners.shapes import HYBRIDS
from tests.toy import fit

pytestmark = pytest.mark.skipif(
    not hasattr(cache_utils, "LinearAttentionLayer"), reason="each has a cache class of its own here"
)
PROMPTS = ["h", "hello", "the quick brown fox jumps over the lazy dog 0 1 0 1", "red green blue"]
TARGETS = {
    "qwen3_5_text": ["in_proj_qkv", "out_proj", "q_proj"],
    "lfm2": ["in_proj", "q_proj"],
    "mamba": ["in_proj", "x_proj"],
    "falcon_h1": ["in_proj", "q_proj"],
}


class Served:
    """A handler, and the models that each of its adapters should agree with."""

    def __init__(self, handler, folder, adapter):
        self.handler = handler
        self.tokenizer = handler.service.loaded.tokenizer
        self.models = {"base": lora.load_base(folder), "tuned": lora.reference(folder, adapter)}

    @torch.no_grad()
    def logits(self, tokens, adapter="base"):
        return self.models[adapter](input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


def save(model_type, folder):
    return tiny.save(folder, tiny.make_model(model_type, shape=HYBRIDS[model_type]))


@pytest.fixture(scope="module", params=HYBRIDS)
def served(request, tmp_path_factory):
    folder = save(request.param, tmp_path_factory.mktemp("hybrid"))
    adapter = lora.save(tmp_path_factory.mktemp("tuned"), folder, target_modules=TARGETS[request.param])
    with EndpointHandler(folder, adapters={"tuned": adapter}, device="cpu", prefill_chunk=24) as handler:
        assert handler.info()["engine"] == "batching", handler.info()
        yield Served(handler, folder, adapter)


def work_done(handler, payload):
    before = settled(handler)
    reply = handler(payload)
    after = settled(handler)
    return reply, {name: after[name] - before[name] for name in ("computed_tokens", "replayed_tokens")}


def test_batched_equals_generate_with_and_without_a_lora(served):
    options = {"inputs": PROMPTS, "template": "raw", "temperature": 0, "max_new_tokens": 6, "details": True}
    with ThreadPoolExecutor(2) as threads:
        replies = threads.map(served.handler, [options | {"adapter_id": name} for name in served.models])
    found = [[[token["id"] for token in item["details"]["tokens"]] for [item] in reply] for reply in replies]
    assert found[0] != found[1]
    for tokens, model in zip(found, served.models.values(), strict=True):
        assert tokens == [plain_greedy(model, prompt, 6, served.tokenizer) for prompt in PROMPTS]


def test_batched_equals_alone(served):
    options = {"n": 3, "seed": 3, "temperature": 1, "max_new_tokens": 5, "response_style": "strings"}
    payloads = [options | {"inputs": prompt} for prompt in PROMPTS]
    with ThreadPoolExecutor(len(payloads)) as threads:
        together = list(threads.map(served.handler, payloads))
    assert together == [served.handler(payload) for payload in payloads]


def test_samples_and_later_requests_share_one_prefill(served):
    payload = {"inputs": "a b c d e f " * 6, "template": "raw", "n": 8, "seed": 0, "temperature": 1}
    payload |= {"min_new_tokens": 4, "max_new_tokens": 4}
    length = len(served.tokenizer.encode(payload["inputs"]))
    first, work = work_done(served.handler, payload)
    assert work["computed_tokens"] <= length + 8 * 3
    assert work["replayed_tokens"] == 0
    again, work = work_done(served.handler, payload)
    assert again == first
    assert work["computed_tokens"] <= 1 + 8 * 3
    assert work["replayed_tokens"] == 0


def test_requests_that_start_alike_replay_their_common_part_once(served):
    options = {"template": "raw", "temperature": 0, "max_new_tokens": 1}
    replayed = [
        work_done(served.handler, options | {"inputs": "x y z " * 7 + ending})[1]["replayed_tokens"]
        for ending in ("~~~", "!!!", "^^^")
    ]
    assert replayed[0] == replayed[2] == 0 < replayed[1]


def test_exact_draws_from_the_models_own_distribution(served):
    """Each of these characters is one token, and no two of them make one."""
    grammar = "root ::= [~^]{3}"
    prompt = served.tokenizer.encode("red green blue car cart")
    truth = Counter()
    for text in map("".join, itertools.product("~^", repeat=3)):
        path = [*served.tokenizer.encode(text), served.tokenizer.eos_token_id]
        logprobs = (served.logits(prompt + path[:-1])[-len(path) :] / 2).log_softmax(-1)
        truth[text] = float(logprobs[range(len(path)), path].sum().exp())
    payload = {"inputs": "red green blue car cart", "template": "raw", "grammar": grammar, "seed": 0}
    payload |= {"alignment": "exact", "temperature": 2, "n": 100, "max_attempts": 2000, "max_time": 300}
    reply, work = work_done(served.handler, payload)
    assert all(item["alignment"]["exact"] for item in reply)
    assert fit([item["generated_text"] for item in reply], truth) > 1e-3
    assert work["replayed_tokens"] == 0


@pytest.mark.parametrize("states", [2, 40])
def test_any_fork_gets_its_own_logits_however_few_states_are_kept(served, states):
    """Rows grow, are cut back and fork at random, and freed slots are used again at once."""
    rng = random.Random(states)
    with torch.inference_mode():
        own = runner_of(served.handler).own
        runner = HybridRunner(ModelForward(own.loaded, Pool(400), own.make_attention), states, chunk=256)
        rows = [([], array("q"), adapter) for adapter in ("base", "base", "tuned")]
        for _ in range(6):
            source = rng.choice(rows[:2])
            kept = rng.randint(0, len(source[0]))
            rows[rng.randrange(2)] = (source[0][:kept], source[1][:kept], "base")
            free = sorted(set(range(2, 402)).difference(*(slots for _, slots, _ in rows)), reverse=True)
            segments = []
            for tokens, slots, adapter in rows:
                count = rng.choice([1, 1, 3, 9])
                start = len(tokens)
                tokens += rng.choices([10, 11], k=count)
                slots.extend(free.pop() for _ in range(count))
                segments.append(Segment(tokens, slots, start, count, rng.randint(0, count), adapter, 5))
            expected = [served.logits(s.tokens, s.adapter)[s.end - s.logit_rows :] for s in segments]
            torch.testing.assert_close(runner.run(segments), torch.cat(expected), atol=3e-4, rtol=1e-4)
    assert runner.stats()["states_kept"] <= states
    assert runner.stats()["replayed_tokens"]


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "mamba"])
def test_a_crowded_pool_and_a_swap_change_no_reply(model_type, tmp_path):
    """Rows push each other out, drafts go wrong, and every method forks in a way of its own."""
    folder = save(model_type, tmp_path / "base")
    adapter = lora.save(tmp_path / "tuned", folder, target_modules=TARGETS[model_type])
    methods = [
        {"n": 3},
        {"grammar": 'root ::= ("car" | "cart") " hello" [01]', "alignment": "asap", "n": 2},
        {"grammar": "root ::= [01]{3}", "alignment": "smc", "particles": 4},
        {"grammar": {"type": "choice", "value": ["car", "cart", "bus"]}, "probabilities": True},
        {"details": True, "decoder_input_details": True},
    ]
    common = {"template": "raw", "seed": 1, "max_new_tokens": 6, "adapter_id": "tuned", "max_time": 300}
    payloads = [
        common | method | {"inputs": "a b c d e f g h i j " + "~^" * row}
        for row, method in enumerate(methods)
    ]
    settings = {"cache_tokens": 48, "max_batch_size": 4, "prefill_chunk": 17, "draft_tokens": 4}

    def summary(reply):
        texts = [item["generated_text"] for item in reply]
        prompt = reply[0].get("details", {}).get("prefill", [])
        return texts, [*reply[0].get("probabilities", {}).values(), *(each["logprob"] for each in prompt[1:])]

    with EndpointHandler(folder, adapters={"tuned": adapter}, device="cpu", **settings) as handler:
        with ThreadPoolExecutor(len(payloads)) as threads:
            # Who pushes out whom depends on the order of arrival, so all line up first, longest ahead.
            engine, in_line, replies = handler.service._engine, threading.Event(), []
            engine.call(partial(in_line.wait, 300))
            for payload in reversed(payloads):
                replies.append(threads.submit(handler, payload))
                while len(engine._jobs()) < len(replies) and not replies[-1].done():
                    time.sleep(0.01)
            in_line.set()
            handler.load_adapter("tuned", adapter)
            found = [summary(reply.result()) for reply in reversed(replies)]
        assert settled(handler)["replayed_tokens"]
    with EndpointHandler(adapter, device="cpu", engine="generate") as handler:
        expected = [summary(handler(payload | {"adapter_id": None})) for payload in payloads]
    # `asap` samples learn from one another, and `generate` cannot run them side by side.
    with EndpointHandler(adapter, device="cpu", engine="batching", draft_tokens=0) as handler:
        expected[1] = summary(handler(payloads[1] | {"adapter_id": None}))
    for (texts, numbers), (own_texts, own_numbers) in zip(found, expected, strict=True):
        assert texts == own_texts
        assert numbers == pytest.approx(own_numbers, abs=5e-3)


def test_a_scan_that_ignores_the_state_is_never_batched(tmp_path, monkeypatch):
    monkeypatch.delattr(HybridCache, "get_recurrent_states_to_keep")
    with EndpointHandler(save("mamba", tmp_path), device="cpu") as handler:
        assert "several tokens after a kept state" in handler.info()["engine_reason"]


def test_the_batch_narrows_to_the_states_that_fit(tmp_path, monkeypatch, caplog):
    folder = save("lfm2", tmp_path)
    # A state takes 768 bytes, and states get an eighth of a CPU's free memory.
    monkeypatch.setattr(memory, "free_bytes", lambda device: 8 * 6 * 768)
    with EndpointHandler(folder, device="cpu") as handler:
        assert (handler.service.width, handler.info()["stats"]["states_total"]) == (3, 6)
        assert "recurrent states of 3 rows" in caplog.text
        model = lora.load_base(folder)
        assert greedy_ids(handler, list("abcde"), 4) == [plain_greedy(model, text, 4) for text in "abcde"]
