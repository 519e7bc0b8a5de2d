"""The linear layer: weights in any storage, a LoRA for each token, and a kernel to multiply them."""

import re
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from endpoint.kernels.cpu import quantized
from endpoint.kernels.cpu.library import trim_heap
from endpoint.kernels.cpu.matrix import Lora, Matrix
from endpoint.kernels.cpu.weight import PackedWeight
from endpoint.layers.router import RoutedLayer, Router, by_number, numbered, routed_layers

# One layer's LoRA in float32: `down` is [rank, inputs], and `up` is [rank, outputs] times the scale.
Factors = tuple[Tensor, Tensor]
# Where the classes of quantized linear layers are defined.
_QUANTIZERS = ("bitsandbytes.", "gptqmodel.", "awq.", "transformers.integrations.")


class Linear(RoutedLayer):
    """Its `parts` are `Factors`, or the C kernels' `Lora` once it is packed."""

    def __init__(self, base_layer: nn.Module, router: Router, is_head: bool = False) -> None:
        super().__init__(base_layer, router, is_head)
        sizes = linear_sizes(base_layer)
        assert sizes is not None
        self.in_features, self.out_features = sizes
        # What the C kernels and the Triton kernels read. With neither, torch calls the base layer.
        self.matrix: Matrix | None = None
        self.triton: Any = None
        self._number = numbered(self)

    def add(self, key: str, factors: Factors) -> None:
        down, up = (factor.to(device_of(self.base_layer)).contiguous() for factor in factors)
        self.parts[key] = Lora(down, up) if self.matrix else (down, up)

    def pack(self) -> None:
        """Hands the weights to the C kernels, if they can read them, and lets go of the original."""
        layer: Any = self.base_layer
        if self.matrix or hasattr(layer, "_hf_hook") or device_of(layer).type != "cpu":
            return
        # compressed-tensors gives a plain layer a forward, or hooks, that round or rotate its inputs.
        is_changed = "forward" in vars(layer) or layer._forward_pre_hooks or layer._forward_hooks
        if type(layer) is not nn.Linear or is_changed:
            matrix = quantized.native_matrix(layer)
        elif isinstance(layer.weight, PackedWeight):
            matrix = layer.weight.matrix or Matrix.lossless(layer.weight.plain())
        else:
            is_plain = type(layer.weight) is nn.Parameter and layer.weight.numel()
            matrix = Matrix.lossless(layer.weight) if is_plain else None
        if matrix:
            self.matrix = matrix.with_bias(layer.bias)
            # A few models read a layer's weight instead of calling the layer.
            self.base_layer = nn.Linear(self.in_features, self.out_features, bias=False, device="meta").eval()
            self.base_layer.weight, self.base_layer.bias = PackedWeight.of(matrix), layer.bias
            self.parts = {key: Lora(*factors) for key, factors in self.parts.items()}

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.grammar_endpoint.linear(x, self._number, self.out_features)
        loras = []
        if self.parts:
            spans = self.router.spans(x.shape[:-1], self.is_head)
            loras = [(self.parts[key], start, stop) for key, start, stop in spans if key in self.parts]
        if self.matrix:
            return self.matrix.multiply(x, loras)
        batch = self.router.batch
        if self.triton and batch and batch.tiles:
            out = self.triton(x, batch.lora_tables)
            loras = [lora for lora in loras if not self.triton.takes(lora[0])]
        else:
            out = self.base_layer(x)
        if loras:
            out = out.contiguous()
            inputs, outputs = x.reshape(-1, self.in_features), out.view(-1, self.out_features)
            for (down, up), start, stop in loras:
                # Like peft, in float32 whatever the base's precision.
                outputs[start:stop] += (inputs[start:stop].to(down) @ down.T @ up).to(out.device)
        return out


@torch.library.custom_op("grammar_endpoint::linear", mutates_args=())
def _linear(x: Tensor, number: Tensor, width: int) -> Tensor:
    return by_number(number).forward(x).to(x.dtype).contiguous()


@_linear.register_fake
def _output_shape(x: Tensor, number: Tensor, width: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


def linear_sizes(module: Any) -> tuple[int, int] | None:
    """The inputs and outputs of a module that does a product and no more. None for any other."""
    kind = type(module)
    if kind is Conv1D:
        return module.weight.shape[0], module.nf
    # Other subclasses, such as the routers of mixtures of experts, may return anything.
    is_known = kind is nn.Linear or kind.__name__ == "FalconLinear" or kind.__module__.startswith(_QUANTIZERS)
    if is_known and hasattr(module, "in_features") and not re.search("Embedding|Grouped", kind.__name__):
        return module.in_features, module.out_features
    return None


def device_of(module: Any) -> torch.device:
    tensor = next(iter((*module.parameters(), *module.buffers())), None)
    if tensor is None:
        # Packed weights show no tensors.
        return torch.device("cpu")
    # Offloaded weights are fetched by accelerate's hook, which knows where they run.
    return torch.device(module._hf_hook.execution_device if tensor.is_meta else tensor.device)


def install_linears(model: Any, router: Router) -> None:
    head = model.get_output_embeddings()
    # peft reads the weights of the layers that it wraps, and of its own, which it keeps in dictionaries.
    skipped = (BaseTunerLayer, nn.ModuleDict) if hasattr(model, "peft_config") else ()
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if linear_sizes(child) and not isinstance(parent, skipped):
                parent._modules[name] = Linear(child, router, is_head=child is head)


def pack_linears(model: nn.Module) -> None:
    parts = [part for layer in routed_layers(model).values() for part in layer.parts.values()]
    # A layer's own weights are freed before the next is packed.
    for root in (model, *(part for part in parts if isinstance(part, nn.Module))):
        for layer in routed_layers(root).values():
            layer.pack()
            trim_heap()
