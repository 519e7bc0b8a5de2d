"""Linear layers that a compiled graph calls without looking inside.

Packed weights cannot be traced, and quantized ones only in some versions of bitsandbytes. Both run kernels
of their own, so the compiler would have nothing to add.
"""

import itertools
import weakref

import torch
from torch import Tensor, nn

from endpoint.model.adapters.routing import Wrapper
from endpoint.runners.cpu.linear import PackedLinear

_layers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@torch.library.custom_op("grammar_endpoint::opaque_linear", mutates_args=())
def _opaque_linear(x: Tensor, number: Tensor, width: int) -> Tensor:
    return _layers[int(number)](x).to(x.dtype).contiguous()


@_opaque_linear.register_fake
def _output_shape(x: Tensor, number: Tensor, width: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


class _OpaqueLinear(Wrapper):
    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__(base_layer)
        self._width: int = self.out_features
        number = next(_numbers)
        _layers[number] = base_layer
        # An int would be a constant of the graph, and each block would need its own. It stays on the host.
        self._number = torch.tensor([number], device="cpu")

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.grammar_endpoint.opaque_linear(x, self._number, self._width)
        return self.base_layer(x)


def hide_custom_kernels(block: nn.Module) -> None:
    for parent in list(block.modules()):
        for name, child in list(parent.named_children()):
            quantized = isinstance(child, nn.Linear) and type(child).__module__.startswith("bitsandbytes.")
            if quantized or isinstance(child, PackedLinear):
                setattr(parent, name, _OpaqueLinear(child).eval())
