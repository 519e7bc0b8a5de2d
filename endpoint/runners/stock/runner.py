"""One forward pass over the pool."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from endpoint.engine.prefixes import JUNK_SLOT, ZERO_SLOT, Sequence
from endpoint.model.loaded import LoadedModel
from endpoint.runners.stock.pool import Pool, PooledCache

# A sequence, and how many of its tokens to compute.
Work = tuple[Sequence, int]


class Inputs(NamedTuple):
    """All left-padded. `reads` are the slots of each row's whole history, `writes` of its new tokens."""

    ids: Tensor
    positions: Tensor
    writes: Tensor
    reads: Tensor


def build_inputs(work: list[Work], device: torch.device, min_rows: int = 0, min_length: int = 0) -> Inputs:
    rows, width = max(len(work), min_rows), max(count for _, count in work)
    length = max(min_length, *(sequence.cached + count for sequence, count in work))
    ids, positions = np.zeros((2, rows, width), np.int64)
    writes, reads = np.full((rows, width), JUNK_SLOT, np.int64), np.full((rows, length), ZERO_SLOT, np.int64)
    for row, (sequence, count) in enumerate(work):
        start, end = sequence.cached, sequence.cached + count
        ids[row, -count:], positions[row, -count:] = sequence.tokens[start:end], range(start, end)
        writes[row, -count:], reads[row, -end:] = sequence.slots[start:end], sequence.slots[:end]
    # A blocking copy waits on the device. CUDA has read unpinned memory by the time that it returns.
    parts, non_blocking = (ids, positions, writes, reads), device.type == "cuda"
    return Inputs(*(torch.from_numpy(part).to(device, non_blocking=non_blocking) for part in parts))


def on_device(loaded: LoadedModel, media: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.to(loaded.device, loaded.dtype if tensor.is_floating_point() else None)
        for name, tensor in media.items()
    }


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PEFT one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


class Runner:
    def __init__(self, loaded: LoadedModel, capacity: int) -> None:
        self._loaded = loaded
        self.pool = Pool(capacity)
        # Models differ in which of these they take, and remote code keeps old names.
        accepted = inspect.signature(unwrapped(loaded.model).forward).parameters
        self._cache_name = "cache" if "cache" in accepted else "past_key_values"
        self._takes_positions = "position_ids" in accepted
        self._trims_logits = "logits_to_keep" in accepted

    def run(
        self, work: list[Work], adapters: list[str], media: Mapping[str, Tensor] | None = None, keep: int = 1
    ) -> Tensor:
        """The logits after each row's last `keep` tokens, as [row, token, vocabulary]."""
        inputs = build_inputs(work, self._loaded.device)
        with self._loaded.adapters.applied(adapters):
            return self.forward(*inputs, keep, PooledCache, **on_device(self._loaded, media or {}))

    def forward(
        self,
        ids: Tensor,
        positions: Tensor,
        writes: Tensor,
        reads: Tensor,
        keep: int,
        cache_type: type[PooledCache] = PooledCache,
        **media: Tensor,
    ) -> Tensor:
        arguments: dict[str, Any] = {
            self._cache_name: cache_type(self.pool, reads, writes),
            "use_cache": True,
        }
        if self._takes_positions:
            arguments["position_ids"] = positions
        if self._trims_logits:
            arguments["logits_to_keep"] = keep
        output = self._loaded.model(
            input_ids=ids, attention_mask=(reads != ZERO_SLOT).long(), **arguments, **media
        )
        return output.logits[:, -keep:].float()
