"""Who owns each slot of the key/value pool. No tensors here.

A slot holds one token's keys and values. Computed slots form a tree by prefix, so sequences that start
alike share them, and they outlive their sequence until the room is needed.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from endpoint.layers.batch import RESERVED_SLOTS


@dataclass(eq=False)
class Sequence:
    # Sequences share slots only within a namespace: the same adapter, images and cache salt.
    namespace: Hashable
    tokens: list[int]
    # The first `cached` slots are computed and in the tree; the rest are this sequence's own.
    slots: "array[int]" = field(default_factory=lambda: array("q"))
    cached: int = 0

    def link(self) -> tuple[Hashable, int]:
        """The tree's key for the first token that is not computed yet."""
        return self.slots[self.cached - 1] if self.cached else (self.namespace,), self.tokens[self.cached]


class PrefixTree:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._untouched = RESERVED_SLOTS
        self._free: list[int] = []
        self._slot_at: dict[tuple[Hashable, int], int] = {}
        self._link_of: dict[int, tuple[Hashable, int]] = {}
        self._locks: dict[int, int] = {}
        # Oldest first. A child is always released before its parent, so it is also evicted first.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.capacity + RESERVED_SLOTS - self._untouched + len(self._free) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def reuse(self, sequence: Sequence, up_to: int | None = None) -> int:
        """Takes over computed slots, short of the last token, whose logits are wanted. Returns how many."""
        before = sequence.cached
        end = len(sequence.tokens) - 1 if up_to is None else up_to
        while sequence.cached < end and sequence.link() in self._slot_at:
            self._join(sequence)
        return sequence.cached - before

    def allocate(self, sequence: Sequence, spare: int = 0) -> bool:
        """Gives every token a slot, if that leaves `spare` more."""
        needed = len(sequence.tokens) - len(sequence.slots)
        if needed and needed + spare > self.available:
            return False
        for _ in range(needed):
            sequence.slots.append(self._take())
        return True

    def commit(self, sequence: Sequence, count: int) -> None:
        """The next `count` slots are now computed."""
        for _ in range(count):
            if (link := sequence.link()) in self._slot_at:
                self._join(sequence)
            else:
                slot = sequence.slots[sequence.cached]
                self._slot_at[link] = slot
                self._link_of[slot] = link
                self._locks[slot] = 1
                sequence.cached += 1

    def release(self, sequence: Sequence, keep: int = 0) -> None:
        """Gives up all but the first `keep` slots."""
        self._free.extend(sequence.slots[max(keep, sequence.cached) :])
        for slot in reversed(sequence.slots[keep : sequence.cached]):
            self._locks[slot] -= 1
            if not self._locks[slot]:
                del self._locks[slot]
                self._idle[slot] = None
        del sequence.slots[keep:]
        sequence.cached = min(keep, sequence.cached)

    def drop(self, is_stale: Callable[[Any], bool]) -> None:
        """Frees the idle slots of the namespaces that `is_stale` picks."""
        dropped: set[Hashable] = set()
        # From the newest on, parents come before their children.
        for slot in reversed(list(self._idle)):
            parent, _ = self._link_of[slot]
            if parent in dropped or (isinstance(parent, tuple) and is_stale(parent[0])):
                dropped.add(slot)
                del self._idle[slot]
                del self._slot_at[self._link_of.pop(slot)]
                self._free.append(slot)

    def _join(self, sequence: Sequence) -> None:
        slot = self._slot_at[sequence.link()]
        self._locks[slot] = self._locks.get(slot, 0) + 1
        self._idle.pop(slot, None)
        if sequence.cached < len(sequence.slots):
            self._free.append(sequence.slots[sequence.cached])
            sequence.slots[sequence.cached] = slot
        else:
            sequence.slots.append(slot)
        sequence.cached += 1

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        if self._untouched < self.capacity + RESERVED_SLOTS:
            self._untouched += 1
            return self._untouched - 1
        slot, _ = self._idle.popitem(last=False)
        del self._slot_at[self._link_of.pop(slot)]
        return slot
