"""One token of the gated delta rule, the linear attention of Qwen3.5 and Qwen3-Next, in place on a CPU.

transformers' own version makes five temporary tensors as large as the batch's states. On a CPU they cost
more than the weights do, so that a batch would be no faster than its rows one after another.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

_NAME = "torch_recurrent_gated_delta_rule"
_NORM_EPSILON = 1e-6


class InPlaceDeltaRule:
    """Stands in for this model's layers alone, since other code in the process may share their class."""

    def __init__(self, model: nn.Module) -> None:
        self._forwards: dict[nn.Module, MethodType] = {}
        for layer in model.modules():
            forward = inspect.unwrap(type(layer).forward)
            calls_rule = isinstance(forward, FunctionType) and _NAME in forward.__code__.co_names
            if calls_rule and _runs_plainly_on_cpu(layer):
                self._forwards[layer] = MethodType(_with_our_rule(forward), layer)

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


def _with_our_rule(forward: FunctionType) -> FunctionType:
    names = forward.__globals__ | {_NAME: partial(_step, forward.__globals__[_NAME])}
    twin = FunctionType(forward.__code__, names, argdefs=forward.__defaults__, closure=forward.__closure__)
    twin.__kwdefaults__ = forward.__kwdefaults__
    return twin


def _step(
    original: Callable[..., tuple[Tensor, Tensor]], query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """The three are [row, token, head, dimension], and the state is [row, head, key, value]."""
    state = options.get("initial_state")
    is_usual = query.shape[1] == 1 and options["g"].ndim == 3 and options.get("use_qk_l2norm_in_kernel")
    if not is_usual or state is None or state.dtype != torch.float32:
        return original(query, key, value, **options)
    heads = value.shape[2]
    queries = _unit_rows(query, heads) / query.shape[-1] ** 0.5
    keys = _unit_rows(key, heads)
    values = value[:, 0, :, None].float()
    decay = options["g"][:, 0, :, None, None].float().exp()
    strength = options["beta"][:, 0, :, None, None].float()
    # One reading of the old state gives what it holds for the key and for the query.
    recalled, answered = (torch.cat([keys, queries], dim=2) @ state * decay).split(1, dim=2)
    correction = (values - recalled) * strength
    state.mul_(decay).addcmul_(keys.transpose(2, 3), correction)
    output = answered + (queries * keys).sum(-1, keepdim=True) * correction
    return output.transpose(1, 2).to(query.dtype), state


def _unit_rows(vectors: Tensor, heads: int) -> Tensor:
    """As [row, head, 1, dimension], with a copy for each value head that shares a vector."""
    rows = vectors[:, 0, :, None].float()
    rows = rows * (rows.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
    return rows.repeat_interleave(heads // rows.shape[1], dim=1)
