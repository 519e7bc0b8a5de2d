"""The decode step under torch.compile. Prefill stays eager, so prompt lengths never reach the compiler."""

import logging
from array import array
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from endpoint.engine.prefixes import JUNK_SLOT, ZERO_SLOT, Sequence
from endpoint.engine.runner import Inputs, Runner, Work, build_inputs
from endpoint.model.loaded import LoadedModel

log = logging.getLogger(__name__)


class CompiledStep:
    """One graph with a dynamic batch and history. Build and call it on one thread: CUDA graphs need that."""

    def __init__(self, loaded: LoadedModel, runner: Runner, context_length: int) -> None:
        self._loaded, self._context_length = loaded, context_length
        self._cuda = loaded.device.type == "cuda"
        self.graphs = self.steps = 0
        # Why decoding went back to eager mode, if it did.
        self.failure: str | None = None
        # torch counts recompiles for each code object, and other models in this process are not ours.
        own_forward = FunctionType(_forward.__code__.replace(), _forward.__globals__)
        self._step = torch.compile(own_forward, backend=self._compile)
        self._runner = runner
        if self._cuda:
            for layer in runner.pool.layers.values():
                for store in layer:
                    torch._dynamo.mark_static_address(store)
        self.run(
            [(Sequence(None, [0] * 9, array("q", [ZERO_SLOT] * 8 + [JUNK_SLOT]), 8), 1)] * 3,
            [loaded.adapters.default] * 3,
        )
        self.steps = 0

    def run(self, work: list[Work], adapters: list[str]) -> Tensor | None:
        """Logits for rows of one token each on the default adapter, or None if eager mode must do it."""
        if self.failure or set(adapters) != {self._loaded.adapters.default}:
            return None
        inputs = self._padded(work)
        try:
            with self._loaded.adapters.applied([self._loaded.adapters.default] * len(inputs.ids)):
                logits = self._step(self._runner, *inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            log.warning("the compiled step failed, so decoding is eager from now on: %s", self.failure)
            return None
        self.steps += 1
        return logits[: len(work)]

    def _padded(self, work: list[Work]) -> Inputs:
        # torch compiles a size of 1 apart from all others, so a lone row gets a blank neighbour.
        rows, length = max(2, len(work)), max(2, *(sequence.cached + 1 for sequence, _ in work))
        if self._cuda:
            # Each shape records a CUDA graph of its own, so keep them few.
            rows, length = _bucket(rows), min(_bucket(max(length, 256)), self._context_length)
        inputs = build_inputs(work, self._loaded.device, rows, length)
        for tensor in inputs:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        torch._dynamo.maybe_mark_dynamic(inputs.reads, 1)
        return inputs

    def _compile(self, graph: torch.fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
        from torch._inductor.compile_fx import compile_fx

        self.graphs += 1
        # Passed here, because changing torch's global settings would reach the host's other code.
        options = {"triton.cudagraphs": self._cuda, "size_asserts": False}
        return compile_fx(graph, examples, config_patches=options)  # type: ignore[return-value]


def _forward(runner: Runner, ids: Tensor, positions: Tensor, writes: Tensor, reads: Tensor) -> Tensor:
    return runner.forward(ids, positions, writes, reads, 1)


def _bucket(size: int) -> int:
    """The next of 2, 3, 4, 6, 8, 12, 16 and so on."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power
