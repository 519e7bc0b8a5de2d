"""Mixtures of experts in 4 bits, and LoRAs on experts as each trainer saves them."""

import peft
import pytest
import torch
from safetensors.torch import save_file

from endpoint.errors import SetupError
from endpoint.model import compat
from tests import lora, tiny
from tests.memory import tensor_bytes
from tests.model.adapters.test_single import assert_close, load, logits, served

pytestmark = pytest.mark.skipif(compat.OLD_STACK, reason="each expert is a few linear layers here")
EXPERTS, WIDTH, INNER, RANK = 3, 64, 128, 4
STACKED = {
    "target_modules": [],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"],
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(
        tmp_path_factory.mktemp("mixtral"), tiny.make_model("mixtral", num_local_experts=EXPERTS)
    )


@pytest.fixture
def stacked(base, tmp_path):
    return lora.save(tmp_path / "stacked", base, **STACKED)


@pytest.mark.parametrize("native", ["on", "off"])
def test_experts_in_4_bits_take_under_a_third_of_their_16_bit_bytes(tmp_path, native):
    def held(count):
        folder = tiny.save(
            tmp_path / str(count), tiny.make_model("mixtral", num_local_experts=count).bfloat16()
        )
        before = tensor_bytes()
        loaded = load(folder, quantization="4bit", native=native)
        grown = tensor_bytes() - before
        assert_close(logits(loaded.model), logits(lora.dequantized(folder, "4bit")))
        return grown

    # The first load also makes the libraries' own tables.
    held(2)
    sixteen_more = 2 * 16 * 3 * WIDTH * INNER * 2
    assert sixteen_more / 4 < held(18) - held(2) < sixteen_more / 3


@pytest.mark.parametrize("quantization", ["none", "4bit"])
def test_a_lora_on_experts_and_their_router_gives_pefts_logits(base, stacked, quantization):
    expected = logits(lora.with_adapter(lora.dequantized(base, quantization), stacked))
    loaded = load(base, quantization=quantization)
    loaded.adapters.load("a", stacked)
    with loaded.adapters.lease("a") as lease, loaded.adapters.applied([lease.key]):
        assert_close(logits(loaded.model), expected)
    assert_close(served(loaded, "base"), logits(lora.dequantized(base, quantization)))


@pytest.mark.parametrize("layout", ["rank_major", "grouped_by_expert", "in three axes", "outputs first"])
def test_each_layout_of_stacked_factors_is_read(base, stacked, layout):
    expected = logits(lora.reference(base, stacked))

    def change(saved):
        for key, up in list(saved.items()):
            if "experts" in key and "lora_B" in key:
                by_expert = up.view(len(up), RANK, EXPERTS).mT.contiguous()
                down = saved[key.replace("lora_B", "lora_A")].view(EXPERTS, RANK, -1)
                if layout == "outputs first":
                    saved[key] = down.permute(2, 1, 0).flatten(1).contiguous()
                    saved[key.replace("lora_B", "lora_A")] = by_expert.flatten(1).T.contiguous()
                elif layout != "rank_major":
                    saved[key] = by_expert if layout == "in three axes" else by_expert.flatten(1)
        return saved

    lora.edit_tensors(stacked, change)
    if layout != "outputs first":
        lora.edit_json(stacked, lora_B_layout=layout.replace("in three axes", "grouped_by_expert"))
    assert_close(served(load(stacked)), expected)


def test_unsloths_experts_are_refused_if_their_layout_is_not_stated_or_not_known(stacked):
    lora.edit_json(stacked, auto_mapping={"base_model_class": "MixtralForCausalLM", "unsloth_fixed": True})
    with pytest.raises(SetupError, match='add "lora_B_layout"'):
        load(stacked)
    lora.edit_json(stacked, lora_B_layout="diagonal")
    with pytest.raises(SetupError, match=r"lora_B_layout.*diagonal"):
        load(stacked)


def test_a_lora_from_transformers_4_reaches_each_of_its_experts(base, tmp_path):
    model, tensors = lora.load_base(base), {}
    torch.manual_seed(0)
    for layer, expert in ((0, 0), (0, 2), (1, 1)):
        stacks = model.model.layers[layer].mlp.experts
        gate, up = stacks.gate_up_proj.data[expert].chunk(2)
        for name, weight in (("w1", gate), ("w3", up), ("w2", stacks.down_proj.data[expert])):
            down, out = 0.1 * torch.randn(RANK, weight.shape[1]), 0.1 * torch.randn(len(weight), RANK)
            key = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}"
            tensors |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": out}
            weight += 2 * out @ down
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    options = {
        "r": RANK,
        "lora_alpha": 8,
        "target_modules": ["w1", "w2", "w3"],
        "base_model_name_or_path": base,
    }
    peft.LoraConfig(task_type="CAUSAL_LM", **options).save_pretrained(tmp_path)
    assert_close(served(load(tmp_path)), logits(model))


def test_peft_runs_beside_4_bit_experts_but_not_on_them(base, stacked, tmp_path):
    dora = lora.save(tmp_path / "dora", base, target_modules=["q_proj"], use_dora=True)
    expected = logits(lora.with_adapter(lora.dequantized(base, "4bit"), dora))
    assert_close(served(load(dora, quantization="4bit")), expected)
    with pytest.raises(SetupError, match="cannot do that in 4 bits"):
        load(dora, adapters={"a": stacked}, quantization="4bit")
