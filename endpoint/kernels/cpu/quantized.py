"""bitsandbytes' 4-bit and 8-bit weights, handed to the native kernels as they are.

The kernels keep the activations in float32. bitsandbytes rounds them to 8 bits for 8-bit weights, and to
bfloat16 for 4-bit weights on processors with AVX-512 BF16, so there the two give different numbers.
"""

from typing import Any

import torch

from endpoint.kernels.cpu.matrix import CODE_BLOCK, Format, Matrix

# Relative errors: float32's own rounding, and what rounded activations stay well below.
_SAME, _CLOSE = 1e-5, 0.1


def native_matrix(layer: Any, *, may_differ: bool) -> Matrix | None:
    """None unless it is seen to give the layer's own output, or with `may_differ` nearly that."""
    read = {"Linear4bit": _four_bit, "Linear8bitLt": _eight_bit}.get(type(layer).__name__)
    if read is None or (read is _eight_bit and not may_differ) or (matrix := read(layer)) is None:
        return None
    x = torch.randn(2, layer.in_features, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        own = layer(x).float()
    return (
        matrix
        if (matrix.multiply(x) - own).norm() <= (_CLOSE if may_differ else _SAME) * own.norm()
        else None
    )


def _four_bit(layer: Any) -> Matrix | None:
    from bitsandbytes.functional import dequantize_blockwise

    state, shape = layer.weight.quant_state, (layer.out_features, layer.in_features)
    rearranged = getattr(layer, "support_avx512bf16_for_cpu", False)
    if rearranged or state is None or state.blocksize % CODE_BLOCK or layer.in_features % CODE_BLOCK:
        return None
    pairs = layer.weight.data.view(torch.uint8).flatten()
    entries = torch.stack((pairs >> 4, pairs & 15), dim=1).view(shape)
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    scales = scales.repeat_interleave(state.blocksize // CODE_BLOCK)[: entries.numel() // CODE_BLOCK]
    return Matrix(Format.CODE4, entries, layer.bias, scales.view(len(entries), -1), state.code)


def _eight_bit(layer: Any) -> Matrix | None:
    peaks = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
    if peaks is None or layer.weight.dtype != torch.int8 or layer.in_features % 2:
        return None
    return Matrix(Format.INT8, layer.weight.data, layer.bias, peaks[:, None] / 127)
