"""Which runner serves a model, and how large its pool and batch are."""

from collections import Counter

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from endpoint import EndpointHandler, SetupError
from endpoint.cli.bench.shapes import SHAPES
from endpoint.layers.attention import Attention
from endpoint.model.memory import PassSizes
from endpoint.model.weights import load_model
from endpoint.runners import check, memory, survey
from endpoint.settings import Settings
from tests import pictures, tiny
from tests.runners.built import runner_for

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
    sizes = memory.plan_memory(footprint, Settings(**settings), context_length=8192)
    assert sizes.width == width
    assert 8192 <= sizes.capacity <= 0.85 * free * GIGABYTE / SLOT_BYTES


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
        assert loaded.model.config.image_token_index not in check.ordinary_tokens(loaded)


def test_the_load_check_reaches_past_a_sliding_window(tmp_path, monkeypatch):
    folder = tiny.save(tmp_path, tiny.make_model("mistral", sliding_window=100))
    assert runner_for(load_model(folder, Settings(device="cpu"))).info()["attention"] == "c"
    monkeypatch.setattr(
        survey, "Attention", lambda *args, **kwargs: Attention(*args, **kwargs | {"window": 999})
    )
    assert "differ" in runner_for(load_model(folder, Settings(device="cpu"))).info()["attention"]


def test_an_8b_adapter_leaves_a_16_gb_card_a_pool_for_several_whole_contexts():
    """Llama 3's sizes on a T4, which shows 15,360 MiB, of which CUDA's context takes up to 600."""
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SHAPES["8b"]._asdict()))
    projections = [layer.weight.shape for name, layer in model.named_modules() if name.endswith("_proj")]
    weights = sum(shape.numel() for shape in projections)
    # Nested scales are held as stored, a byte each, and decoded.
    held = weights // 2 + weights // 64 * 5 + 2 * 128_256 * 4096 * 2 + 64 * 4 * sum(map(sum, projections))
    free = (15_360 - 600) * 2**20 - held
    passes = memory.pass_bytes(PassSizes.of(model), 2, Settings())
    footprint = memory.Footprint(Counter({torch.device("cuda"): SLOT_BYTES}), 32, passes=passes)
    slots = memory.pool_room(footprint, free)
    assert slots >= 4 * 8192
    assert slots * SLOT_BYTES + passes < free
