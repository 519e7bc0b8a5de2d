"""The native kernels against torch, at each vector width that this processor can run."""

import platform
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from endpoint import EndpointHandler, SetupError
from endpoint.kernels.cpu import library
from endpoint.kernels.cpu.matrix import Format, Matrix
from endpoint.layers.batch import Segment, consecutive_slots
from endpoint.runners.hybrid import cpu_decoding
from tests import lora, tiny
from tests.calls import greedy_ids, plain_greedy, token_ids
from tests.model.adapters.test_single import needs_cpu_quantization
from tests.runners.built import runner_for

NARROWER = ["gcc -mno-avx512f", "gcc -mno-avx2"] if platform.machine() == "x86_64" else []
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 80, "num_key_value_heads": 4},
    "mistral": {"sliding_window": 21, "head_dim": 16},
    "qwen2": {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 128, "intermediate_size": 48},
    "phi3": {"intermediate_size": 70, "partial_rotary_factor": 0.5},
    "granite": {"residual_multiplier": 0.3, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
}


@pytest.fixture(params=["gcc", *NARROWER])
def any_width(request, monkeypatch):
    monkeypatch.setenv("CC", request.param)


def uneven_model(family):
    """Biases and norms start at zero and one, where a mistake with them would not show."""
    model = tiny.make_model(family, initializer_range=0.08, **FAMILIES[family])
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def logits_of(loaded, rows, steps, keep=1, adapters=None):
    """Runs `rows` of tokens, with `steps` giving how many of each at a time. Yields (row, end, logits)."""
    runner = runner_for(loaded)
    assert runner.info()["blocks"] == "fused"
    slots = [consecutive_slots(300, first=2 + 300 * row) for row in range(len(rows))]
    adapters = adapters or ["base"] * len(rows)
    starts = [0] * len(rows)
    for counts in steps:
        segments = {
            row: Segment(rows[row], slots[row], starts[row], count, min(keep, count), adapters[row])
            for row, count in enumerate(counts)
            if count
        }
        with torch.inference_mode():
            parts = runner.run([*segments.values()]).split([each.logit_rows for each in segments.values()])
        for (row, segment), logits in zip(segments.items(), parts, strict=True):
            starts[row] = segment.end
            yield row, segment.end, logits


@pytest.mark.usefixtures("any_width")
@pytest.mark.parametrize(
    "format", [each for each in Format if each is not Format.NARROW], ids=lambda format: format.name
)
@pytest.mark.parametrize("outputs", [1, 96, 1061])
def test_a_matrix_holds_its_weights_exactly_and_multiplies_like_torch(format, outputs):
    torch.manual_seed(0)
    bias, scales, codes = torch.randn(outputs), torch.rand(outputs, 2), 2 * torch.rand(16) - 1
    # Down to where float16 has only subnormal numbers.
    weight = torch.randn(outputs, 128) * torch.logspace(-7, 0, 128)
    if format is Format.INT8:
        entries = torch.randint(-128, 128, weight.shape, dtype=torch.int8)
        matrix, weight = Matrix(format, entries, bias, scales[:, :1] / 127), entries * (scales[:, :1] / 127)
    elif format is Format.CODE4:
        entries = torch.randint(16, weight.shape, dtype=torch.uint8)
        matrix = Matrix(format, entries, bias, scales, codes)
        weight = codes[entries.long()] * scales.repeat_interleave(64, dim=1)
    else:
        weight = weight.to(getattr(torch, format.name.lower())).float()
        matrix = Matrix.lossless(weight, bias)
    assert matrix.format is format
    assert torch.equal(matrix.unpacked(), weight)
    assert torch.equal(matrix.multiply(torch.eye(128)), weight.T + bias)
    for rows in (*range(14), 25, 200):
        x = torch.randn(128, rows).T
        torch.testing.assert_close(matrix.multiply(x), x @ weight.T + bias, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("x", [torch.ones(2, 7), torch.ones(2, 8).double(), torch.ones(2, 8, device="meta")])
def test_a_matrix_refuses_rows_that_it_would_misread(x):
    with pytest.raises(ValueError, match="float32 rows of 8"):
        Matrix.lossless(torch.ones(4, 8)).multiply(x)


@pytest.mark.usefixtures("any_width")
@pytest.mark.parametrize("family", FAMILIES)
def test_native_logits_equal_an_uncached_forward(family, tmp_path):
    model = uneven_model(family)
    rows = torch.randint(3, 300, (3, 260)).tolist()
    steps = [(1, 130, 0), (8, 1, 9), (17, 1, 1), (1, 1, 1), (40, 103, 2), (1, 1, 33)]
    with EndpointHandler(tiny.save(tmp_path, model), device="cpu") as handler, torch.no_grad():
        assert handler.info()["native"] == "on"
        plain = model(torch.tensor(rows)).logits
        for row, end, logits in logits_of(handler.service.loaded, rows, steps, keep=11):
            torch.testing.assert_close(logits, plain[row, end - len(logits) : end], atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("any_width")
def test_the_delta_rule_equals_transformers_own():
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    torch.manual_seed(0)
    query, key = torch.randn(2, 3, 1, 2, 24)
    value = torch.randn(3, 1, 6, 48)
    state = torch.randn(3, 6, 24, 48)
    options = {"g": -torch.rand(3, 1, 6), "beta": torch.rand(3, 1, 6), "initial_state": state}
    options |= {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    expected = qwen.torch_recurrent_gated_delta_rule(query, key, value, **options)
    torch.testing.assert_close(cpu_decoding._delta_rule(None, query, key, value, **options), expected)


@pytest.mark.parametrize("family", ["mistral", "qwen3"])
def test_logits_do_not_depend_on_the_batch_or_the_chunks_by_one_bit(family, tmp_path):
    rows = torch.randint(3, 300, (3, 70)).tolist()
    with EndpointHandler(tiny.save(tmp_path, uneven_model(family)), device="cpu") as handler, torch.no_grad():
        alone, stepwise, shared = (
            torch.cat(
                [logits for row, _, logits in logits_of(handler.service.loaded, rows, steps, 70) if not row]
            )
            for steps in ([(70, 0, 0)], [(1, 0, 0)] * 70, [(13, 50, 1), (50, 1, 20), (7, 9, 3)])
        )
    assert torch.equal(alone, stepwise)
    assert torch.equal(alone, shared)


def test_a_nan_spreads_only_to_the_tokens_after_it(tmp_path):
    model = tiny.make_model()
    model.get_input_embeddings().weight.data[200] = torch.nan
    folder = tiny.save(tmp_path, model)
    with EndpointHandler(folder, device="cpu") as handler, torch.no_grad():
        rows = [[5, 6, 200, 7], [5, 6, 7, 8]]
        found = [
            logits.isnan().any(1).tolist()
            for *_, logits in logits_of(handler.service.loaded, rows, [(4, 4)], 4)
        ]
    assert found == [[False, False, True, True], [False] * 4]


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("gemma", {}, "none for GemmaForCausalLM"),
        ("llama", {"hidden_act": "gelu"}, "activation"),
    ],
)
def test_other_blocks_are_the_models_own_around_the_same_layers(family, changes, reason, tmp_path):
    model = tiny.make_model(family, head_dim=16, **changes)
    with EndpointHandler(tiny.save(tmp_path, model), device="cpu") as handler:
        info = handler.info()
        assert reason in info["blocks"]
        assert (info["native"], info["attention"], info["layers"]) == ("on", "c", {"c": 15})
        tokenizer = handler.service.loaded.tokenizer
        assert greedy_ids(handler, ["red"]) == [plain_greedy(model, "red", tokenizer=tokenizer)]


def test_blocks_that_the_kernels_get_wrong_are_noticed(tiny_folder, monkeypatch):
    llama = type(tiny.make_model().model.layers[0].mlp)
    forward = llama.forward
    monkeypatch.setattr(llama, "forward", lambda self, x: 1.01 * forward(self, x))
    with EndpointHandler(tiny_folder, device="cpu") as handler:
        assert "differ from the model's own" in handler.info()["blocks"]


def test_adapters_on_every_kind_of_layer_mix_natively(tiny_folder, tmp_path):
    shapes = {
        "wide": {"r": 100},
        "other": {"r": 37, "target_modules": ["q_proj", "down_proj", "embed_tokens", "lm_head"]},
    }
    adapters = {
        name: lora.save(tmp_path / name, tiny_folder, strength=0.03, **options)
        for name, options in shapes.items()
    }
    models = {name: lora.reference(tiny_folder, path) for name, path in adapters.items()} | {
        "base": tiny.make_model()
    }
    with EndpointHandler(tiny_folder, adapters=adapters, device="cpu") as handler, torch.no_grad():
        assert handler.info()["native"] == "on"
        for names in (["wide", "base", "other"], ["other"] * 3, ["base"] * 3):
            rows = [list(range(10, 30))] * 3
            for row, end, logits in logits_of(handler.service.loaded, rows, [(3, 20, 1)], 2, names):
                plain = models[names[row]](torch.tensor([rows[row][:end]])).logits[0, -2:]
                torch.testing.assert_close(logits, plain, atol=2e-4, rtol=1e-4)


def test_the_kernels_follow_adapters_that_come_and_go(tiny_folder, tmp_path):
    plain = lora.save(tmp_path / "plain", tiny_folder)
    retrained = lora.save(tmp_path / "retrained", tiny_folder, seed=1, r=6, target_modules=["v_proj"])
    own_norms = lora.save(tmp_path / "norms", tiny_folder, modules_to_save=["input_layernorm"])

    def agrees(name, folder):
        options = {"template": "raw", "temperature": 0, "max_new_tokens": 6, "details": True}
        [item] = handler({"inputs": "hello world", "adapter_id": name} | options)
        return token_ids(item) == plain_greedy(lora.reference(tiny_folder, folder), "hello world", 6)

    with EndpointHandler(tiny_folder, device="cpu") as handler:
        for folder in (plain, retrained):
            handler.load_adapter("a", folder)
            assert agrees("a", folder)
            assert handler.info()["native"] == "on"
        handler.load_adapter("b", own_norms)
        assert agrees("b", own_norms)
        assert agrees("a", retrained)
        handler.unload_adapter("b")
        assert agrees("a", retrained)
        assert handler.info()["native"] == "on"


@needs_cpu_quantization
@pytest.mark.parametrize("quantization", ["4bit", "8bit"])
def test_quantized_weights_run_natively_as_their_dequantized_model(tiny_folder, quantization):
    plain, rows = lora.dequantized(tiny_folder, quantization), [list(range(10, 40))]
    with EndpointHandler(tiny_folder, quantization=quantization, device="cpu") as handler:
        assert handler.info()["native"] == "on"
        with torch.no_grad():
            [(_, _, logits)] = logits_of(handler.service.loaded, rows, [(30,)], 30)
            torch.testing.assert_close(logits, plain(torch.tensor(rows)).logits[0], atol=2e-4, rtol=1e-4)
            assert not torch.allclose(logits, tiny.make_model()(torch.tensor(rows)).logits[0], atol=1e-2)


@needs_cpu_quantization
def test_wide_4_bit_layers_keep_the_odds_and_do_not_depend_on_the_batch(tmp_path, any_width):
    """With AVX2 or AVX-512 VNNI, these multiply 16-bit integers."""
    base = tiny.save(
        tmp_path / "base", tiny.make_model(hidden_size=512, intermediate_size=576, initializer_range=0.06)
    )
    adapter = lora.save(tmp_path / "lora", base, strength=0.03)
    rows = torch.randint(3, 300, (2, 40), generator=torch.Generator().manual_seed(0)).tolist()
    with EndpointHandler(base, adapters={"a": adapter}, quantization="4bit", device="cpu") as handler:
        loaded = handler.service.loaded
        alone, shared = (
            torch.cat(
                [logits for row, _, logits in logits_of(loaded, rows, steps, 40, ["a", "base"]) if not row]
            )
            for steps in ([(40, 0)], [(1, 13), (25, 1), (14, 26)])
        )
    assert torch.equal(alone, shared)
    with torch.no_grad():
        plain = PeftModel.from_pretrained(lora.dequantized(base, "4bit"), adapter)(
            torch.tensor(rows[:1])
        ).logits[0]
    assert (alone.softmax(-1) - plain.softmax(-1)).abs().sum(-1).max() < 0.005


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "gcc -nostdinc", "'"])
def test_without_a_compiler_torch_does_the_work(tmp_path, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    model = tiny.make_model().bfloat16()
    folder = tiny.save(tmp_path, model)
    with EndpointHandler(folder, device="cpu") as handler:
        assert "needs GCC" in handler.info()["native"]
        assert handler.info()["layers"] == {"torch": 15}
        assert greedy_ids(handler, ["red"]) == [plain_greedy(lora.load_base(folder), "red")]
    with pytest.raises(SetupError, match=r"native is on, but .* needs GCC"):
        EndpointHandler(folder, device="cpu", native="on")


def test_a_build_is_kept_and_a_damaged_or_unwritable_cache_is_survived(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "_FLAGS", (*library._FLAGS, "-O0"))

    def load(cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        return library._load.__wrapped__("env gcc")

    built = Path(load(tmp_path / "good")._name)
    assert list(built.parent.iterdir()) == [built]
    assert built.is_relative_to(tmp_path)
    written = built.stat().st_mtime_ns
    assert Path(load(tmp_path / "good")._name).stat().st_mtime_ns == written

    damaged = tmp_path / "damaged" / built.relative_to(tmp_path / "good")
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(built.read_bytes()[: built.stat().st_size // 2])
    assert load(tmp_path / "damaged").lanes() == load(damaged).lanes() == library.kernels().lanes()
    assert damaged.stat().st_size == built.stat().st_size


@needs_cpu_quantization
@pytest.mark.parametrize("native", ["auto", "on"])
def test_a_checkpoint_that_was_quantized_from_bfloat16_runs_in_float32(tiny_folder, tmp_path, native):
    tiny.save(tmp_path, lora.load_base(tiny_folder, "4bit", dtype=torch.bfloat16))
    with EndpointHandler(tmp_path, device="cpu", native=native) as handler:
        assert handler.service.loaded.model.get_input_embeddings().weight.dtype == torch.float32
        assert native == "auto" or handler.info()["native"] == "on"
        assert len(greedy_ids(handler, ["red"], 3)[0]) == 3


def test_a_switched_off_sliding_window_is_ignored_on_both_paths(tmp_path):
    tiny.save(tmp_path, tiny.make_model("qwen2"))
    expected = plain_greedy(tiny.make_model("qwen2", sliding_window=None), "~^" * 20)
    lora.edit_json(tmp_path, "config.json", sliding_window=4, use_sliding_window=False)
    for native in ("on", "off"):
        with EndpointHandler(tmp_path, device="cpu", native=native) as handler:
            assert greedy_ids(handler, ["~^" * 20]) == [expected]
