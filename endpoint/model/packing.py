"""Packs each weight for the C kernels as it is read, so that loading never holds a second copy."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import modeling_utils

from endpoint.kernels.cpu.library import trim_heap
from endpoint.kernels.cpu.matrix import Matrix
from endpoint.kernels.cpu.weight import PackedWeight

# transformers leaves the other weights of a quantized checkpoint in 16 bits.
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"
# What is changed meanwhile belongs to the whole process.
_one_at_a_time = threading.Lock()


@contextmanager
def packed_as_read() -> Iterator[None]:
    """For `from_pretrained` of a float32 model on the CPU."""
    thread = threading.current_thread()

    def pack(module: nn.Module, name: str, weight: Any) -> nn.Parameter | None:
        # transformers marks what came from the checkpoint.
        if threading.current_thread() is not thread or not getattr(weight, "_is_hf_initialized", False):
            return None
        is_matrix = name == "weight" and (type(module) is nn.Linear or isinstance(module, nn.Embedding))
        is_plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype in _FLOATS
        trim_heap()
        if not (is_matrix and is_plain and weight.ndim == 2 and weight.numel()):
            return None
        packed = PackedWeight.of(Matrix.lossless(weight))
        vars(packed).update(vars(weight))
        return packed

    with _one_at_a_time, _one_tensor_at_a_time(), register_module_parameter_registration_hook(pack):
        yield


@contextmanager
def _one_tensor_at_a_time() -> Iterator[None]:
    """transformers' threads would read far ahead, and every page of a mapped file would stay resident."""
    names, before = vars(modeling_utils), os.environ.get(_NO_THREADS)
    safe_open = names["safe_open"]

    def unmapped(*args: Any, **options: Any) -> Any:
        return safe_open(*args, **options | ({"backend": "pread"} if "backend" in options else {}))

    names["safe_open"], os.environ[_NO_THREADS] = unmapped, "1"
    try:
        yield
    finally:
        names["safe_open"] = safe_open
        del os.environ[_NO_THREADS]
        if before is not None:
            os.environ[_NO_THREADS] = before


def unpack_weights(model: nn.Module) -> None:
    """For peft, which changes weights in ways that only a plain tensor allows. Tied weights stay tied."""
    plain: dict[int, nn.Parameter] = {}
    for module in model.modules():
        if isinstance(weight := module._parameters.get("weight"), PackedWeight):
            module.weight = plain.setdefault(id(weight), nn.Parameter(weight.plain(), requires_grad=False))
