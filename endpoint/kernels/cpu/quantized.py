"""bitsandbytes' 4-bit and 8-bit weights, handed to the native kernels as they are.

The kernels keep the activations in float32 or round them to 16-bit integers. bitsandbytes rounds them to
8 bits for 8-bit weights, so there the two give different numbers.
"""

from typing import Any

import torch

from endpoint.kernels.cpu.matrix import CODE_BLOCK, Format, Matrix


def native_matrix(layer: Any) -> Matrix | None:
    """Without the bias. None for any other layer, and for sizes or a layout that the kernels cannot read."""
    read = {"Linear4bit": _four_bit, "Linear8bitLt": _eight_bit}.get(type(layer).__name__)
    return read(layer) if read else None


def _four_bit(layer: Any) -> Matrix | None:
    from bitsandbytes.functional import dequantize_blockwise

    state, shape = layer.weight.quant_state, (layer.out_features, layer.in_features)
    # bitsandbytes rearranges the weights in a layer's first pass, on processors with AVX-512 BF16.
    rearranged = getattr(state, "packing_format_for_cpu", False)
    if rearranged or state is None or state.blocksize % CODE_BLOCK or layer.in_features % CODE_BLOCK:
        return None
    # The weight points back at its layer, which would keep both until the next garbage collection.
    layer.weight.module = None
    pairs = layer.weight.data.view(torch.uint8).flatten()
    entries = torch.stack((pairs >> 4, pairs & 15), dim=1).view(shape)
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    scales = scales.repeat_interleave(state.blocksize // CODE_BLOCK)[: entries.numel() // CODE_BLOCK]
    return Matrix(Format.CODE4, entries, None, scales.view(len(entries), -1), state.code)


def _eight_bit(layer: Any) -> Matrix | None:
    peaks = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
    if peaks is None or layer.weight.dtype != torch.int8 or layer.in_features % 2:
        return None
    return Matrix(Format.INT8, layer.weight.data, None, peaks[:, None] / 127)
