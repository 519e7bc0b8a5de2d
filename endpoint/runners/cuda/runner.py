"""Runs a flat batch as one replay of a CUDA graph, chosen by its number of tokens alone."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from endpoint.model.adapters import BASE
from endpoint.model.loaded import LoadedModel
from endpoint.runners.cuda.batch import FEW_TOKENS, BatchBuffer
from endpoint.runners.cuda.forward import FlatForward
from endpoint.runners.cuda.lora_tables import LoraTables
from endpoint.runners.cuda.products import TOKEN_CLASSES
from endpoint.runners.interface import Segment
from endpoint.runners.passes import run_in_passes
from endpoint.runners.stock import graphs
from endpoint.runners.stock.positions import GridPositions
from endpoint.runners.stock.runner import StockRunner

log = logging.getLogger(__name__)

# A step may take this much longer for the sake of its drafts.
_DRAFT_COST = 1.25


class PassKind(NamedTuple):
    """What one CUDA graph serves."""

    size: int
    with_lora: bool


class CudaRunner:
    """Implements `Runner`.

    Prompts with images, and adapters that change more than the graphs can follow, go through `stock`, whose
    pool this runner shares.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        forward: FlatForward,
        buffer: BatchBuffer,
        stock: StockRunner,
        context: int,
        prefill_chunk: int,
    ) -> None:
        self._loaded = loaded
        self._forward = forward
        self._buffer = buffer
        self._stock = stock
        self._context = context
        self._images_shift_positions = GridPositions.of(loaded.model) is not None
        self.capacity = stock.capacity
        self.prefill_chunk = prefill_chunk
        self.draft_tokens = 15
        self._passes = 0
        self._stock_passes_at_start = 0
        self.graph_count = 0
        self._no_graphs = "the device has none"
        # What the load check measured.
        self.distance = 0.0
        states = torch.empty(
            (0, forward.heads.keys, 0, forward.heads.size), dtype=loaded.dtype, device=loaded.device
        )
        self._stores = {index: stock.pool.layer(index, states, states) for index in forward.scorings}
        self._on_device = partial(torch.cuda.device_of, states)
        self._sizes = sorted(buffer.batches)
        # Largest first, so that the graphs of the others fit in its memory. Beside a large pass, the launches
        # for LoRAs that are not there cost nothing.
        self._bodies: dict[PassKind, Callable[[], None]] = {}
        for size in reversed(self._sizes):
            batch = buffer.batches[size]
            self._bodies[PassKind(size, True)] = partial(forward.body, batch, self._stores, batch.adapters)
            if size <= TOKEN_CLASSES[-1]:
                self._bodies[PassKind(size, False)] = partial(forward.body, batch, self._stores, None)
        self._unserved: set[str] = set()
        self.adapters_changed()

    @property
    def kinds(self) -> list[PassKind]:
        return list(self._bodies)

    def serves(self, adapter: str) -> bool:
        if self._forward.fixed_adapter != BASE:
            return adapter == self._forward.fixed_adapter
        return adapter in self._tables.served

    def has_lora(self, adapter: str) -> bool:
        return adapter in self._tables.addresses

    def capture(self) -> None:
        """Records every graph that traffic can need, each on padding alone, which touches no sequence."""
        with self._on_device():
            for kind in (self.kinds[-1], self.kinds[0]):
                self._buffer.upload([], kind.size, {})
                # A first run may wait for what it sets up once.
                self._bodies[kind]()
                if graphs.waits_on_device(self._bodies[kind]):
                    self._no_graphs = "the model reads values from the device within a pass"
                    return
            recorder = graphs.Recorder(self._loaded.device)
            for kind in self.kinds:
                self._buffer.upload([], kind.size, {})
                self._bodies[kind] = recorder.record(self._bodies[kind])
                self.graph_count += 1

    def measure_draft_budget(self) -> None:
        """Drafts are nearly free while reading the weights bounds a pass, which depends on the card."""
        with_lora = self.has_lora(self._loaded.adapters.default)
        sizes = [size for size in self._sizes if size <= FEW_TOKENS]
        with self._on_device():
            seconds = {size: self._seconds(PassKind(size, with_lora)) for size in sizes}
        cheap = [size for size in sizes if seconds[size] <= _DRAFT_COST * seconds[sizes[0]]]
        self.draft_tokens = max(4, *cheap) - 1

    def run(self, segments: Sequence[Segment]) -> Tensor:
        if all(map(self._takes, segments)):
            return self._run_flat(segments)
        return run_in_passes(
            segments,
            lambda members, segment: self._takes(members[0]) == self._takes(segment),
            lambda members: self._run_flat(members) if self._takes(members[0]) else self._stock.run(members),
        )

    def run_as(self, kind: PassKind, segments: Sequence[Segment]) -> Tensor:
        """One pass. The segments must fit in it, and have a LoRA only if it has."""
        if any(segment.end > self._context for segment in segments):
            raise IndexError(f"a segment reaches past the context of {self._context} tokens")
        batch = self._buffer.batches[kind.size]
        self._passes += 1
        with self._on_device():
            uploaded = self._buffer.upload(segments, kind.size, self._tables.addresses)
            self._forward.embed(batch, uploaded)
            self._bodies[kind]()
            return self._forward.logits(batch, uploaded)

    def adapters_changed(self) -> None:
        forward = self._forward
        # The old tables may still be in use on the device, but torch reuses memory in the stream's order.
        self._tables = LoraTables(
            self._loaded.model, forward.sites, forward.serves_adapters_at, self._loaded.device
        )
        unserved = {key for key in self._loaded.adapters.keys if not self.serves(key)}
        for key in sorted(unserved - self._unserved):
            log.warning(
                "The Triton path cannot serve the adapter %r, so its requests take the slower one", key
            )
        self._unserved = unserved

    def restart_counts(self) -> None:
        self._passes = 0
        self._stock_passes_at_start = self._stock_passes()

    def info(self) -> dict[str, str]:
        replay = (
            f"{self.graph_count} CUDA graphs" if self.graph_count else f"no CUDA graphs, as {self._no_graphs}"
        )
        checked = f"logits within {self.distance:.2%} of the model's own"
        return {"triton": "on", "triton_path": f"{self._forward.description}; {replay}; {checked}"}

    def stats(self) -> dict[str, int]:
        return {
            "forward_passes": self._passes + self._stock_passes() - self._stock_passes_at_start,
            "triton_passes": self._passes,
            "cuda_graphs": self.graph_count,
        }

    def _stock_passes(self) -> int:
        return self._stock.stats()["forward_passes"]

    def _takes(self, segment: Segment) -> bool:
        if segment.has_images or (segment.media and self._images_shift_positions):
            return False
        return self.serves(segment.adapter)

    def _run_flat(self, segments: Sequence[Segment]) -> Tensor:
        logits = [self.run_as(self._kind_for(members), members) for members in self._buffer.passes(segments)]
        return logits[0] if len(logits) == 1 else torch.cat(logits)

    def _kind_for(self, segments: Sequence[Segment]) -> PassKind:
        tokens = sum(segment.count for segment in segments)
        size = next(size for size in self._sizes if size >= tokens)
        kind = PassKind(size, any(self.has_lora(segment.adapter) for segment in segments))
        return kind if kind in self._bodies else PassKind(size, True)

    def _seconds(self, kind: PassKind) -> float:
        self._buffer.upload([], kind.size, {})
        times = []
        for _ in range(4):
            torch.cuda.synchronize()
            start = time.perf_counter()
            self._bodies[kind]()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)
