"""Compiles a model's repeated decoder block, once for all its layers. What lies around them stays eager."""

import copy
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from endpoint.model.adapters.routing import Wrapper
from endpoint.runners.stock.opaque import hide_custom_kernels
from endpoint.runners.stock.pool import Pool, PooledCache


class CompiledCache(PooledCache):
    """A forward pass that is given this cache runs the compiled blocks. Any other is eager."""

    # transformers 5 then always builds a mask, and does not wait on the device to see if it needs one.
    is_compileable = True


class _BlockCache(CompiledCache):
    """One block's part of the pool. It never reads a layer's index, which would tie a graph to that layer."""

    def __init__(self, whole: CompiledCache, index: int) -> None:
        super().__init__(whole.pool, whole.reads, whole.writes)
        self._keys, self._values = whole.pool.layers[index]

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._exchange(self._keys, key_states), self._exchange(self._values, value_states)


class BlockCompiler:
    def __init__(self) -> None:
        self.graphs = 0
        # While set, the sizes that match the batch's rows or history are compiled as variables.
        self.warming_up = True
        # Each block as it was when first compiled. An adapter that is loaded later wraps layers of the block
        # itself, which would have to be compiled again.
        self._frozen_blocks: dict[nn.Module, nn.Module] = {}
        # torch counts recompiles for each code object, and other models in this process are not ours.
        own_call = FunctionType(_call.__code__.replace(), _call.__globals__)
        self._compiled = torch.compile(own_call, backend=self._compile)

    def install(self, model: nn.Module, pool: Pool) -> None:
        for blocks in list(_block_lists(model, len(pool.layers))):
            for index, block in enumerate(blocks):
                hide_custom_kernels(block)
                blocks[index] = _CompilableBlock(block, index, self).eval()
        for module in model.modules():
            if hasattr(type(module), "_update_causal_mask"):
                vars(module)["_update_causal_mask"] = _never_skipping(module._update_causal_mask)
        for layer in pool.layers.values():
            for store in layer:
                # The pool's size follows the free memory. As a constant, it would defeat the on-disk cache.
                torch._dynamo.maybe_mark_dynamic(store, 0)

    def run(self, block: nn.Module, cache: _BlockCache, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.warming_up:
            _mark_dynamic([args, kwargs, cache.reads, cache.writes], *cache.reads.shape)
        args = tuple(cache if isinstance(each, CompiledCache) else each for each in args)
        kwargs = {name: cache if isinstance(each, CompiledCache) else each for name, each in kwargs.items()}
        if block not in self._frozen_blocks:
            self._frozen_blocks[block] = _frozen(block)
        return self._compiled(self._frozen_blocks[block], args, kwargs)

    def _compile(self, graph: torch.fx.GraphModule, examples: list[Tensor]) -> Any:
        from torch._inductor.compile_fx import compile_fx

        self.graphs += 1
        # Passed here, because changing torch's global settings would reach the host's other code.
        return compile_fx(graph, examples, config_patches={"triton.cudagraphs": False, "size_asserts": False})


class _CompilableBlock(Wrapper):
    def __init__(self, base_layer: nn.Module, index: int, compiler: BlockCompiler) -> None:
        super().__init__(base_layer)
        self._index = index
        self._compiler = compiler

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        cache = _compiled_cache(args, kwargs)
        if cache is None:
            return self.base_layer(*args, **kwargs)
        return self._compiler.run(self.base_layer, _BlockCache(cache, self._index), args, kwargs)


def _frozen(module: nn.Module) -> nn.Module:
    """A copy of the tree of modules that shares every tensor with it."""
    if not module._modules:
        return module
    twin = copy.copy(module)
    twin._modules = {
        name: None if child is None else _frozen(child) for name, child in module._modules.items()
    }
    return twin


def _call(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return block(*args, **kwargs)


def _compiled_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> CompiledCache | None:
    """Found by type, as models differ in its name and place."""
    return next((each for each in (*args, *kwargs.values()) if isinstance(each, CompiledCache)), None)


def _block_lists(module: nn.Module, layers: int) -> Iterator[nn.ModuleList]:
    """The outermost lists with a module for each layer of the pool."""
    if isinstance(module, nn.ModuleList) and len(module) == layers:
        yield module
    else:
        for child in module.children():
            yield from _block_lists(child, layers)


def _mark_dynamic(arguments: list[Any], rows: int, length: int) -> None:
    for tensor in tree_leaves(arguments):
        if isinstance(tensor, Tensor) and tensor.ndim:
            if len(tensor) % rows == 0:  # ALiBi merges the rows with the heads.
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            if tensor.shape[-1] == length:
                torch._dynamo.maybe_mark_dynamic(tensor, tensor.ndim - 1)


def _never_skipping(build_mask: Any) -> Callable[..., Any]:
    """What `is_compileable` does, for transformers 4, which builds the mask if attentions are asked for."""
    signature = inspect.signature(build_mask)

    def build(*args: Any, **kwargs: Any) -> Any:
        if _compiled_cache(args, kwargs) is None or "output_attentions" not in signature.parameters:
            return build_mask(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        call.arguments["output_attentions"] = True
        return build_mask(*call.args, **call.kwargs)

    return build
