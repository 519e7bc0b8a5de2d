"""What only a real card shows, with a model of a real size at default settings."""

import pytest
import torch

from endpoint import EndpointHandler
from endpoint.cli.bench.random_model import write_model
from endpoint.cli.bench.workloads import Traffic
from endpoint.layers.batch import Segment, consecutive_slots
from endpoint.runners.cuda.recorder import waits_on_device
from tests.runners.built import runner_of

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    folder = tmp_path_factory.mktemp("1b")
    write_model(folder, "1b")
    return folder


@pytest.fixture(scope="module", params=["base", "lora"])
def handler(folder, request):
    with EndpointHandler(folder / request.param, cache_tokens=40_000, max_time=300) as handler:
        assert handler.info()["triton"] == "on"
        yield handler


def test_traffic_and_a_new_adapter_capture_no_graph_and_compile_no_kernel(handler, folder, monkeypatch):
    from triton.compiler import CompiledKernel

    assert handler.info()["stats"]["cuda_graphs"] == 31
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    monkeypatch.setattr(CompiledKernel, "__init__", None)
    assert Traffic(handler, lambda: 300).mixed() > 0
    handler.load_adapter("later", folder / "lora")
    assert handler({"inputs": "the", "adapter_id": "later", "max_new_tokens": 8})[0]["generated_text"]
    stats = handler.info()["stats"]
    assert stats["triton_passes"] == stats["forward_passes"]


def test_passes_are_queued_without_a_wait_and_each_keeps_its_own_inputs(handler):
    runner = runner_of(handler)
    adapter = handler.service.loaded.adapters.default
    # At the pool's far end, which no request has reached.
    slots = consecutive_slots(900, first=runner.pool.capacity - 900)
    batches = [[Segment([token] * 900, slots, 0, 900, 1, adapter)] for token in range(300, 310)]
    queued = []
    with torch.inference_mode():
        assert not waits_on_device(lambda: queued.extend(runner.run(batch) for batch in batches))
        for batch, logits in zip(batches, queued, strict=True):
            assert torch.equal(runner.run(batch).cpu(), logits.cpu())
    assert not torch.equal(queued[0], queued[1])


def test_a_long_prompt_has_the_logprobs_of_the_models_own_pass(handler):
    prompt = Traffic(handler, None).prompt(3000)
    options = {"template": "raw", "max_new_tokens": 1, "decoder_input_details": True}
    prefill = handler({"inputs": prompt, "parameters": options})[0]["details"]["prefill"]
    loaded = handler.service.loaded
    ids = torch.tensor([[token["id"] for token in prefill]], device=loaded.device)
    with torch.inference_mode():
        logits = loaded.model(ids, logits_to_keep=201).logits[0, :-1].float()
    expected = logits.log_softmax(-1).gather(1, ids[0, -200:, None])[:, 0].cpu()
    found = torch.tensor([token["logprob"] for token in prefill[-200:]])
    assert (found - expected).std() < 0.1 * expected.std()
