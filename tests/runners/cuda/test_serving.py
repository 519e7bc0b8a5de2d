"""Whole models through the handler with triton="on", against transformers and peft."""

import json
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    LlavaForConditionalGeneration,
)

pytest.importorskip("triton")

from endpoint import EndpointHandler
from endpoint.model import compat
from endpoint.prompt.images import read_image
from tests import lora, pictures, tiny
from tests.runners.cuda.devices import DEVICE, ON, ON_GPU

pytestmark = [pytest.mark.gpu] if ON_GPU else []
needs_4bit = pytest.mark.skipif(
    not ON_GPU and not compat.QUANTIZES_ON_CPU, reason="transformers 4 quantizes only on a GPU"
)
ONE_LAYER = tiny.SHAPE | {"num_hidden_layers": 1}
# Few heads, because the interpreter runs a program for each.
NARROW = tiny.SHAPE | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
WINDOWED = NARROW | {"sliding_window": 6}
SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FUSED = {
    "llama": ONE_LAYER
    | {"hidden_size": 72, "intermediate_size": 100, "mlp_bias": True, "attention_bias": True},
    "qwen2": ONE_LAYER,
}
LONG_ROPE = {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
OWN = {
    "gemma": NARROW | {"num_hidden_layers": 1},
    "phi": ONE_LAYER,
    "phi3": ONE_LAYER
    | {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 64, "hidden_act": "gelu"},
    "starcoder2": WINDOWED | {"num_hidden_layers": 1},
    "gpt_neox": SMALL | {"intermediate_size": 128},
    "mixtral": ONE_LAYER | EXPERTS,
    "gpt2": SMALL,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    # It runs its own attention, and only its linear layers are ours.
    "bloom": SMALL,
}
# Under transformers 4, choosing experts reads their loads back. The old Gemma makes a tensor on the host,
# which only the stand-in for CUDA graphs takes for a wait.
MAY_WAIT = {"bloom", *(["mixtral", "gemma", "gemma2", "gpt2"] if compat.OLD_STACK else [])}
PROMPT = "the quick brown fox jumps over the lazy dog 0 1 0 1"


def ask(handler, prompts, **options):
    defaults = {"template": "raw", "temperature": 0, "max_new_tokens": 2, "decoder_input_details": True}
    return [reply[0] for reply in handler({"inputs": prompts, "parameters": defaults | options})]


def assert_logprobs_match(reply, model, tolerance=1e-3):
    """Those of the prompt's tokens and of the reply's."""
    tokens = reply["details"]["prefill"] + reply["details"]["tokens"]
    ids = torch.tensor([[token["id"] for token in tokens]])
    with torch.no_grad():
        expected = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    assert [token["logprob"] for token in tokens[1:]] == pytest.approx(expected.tolist(), abs=tolerance)


def served_only_by_triton(handler):
    stats = handler.info()["stats"]
    return stats["triton_passes"] == stats["forward_passes"] > 0


def served_only_by_graphs(handler):
    stats = handler.info()["stats"]
    return stats["graph_passes"] == stats["forward_passes"] > 0


def randomized(model):
    """Biases start at zero and norms at one, which would hide their loss."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("model_type", FUSED | OWN)
def test_an_architecture_gives_its_own_logprobs(model_type, tmp_path, captures):
    model = randomized(tiny.make_model(model_type, shape=(FUSED | OWN)[model_type]))
    folder = tiny.save(tmp_path, model)
    half = model_type in ("qwen2", "phi")
    with EndpointHandler(folder, **ON | {"dtype": "float16" if half else "float32"}) as handler:
        path = handler.info()["triton_path"]
        assert path.startswith("fused blocks" if model_type in FUSED else "the model's own forward pass")
        assert "no CUDA graphs" not in path or model_type in MAY_WAIT
        reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        assert_logprobs_match(ask(handler, [PROMPT])[0], reference, 0.05 if half else 1e-3)
        assert served_only_by_triton(handler)


@needs_4bit
def test_an_nf4_lora_answers_under_a_schema_with_drafts_as_peft_does(tmp_path, captures, monkeypatch):
    from bitsandbytes.nn import Linear4bit

    base = tiny.save(tmp_path / "base", tiny.make_model(shape=NARROW | {"num_hidden_layers": 1}))
    adapter = lora.save(tmp_path / "lora", base)
    schema = {
        "type": "object",
        "properties": {"name": {"enum": ["red car", "blue bus"]}},
        "required": ["name"],
        "additionalProperties": False,
    }
    with EndpointHandler(adapter, **ON, quantization="4bit", json_whitespace=0) as handler:
        if not ON_GPU:
            monkeypatch.setattr(Linear4bit, "forward", None)
        reply = ask(handler, ["hello"], grammar={"type": "json", "value": schema}, max_new_tokens=60)[0]
        assert served_only_by_triton(handler)
        assert handler.info()["stats"]["accepted_draft_tokens"] > 0
    assert json.loads(reply["generated_text"])["name"] in ("red car", "blue bus")
    assert_logprobs_match(reply, peft.PeftModel.from_pretrained(lora.dequantized(base, "4bit"), adapter))


@needs_4bit
@pytest.mark.parametrize("model_type", ["qwen2", "phi3"])
def test_a_doubly_and_partly_quantized_checkpoint_is_read_as_stored(model_type, tmp_path, captures):
    from bitsandbytes.functional import dequantize_4bit

    # The inputs of the down projection are no multiple of a block, so only bitsandbytes can read it.
    plain = randomized(tiny.make_model(model_type, shape=ONE_LAYER | {"intermediate_size": 96}))
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=[
            "lm_head",
            "model.layers.0.self_attn.k_proj",
            "model.layers.0.self_attn.o_proj",
        ],
    )
    options = {"quantization_config": config, "device_map": {"": DEVICE}}
    stored = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "plain", plain), **options)
    quantized = {name: weight for name, weight in stored.named_parameters() if hasattr(weight, "quant_state")}
    assert len(quantized) == {"qwen2": 5, "phi3": 3}[model_type]
    for name, weight in quantized.items():
        plain.get_parameter(name).data = dequantize_4bit(weight.data, weight.quant_state).cpu()
    with EndpointHandler(tiny.save(tmp_path / "stored", stored), **ON) as handler:
        assert_logprobs_match(ask(handler, [PROMPT])[0], plain, 2e-3)
        assert served_only_by_triton(handler)


@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
def test_adapters_mix_and_change_while_no_graph_is_captured(model_type, tmp_path, captures):
    base = tiny.save(tmp_path / "base", tiny.make_model(model_type, shape=NARROW | {"num_hidden_layers": 1}))
    outer = {"target_modules": ["v_proj", "lm_head", "embed_tokens"]}
    folders = {
        "first": lora.save(tmp_path / "first", base, 1, target_modules=["q_proj", "v_proj"]),
        "wide": lora.save(tmp_path / "wide", base, 2, r=20),
        "outer": lora.save(tmp_path / "outer", base, 3, **outer),
        "norms": lora.save(tmp_path / "norms", base, 4, modules_to_save=["post_attention_layernorm"]),
    }
    references = {name: lora.reference(base, folder) for name, folder in folders.items()}
    references["base"] = lora.load_base(base)

    def ask_together(names):
        """`names` maps an adapter's name to the folder that it now stands for."""
        inputs = {"inputs": "red green", "details": True, "decoder_input_details": True}
        options = {"template": "raw", "temperature": 0, "max_new_tokens": 2}
        with ThreadPoolExecutor(len(names)) as pool:
            replies = pool.map(lambda name: handler(inputs | options | {"adapter_id": name})[0], names)
            for reply, folder in zip(list(replies), names.values(), strict=True):
                assert_logprobs_match(reply, references[folder])

    with EndpointHandler(base, **ON, adapters={"a": folders["first"]}) as handler:
        captured = captures["graphs"]
        assert handler.info()["stats"]["cuda_graphs"] > 0
        handler.load_adapter("b", folders["wide"])
        ask_together({"a": "first", "b": "wide", "base": "base"})
        # Some passes held several requests.
        assert handler.info()["stats"]["forward_passes"] < 6
        handler.load_adapter("a", folders["wide"])
        handler.unload_adapter("b")
        ask_together({"a": "wide"})
        assert served_only_by_graphs(handler)
        handler.load_adapter("c", folders["outer"])
        ask_together({"a": "wide", "c": "outer"})
        assert served_only_by_graphs(handler) == (model_type in FUSED)
        handler.load_adapter("d", folders["norms"])
        ask_together({"d": "norms", "base": "base"})
        assert served_only_by_triton(handler) and not served_only_by_graphs(handler)
        assert captures["graphs"] == captured


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["input_layernorm", "lm_head"]}])
def test_a_deployed_adapter_that_is_more_than_a_lora_is_served(options, tmp_path, captures):
    base = tiny.save(tmp_path / "base", tiny.make_model(shape=NARROW | {"num_hidden_layers": 1}))
    adapter = lora.save(tmp_path / "lora", base, target_modules=["v_proj"], **options)
    with EndpointHandler(adapter, **ON, quantization="none") as handler:
        assert_logprobs_match(ask(handler, ["hello"])[0], lora.reference(base, adapter))
        retrained = lora.save(tmp_path / "retrained", base, 1, target_modules=["v_proj"], **options)
        handler.load_adapter("default", retrained)
        assert_logprobs_match(ask(handler, ["hello"])[0], lora.reference(base, retrained))
        assert served_only_by_graphs(handler)
        assert_logprobs_match(ask(handler, ["hello"], adapter_id="base")[0], lora.load_base(base))


def test_a_reply_to_an_image_goes_on_in_the_kernels(tmp_path, captures):
    folder = pictures.save_llava(tmp_path)
    text = "hello <image> red"
    with EndpointHandler(folder, **ON) as handler:
        options = {"images": [pictures.drawn("red")], "decoder_input_details": False, "details": True}
        tokens = ask(handler, [text], **options)[0]["details"]["tokens"]
        image = read_image(pictures.drawn("red"), "images", handler.service.settings)
        assert handler.info()["stats"]["triton_passes"] == 1
    inputs = pictures.make_llava_processor()(text=text, images=[image], return_tensors="pt")
    options = {
        "max_new_tokens": 2,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    steps = LlavaForConditionalGeneration.from_pretrained(folder).generate(**inputs, **options).logits
    expected = [float(logits[0].log_softmax(-1).max()) for logits in steps]
    assert [token["logprob"] for token in tokens] == pytest.approx(expected, abs=1e-3)
