"""Keeps bitsandbytes' layers readable by other code, and quiet."""

import logging
from typing import Any

from torch import nn


def keep_stored_layout(model: nn.Module) -> None:
    """Call before the first forward pass, in which bitsandbytes would round and rearrange 4-bit weights."""
    for layer in model.modules():
        if vars(layer).get("support_avx512bf16_for_cpu"):
            vars(layer)["support_avx512bf16_for_cpu"] = False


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
