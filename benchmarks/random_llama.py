"""A Llama checkpoint and a LoRA with random weights, written without the network."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "8b": dict(zip(_SIZES, (128256, 4096, 14336, 32, 32, 8), strict=True)),
    "tiny": dict(zip(_SIZES, (384, 64, 128, 2, 4, 2), strict=True)),
}
_RANK = 16


def write(folder, shape, device):
    """Fills `folder` with `base` and `lora`. Numbers are drawn on `device`, as a CPU would take minutes."""
    base, lora = folder / "base", folder / "lora"
    config = LlamaConfig(
        **SHAPES[shape],
        max_position_embeddings=2048,
        bos_token_id=0,
        eos_token_id=0,
        architectures=["LlamaForCausalLM"],
    )
    config.save_pretrained(base)
    _tokenizer().save_pretrained(base)
    with torch.device("meta"):
        sizes = {name: weight.shape for name, weight in LlamaForCausalLM(config).named_parameters()}
    torch.manual_seed(0)

    def random(*size):
        weight = torch.empty(size, dtype=torch.bfloat16, device=device)
        return (weight.normal_(std=0.02) if len(size) > 1 else weight.fill_(1)).cpu()

    # A file for each tensor keeps little in memory.
    files = {name: f"model-{number:05}.safetensors" for number, name in enumerate(sizes)}
    for name, file in files.items():
        save_file({name: random(*sizes[name])}, base / file, metadata={"format": "pt"})
    (base / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    layers = {name.removesuffix(".weight"): size for name, size in sizes.items() if "_proj" in name}
    factors = {}
    for name, (outputs, inputs) in layers.items():
        factors[f"base_model.model.{name}.lora_A.weight"] = random(_RANK, inputs)
        factors[f"base_model.model.{name}.lora_B.weight"] = random(outputs, _RANK)
    lora.mkdir(exist_ok=True)
    save_file(factors, lora / "adapter_model.safetensors", metadata={"format": "pt"})
    options = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(base),
        "r": _RANK,
        "lora_alpha": _RANK,
        "target_modules": sorted({name.rpartition(".")[2] for name in layers}),
    }
    (lora / "adapter_config.json").write_text(json.dumps(options))


def _tokenizer():
    """One token for each byte. The model's other logits are computed and copied, but never chosen."""
    pieces = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=pieces[0])
