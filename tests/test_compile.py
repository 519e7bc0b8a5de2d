"""Compiling must really happen, and must not change the answers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from endpoint import EndpointHandler
from tests import tiny
from tests.calls import greedy_ids, plain_greedy, settled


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
