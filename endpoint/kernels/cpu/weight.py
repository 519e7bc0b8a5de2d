"""A packed matrix that passes for the float32 weight that it holds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from endpoint.kernels.cpu.matrix import Matrix


class PackedWeight(Tensor):
    """Products and an embedding's lookups read the matrix, so a tied embedding is held once.

    Any other use but a comparison, which may be a change, turns it into plain float32 numbers for good.
    """

    # Its one item is shared with the aliases that `detach` makes.
    _held: list[Matrix | Tensor]

    def __new__(cls, held: list[Matrix | Tensor], shape: tuple[int, ...]) -> "PackedWeight":
        with torch.inference_mode(False):
            weight: Any = Tensor._make_wrapper_subclass(
                cls, shape, dtype=torch.float32, device=torch.device("cpu")
            )
        weight._held = held
        return weight

    @classmethod
    def of(cls, matrix: Matrix) -> torch.nn.Parameter:
        """The matrix has no bias."""
        with torch.inference_mode(False):
            return torch.nn.Parameter(cls([matrix], (matrix.outputs, matrix.inputs)), requires_grad=False)

    @property
    def matrix(self) -> Matrix | None:
        return self._held[0] if isinstance(self._held[0], Matrix) else None

    def plain(self) -> Tensor:
        held = self._held[0]
        if isinstance(held, Matrix):
            with torch.inference_mode(False):
                held = self._held[0] = held.unpacked()
        return held

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if func in (functional.linear, functional.embedding) and len(args) > 1:
            x, weight, *rest = args
            if matrix := isinstance(weight, cls) and weight.matrix:
                if func is functional.linear and x.dtype == torch.float32:
                    bias = rest[0] if rest else options.get("bias")
                    return matrix.multiply(x) if bias is None else matrix.multiply(x).add_(bias)
                if func is functional.embedding and options.get("max_norm") is None:
                    return matrix.rows(x)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **options)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:
            return cls(args[0]._held, args[0].shape)
        if func is torch.ops.aten.equal.default:
            return func(
                *tree_map_only(cls, lambda own: own.matrix.unpacked() if own.matrix else own.plain(), args)
            )
        args, options = tree_map_only(cls, cls.plain, (args, kwargs or {}))
        return func(*args, **options)
