"""Keeps bitsandbytes' layers readable by other code, and quiet."""

import logging
from typing import Any

from torch import nn

# bitsandbytes rearranges a 4-bit weight for the CPU in blocks of this many rows.
_REARRANGED_ROWS = 32


def keep_stored_layout(model: nn.Module) -> None:
    """Call before the first forward pass, in which bitsandbytes would round and rearrange 4-bit weights."""
    for layer in _rearranging_layers(model):
        layer.support_avx512bf16_for_cpu = False


def keep_layout_of_odd_shapes(model: nn.Module) -> None:
    """On a CPU with AVX-512 bfloat16, bitsandbytes raises on a weight that its blocks do not divide."""
    for layer in _rearranging_layers(model):
        if layer.out_features % _REARRANGED_ROWS or layer.in_features % layer.weight.blocksize:
            layer.support_avx512bf16_for_cpu = False


def _rearranging_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if vars(layer).get("support_avx512bf16_for_cpu")]


def steady_8bit_layers(model: nn.Module) -> None:
    # bitsandbytes logs this for every layer in every step.
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_not_about_casting)
    for layer in model.modules():
        if type(layer).__name__ == "Linear8bitLt":
            layer.register_forward_pre_hook(_restore_scales)


def _is_not_about_casting(record: logging.LogRecord) -> bool:
    return "inputs will be cast" not in str(record.msg)


def _restore_scales(layer: Any, inputs: object) -> None:
    """On a CPU, DoRA replaces the weight with a copy that has lost them."""
    if layer.weight.CB is not None and layer.weight.SCB is None:
        layer.weight.SCB = layer.state.SCB
