"""Compiling and packing must really happen, and must not change the answers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from endpoint import EndpointHandler
from endpoint.model import packed
from tests import tiny
from tests.calls import greedy_ids, plain_greedy, settled, token_ids

needs_fbgemm = pytest.mark.skipif(not packed._supported(), reason="this processor has no FBGEMM")


@pytest.fixture(scope="module")
def half_precision(tmp_path_factory):
    """A checkpoint saved in bfloat16, and the same weights in float32."""
    folder, model = tmp_path_factory.mktemp("bf16"), tiny.make_model(attention_bias=True)
    for parameter in model.parameters():
        parameter.data = (parameter.data + 0.1 * torch.randn_like(parameter)).bfloat16()
    tiny.save(folder, model)
    return folder, model.float()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_step_runs_and_new_lengths_do_not_recompile(half_precision, device):
    folder, model = half_precision
    with EndpointHandler(folder, compile="on", device=device, dtype="float32") as handler:
        assert handler.info()["compile"] == "on"
        graphs = handler.info()["stats"]["compiled_graphs"]
        assert graphs >= 1
        calls = [
            (["~" * 5], 4),
            (["~" * 37], 9),
            (["~" * 200], 6),
            (["~", "~" * 9, "ab" * 300], 5),
            (["a"] * 9, 3),
        ]
        for prompts, budget in calls:
            # The hosts never call on the thread that built the handler.
            with ThreadPoolExecutor(1) as thread:
                tokens = thread.submit(greedy_ids, handler, prompts, budget).result()
            assert tokens == [plain_greedy(model, prompt, budget) for prompt in prompts]
        stats = settled(handler)
        assert (handler.info()["compile"], stats["compiled_graphs"]) == ("on", graphs)
        assert stats["compiled_steps"] >= sum(budget - 1 for _, budget in calls)


def test_a_failed_compile_is_reported_and_decoding_goes_on(half_precision, monkeypatch):
    def no_compiler(*args, **kwargs):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", no_compiler)
    with EndpointHandler(half_precision[0], compile="on", dtype="float32") as handler:
        assert handler.info()["compile"].startswith("failed")
        assert greedy_ids(handler, ["hello"]) == [plain_greedy(half_precision[1], "hello")]


@needs_fbgemm
def test_a_16_bit_checkpoint_is_packed_and_gives_the_same_logprobs(half_precision):
    payload, found = {"inputs": "hello world", "details": True, "max_new_tokens": 16}, {}
    for packing in (True, False):
        with EndpointHandler(half_precision[0], device="cpu", packed_weights=packing) as handler:
            assert handler.info()["packed_layers"] == (15 if packing else 0)
            found[packing] = [token["logprob"] for token in handler(payload)[0]["details"]["tokens"]]
    assert found[True] == pytest.approx(found[False], abs=1e-4)


@needs_fbgemm
@pytest.mark.parametrize(("weight", "packs"), [(0.5, 1), (0.1, 0), (2.0**17, 0), (2.0**-30, 0)])
def test_only_weights_that_16_bits_hold_are_packed(weight, packs):
    model = nn.Sequential(nn.Linear(8, 8))
    nn.init.constant_(model[0].weight, weight)
    assert packed.pack_linear_layers(model) == packs
    assert torch.equal(model[0].weight, torch.full((8, 8), weight))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"quantization": "4bit"}, {"quantization": "8bit"}]
)
def test_a_gpu_batches_at_each_precision(half_precision, options):
    with EndpointHandler(half_precision[0], **options) as handler:
        assert handler.info()["device"].startswith("cuda")
        assert handler.info()["engine"] == "batching"
        replies = handler({"inputs": ["a", "b c d"], "n": 4, "grammar": 'root ::= "car" | "bus"'})
        assert all(item["valid"] for reply in replies for item in reply)
        assert not handler.info()["compile"].startswith("failed")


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


def test_right_guesses_save_forward_passes(tiny_folder):
    with EndpointHandler(tiny_folder) as handler:
        [item] = handler({"inputs": "hi", "logit_bias": {"100": 100}, "max_new_tokens": 60, "details": True})
        assert token_ids(item) == [100] * 60
        assert settled(handler)["forward_passes"] < 20
