"""Linear layers that keep 16-bit weights and do float32 arithmetic.

Decoding on a CPU is bound by reading weights, so halving their size nearly halves a step. FBGEMM's
operators are not stable API and need x86, so they are probed before use.
"""

import itertools
import warnings
import weakref
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

# float16 holds every bfloat16 value in its range, but rounds those below 2**-17 by up to this much.
_UNDERFLOW = 2.0**-25

# torch.compile cannot trace packed weights, so a compiled graph finds its layer by number.
_layers: weakref.WeakValueDictionary[int, "PackedLinear"] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_library = torch.library.Library("grammar_endpoint", "FRAGMENT")
if not hasattr(torch.ops.grammar_endpoint, "packed_linear"):
    _library.define("packed_linear(Tensor x, int layer, int width) -> Tensor")
    _library.impl("packed_linear", lambda x, layer, width: _layers[layer].multiply(x), "CPU")
    _library.impl("packed_linear", lambda x, layer, width: x.new_empty((*x.shape[:-1], width)), "Meta")


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = linear.in_features, linear.out_features, linear.bias
        bias = None if linear.bias is None else linear.bias.detach()
        self._packed: Any = torch.ops.quantized.linear_prepack_fp16(linear.weight.detach(), bias)
        self._operator = torch.ops.quantized.linear_dynamic_fp16.default
        self._number = next(_numbers)
        _layers[self._number] = self

    @cached_property
    def weight(self) -> Tensor:
        """For the few models that read a layer's weight instead of calling the layer."""
        return torch.ops.quantized.linear_unpack_fp16(self._packed)[0]

    def multiply(self, x: Tensor) -> Tensor:
        return self._operator(x, self._packed)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.grammar_endpoint.packed_linear(x, self._number, self.out_features)
        return self.multiply(x)


def pack_linear_layers(model: nn.Module) -> int:
    """Packs each layer whose weights 16 bits hold without loss, and returns how many there were."""
    packed = 0
    for parent in list(model.modules()):
        # An adapter's own matrices are too small to gain, and are read directly.
        if isinstance(parent, nn.ModuleDict):
            continue
        for name in [name for name, child in parent.named_children() if _fits(child)]:
            if not _supported():
                return 0
            with warnings.catch_warnings(action="ignore"):
                setattr(parent, name, PackedLinear(getattr(parent, name)))
            packed += 1
    return packed


def _fits(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or hasattr(layer, "_hf_hook"):
        return False
    weight = layer.weight.detach()
    if weight.device.type != "cpu" or weight.dtype != torch.float32 or weight.numel() == 0:
        return False
    # The error must also be below float32's own rounding of a sum that holds the largest weight.
    allowed = min(_UNDERFLOW, float(weight.abs().max()) * 2.0**-21)
    return all(float((rows.half().float() - rows).abs().max()) <= allowed for rows in weight.split(1024))


@cache
def _supported() -> bool:
    linear = nn.Linear(64, 32, bias=False, device="meta")
    linear.weight = nn.Parameter(torch.linspace(-1, 1, 64 * 32).reshape(32, 64).half().float())
    x = torch.linspace(-1, 2, 3 * 64).reshape(3, 64)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return torch.allclose(PackedLinear(linear)(x), linear(x), atol=1e-4)
    except (RuntimeError, AttributeError):
        return False
