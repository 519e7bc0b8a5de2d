"""torch.compile around each decoder block. It fuses what lies between our layers, which it only calls."""

import logging
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from endpoint.errors import UnavailableError, first_line
from endpoint.layers.copies import Copies
from endpoint.layers.router import Wrapper
from endpoint.model.loaded import LoadedModel

log = logging.getLogger(__name__)


class BlockCompiler:
    """The blocks are alike, so one graph serves them all, whatever the batch and its LoRAs."""

    def __init__(self, loaded: LoadedModel, layers: int) -> None:
        self._adapters = loaded.adapters
        self.graphs = 0
        # Until it is set, the sizes that match the batch's tokens are compiled as variables.
        self.is_warm = False
        # Why the blocks went back to eager mode, if they did.
        self.failure: str | None = None
        # torch counts recompiles for each code object, and other models in this process are not ours.
        own_call = FunctionType(_call.__code__.replace(), _call.__globals__)
        self._compiled = torch.compile(own_call, backend=self._compile)
        remove_compiled_blocks(loaded.model)
        self._blocks: list[nn.Module] = []
        for blocks in list(_block_lists(loaded.model, layers)):
            for index, block in enumerate(blocks):
                self._blocks.append(block)
                blocks[index] = _CompiledBlock(block, self)
        if not self._blocks:
            raise UnavailableError("it has no list of decoder blocks to compile")
        self.adapters_changed()

    def adapters_changed(self) -> None:
        # Python chooses among an adapter's own copies of a module, which no one graph can follow.
        self._plain = {
            each for each in self._blocks if not any(isinstance(m, Copies) for m in each.modules())
        }

    def serves(self, adapter: str) -> bool:
        """A graph holds for one of the adapters that peft runs."""
        return not self.failure and (self._adapters.routed or adapter == self._adapters.default)

    def run(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        router = self._adapters.router
        if not (router.attend and block in self._plain and self.serves(router.adapters[0])):
            return block(*args, **kwargs)
        assert router.batch is not None
        if len(router.batch.ids) > 1 and not self.is_warm:
            _mark_dynamic([args, kwargs], len(router.batch.ids))
        try:
            return self._compiled(block, args, kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            self.failure = first_line(error)
            log.warning("compiling failed, so the blocks run eagerly from now on: %s", self.failure)
            return block(*args, **kwargs)

    def _compile(self, graph: torch.fx.GraphModule, examples: list[Tensor]) -> Any:
        from torch._inductor.compile_fx import compile_fx

        self.graphs += 1
        # Passed here, because changing torch's global settings would reach the host's other code.
        return compile_fx(graph, examples, config_patches={"triton.cudagraphs": False, "size_asserts": False})


class _CompiledBlock(Wrapper):
    def __init__(self, base_layer: nn.Module, compiler: BlockCompiler) -> None:
        super().__init__(base_layer)
        self._compiler = compiler

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiler.run(self.base_layer, args, kwargs)


def remove_compiled_blocks(model: nn.Module) -> None:
    for blocks in [module for module in model.modules() if isinstance(module, nn.ModuleList)]:
        for index, block in enumerate(blocks):
            if isinstance(block, _CompiledBlock):
                blocks[index] = block.base_layer


def _call(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return block(*args, **kwargs)


def _block_lists(module: nn.Module, layers: int) -> Iterator[nn.ModuleList]:
    """The outermost lists with a module for each attention layer."""
    if isinstance(module, nn.ModuleList) and len(module) == layers:
        yield module
    else:
        for child in module.children():
            yield from _block_lists(child, layers)


def _mark_dynamic(arguments: list[Any], tokens: int) -> None:
    for tensor in tree_leaves(arguments):
        if isinstance(tensor, Tensor):
            for axis, size in enumerate(tensor.shape):
                if size == tokens:
                    torch._dynamo.maybe_mark_dynamic(tensor, axis)
