"""Each family on the fast kernels, plain and in NF4, with two LoRAs and the base in one batch."""

import pytest
import torch
from transformers import CONFIG_MAPPING

from endpoint.layers.batch import Segment, consecutive_slots
from endpoint.model import compat
from endpoint.model.weights import load_model
from endpoint.settings import Settings
from tests import lora, tiny
from tests.runners.built import runner_for
from tests.runners.cuda.conftest import _interpreter  # noqa: F401
from tests.runners.cuda.devices import ON, ON_GPU
from tests.runners.shapes import LINEAR_ATTENTION

# Few heads and layers, because Triton's interpreter runs a program for each.
ONE = tiny.SHAPE | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
TWO = ONE | {"num_hidden_layers": 2}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
SCALES = {
    "residual_multiplier": 0.3,
    "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
    "attention_multiplier": 0.1,
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 64}
FUSED = {
    "llama": ONE | {"attention_bias": True, "mlp_bias": True},
    "mistral": ONE | {"sliding_window": 6},
    "qwen2": ONE,
    "qwen3": ONE,
    "phi3": ONE,
    "granite": ONE | SCALES,
    "granitemoehybrid": ONE
    | SCALES
    | {"layer_types": ["attention"], "num_local_experts": 0, "position_embedding_type": "rope"}
    | {"shared_intermediate_size": 64, "mamba_n_heads": 8},
    "smollm3": TWO | {"no_rope_layers": [1, 0]},
}
OWN = {
    "phi": ONE,
    "gemma3_text": TWO | WINDOWS,
    "gemma4_text": ONE
    | WINDOWS
    | {"num_hidden_layers": 3, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}
    | {"num_kv_shared_layers": 1, "global_head_dim": 64}
    | {"vocab_size_per_layer_input": 384, "hidden_size_per_layer_input": 64},
    "lfm2": TWO | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": TWO | LINEAR_ATTENTION | {"num_attention_heads": 4},
    "qwen3_moe": ONE | EXPERTS | {"num_experts": 3, "moe_intermediate_size": 64},
    "gpt_oss": TWO | WINDOWS | EXPERTS,
}
STACKED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TARGETS = {} if compat.OLD_STACK else {"qwen3_moe": STACKED, "gpt_oss": STACKED}
ROWS = ["b", "base", "a", "b"]


@pytest.fixture(scope="module", params=[name for name in FUSED | OWN if name in CONFIG_MAPPING])
def family(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("family")
    model = tiny.make_model(name, shape=(FUSED | OWN)[name], initializer_range=0.1)
    # Biases start at zero and norms at one, which would hide their loss.
    for key, parameter in model.named_parameters():
        if parameter.ndim == 1 or "bias" in key:
            parameter.data += 0.2 * torch.randn_like(parameter)
    base = tiny.save(folder / "base", model)
    options = TARGETS.get(name, {})
    return (
        name,
        base,
        {key: lora.save(folder / key, base, r, r=r, **options) for key, r in (("a", 2), ("b", 20))},
    )


@pytest.mark.parametrize("quantization", ["none", "4bit"])
@pytest.mark.parametrize("kernel", ["c", pytest.param("triton", marks=[pytest.mark.gpu] if ON_GPU else [])])
def test_a_family_gives_the_logprobs_of_transformers_and_peft(family, kernel, quantization):
    name, base, adapters = family
    settings = (ON if kernel == "triton" else {"device": "cpu"}) | {"quantization": quantization}
    if quantization == "4bit" and settings["device"] == "cpu" and not compat.QUANTIZES_ON_CPU:
        pytest.skip("transformers 4 quantizes only on a GPU")
    loaded = load_model(base, Settings(adapters=adapters, **settings))
    runner = runner_for(loaded, **settings)
    info = runner.info()
    assert info["attention"] == kernel
    assert (info["blocks"] == "fused") == (name in FUSED), info["blocks"]
    # Triton leaves the output layer to cuBLAS.
    if not (compat.OLD_STACK and name == "qwen3_moe"):
        assert info["layers"].get("torch", 0) == (kernel == "triton") < info["layers"][kernel]

    models = {
        key: lora.with_adapter(lora.dequantized(base, quantization), path) for key, path in adapters.items()
    }
    models["base"] = lora.dequantized(base, quantization)
    rows = torch.randint(3, 300, (len(ROWS), 10), generator=torch.Generator().manual_seed(0)).tolist()
    slots = [consecutive_slots(10, first=2 + 10 * row) for row in range(len(ROWS))]
    with torch.inference_mode():
        plain = [
            models[key](torch.tensor([ids]), use_cache=False).logits[0]
            for key, ids in zip(ROWS, rows, strict=True)
        ]
        for bounds in ([(0, 9), (0, 2), (0, 3), (0, 1)], [(9, 10), (2, 3), (3, 4), (1, 2)]):
            segments = [
                Segment(ids, own, start, end - start, end - start, key)
                for ids, own, (start, end), key in zip(rows, slots, bounds, ROWS, strict=True)
            ]
            before = runner.stats()["forward_passes"]
            found = runner.run(segments).cpu().log_softmax(-1)
            expected = torch.cat(
                [logits[start:end] for logits, (start, end) in zip(plain, bounds, strict=True)]
            )
            torch.testing.assert_close(found, expected.log_softmax(-1), atol=5e-4, rtol=0)
    if loaded.adapters.mixable or not (compat.OLD_STACK and name == "qwen3_moe"):
        assert runner.stats()["forward_passes"] == before + 1
