"""The decode step under torch.compile. Prefill stays eager, so prompt lengths never reach the compiler."""

import logging
from array import array
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from endpoint.model.loaded import LoadedModel
from endpoint.runners.interface import Segment
from endpoint.runners.probe import distance, first_line, rounding
from endpoint.runners.slots import JUNK_SLOT, RESERVED_SLOTS
from endpoint.runners.stock.blocks import BlockCompiler, CompiledCache
from endpoint.runners.stock.graphs import RecordedStep, waits_on_device
from endpoint.runners.stock.runner import Inputs, StockRunner

log = logging.getLogger(__name__)

# torch compiles a size of 1 apart from all others. Few of a model's own sizes are multiples of 11.
_WARM_UP_ROWS = (11, 1)
_SHORTEST_HISTORY = 13
_SHORTEST_RECORDED_HISTORY = 256


class CompiledRunner(StockRunner):
    """Compiled blocks with a dynamic batch and history, and on a GPU, CUDA graphs of the whole step."""

    def __init__(
        self, loaded: LoadedModel, capacity: int, max_history: int | None, context_length: int
    ) -> None:
        super().__init__(loaded, capacity, max_history)
        # A pass with a draft is never compiled.
        self.draft_tokens = 0
        self._context_length = context_length
        self._compiler = BlockCompiler()
        self._recorded: RecordedStep | None = None
        self._bucketed = _on_one_gpu(loaded)
        self._steps = 0
        # Why decoding went back to eager mode, if it did.
        self._failure: str | None = None
        # The slots of the sequences that were in a failed compiled step, by identity. Those stay eager.
        self._suspects: WeakValueDictionary[int, array[int]] = WeakValueDictionary()
        self.allocate_pool()
        try:
            self._warm_up()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._give_up(error)

    def info(self) -> dict[str, str]:
        return {"compile": f"failed: {self._failure}" if self._failure else "on"}

    def stats(self) -> dict[str, int]:
        return super().stats() | {
            "compiled_graphs": self._compiler.graphs,
            "cuda_graphs": len(self._recorded.recordings) if self._recorded else 0,
            "compiled_steps": self._steps,
        }

    def _may_join(self, members: list[Segment], segment: Segment) -> bool:
        alike = (members[0].identity in self._suspects) == (segment.identity in self._suspects)
        return alike and super()._may_join(members, segment)

    def _padded_logits(self, segments: list[Segment]) -> Tensor:
        if not self._failure and all(map(self._is_compilable, segments)):
            try:
                logits = self._compiled_logits(segments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._contain(error, segments)
            else:
                self._steps += 1
                return logits
        return self._eager_logits(segments)

    def _is_compilable(self, segment: Segment) -> bool:
        return (
            segment.count == 1
            and not segment.has_images
            and segment.adapter in self._loaded.adapters.numbers
            and segment.identity not in self._suspects
        )

    def _contain(self, error: Exception, segments: list[Segment]) -> None:
        """Compiling ends for everyone only if a step that holds no request fails too."""
        try:
            self._compiled_logits(self._trial(token=0, rows=1, slot=JUNK_SLOT))
        except torch.OutOfMemoryError:
            raise
        except Exception:
            self._give_up(error)
            return
        log.warning("a compiled step failed, so its sequences go on eagerly: %s", first_line(error))
        self._suspects.update({segment.identity: segment.slots for segment in segments})

    def _warm_up(self) -> None:
        self._compiler.install(self._loaded.model, self.pool)
        for rows in _WARM_UP_ROWS:
            table = self._table(self._trial(token=0, rows=rows)).to(self._loaded.device)
            self._step(table)
        self._compiler.warming_up = False
        if not self._compiler.graphs:
            raise RuntimeError("found no list of decoder blocks to compile")
        if self._bucketed and waits_on_device(lambda: self._step(table)):
            log.warning("this model reads values from the GPU within a step, so it runs without CUDA graphs")
            self._bucketed = False
        if self._bucketed:
            self._recorded = RecordedStep(self._step, self._loaded.device)
        for rows in _WARM_UP_ROWS:
            # The second token is new to the recording.
            for token in (5, 6):
                self._compare_with_eager(self._trial(token, rows))

    def _trial(self, token: int, rows: int, slot: int = RESERVED_SLOTS) -> list[Segment]:
        """The rows are alike, so they can share a slot. Nobody owns the first one while loading."""
        adapters = self._loaded.adapters
        adapter = adapters.default if adapters.default in adapters.numbers else next(iter(adapters.numbers))
        segment = Segment([token], array("q", [slot]), 0, 1, 1, adapter)
        return [segment] * rows

    def _compare_with_eager(self, segments: list[Segment]) -> None:
        error = float(distance(self._compiled_logits(segments), self._eager_logits(segments)))
        if not error <= rounding(self._loaded):
            raise RuntimeError(f"its logits differ from eager ones by {error:.2%}")

    def _compiled_logits(self, segments: list[Segment]) -> Tensor:
        table = self._table(segments)
        logits = self._recorded(table) if self._recorded else self._step(table.to(self._loaded.device))
        return logits[: len(segments)]

    def _table(self, segments: list[Segment]) -> Tensor:
        """All that changes between steps, so that one copy takes it to the device."""
        rows = len(segments)
        length = max(_SHORTEST_HISTORY, *(segment.end for segment in segments))
        if self._bucketed:
            # Each shape records a CUDA graph of its own, so keep them few.
            rows = _bucket(rows)
            length = _bucket(max(length, _SHORTEST_RECORDED_HISTORY))
        inputs = self._inputs(segments, torch.device("cpu"), rows, min(length, self._context_length))
        numbers = [self._loaded.adapters.numbers[segment.adapter] for segment in segments]
        numbers += numbers[:1] * (rows - len(segments))
        return torch.cat([torch.tensor(numbers)[:, None], *inputs], 1)

    def _step(self, table: Tensor) -> Tensor:
        # Copies, because the compiler would specialize on the strides and offsets of views.
        numbers, *parts = (
            part.clone(memory_format=torch.contiguous_format) for part in table.tensor_split([1, 2, 3, 4], 1)
        )
        inputs = Inputs(*parts)
        with self._loaded.adapters.applied_by_number(numbers[:, 0]):
            return self._forward(inputs, CompiledCache(self.pool, inputs.reads, inputs.writes), 1, {})

    def _give_up(self, error: Exception) -> None:
        self._failure = f"{type(error).__name__}: {first_line(error)}"
        self._recorded = None
        log.warning("the compiled step failed, so decoding is eager from now on: %s", self._failure)


def _on_one_gpu(loaded: LoadedModel) -> bool:
    return loaded.device.type == "cuda" and all(p.device == loaded.device for p in loaded.model.parameters())


def _bucket(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power
