"""Replays a pass's body as a CUDA graph, which is chosen by the number of tokens alone."""

import time
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from endpoint.errors import UnavailableError
from endpoint.kernels.cuda.attention import FEW_TOKENS
from endpoint.layers.batch import JUNK_SLOT, ForwardBatch, Segment
from endpoint.model.adapters import BASE
from endpoint.runners.cuda import recorder
from endpoint.runners.cuda.upload import Layout, history_length
from endpoint.runners.forward import Forward
from endpoint.runners.fused import FusedForward

# A pass is padded to one of these. They are close together where a token costs more than reading the weights.
_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144)
# The most segments in a graph, and the most rows of logits.
_MOST_ROWS = 256
_MOST_HISTORY = 2**22
_GROWING_ROPES = ("dynamic", "longrope")
# A step may take this much longer for the sake of its drafts.
_DRAFT_COST = 1.25


class Graph(NamedTuple):
    layout: Layout
    # What it was recorded on: views of the buffer.
    batch: ForwardBatch
    replay: Callable[[], None]


class GraphedForward(Forward):
    """A pass that no graph fits runs eagerly. Raises `UnavailableError` if the body cannot be recorded."""

    def __init__(self, inner: Forward, kernels: Any, most_tokens: int, adapter: str = BASE) -> None:
        """The graphs serve every adapter that tables can hold, or else only `adapter`."""
        super().__init__(inner.loaded, inner.pool)
        self.inner = inner
        self._kernels = kernels
        self._adapter = adapter
        largest = most_tokens + -most_tokens % 16
        self.sizes = [size for size in _SIZES if size < largest] + [largest]
        self._layouts = [Layout(size, min(size, _MOST_ROWS), kernels.tile_tokens) for size in self.sizes]
        self._history_room = min(_MOST_ROWS * self.pool.capacity, _MOST_HISTORY)
        # Graphs read and write these by address.
        length = self._layouts[-1].header + self._history_room
        self._buffer = torch.zeros(length, dtype=torch.int64, device=self.loaded.device)
        self._inputs = self._outputs = torch.empty(0)
        self.graphs: dict[tuple[int, bool], Graph] = {}
        self._record_all()

    def __call__(self, batch: ForwardBatch) -> Tensor:
        return self.inner(batch)

    def serves(self, adapter: str) -> bool:
        if self._adapter != BASE:
            return adapter == self._adapter and bool(self.graphs)
        if isinstance(self.inner, FusedForward):
            return self.inner.serves(adapter)
        return adapter not in self._kernels.beyond_tables

    def adapters_changed(self) -> None:
        self.inner.adapters_changed()
        adapters = self.loaded.adapters
        if self._adapter not in adapters.keys:
            # The default adapter was replaced, and its last request has ended.
            self._adapter = adapters.default
            with suppress(UnavailableError):
                self._record_all()

    def graph_for(self, batch: ForwardBatch, with_lora: bool) -> Graph | None:
        index = bisect_left(self.sizes, len(batch.ids))
        rows = max(len(batch.segments), len(batch.wanted))
        if index == len(self.sizes) or rows > _MOST_ROWS or history_length(batch) > self._history_room:
            return None
        return self.graphs.get((self.sizes[index], with_lora)) or self.graphs[self.sizes[index], True]

    def replay(self, graph: Graph, batch: ForwardBatch) -> Tensor:
        """Nothing here waits on the device."""
        batch = self._upload(graph.layout, batch, with_lora=True)
        with self.router.running(batch):
            self._inputs[: graph.layout.size] = self.inner.embed(batch)
            graph.replay()
            if isinstance(self.inner, FusedForward):
                return self.inner.logits(batch, self._outputs)
        return self._outputs[: len(batch.wanted)].to(torch.float32, copy=True)

    def draft_tokens(self) -> int:
        """Drafts are nearly free while reading the weights bounds a pass, which depends on the card."""
        with_lora = self._adapter != BASE or self.loaded.adapters.default in self._kernels.addresses
        seconds = {
            size: self._seconds(self.graphs[size, with_lora]) for size in self.sizes if size <= FEW_TOKENS
        }
        return max(4, *(size for size in seconds if seconds[size] <= _DRAFT_COST * seconds[1])) - 1

    def _record_all(self) -> None:
        self.graphs = {}
        # The graphs read these by address too, even after the model has put others in their place.
        self._kept = [each.data for each in (*self.loaded.model.parameters(), *self.loaded.model.buffers())]
        capture = recorder.Recorder(self.loaded.device)
        # Largest first, so that the graphs of the others fit in its memory. Beside a large pass, the launches
        # for LoRAs that are not there cost nothing.
        kinds = [(layout, True) for layout in self._layouts]
        kinds += [
            (layout, False) for layout in self._layouts if self._adapter == BASE and layout.size <= _MOST_ROWS
        ]
        kinds.sort(key=lambda kind: -kind[0].size)
        with _fixed_ropes(self.loaded.model):
            self.graphs = {
                (layout.size, with_lora): self._record(capture, layout, with_lora)
                for layout, with_lora in kinds
            }

    def _upload(self, layout: Layout, batch: ForwardBatch, with_lora: bool) -> ForwardBatch:
        staged = layout.staged(batch, self._kernels.addresses, pinned=self._buffer.is_cuda)
        self._buffer[: len(staged)].copy_(staged, non_blocking=True)
        return layout.view(batch, self._buffer, with_lora)

    def _idle(self, layout: Layout, with_lora: bool) -> ForwardBatch:
        """A pass that touches no sequence, and wants all the logits that it may."""
        batch = ForwardBatch.of([Segment([0], array("q", [JUNK_SLOT]), 0, 1, 1, self._adapter)])
        return self._upload(layout, replace(batch, wanted=batch.wanted.repeat(layout.rows)), with_lora)

    def _record(self, capture: recorder.Recorder, layout: Layout, with_lora: bool) -> Graph:
        batch = self._idle(layout, with_lora)

        def run() -> None:
            outputs = self.inner.body(batch, self._inputs[: layout.size])
            if not self._outputs.numel():
                self._outputs = torch.empty_like(outputs)
            self._outputs[: len(outputs)] = outputs

        with self.loaded.adapters.applied([self._adapter]), self.router.running(batch):
            if not self._inputs.numel():
                self._inputs = self.inner.embed(batch).clone()
            if layout.size in (1, self.sizes[-1]):
                # A first run may wait for what it sets up once.
                run()
                if recorder.waits_on_device(run):
                    raise UnavailableError("the model reads values from the device within a pass")
            return Graph(layout, batch, capture.record(run))

    def _seconds(self, graph: Graph) -> float:
        self._idle(graph.layout, with_lora=True)
        times = []
        for _ in range(4):
            torch.cuda.synchronize()
            start = time.perf_counter()
            graph.replay()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)


@contextmanager
def _fixed_ropes(model: nn.Module) -> Iterator[None]:
    """These would read the positions back, to change their frequencies past the end of the context."""
    growing = {
        each: kind for each in model.modules() if (kind := vars(each).get("rope_type")) in _GROWING_ROPES
    }
    try:
        for rope in growing:
            vars(rope)["rope_type"] = "default"
        yield
    finally:
        for rope, kind in growing.items():
            vars(rope)["rope_type"] = kind
