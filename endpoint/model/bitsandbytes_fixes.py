"""Keeps bitsandbytes' layers readable by other code, and their rows independent."""

from types import MethodType
from typing import Any

from torch import Tensor, nn


def keep_stored_layout(model: nn.Module) -> None:
    """Call before the first forward pass, in which bitsandbytes would round and rearrange 4-bit weights."""
    for layer in model.modules():
        if vars(layer).get("support_avx512bf16_for_cpu"):
            vars(layer)["support_avx512bf16_for_cpu"] = False


def keep_activations_whole(model: nn.Module) -> None:
    """8-bit layers multiply their dequantized weights, as the C kernels do.

    LLM.int8 rounds activations too, except in the columns where any row of the batch has an outlier. So one
    request would change another's numbers.
    """
    layers: list[Any] = [layer for layer in model.modules() if type(layer).__name__ == "Linear8bitLt"]
    for layer in layers:
        if layer.weight.CB is not None:
            # This keeps the scales on the layer. On a CPU, DoRA swaps the weight for a copy without them.
            layer.init_8bit_state()
        # accelerate's hook, which moves inputs between devices, calls `_old_forward`.
        name = "_old_forward" if hasattr(layer, "_hf_hook") else "forward"
        setattr(layer, name, MethodType(_dequantized_product, layer))


def _dequantized_product(layer: Any, x: Tensor) -> Tensor:
    weight = layer.weight.data * (layer.state.SCB[:, None] / 127).to(x.dtype)
    return nn.functional.linear(x, weight, None if layer.bias is None else layer.bias.to(x.dtype))
