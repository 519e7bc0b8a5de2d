"""The key/value pool, and copies of its histories for attention that cannot read it in place."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from endpoint.layers.batch import RESERVED_SLOTS, ZERO_SLOT, Segment, sent

# Attention over one more group of rows costs about as much as copying this many tokens of history.
_GROUP_IN_HISTORY = 2048


class Pool:
    """For each layer, keys and values as [slot, head, size], shaped by the first states that it sees."""

    def __init__(self, capacity: int, max_history: int | None = None) -> None:
        """`max_history` bounds a copy of padded histories, in tokens."""
        self.capacity = capacity
        self._max_history = max_history
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def layer(self, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The states have their heads on the second axis, and their size on the last."""
        if index not in self.layers:
            self.layers[index] = self._allocate(keys), self._allocate(values)
        return self.layers[index]

    def may_pad(self, members: Sequence[Segment], segment: Segment) -> bool:
        """Whether one more segment fits a rectangle, in which only the histories are padded."""
        ends = [segment.end, *(member.end for member in members)]
        padded = max(ends) * len(ends)
        is_small = padded <= min(1.5 * sum(ends) + _GROUP_IN_HISTORY, self._max_history or padded)
        return is_small and segment.count == members[0].count

    def _allocate(self, states: Tensor) -> Tensor:
        # Left unfilled, so that on a CPU only the slots in use take memory.
        store = states.new_empty((self.capacity + RESERVED_SLOTS, states.shape[1], states.shape[-1]))
        store[ZERO_SLOT] = 0
        return store


def padded_histories(segments: Sequence[Segment], device: torch.device) -> Tensor:
    """The slots of each sequence so far, aligned right, so that distances between tokens survive."""
    slots = np.full((len(segments), max(segment.end for segment in segments)), ZERO_SLOT, np.int64)
    for row, segment in zip(slots, segments, strict=True):
        row[-segment.end :] = segment.slots[: segment.end]
    return sent(torch.from_numpy(slots), device)


def write(store: Tensor, slots: Tensor, states: Tensor) -> None:
    """`states` is [token, head, size]."""
    store.index_copy_(0, slots.to(store.device), states.to(store.dtype))


def read(store: Tensor, histories: Tensor) -> Tensor:
    """As [row, head, token, size]."""
    copied = store.index_select(0, histories.flatten().to(store.device))
    return copied.unflatten(0, histories.shape).transpose(1, 2)
