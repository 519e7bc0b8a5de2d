"""How much memory a model takes, from its config alone."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

from accelerate import init_empty_weights
from torch import nn
from transformers import CLIPVisionModel
from transformers.pytorch_utils import Conv1D

from endpoint.layers.experts import projection_sizes
from endpoint.layers.linear import linear_sizes
from endpoint.model import compat
from endpoint.model.llava import OriginalLlavaConfig
from endpoint.model.prequantized import Capability, Prequantized

# For each weight, with the scales that bitsandbytes stores beside each block.
_QUANTIZED_BYTES = {"4bit": 0.5625, "8bit": 1.0}
# In a hybrid model, the layers that keep a state of fixed size and no keys or values.
RECURRENT_LAYERS = {"linear_attention", "conv", "mamba", "recurrent"}
# Nemotron-H lists its feed-forward parts as layers of their own.
_LAYERS_WITHOUT_KEYS = RECURRENT_LAYERS | {"mlp", "moe"}


class PassSizes(NamedTuple):
    """What the memory of a forward pass follows from."""

    # The most inputs and outputs that one layer has for a token, and the most weights of a linear layer.
    widest: int
    largest: int
    vocabulary: int
    # The Triton kernels decode the scales of a doubly quantized checkpoint once, and keep them.
    nested_scales: int

    @classmethod
    def of(cls, model: Any) -> "PassSizes":
        """The model may be one with no weights, on the meta device."""
        config = model.config.get_text_config()
        vocabulary = getattr(config, "vocab_size", 0)
        linear = [
            each for module in model.modules() if (each := linear_sizes(module)) and each[1] != vocabulary
        ]
        chosen = getattr(config, "num_experts_per_tok", None) or 8
        experts = [each for module in model.modules() for each in projection_sizes(module).values()]
        widths = [*map(sum, linear), *(chosen * (inputs + outputs) // 2 for _, inputs, outputs in experts)]
        largest = max((inputs * outputs for inputs, outputs in linear), default=0)
        stored = getattr(model.config, "quantization_config", None) or {}
        is_nested = dict(stored).get("bnb_4bit_use_double_quant", False)
        scales = sum(inputs * outputs for inputs, outputs in linear) // 64 if is_nested else 0
        return cls(max(widths, default=0), largest, vocabulary, scales)


@dataclass(frozen=True)
class WeightCounts:
    total: int
    # bitsandbytes quantizes the weights of linear layers, except the output layer's.
    quantizable: int
    # Experts that share one tensor, as transformers 5 stores them, are no linear layers.
    fused_experts: int
    # How the files are quantized, and how many weights that covers.
    prequantized: Prequantized | None
    stored: int
    passes: PassSizes

    def size(self, itemsize: int, quantization: str, capability: Capability = None) -> float:
        """In bytes, once it is loaded on a GPU of that capability or on a CPU."""
        if quantization in _QUANTIZED_BYTES:
            quantized = self.quantizable + self.fused_experts * self._takes_experts(quantization)
            return quantized * _QUANTIZED_BYTES[quantization] + (self.total - quantized) * itemsize
        if self.prequantized and self.prequantized.stays_quantized(capability):
            return self.stored_size(itemsize)
        return self.total * itemsize

    def stored_size(self, itemsize: int) -> float:
        each = (self.prequantized and self.prequantized.bytes_per_weight) or itemsize
        return self.stored * each + (self.total - self.stored) * itemsize

    def left_unquantized(self, quantization: str) -> str | None:
        """A warning, if the quantization saves far less than its name promises."""
        if (
            quantization not in _QUANTIZED_BYTES
            or not self.fused_experts
            or self._takes_experts(quantization)
        ):
            return None
        return (
            f"{quantization} leaves this model's experts unquantized, and they are "
            f"{self.fused_experts / self.total:.0%} of its weights; "
            "load the original with quantization = 4bit"
        )

    def _takes_experts(self, quantization: str) -> bool:
        return quantization == "4bit" and not self.prequantized


def count_weights(auto_class: Any, config: Any, trust_remote_code: bool) -> WeightCounts:
    # Some models of transformers 4 compute with their buffers while they are built.
    with init_empty_weights(include_buffers=not compat.OLD_STACK):
        model = auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
    model.tie_weights()
    head = model.get_output_embeddings()
    linear_weights = {
        name: module.weight
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D) and module is not head
    }
    if isinstance(config, OriginalLlavaConfig):
        with init_empty_weights():
            model.tower = CLIPVisionModel(config.tower_config())
    experts = {name: each for name, each in model.named_parameters() if "expert" in name and each.ndim == 3}
    stored = Prequantized.of(config.to_dict())
    return WeightCounts(
        total=sum(weight.numel() for weight in model.parameters()),
        quantizable=sum(weight.numel() for weight in set(linear_weights.values())),
        fused_experts=sum(weight.numel() for weight in experts.values()),
        prequantized=stored,
        passes=PassSizes.of(model),
        stored=sum(
            weight.numel()
            for name, weight in (linear_weights | experts).items()
            if stored and stored.covers(name, name in experts)
        ),
    )


def layer_kinds(config: Any) -> list[str]:
    """Empty if the config does not list them."""
    text = config.get_text_config()
    return list(getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ())


def cached_numbers(config: Any) -> int:
    """How many numbers the keys and values of one token are, or 0 if the config does not say."""
    text = config.get_text_config()
    try:
        kinds = layer_kinds(config) or ["attention"] * text.num_hidden_layers
        # The last layers of Gemma 3n and 4 read the keys of earlier ones.
        own_layers = len(kinds) - (getattr(text, "num_kv_shared_layers", None) or 0)
        attending = [index for index in range(own_layers) if kinds[index] not in _LAYERS_WITHOUT_KEYS]
        return sum(_cached_in_layer(text, index) for index in attending)
    except (AttributeError, TypeError):
        return 0


def _cached_in_layer(config: Any, index: int) -> int:
    if getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[index]
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    if getattr(config, "multi_query", False):
        key_heads = 1
    return 2 * key_heads * width
