"""The key/value pool, and the `Cache` through which an unmodified model uses it."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from endpoint.model.compat import CacheBase
from endpoint.runners.slots import RESERVED_SLOTS, ZERO_SLOT


def bytes_per_row(tensors: Iterable[Tensor]) -> Counter[torch.device]:
    sizes: Counter[torch.device] = Counter()
    for tensor in tensors:
        sizes[tensor.device] += tensor[0].nbytes
    return sizes


class Pool:
    """For each layer, keys and values as [slot, head, dimension], shaped by the first states it sees."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def layer(self, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if index not in self.layers:
            self.layers[index] = self._allocate(keys), self._allocate(values)
        return self.layers[index]

    def bytes_per_slot(self) -> Counter[torch.device]:
        return bytes_per_row(store for layer in self.layers.values() for store in layer)

    def _allocate(self, states: Tensor) -> Tensor:
        # Left unfilled, so that on a CPU only the slots in use take memory.
        store = states.new_empty((self.capacity + RESERVED_SLOTS, states.shape[1], states.shape[3]))
        store[ZERO_SLOT] = 0
        return store


class PooledCache(CacheBase):
    """One forward pass's view of the pool.

    Each row's history is aligned right, as if it were left-padded. Distances between tokens survive, so
    the model builds its own causal, sliding or ALiBi mask and runs its own attention.
    """

    is_compileable = False

    def __init__(self, pool: Pool, reads: Tensor, writes: Tensor) -> None:
        super().__init__()
        # Sizes are always read from these: a compiled block would take stored ints for constants.
        self.reads = reads
        self.writes = writes
        self.pool = pool

    def __bool__(self) -> bool:
        return True

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = self.pool.layer(layer_idx, key_states, value_states)
        return self._exchange(keys, key_states), self._exchange(values, value_states)

    def get_seq_length(self, layer_idx: int | None = 0) -> int:
        return self.reads.shape[1] - self.writes.shape[1]

    def get_mask_sizes(self, query: Any, layer_idx: int) -> tuple[int, int]:
        return self.reads.shape[1], 0

    def get_max_cache_shape(self, layer_idx: int = 0) -> None:
        return None

    def _exchange(self, store: Tensor, states: Tensor) -> Tensor:
        reads, writes = self.reads.flatten(), self.writes.flatten()
        if reads.device != store.device:
            reads, writes = reads.to(store.device), writes.to(store.device)
        store.index_copy_(0, writes, states.transpose(1, 2).flatten(0, 1).to(store.dtype))
        history = store.index_select(0, reads).view(*self.reads.shape, *store.shape[1:])
        return history.transpose(1, 2).to(states.dtype)
