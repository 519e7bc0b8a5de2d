"""Packs each weight for the C kernels as it is read, so that loading never holds a second copy."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import modeling_utils

from endpoint.kernels.cpu.library import trim_heap
from endpoint.kernels.cpu.matrix import Matrix
from endpoint.kernels.cpu.weight import PackedWeight

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_HALVES: dict[tuple[str, ...], torch.dtype] = {("BF16",): torch.bfloat16, ("F16",): torch.float16}
_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"
# What is changed meanwhile belongs to the whole process.
_one_at_a_time = threading.Lock()


@contextmanager
def packed_as_read() -> Iterator[None]:
    """For `from_pretrained` of a float32 model on the CPU."""
    thread = threading.current_thread()
    # The modules that wait for a matrix, and the types in which the checkpoint has tensors of each shape.
    waiting: list[Any] = []
    stored: defaultdict[tuple[int, ...], set[str]] = defaultdict(set)

    def opened(file: Any) -> None:
        """The embedding may be half of a model, so it and the output layer are never widened to float32."""
        if threading.current_thread() is not thread:
            return
        for tensor in map(file.get_slice, file.keys()):
            stored[tuple(tensor.get_shape())].add(tensor.get_dtype())
        shapes = {module.weight.shape for module in waiting if isinstance(module, nn.Embedding)}
        for weight in (module.weight for module in waiting):
            if weight.is_meta and weight.shape in shapes:
                weight.data = weight.data.to(_HALVES.get(tuple(stored[weight.shape]), torch.float32))

    def pack(module: nn.Module, name: str, weight: Any) -> Any:
        if threading.current_thread() is not thread:
            return None
        is_matrix = name == "weight" and (type(module) is nn.Linear or isinstance(module, nn.Embedding))
        is_matrix = (
            is_matrix and type(weight) is nn.Parameter and weight.ndim == 2 and weight.dtype in _FLOATS
        )
        # transformers marks what came from the checkpoint.
        if not getattr(weight, "_is_hf_initialized", False):
            if is_matrix:
                waiting.append(module)
            return None
        trim_heap()
        if not (is_matrix and weight.is_cpu and weight.numel()):
            return None
        packed = PackedWeight.of(Matrix.lossless(weight))
        vars(packed).update(vars(weight))
        return packed

    with _one_at_a_time, _one_tensor_at_a_time(opened), register_module_parameter_registration_hook(pack):
        yield


@contextmanager
def _one_tensor_at_a_time(opened: Callable[[Any], None]) -> Iterator[None]:
    """transformers' threads would read far ahead, and every page of a mapped file would stay resident."""
    names, before = vars(modeling_utils), os.environ.get(_NO_THREADS)
    safe_open = names["safe_open"]

    def unmapped(*args: Any, **options: Any) -> Any:
        opened(file := safe_open(*args, **options | ({"backend": "pread"} if "backend" in options else {})))
        return file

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
