"""The decode step under torch.compile. Prefill stays eager, so prompt lengths never reach the compiler."""

import logging
from array import array

import torch
from torch import Tensor

from endpoint.engine.prefixes import RESERVED_SLOTS, Sequence
from endpoint.model.loaded import LoadedModel
from endpoint.runners.probe import distance, rounding
from endpoint.runners.stock.blocks import BlockCompiler, CompiledCache
from endpoint.runners.stock.graphs import RecordedStep, waits_on_device
from endpoint.runners.stock.runner import Runner, Work, build_inputs

log = logging.getLogger(__name__)

# torch compiles a size of 1 apart from all others. Few of a model's own sizes are multiples of 11.
_WARM_UP_ROWS = (11, 1)
_SHORTEST_HISTORY, _SHORTEST_RECORDED_HISTORY = 13, 256


class CompiledStep:
    """Compiled blocks with a dynamic batch and history, and on a GPU, CUDA graphs of the whole step."""

    def __init__(self, loaded: LoadedModel, runner: Runner, context_length: int) -> None:
        self._loaded, self._runner, self._context_length = loaded, runner, context_length
        self._compiler = BlockCompiler()
        self._recorded: RecordedStep | None = None
        self._bucketed = _on_one_gpu(loaded)
        self.steps = 0
        # Why decoding went back to eager mode, if it did.
        self.failure: str | None = None
        try:
            self._warm_up()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._give_up(error)

    @property
    def graphs(self) -> int:
        return self._compiler.graphs

    @property
    def cuda_graphs(self) -> int:
        return len(self._recorded.recordings) if self._recorded else 0

    def run(self, work: list[Work], adapters: list[str]) -> Tensor | None:
        """Logits for rows of one token each, or None if eager mode must do it."""
        if self.failure or not self._loaded.adapters.numbers.keys() >= set(adapters):
            return None
        try:
            logits = self._logits(work, adapters)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._give_up(error)
            return None
        self.steps += 1
        return logits

    def _warm_up(self) -> None:
        self._compiler.install(self._loaded.model, self._runner.pool)
        default = self._loaded.adapters.default
        for rows in _WARM_UP_ROWS:
            table = self._table(_trial_work(0, rows), [default] * rows).to(self._loaded.device)
            self._forward(table)
        self._compiler.warming_up = False
        if not self.graphs:
            raise RuntimeError("found no list of decoder blocks to compile")
        if self._bucketed and waits_on_device(lambda: self._forward(table)):
            log.warning("this model reads values from the GPU within a step, so it runs without CUDA graphs")
            self._bucketed = False
        if self._bucketed:
            self._recorded = RecordedStep(self._forward, self._loaded.device)
        for rows in _WARM_UP_ROWS:
            # The second token is new to the recording.
            for token in (5, 6):
                self._compare_with_eager(_trial_work(token, rows), [default] * rows)

    def _compare_with_eager(self, work: list[Work], adapters: list[str]) -> None:
        error = float(distance(self._logits(work, adapters), self._runner.run(work, adapters)))
        if not error <= rounding(self._loaded):
            raise RuntimeError(f"its logits differ from eager ones by {error:.2%}")

    def _logits(self, work: list[Work], adapters: list[str]) -> Tensor:
        table = self._table(work, adapters)
        logits = self._recorded(table) if self._recorded else self._forward(table.to(self._loaded.device))
        return logits[: len(work)]

    def _table(self, work: list[Work], adapters: list[str]) -> Tensor:
        """All that changes between steps, so that one copy takes it to the device."""
        rows, length = len(work), max(_SHORTEST_HISTORY, *(sequence.cached + 1 for sequence, _ in work))
        if self._bucketed:
            # Each shape records a CUDA graph of its own, so keep them few.
            rows, length = _bucket(rows), _bucket(max(length, _SHORTEST_RECORDED_HISTORY))
        inputs = build_inputs(work, torch.device("cpu"), rows, min(length, self._context_length))
        names = adapters + adapters[:1] * (rows - len(work))
        return torch.cat(
            [torch.tensor([[self._loaded.adapters.numbers[name]] for name in names]), *inputs], 1
        )

    def _forward(self, table: Tensor) -> Tensor:
        # Copies, because the compiler would specialize on the strides and offsets of views.
        numbers, ids, positions, writes, reads = (
            part.clone(memory_format=torch.contiguous_format) for part in table.tensor_split([1, 2, 3, 4], 1)
        )
        with self._loaded.adapters.applied_by_number(numbers[:, 0]):
            return self._runner.forward(ids, positions, writes, reads, 1, CompiledCache)

    def _give_up(self, error: Exception) -> None:
        self.failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        self._recorded = None
        log.warning("the compiled step failed, so decoding is eager from now on: %s", self.failure)


def _trial_work(token: int, rows: int) -> list[Work]:
    """The rows are alike, so they can share the first slot, which nobody owns while loading."""
    return [(Sequence(None, [token], array("q", [RESERVED_SLOTS])), 1)] * rows


def _on_one_gpu(loaded: LoadedModel) -> bool:
    return loaded.device.type == "cuda" and all(p.device == loaded.device for p in loaded.model.parameters())


def _bucket(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power
