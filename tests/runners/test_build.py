"""Which runner serves a model, and how large its pool and batch are."""

from collections import Counter

import pytest
import torch

from endpoint import EndpointHandler, SetupError
from endpoint.model.weights import load_model
from endpoint.runners import memory, probe
from endpoint.runners.stock.runner import StockRunner
from endpoint.settings import Settings
from tests import pictures, tiny

GIGABYTE = 2**30
# One token's keys and values in an 8B Llama.
SLOT_BYTES = 2**17


@pytest.mark.parametrize(
    ("device", "free", "settings", "width"),
    [
        ("cuda", 8, {}, 32),
        ("cuda", 30, {}, 128),
        ("cuda", 120, {}, 256),
        ("cuda", 120, {"max_batch_size": 32}, 32),
        ("cuda", 120, {"cache_tokens": 70_000}, 64),
        ("cpu", 500, {}, 32),
    ],
)
def test_only_a_gpus_default_batch_follows_its_memory(device, free, settings, width, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: free * GIGABYTE)
    footprint = memory.Footprint(Counter({torch.device(device): SLOT_BYTES}), attention_layers=32)
    sizes = memory.size_pool(footprint, Settings(**settings), context_length=8192)
    assert sizes.width == width
    assert 8192 <= sizes.capacity <= 0.7 * free * GIGABYTE / SLOT_BYTES


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({}, "CUDA device"), ({"triton": "off"}, "a setting"), ({"engine": "generate"}, "generate")],
)
def test_info_says_why_triton_is_off(tiny_folder, settings, reason):
    with EndpointHandler(tiny_folder, device="cpu", **settings) as handler:
        assert handler.info()["triton"].startswith("off: ")
        assert reason in handler.info()["triton"]


@pytest.mark.parametrize("settings", [{"engine": "generate"}, {"native": "on"}])
def test_triton_that_cannot_be_had_is_an_error(tiny_folder, settings):
    with pytest.raises(SetupError, match=r"triton (is|are both) on"):
        EndpointHandler(tiny_folder, device="cpu", triton="on", **settings)


def test_the_load_check_never_takes_an_image_token_for_text(tmp_path):
    with EndpointHandler(pictures.save_llava(tmp_path), device="cpu") as handler:
        assert handler.info()["engine"] == "batching"
        loaded = handler.service.loaded
        assert loaded.model.config.image_token_index not in probe.ordinary_tokens(loaded)


@torch.inference_mode()
def test_the_load_check_reaches_past_a_sliding_window(tmp_path, monkeypatch):
    folder = tiny.save(tmp_path, tiny.make_model("mistral", sliding_window=100))
    loaded = load_model(folder, Settings(device="cpu"))
    forward = StockRunner._forward

    def without_window(*args):
        with monkeypatch.context() as patch:
            patch.setattr(loaded.model.config, "sliding_window", None)
            return forward(*args)

    def obstacle(length):
        return probe.obstacle(loaded, StockRunner(loaded, probe.trial_slots(length)), length)

    assert obstacle(probe.trial_length(loaded)) is None
    monkeypatch.setattr(StockRunner, "_forward", without_window)
    assert obstacle(probe.SHORT_TRIAL) is None
    assert "differ" in obstacle(probe.trial_length(loaded))
