"""Weights that are packed as they are read."""

import gc
import re
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from endpoint import EndpointHandler
from endpoint.kernels.cpu.library import trim_heap
from endpoint.kernels.cpu.matrix import Matrix
from endpoint.kernels.cpu.weight import PackedWeight
from endpoint.model import compat
from endpoint.model.weights import load_model
from endpoint.settings import Settings
from tests import lora, tiny
from tests.calls import greedy_ids, plain_greedy
from tests.model.adapters.test_single import needs_cpu_quantization

needs_transformers_5 = pytest.mark.skipif(
    compat.OLD_STACK, reason="transformers 4 loads the whole model first"
)


def resident(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_packed_weight_acts_as_its_numbers_and_takes_changes(dtype):
    torch.manual_seed(0)
    plain, x, bias = torch.randn(70, 50).to(dtype).float(), torch.randn(3, 50), torch.randn(70)
    weight, ids = PackedWeight.of(Matrix.lossless(plain)), torch.randint(70, (2, 9))
    assert torch.equal(functional.embedding(ids, weight), plain[ids])
    torch.testing.assert_close(functional.linear(x, weight, bias), x @ plain.T + bias)
    assert torch.equal(weight, plain)
    with pytest.raises(IndexError):
        functional.embedding(torch.tensor([70]), weight)
    assert weight.matrix

    weight.data[3] = plain[3] = 7
    assert torch.equal(functional.embedding(torch.arange(70), weight), plain)
    torch.testing.assert_close(functional.linear(x, weight), x @ plain.T)


@needs_transformers_5
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_tied_embedding_is_held_once_and_stays_packed(family, tmp_path):
    folder = tiny.save(tmp_path, tiny.make_model(family, tie_word_embeddings=True).bfloat16())
    with EndpointHandler(folder, device="cpu") as handler:
        model, tokenizer = handler.service.loaded.model, handler.service.loaded.tokenizer
        assert greedy_ids(handler, ["red"]) == [
            plain_greedy(lora.load_base(folder), "red", tokenizer=tokenizer)
        ]
        assert model.get_input_embeddings().weight.matrix is model.get_output_embeddings().weight.matrix
        assert all(weight.matrix for weight in model.parameters() if weight.ndim == 2)


@needs_transformers_5
@needs_cpu_quantization
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("quantization", "sizes", "share"),
    [
        ("none", {"intermediate_size": 512, "num_hidden_layers": 20}, 1.3),
        ("4bit", {"intermediate_size": 512, "num_hidden_layers": 20}, 0.7),
        # One tensor at a time is held twice. This model is nearly all embedding, and float32 would make it 3.
        ("none", {"vocab_size": 40000, "tie_word_embeddings": True}, 2.3),
    ],
)
def test_loading_never_holds_a_second_copy(tiny_folder, tmp_path, quantization, sizes, share):
    model = tiny.make_model(hidden_size=512, **sizes).bfloat16()
    folder, settings = tiny.save(tmp_path, model), Settings(device="cpu", quantization=quantization)
    # For all that the libraries load late.
    load_model(tiny_folder, settings)
    gc.collect()
    trim_heap()
    # This starts the peak anew.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    load_model(folder, settings)
    assert resident("VmHWM") - before < share * sum(weight.nbytes for weight in model.parameters())
