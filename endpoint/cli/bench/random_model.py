"""A Llama checkpoint and a LoRA with random weights, written without the network.

Sampling and masks cost what they do in production only with a large vocabulary and a peaked distribution, so
the tokenizer has made-up words and the last norm is scaled up.
"""

import json
import random
import string
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from endpoint.cli.bench.shapes import SHAPES
from endpoint.cli.bench.workloads import WORDS

_RANK = 16
_WEIGHT_SPREAD = 0.02
_LOGIT_SPREAD = 5.0
_END = "<|end|>"
# How a byte-level vocabulary spells a space.
_SPACE = "Ġ"


def write_model(folder: Path, shape: str) -> None:
    """Fills `folder` with `base` and `lora`, unless an earlier run did."""
    last_file = folder / "lora" / "adapter_config.json"
    if last_file.exists():
        return
    config = LlamaConfig(
        **SHAPES[shape]._asdict(),
        max_position_embeddings=8192,
        bos_token_id=None,
        eos_token_id=0,
        architectures=["LlamaForCausalLM"],
        torch_dtype="bfloat16",
    )
    base = folder / "base"
    config.save_pretrained(base)
    _tokenizer(config.vocab_size).save_pretrained(base)
    with torch.device("meta"):
        sizes = {name: weight.shape for name, weight in LlamaForCausalLM(config).named_parameters()}
    torch.manual_seed(0)

    # A file for each tensor keeps little in memory.
    files = {name: f"model-{number:05}.safetensors" for number, name in enumerate(sizes)}
    for name, file in files.items():
        weight = _weight(name, sizes[name], config.num_hidden_layers)
        save_file({name: weight}, base / file, metadata={"format": "pt"})
    (base / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    targets = {name.removesuffix(".weight"): size for name, size in sizes.items() if "_proj" in name}
    factors = {}
    for name, (outputs, inputs) in targets.items():
        factors[f"base_model.model.{name}.lora_A.weight"] = _normal((_RANK, inputs), _WEIGHT_SPREAD)
        factors[f"base_model.model.{name}.lora_B.weight"] = _normal((outputs, _RANK), _WEIGHT_SPREAD)
    last_file.parent.mkdir(exist_ok=True)
    save_file(factors, last_file.with_name("adapter_model.safetensors"), metadata={"format": "pt"})
    options = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(base),
        "r": _RANK,
        "lora_alpha": _RANK,
        "target_modules": sorted({name.rpartition(".")[2] for name in targets}),
    }
    last_file.write_text(json.dumps(options))


def _weight(name: str, size: torch.Size, layers: int) -> torch.Tensor:
    if name == "model.norm.weight":
        return torch.full(size, _LOGIT_SPREAD / (_WEIGHT_SPREAD * size[0] ** 0.5), dtype=torch.bfloat16)
    if len(size) == 1:
        return torch.ones(size, dtype=torch.bfloat16)
    # Small updates to a strong residual stream, or rounding would grow chaotically with depth.
    if "embed" in name:
        return _normal(size, 1.0)
    if name.endswith(("o_proj.weight", "down_proj.weight")):
        return _normal(size, _WEIGHT_SPREAD / layers**0.5)
    return _normal(size, _WEIGHT_SPREAD)


def _normal(size: tuple[int, ...], spread: float) -> torch.Tensor:
    # A CPU would take minutes to draw eight billion numbers.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(size, dtype=torch.bfloat16, device=device).normal_(std=spread).cpu()


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Every byte, the workloads' words as one token each, and then made-up words with all their prefixes."""
    pieces = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    numbers = {piece: number for number, piece in enumerate(pieces)}
    merges = []

    def add(word: str) -> None:
        for length in range(2, len(word) + 1):
            if word[:length] not in numbers and len(numbers) < size:
                numbers[word[:length]] = len(numbers)
                merges.append((word[: length - 1], word[length - 1]))

    for word in WORDS:
        add(_SPACE + word)
    rng = random.Random(0)
    while len(numbers) < size:
        letters = string.ascii_lowercase if rng.random() < 0.97 else string.digits + string.punctuation
        add(rng.choice(("", _SPACE)) + "".join(rng.choices(letters, k=rng.randint(2, 9))))
    backend = Tokenizer(models.BPE(numbers, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END)
