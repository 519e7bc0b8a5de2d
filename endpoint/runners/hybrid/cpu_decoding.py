"""One token of a recurrent layer on a CPU: the short convolution, and the gated delta rule of Qwen3.5.

transformers' delta rule makes five temporary tensors as large as the batch's states, and torch is slow to
convolve thousands of channels over a few tokens. Together they cost more than the weights do, so that a
batch would be hardly faster than its rows one after another.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from endpoint.kernels.cpu.library import kernels
from endpoint.layers.linear import Linear

_NORM_EPSILON = 1e-6


class CpuDecoding:
    """Stands in for this model's layers alone, since other code in the process may share their class."""

    def __init__(self, model: nn.Module) -> None:
        self._forwards: dict[nn.Module, MethodType] = {}
        # By the name of the function that each replaces. They hand any other case on to that function.
        stand_ins: dict[str, Callable[..., Any]] = {"causal_conv1d_forward": _convolve}
        if any(isinstance(layer, Linear) and layer.matrix for layer in model.modules()):
            stand_ins["torch_recurrent_gated_delta_rule"] = _delta_rule
        for layer in model.modules():
            forward = inspect.unwrap(type(layer).forward)
            if not isinstance(forward, FunctionType):
                continue
            called = forward.__globals__.keys() & set(forward.__code__.co_names)
            replaced = {name: stand_ins[name] for name in called & stand_ins.keys()}
            if replaced and _runs_plainly_on_cpu(layer):
                self._forwards[layer] = MethodType(_with_stand_ins(forward, replaced), layer)

    @contextmanager
    def applied(self) -> Iterator[None]:
        for layer, forward in self._forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in self._forwards:
                del vars(layer)["forward"]


def _runs_plainly_on_cpu(layer: nn.Module) -> bool:
    """accelerate moves offloaded weights in a `forward` of its own."""
    hooked = any("forward" in vars(module) for module in layer.modules())
    return not hooked and all(weight.is_cpu for weight in layer.parameters())


def _with_stand_ins(forward: FunctionType, stand_ins: dict[str, Callable[..., Any]]) -> FunctionType:
    names = dict(forward.__globals__)
    for name, stand_in in stand_ins.items():
        names[name] = partial(stand_in, names[name])
    twin = FunctionType(forward.__code__, names, argdefs=forward.__defaults__, closure=forward.__closure__)
    twin.__kwdefaults__ = forward.__kwdefaults__
    return twin


def _convolve(
    original: Callable[..., Tensor], layer: Any, inputs: Tensor, cache: Any, index: int, **options: Any
) -> Tensor:
    """`inputs` is [row, channel, token], and the state holds the inputs of the last few tokens."""
    state_index = options.get("state_idx", 0)
    state = cache.get_conv_state(index, state_idx=state_index) if cache is not None else None
    if inputs.shape[-1] != 1 or state is None or state.shape[-1] != layer.weight.shape[-1]:
        return original(layer, inputs, cache, index, **options)
    cache.increase_count(index, state_index)
    state.copy_(torch.cat([state[..., 1:], inputs], dim=-1))
    outputs = (state.float() * layer.weight[:, 0]).sum(-1)
    if layer.bias is not None:
        outputs += layer.bias
    if activation := options.get("activation"):
        outputs = ACT2FN[activation](outputs)
    return outputs[..., None].to(inputs.dtype)


def _delta_rule(
    original: Callable[..., tuple[Tensor, Tensor]], query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """The three are [row, token, head, dimension], and the state is [row, head, key, value]."""
    state = options.get("initial_state")
    rows, tokens, heads, value_size = value.shape
    key_size = key.shape[-1]
    library = kernels()
    is_usual = (
        tokens == 1
        and state is not None
        and state.dtype == torch.float32
        and state.shape == (rows, heads, key_size, value_size)
        and state.is_contiguous()
        and options["g"].shape == options["beta"].shape == (rows, 1, heads)
        and query.shape == key.shape
        and heads % key.shape[2] == 0
        and value_size % library.lanes() == 0
        and options.get("use_qk_l2norm_in_kernel")
    )
    if state is None or not is_usual:
        return original(query, key, value, **options)
    queries = _unit_vectors(query, heads) / key_size**0.5
    parts = (queries, _unit_vectors(key, heads), value, options["g"].float().exp(), options["beta"])
    inputs = [part.float().contiguous() for part in parts]
    outputs = state.new_empty(value.shape)
    addresses = [tensor.data_ptr() for tensor in (state, *inputs, outputs)]
    library.run_delta_rule(*addresses, rows * heads, key_size, value_size, torch.get_num_threads())
    return outputs.to(query.dtype), state


def _unit_vectors(vectors: Tensor, heads: int) -> Tensor:
    """With a copy for each value head that shares a vector."""
    vectors = vectors.float()
    vectors = vectors * (vectors.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
    return vectors.repeat_interleave(heads // vectors.shape[2], dim=2)
