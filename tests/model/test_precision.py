"""What `auto` chooses on GPUs that this machine need not have, and what is said about it."""

import pytest
import torch

from endpoint.errors import SetupError
from endpoint.kernels.cpu.matrix import Format
from endpoint.model import compat, precision
from endpoint.model.memory import cached_numbers, count_weights
from endpoint.model.plan import plan_load
from endpoint.settings import Settings
from tests import lora, tiny
from tests.memory import tensor_bytes
from tests.model.adapters.test_single import assert_close, load, logits, needs_cpu_quantization

T4, L4 = (7, 5), (8, 9)


@pytest.fixture
def plan_on(monkeypatch):
    def plan(capability, path, **settings):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "device_count", lambda: 1)
            patch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
            return plan_load(str(path), Settings(**settings)).precision

    return plan


@pytest.mark.parametrize(
    ("model_type", "stored", "on_t4", "on_l4"),
    [
        ("llama", torch.bfloat16, "float16", "bfloat16"),
        ("llama", torch.float16, "float16", "float16"),
        ("llama", torch.float32, "float32", "float32"),
        ("gemma2", torch.bfloat16, "float32", "bfloat16"),
        ("gemma3_text", torch.bfloat16, "float32", "bfloat16"),
        ("gemma3_text", torch.float16, "float32", "bfloat16"),
    ],
)
def test_models_that_overflow_float16_never_get_it(plan_on, tmp_path, model_type, stored, on_t4, on_l4):
    tiny.save(tmp_path, tiny.make_model(model_type, head_dim=16).to(stored))
    assert [plan_on(gpu, tmp_path).dtype_name for gpu in (T4, L4)] == [on_t4, on_l4]
    quantized = plan_on(T4, tmp_path, quantization="4bit")
    assert quantized.dtype_name == ("float16" if model_type == "llama" else "float32")


@pytest.mark.parametrize("start", [True, "pissa", "olora", "loftq"])
def test_an_adapter_that_rebuilds_its_base_is_not_quantized(plan_on, tiny_folder, tmp_path, start):
    lora.edit_json(lora.save(tmp_path, tiny_folder), init_lora_weights=start)
    assert plan_on(L4, tmp_path).quantization == ("4bit" if start is True else "none")
    if start in ("pissa", "loftq"):
        with pytest.raises(SetupError, match=f"{start}.*set quantization to none"):
            plan_on(L4, tmp_path, quantization="4bit")


@pytest.mark.parametrize(("cuda", "cause"), [(None, "without CUDA"), ("13.0", "LD_LIBRARY_PATH")])
def test_a_gpu_that_torch_cannot_use_is_warned_of(tiny_folder, tmp_path, monkeypatch, caplog, cuda, cause):
    monkeypatch.setattr(precision, "_GPU_FILES", str(tmp_path / "nvidia[0-9]*"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    plan_load(tiny_folder, Settings())
    (tmp_path / "nvidia3").touch()
    plan_load(tiny_folder, Settings(device="cpu"))
    assert not caplog.text
    assert plan_load(tiny_folder, Settings()).precision.device == "cpu"
    assert "HAS A GPU" in caplog.text and cause in caplog.text
    with pytest.raises(SetupError, match=cause):
        plan_load(tiny_folder, Settings(device="cuda"))


@needs_cpu_quantization
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3", {}),
        ("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}),
    ],
)
def test_the_size_of_4bit_weights_is_that_of_what_loads(tmp_path, model_type, options):
    tiny.save(tmp_path, tiny.make_model(model_type, head_dim=16, **options))
    plan = plan_load(str(tmp_path), Settings())
    counts = count_weights(plan.auto_class, plan.config, trust_remote_code=False)
    before = tensor_bytes()
    loaded = load(tmp_path, quantization="4bit")
    assert tensor_bytes() - before == pytest.approx(counts.size(4, "4bit"), rel=0.05)
    assert loaded.facts["quantization"] == "4bit"


@needs_cpu_quantization
def test_a_layer_whose_weight_the_model_reads_is_not_quantized(tmp_path):
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 4, "initializer_range": 0.02}
    model = tiny.make_model("mamba", shape=shape)
    loaded = load(tiny.save(tmp_path, model), quantization="4bit")
    mixer = loaded.model.backbone.layers[0].mixer
    assert (mixer.in_proj.matrix.format, mixer.dt_proj.matrix.format) == (Format.CODE4, Format.FLOAT32)
    assert_close(logits(loaded.model), logits(model), 0.25)


@needs_cpu_quantization
def test_a_model_that_calls_that_layer_is_quantized_as_it_was_in_training(tmp_path):
    mamba = {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "use_mamba_kernels": False}
    tiny.save(tmp_path, tiny.make_model("jamba", num_experts=1, **mamba))
    as_trained = lora.load_base(tmp_path, "4bit")
    assert_close(logits(load(tmp_path, quantization="4bit").model), logits(as_trained))


@needs_cpu_quantization
@pytest.mark.parametrize("native", ["auto", "off"])
def test_8bit_rows_do_not_depend_on_the_other_rows(tmp_path, native):
    model = tiny.make_model()
    # This token's activations have an outlier, which LLM.int8 would treat apart in every row.
    model.get_input_embeddings().weight.data[50, 3] = 100
    loaded = load(tiny.save(tmp_path, model), quantization="8bit", native=native)
    rows = torch.tensor([[10, 20, 30, 40], [50, 50, 50, 50]])
    expected = logits(lora.dequantized(tmp_path, "8bit"), rows[:1])
    assert_close(logits(loaded.model, rows[:1]), expected)
    assert_close(logits(loaded.model, rows)[:1], expected)


@pytest.mark.skipif(compat.OLD_STACK, reason="transformers 4.51 has no LFM2")
def test_only_a_hybrids_attention_layers_keep_keys():
    model = tiny.make_model("lfm2", layer_types=["conv", "full_attention"])
    assert cached_numbers(model.config) * 2 == cached_numbers(tiny.make_model().config) == 2 * 2 * 2 * 16
