"""Runs the engine's segments: groups them into passes, and gives each to the fastest form that serves it."""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from endpoint.layers.batch import ForwardBatch, Segment, sent
from endpoint.layers.linear import Linear, linear_sizes
from endpoint.model.loaded import LoadedModel
from endpoint.runners.compiled import BlockCompiler
from endpoint.runners.forward import Forward, ModelForward


class Runner:
    """Owns the key/value pool and runs the model over it. For the model thread only."""

    def __init__(self, own: ModelForward, faster: Sequence[Forward] = (), triton: Any = None) -> None:
        """`faster` wrap or replace the model's `own` pass. `triton` is the `TritonKernels`, if they run."""
        self.own = own
        self.faster = list(faster)
        self.triton = triton
        self.compiler: BlockCompiler | None = None
        self.loaded = own.loaded
        self.pool = own.pool
        # The drafted tokens that a small step may add, unless a setting says otherwise. A draft would need a
        # pass of its own beside other rows of a rectangle, and bitsandbytes is fastest for a single token.
        is_slow = getattr(self.loaded.model, "is_quantized", False) and not (faster or triton)
        self.draft_tokens = 0 if is_slow or not own.make_attention else 9
        self.counts: Counter[str] = Counter()
        # What `info()` says of how it was built.
        self.facts: dict[str, str] = {}
        for forward in faster:
            forward.adapters_changed()

    def run(self, segments: Sequence[Segment]) -> Tensor:
        """Float32 logits as [row, vocabulary], with each segment's `logit_rows` in the order given.

        They are left on the device, which may still be working, and are the caller's to keep or change.
        Segments may differ in length, adapter and images, but none reads a slot that another writes. After
        an error, any of them may be run again.
        """
        passes: list[list[Segment]] = []
        for segment in sorted(segments, key=attrgetter("adapter")):
            members = next((each for each in reversed(passes) if self._may_join(each, segment)), None)
            passes.append([segment]) if members is None else members.append(segment)
        parts = [self._run_pass(members) for members in passes]
        logits = parts[0] if len(parts) == 1 else torch.cat(parts)
        rows: dict[int, range] = {}
        end = 0
        for segment in (segment for members in passes for segment in members):
            rows[id(segment)] = range(end, end := end + segment.logit_rows)
        order = [row for segment in segments for row in rows[id(segment)]]
        return logits if order == sorted(order) else logits[sent(torch.tensor(order), logits.device)]

    def adapters_changed(self) -> None:
        """Called between runs, after an adapter was loaded, replaced or unloaded."""
        for part in (self.triton, self.compiler, *self.faster):
            if part:
                part.adapters_changed()

    def info(self) -> dict[str, Any]:
        compiled = "off"
        if self.compiler:
            compiled = f"failed: {self.compiler.failure}" if self.compiler.failure else "on"
        return {**layer_info(self.loaded, bool(self.triton)), "compile": compiled, **self.facts}

    def stats(self) -> dict[str, int]:
        return {
            "forward_passes": self.counts["passes"],
            "triton_passes": self.counts["triton"],
            "graph_passes": self.counts["graph"],
            "cuda_graphs": sum(len(getattr(forward, "graphs", ())) for forward in self.faster),
            "compiled_graphs": self.compiler.graphs if self.compiler else 0,
            "compiled_steps": self.counts["compiled"],
        }

    def _forward_for(self, segment: Segment) -> Forward:
        if segment.has_images:
            return self.own
        return next((forward for forward in self.faster if forward.serves(segment.adapter)), self.own)

    def _may_join(self, members: list[Segment], segment: Segment) -> bool:
        first = members[0]
        if first.has_images or segment.has_images:
            return False
        if first.adapter != segment.adapter and not (
            self.loaded.adapters.mixable and self._forward_for(first) is self._forward_for(segment)
        ):
            return False
        return self.own.make_attention is not None or self.pool.may_pad(members, segment)

    def _run_pass(self, segments: list[Segment]) -> Tensor:
        first, grid = segments[0], self.own.grid
        batch = ForwardBatch.of(segments, [grid.shift(segment) for segment in segments] if grid else ())
        forward = self._forward_for(first)
        on_triton = bool(self.triton) and not first.has_images
        is_compiled = bool(self.compiler and self.compiler.serves(first.adapter)) and not first.has_images
        self.counts.update(passes=1, triton=on_triton, compiled=is_compiled)
        with self.loaded.adapters.applied([span.adapter for span in batch.spans]):
            return (
                self.triton.run(forward, batch, self.counts)
                if on_triton
                else forward(batch.to(self.loaded.device))
            )


def layer_info(loaded: LoadedModel, on_triton: bool) -> dict[str, Any]:
    """For `info()`: how many of the model's linear layers run on each kernel."""
    counts: Counter[str] = Counter()
    for layer in loaded.model.modules():
        if isinstance(layer, Linear):
            is_triton = on_triton and layer.triton and layer.triton.weights[0].data is not None
            counts["c" if layer.matrix else "triton" if is_triton else "torch"] += 1
        elif isinstance(layer, BaseTunerLayer) and linear_sizes(layer.get_base_layer()):
            counts["torch"] += 1
    native = f"off: {loaded.native_off}" if loaded.native_off else "on"
    return {"layers": dict(counts), "packed_layers": counts["c"], "native": native}
