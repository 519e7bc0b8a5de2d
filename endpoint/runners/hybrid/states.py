"""A bounded store of recurrent states, each of which stands for the tokens up to some point."""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from endpoint.layers.batch import Segment

# States that were merely passed through seldom serve again, so they may not claim all of a CPU's memory.
_PASSED_SHARE = 0.25


class StateKey(NamedTuple):
    """The last token that a state has seen, and the slot of the token before it.

    That slot stands for the whole prefix, with its adapter and images, until it is written again. The last
    token's own slot would not do: after the run, it is exchanged for an older one that holds the same prefix.
    """

    slot: int
    token: int | None

    @classmethod
    def after(cls, segment: Segment, length: int) -> "StateKey":
        """For the first `length` tokens of the segment's sequence."""
        if length == 1:
            return cls(segment.slots[0], None)
        return cls(segment.slots[length - 2], segment.tokens[length - 1])


class StateStore:
    """When it is full, the states that a sequence has merely passed through go first, and then the oldest."""

    def __init__(self, capacity: int, like: list[Tensor]) -> None:
        """`like` holds each tensor of a state, with any number of rows."""
        self.capacity = capacity
        # Left unfilled, so that on a CPU only the rows in use take memory.
        self.tensors = [tensor.new_empty((capacity, *tensor.shape[1:])) for tensor in like]
        # What `read` hands out. On a CPU, fresh memory of this size would cost more than the copy into it.
        self._batch: list[Tensor] = []
        # The states that a pass left there. While decoding, the next pass wants just those.
        self._in_batch: list[StateKey] = []
        self._free = list(reversed(range(capacity)))
        # Least recently used first.
        self._rows: OrderedDict[StateKey, int] = OrderedDict()
        self._keys_by_slot: dict[int, set[StateKey]] = {}
        # States that other sequences are likely to start from, such as the one at the end of a prompt.
        self._snapshots: set[StateKey] = set()
        # The others, once a sequence has gone on from them. Oldest first.
        self._passed: dict[StateKey, None] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def nearest(self, segment: Segment) -> int:
        """The longest prefix of the segment's computed tokens for which a state is kept."""
        for length in range(segment.start, 0, -1):
            if StateKey.after(segment, length) in self._rows:
                return length
        return 0

    def forget(self, slots: Iterable[int]) -> None:
        """For slots that are about to hold other tokens."""
        for slot in slots:
            for key in list(self._keys_by_slot.get(slot, ())):
                self._drop(key)

    def read(self, keys: list[StateKey]) -> list[Tensor]:
        """Copies with a row for each key, which the next call overwrites."""
        count = len(keys)
        if not self._batch or len(self._batch[0]) < count:
            self._batch.clear()
            self._batch = [tensor.new_empty((count, *tensor.shape[1:])) for tensor in self.tensors]
        copies = [batch[:count] for batch in self._batch]
        is_ready = keys == self._in_batch
        self._in_batch = []
        if not is_ready:
            rows = self._indices([self._rows[key] for key in keys])
            for tensor, copy in zip(self.tensors, copies, strict=True):
                torch.index_select(tensor, 0, rows[tensor.device], out=copy)
        return copies

    def write(self, keys: list[StateKey], states: list[Tensor], needed: Collection[StateKey]) -> None:
        """No state in `needed` is evicted to make room."""
        spared = {*needed, *keys}
        self._in_batch = []
        try:
            rows = self._indices([self._row_for(key, spared) for key in keys])
            for tensor, state in zip(self.tensors, states, strict=True):
                tensor.index_copy_(0, rows[tensor.device], state.to(tensor.dtype))
        except BaseException:
            for key in self._rows.keys() & set(keys):
                self._drop(key)
            raise
        if [state.data_ptr() for state in states] == [batch.data_ptr() for batch in self._batch]:
            self._in_batch = keys

    def mark_snapshot(self, key: StateKey) -> None:
        self._snapshots.add(key)

    def refresh(self, key: StateKey) -> None:
        if key in self._rows:
            self._rows.move_to_end(key)

    def mark_used(self, key: StateKey) -> None:
        """A sequence has gone on from this state. Only a snapshot is likely to be wanted again."""
        if key in self._snapshots:
            self._rows.move_to_end(key)
        else:
            self._passed[key] = None

    def _row_for(self, key: StateKey, spared: set[StateKey]) -> int:
        if key not in self._rows:
            self._make_room(spared)
            self._rows[key] = self._free.pop()
            self._keys_by_slot.setdefault(key.slot, set()).add(key)
        self._rows.move_to_end(key)
        self._passed.pop(key, None)
        return self._rows[key]

    def _make_room(self, spared: set[StateKey]) -> None:
        candidates: Iterable[StateKey] = ()
        if not self._free:
            candidates = chain(self._passed, self._rows)
        elif len(self._passed) > self.capacity * _PASSED_SHARE:
            candidates = self._passed
        if oldest := next((key for key in candidates if key not in spared), None):
            self._drop(oldest)

    def _drop(self, key: StateKey) -> None:
        self._free.append(self._rows.pop(key))
        self._snapshots.discard(key)
        self._passed.pop(key, None)
        self._keys_by_slot[key.slot].remove(key)
        if not self._keys_by_slot[key.slot]:
            del self._keys_by_slot[key.slot]

    def _indices(self, rows: list[int]) -> dict[torch.device, Tensor]:
        on_host = torch.tensor(rows)
        devices = {tensor.device for tensor in self.tensors}
        return {device: on_host.to(device, non_blocking=device.type == "cuda") for device in devices}
