"""One token of a recurrent layer on a CPU: the short convolution, and the gated delta rule of Qwen3.5.

transformers' delta rule makes five temporary tensors as large as the batch's states, and torch is slow to
convolve thousands of channels over a few tokens. Together they cost more than the weights do, so that a
batch would be hardly faster than its rows one after another.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from endpoint.kernels.cpu.library import kernels
from endpoint.layers.linear import Linear

_NORM_EPSILON = 1e-6
# The names of the functions that are stood in for, in the pass that this thread is running.
_replaced: ContextVar[tuple[str, ...]] = ContextVar("replaced", default=())


class CpuDecoding:
    """transformers' layers look these functions up in the model's module, so they are wrapped there.

    Outside `applied`, any other model in the process still gets the originals.
    """

    def __init__(self, model: nn.Module) -> None:
        # They hand any other case on to the function that they replace.
        stand_ins: dict[str, Callable[..., Any]] = {}
        if all(weight.is_cpu for weight in model.parameters()):
            stand_ins["causal_conv1d_forward"] = _convolve
        if any(isinstance(layer, Linear) and layer.matrix for layer in model.modules()):
            stand_ins["torch_recurrent_gated_delta_rule"] = _delta_rule
        self._names = tuple(stand_ins)
        for module in {sys.modules.get(type(layer).__module__) for layer in model.modules()}:
            for name, stand_in in stand_ins.items():
                original = getattr(module, name, None)
                if original and getattr(original, "func", None) is not _either:
                    setattr(module, name, partial(_either, name, stand_in, original))

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _replaced.set(self._names)
        try:
            yield
        finally:
            _replaced.reset(token)


def _either(
    name: str, stand_in: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    return stand_in(original, *args, **options) if name in _replaced.get() else original(*args, **options)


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
