"""16-bit weights through torch's own FBGEMM, for a machine where the native kernels cannot be built.

It reads half the bytes of torch's float32 product. The operators are not stable API and need x86, so they
are probed before use.
"""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

# float16 holds every bfloat16 value in its range, but rounds those below 2**-17 by up to this much.
_UNDERFLOW = 2.0**-25


class HalfMatrix:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        with warnings.catch_warnings(action="ignore"):
            self._packed: Any = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        self._operator = torch.ops.quantized.linear_dynamic_fp16.default

    def multiply(self, x: Tensor) -> Tensor:
        return self._operator(x, self._packed)

    def unpacked(self) -> Tensor:
        return torch.ops.quantized.linear_unpack_fp16(self._packed)[0]


def holds(weight: Tensor) -> bool:
    # The error must also be below float32's own rounding of a sum that holds the largest weight.
    allowed = min(_UNDERFLOW, float(weight.abs().max()) * 2.0**-21)
    return all(float((rows.half().float() - rows).abs().max()) <= allowed for rows in weight.split(1024))


@cache
def supported() -> bool:
    weight = torch.linspace(-1, 1, 64 * 32).reshape(32, 64).half().float()
    x = torch.linspace(-1, 2, 3 * 64).reshape(3, 64)
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.allclose(HalfMatrix(weight, None).multiply(x), x @ weight.T, atol=1e-4)
    except (RuntimeError, AttributeError):
        return False
