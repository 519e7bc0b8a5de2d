"""Linear layers that keep their weights small and do float32 arithmetic.

Decoding on a CPU is bound by reading weights, so halving their size nearly halves a step.
"""

import ctypes
import sys
from functools import cached_property
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from endpoint.errors import SetupError, UnavailableError
from endpoint.kernels.cpu import quantized
from endpoint.kernels.cpu.library import kernels
from endpoint.kernels.cpu.matrix import Matrix, sound
from endpoint.model.loaded import LoadedModel
from endpoint.runners.cpu import fbgemm
from endpoint.settings import Settings


class PackedLinear(nn.Module):
    def __init__(self, linear: Any, matrix: Matrix | fbgemm.HalfMatrix) -> None:
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.bias = linear.bias
        self.matrix: Matrix | fbgemm.HalfMatrix = matrix

    @cached_property
    def weight(self) -> Tensor:
        """For the few models that read a layer's weight instead of calling the layer."""
        return nn.Parameter(self.matrix.unpacked(), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix.multiply(x)


def packing_obstacle(loaded: LoadedModel, settings: Settings) -> str | None:
    """Why this model's layers are not packed, or None. The native kernels read only packed layers."""
    if not settings.packed_weights or settings.triton == "on":
        return "a setting turns it off"
    if loaded.device.type != "cpu" or loaded.dtype != torch.float32:
        return "it is for float32 on a CPU"
    return None


def pack_model(loaded: LoadedModel, settings: Settings) -> int:
    """Returns how many layers were packed. Raises `SetupError` if `native` is on and cannot be."""
    if settings.native == "on" and settings.triton == "on":
        raise SetupError("native and triton are both on, and only one can run the model; set one to auto")
    if packing_obstacle(loaded, settings):
        if settings.native == "on":
            raise SetupError(
                "native is on, which needs a CPU, float32 and packed_weights; set native to auto"
            )
        return 0
    if settings.native == "on":
        try:
            kernels()
        except UnavailableError as error:
            raise SetupError(f"native is on, but {error}") from None
    return pack_linear_layers(loaded.model, settings.native)


def pack_linear_layers(model: nn.Module, native: str) -> int:
    """For a float32 model. Returns how many layers were packed; `native` is the setting of that name."""
    if native != "off" and not sound():
        native = "off"
    packed = 0
    # By name, so that each layer's own weights are freed before the next is packed.
    for name in [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]:
        path, _, own_name = name.rpartition(".")
        parent = model.get_submodule(path)
        # peft reads the weights of its own matrices and of the layers that it wraps.
        if isinstance(parent, nn.ModuleDict | BaseTunerLayer):
            continue
        layer = getattr(parent, own_name)
        if matrix := _matrix(layer, native):
            setattr(parent, own_name, PackedLinear(layer, matrix))
            packed += 1
    # glibc would keep the freed float32 weights, which are twice the size of the packed ones.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return packed


def is_packed_natively(model: nn.Module) -> bool:
    """If so, the settings allow the native kernels, and they work on this machine."""
    return any(
        isinstance(layer, PackedLinear) and isinstance(layer.matrix, Matrix) for layer in model.modules()
    )


def _matrix(layer: Any, native: str) -> Matrix | fbgemm.HalfMatrix | None:
    if hasattr(layer, "_hf_hook") or not layer.weight.is_cpu or not layer.weight.numel():
        return None
    natively = native != "off"
    if type(layer) is not nn.Linear:
        return quantized.native_matrix(layer, may_differ=native == "on") if natively else None
    if layer.weight.dtype != torch.float32:
        return None
    weight = layer.weight.detach()
    bias = None if layer.bias is None else layer.bias.detach()
    if natively:
        return Matrix.lossless(weight, bias)
    return fbgemm.HalfMatrix(weight, bias) if fbgemm.holds(weight) and fbgemm.supported() else None
