"""Checkpoints that are stored quantized run on their own libraries' modules, or are refused by name."""

import importlib.util
import shutil

import peft
import pytest
import torch

from endpoint import EndpointHandler, SetupError
from endpoint.cli import main
from endpoint.model import compat
from tests import lora, tiny

PROMPTS = ["hello world red green", "the quick brown fox jumps", "0 1 00 01"]


def save_compressed(folder, preset):
    """As llm-compressor saves it, with scales from each group's largest weight."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = tiny.make_model(hidden_size=128)
    apply_quantization_config(
        model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    )
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            peaks = layer.weight.view(*layer.weight_scale.shape, -1).abs().amax(-1)
            layer.weight_scale.data = peaks.detach() / (7 if preset == "W4A16" else 448)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tiny.save(folder, model)
    compressor.update_config(folder)
    return str(folder)


def prompt_logprobs(handler, prompt, adapter):
    options = {"template": "raw", "max_new_tokens": 1, "decoder_input_details": True, "adapter_id": adapter}
    prefill = handler({"inputs": prompt, "parameters": options})[0]["details"]["prefill"]
    return [token["id"] for token in prefill], [token["logprob"] for token in prefill[1:]]


def expected_logprobs(model, ids):
    with torch.no_grad():
        logprobs = model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)
    return logprobs[range(len(ids) - 1), ids[1:]].tolist()


@pytest.mark.parametrize("preset", ["W4A16", "FP8_DYNAMIC"])
def test_compressed_tensors_batches_and_takes_loras(tmp_path, preset):
    base = save_compressed(tmp_path / "base", preset)
    original = tiny.save(tmp_path / "original", tiny.make_model(hidden_size=128))
    adapters = {name: lora.save(tmp_path / name, original, seed) for seed, name in enumerate("ab")}
    with EndpointHandler(base, adapters=adapters) as handler:
        info = handler.info()
        assert (info["engine"], info["quantization"]) == ("batching", "compressed-tensors")
        assert handler.service.loaded.adapters.mixable
        for prompt, name in zip(PROMPTS, ("a", "b", "base"), strict=True):
            ids, found = prompt_logprobs(handler, prompt, name)
            reference = lora.load_base(base)
            plain = expected_logprobs(reference, ids)
            if name != "base":
                reference = peft.PeftModel.from_pretrained(reference, adapters[name]).eval()
            assert found == pytest.approx(expected_logprobs(reference, ids), abs=1e-3)
            assert (found == pytest.approx(plain, abs=1e-2)) == (name == "base")


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def assert_refused(folder, capsys, cause):
    with pytest.raises(SetupError, match=cause):
        EndpointHandler(str(folder))
    assert main(["check", "--model", str(folder), "--no-weights"]) == 1
    assert cause in capsys.readouterr().out


@pytest.mark.parametrize(
    ("method", "packages"),
    [
        ("awq", "autoawq" if compat.OLD_STACK else "gptqmodel"),
        ("gptq", "gptqmodel optimum"),
        ("compressed-tensors", "compressed-tensors"),
    ],
)
def test_a_missing_library_is_named(folder, capsys, monkeypatch, method, packages):
    find, hidden = importlib.util.find_spec, ("awq", "gptqmodel", "optimum", "compressed_tensors")
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name in hidden else find(name, *rest)
    )
    lora.edit_json(folder, "config.json", quantization_config={"quant_method": method, "bits": 4})
    assert_refused(folder, capsys, f"pip install {packages}")


@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
@pytest.mark.parametrize("where", ["named", "unnamed", "apart"])
def test_modelopt_is_refused_by_name(folder, capsys, algorithm, where):
    options = {"quant_algo": algorithm} | ({"quant_method": "modelopt"} if where == "named" else {})
    if where == "apart":
        lora.edit_json(folder, "hf_quant_config.json", producer={"name": "modelopt"}, quantization=options)
    else:
        lora.edit_json(folder, "config.json", quantization_config=options)
    assert_refused(folder, capsys, f"NVIDIA ModelOpt's {algorithm}")


def test_weights_never_load_without_their_scales(folder):
    scale = {"model.layers.0.mlp.up_proj.weight_scale": torch.tensor(0.01)}
    lora.edit_tensors(folder, lambda tensors: tensors | scale, "model.safetensors")
    with pytest.raises(SetupError, match=r"scales were not read, such as .*up_proj\.weight_scale"):
        EndpointHandler(str(folder))
