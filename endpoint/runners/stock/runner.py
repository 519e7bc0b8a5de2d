"""The model's own forward pass over the pool, on batches that are padded to a rectangle."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from endpoint.model.loaded import LoadedModel
from endpoint.runners.interface import Segment, consecutive_slots
from endpoint.runners.passes import flat_logits, run_in_passes
from endpoint.runners.slots import JUNK_SLOT, ZERO_SLOT
from endpoint.runners.stock.pool import Pool, PooledCache
from endpoint.runners.stock.positions import GridPositions, fitted_media

# A forward pass costs about as much as this many tokens, so less padding than that is worth one batch.
_PASS_IN_TOKENS = 24
# The same for history, which each layer copies, padded to the longest row.
_PASS_IN_HISTORY = 2048


class Inputs(NamedTuple):
    """All left-padded. `reads` are the slots of each row's whole history, `writes` of its new tokens."""

    ids: Tensor
    positions: Tensor
    writes: Tensor
    reads: Tensor


def on_device(loaded: LoadedModel, media: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.to(loaded.device, loaded.dtype if tensor.is_floating_point() else None)
        for name, tensor in media.items()
    }


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PEFT one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


class StockRunner:
    """Implements `Runner` for any model that takes the pool as its `Cache`."""

    def __init__(self, loaded: LoadedModel, capacity: int, max_history: int | None = None) -> None:
        """`max_history` bounds the padded history of one pass, in tokens."""
        self._loaded = loaded
        self._max_history = max_history
        self.capacity = capacity
        self.pool = Pool(capacity)
        self._passes = 0
        model = unwrapped(loaded.model)
        # bitsandbytes has a faster kernel for a single token, which a draft would forgo.
        self.draft_tokens = 0 if getattr(model, "is_quantized", False) else 9
        self.prefill_chunk = 256 if loaded.device.type == "cpu" else 2048
        # Models differ in which of these they take, and remote code keeps old names.
        accepted = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in accepted else "past_key_values"
        self._takes_positions = "position_ids" in accepted
        self._trims_logits = "logits_to_keep" in accepted
        self._grid = GridPositions.of(model)

    def allocate_pool(self) -> None:
        """The first pass does it. Call this while loading, so that a lack of memory shows then."""
        self._eager_logits([Segment([0], consecutive_slots(1), 0, 1, 1, self._loaded.adapters.default)])

    def run(self, segments: Sequence[Segment]) -> Tensor:
        return run_in_passes(segments, self._may_join, self._run_pass)

    def adapters_changed(self) -> None:
        """The model's own layers hold the adapters, so there is nothing to follow."""

    def info(self) -> dict[str, str]:
        return {}

    def stats(self) -> dict[str, int]:
        return {"forward_passes": self._passes}

    def _may_join(self, members: list[Segment], segment: Segment) -> bool:
        first = members[0]
        if first.has_images or segment.has_images:
            return False
        if first.adapter != segment.adapter and not self._loaded.adapters.mixable:
            return False
        rows = [*members, segment]
        padded_tokens = first.count * len(rows)
        padded_history = max(row.end for row in rows) * len(rows)
        return (
            padded_tokens <= 1.25 * sum(row.count for row in rows) + _PASS_IN_TOKENS
            and padded_history <= 1.5 * sum(row.end for row in rows) + _PASS_IN_HISTORY
            and (self._max_history is None or padded_history <= self._max_history)
        )

    def _run_pass(self, segments: list[Segment]) -> Tensor:
        self._passes += 1
        return flat_logits(self._padded_logits(segments), segments)

    def _padded_logits(self, segments: list[Segment]) -> Tensor:
        """[row, token, vocabulary], for as many last tokens as any row needs."""
        return self._eager_logits(segments)

    def _eager_logits(
        self, segments: list[Segment], make_cache: Callable[[Inputs], PooledCache] | None = None
    ) -> Tensor:
        inputs = self._inputs(segments, self._loaded.device)
        cache = make_cache(inputs) if make_cache else PooledCache(self.pool, inputs.reads, inputs.writes)
        # To transformers, keeping no logits means keeping them all.
        keep = max(1, *(segment.logit_rows for segment in segments))
        first = segments[0]
        media = fitted_media(first.media or {}, first.count) if first.has_images else {}
        with self._loaded.adapters.applied([segment.adapter for segment in segments]):
            return self._forward(inputs, cache, keep, on_device(self._loaded, media))

    def _inputs(
        self, segments: list[Segment], device: torch.device, min_rows: int = 0, min_length: int = 0
    ) -> Inputs:
        rows = max(len(segments), min_rows)
        width = max(segment.count for segment in segments)
        length = max(min_length, *(segment.end for segment in segments))
        ids = np.zeros((rows, width), np.int64)
        positions = np.zeros((rows, width), np.int64)
        writes = np.full((rows, width), JUNK_SLOT, np.int64)
        reads = np.full((rows, length), ZERO_SLOT, np.int64)
        for row, segment in enumerate(segments):
            start, end = segment.start, segment.end
            shift = self._grid.shift(segment) if self._grid else 0
            ids[row, -segment.count :] = segment.tokens[start:end]
            positions[row, -segment.count :] = range(start + shift, end + shift)
            writes[row, -segment.count :] = segment.slots[start:end]
            reads[row, -end:] = segment.slots[:end]
        # A blocking copy waits on the device. CUDA has read unpinned memory by the time that it returns.
        non_blocking = device.type == "cuda"
        parts = (ids, positions, writes, reads)
        return Inputs(*(torch.from_numpy(part).to(device, non_blocking=non_blocking) for part in parts))

    def _attention_mask(self, inputs: Inputs) -> Tensor | None:
        return (inputs.reads != ZERO_SLOT).long()

    def _forward(self, inputs: Inputs, cache: PooledCache, keep: int, media: dict[str, Tensor]) -> Tensor:
        arguments: dict[str, Any] = {self._cache_name: cache, "use_cache": True}
        # A model that lays images out on a grid finds their positions itself.
        if self._takes_positions and not (media and self._grid):
            arguments["position_ids"] = inputs.positions
        if self._trims_logits:
            arguments["logits_to_keep"] = keep
        mask = self._attention_mask(inputs)
        output = self._loaded.model(input_ids=inputs.ids, attention_mask=mask, **arguments, **media)
        return output.logits[:, -keep:].float()
