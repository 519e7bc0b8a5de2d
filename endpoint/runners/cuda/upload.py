"""A batch as the Triton kernels read it: views of one buffer of int64, which goes up in one copy."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from endpoint.kernels.cuda.attention import FEW_TOKENS, Tiles
from endpoint.layers.batch import JUNK_SLOT, ForwardBatch


class Layout:
    """Where a pass of `size` tokens, with up to `rows` segments and as many logits, has each of its inputs.

    Every pass uploads its histories whole. That is 8 bytes for a token whose keys and values take attention
    thousands of times as many to read, and it leaves no copy on the device that could go stale.
    """

    def __init__(self, size: int, rows: int, tile_tokens: tuple[int, int]) -> None:
        self.size = size
        self.rows = rows
        self._narrow, self._wide = tile_tokens
        # Each wide segment, and the padding, may end in a tile that is not full.
        wide = size // self._wide + min(rows, size // (2 * self._narrow + 1)) + 1
        tiles = (size, 0) if size <= FEW_TOKENS else (min(size, 2 * rows), wide)
        self._lengths = [size, size, size, rows, 1 + 3 * rows, 4 * tiles[0], 4 * tiles[1]]
        # Triton compiles another variant of a kernel for a pointer that is not aligned to 16 bytes.
        self._starts = [0, *accumulate(length + length % 2 for length in self._lengths)]
        # The histories come after it.
        self.header = self._starts[-1]

    def staged(self, batch: ForwardBatch, tables: Mapping[str, int], pinned: bool) -> Tensor:
        """The buffer's contents, on the host. `tables` has the address of each LoRA's."""
        # A fresh tensor each time: torch reuses pinned memory only once the copy from it has run.
        staged = torch.empty(self.header + history_length(batch), dtype=torch.int64, pin_memory=pinned)
        host = staged.numpy()
        host[: self.header] = 0
        histories = host[self.header :]
        narrow: list[int] = []
        wide: list[int] = []
        history = first = 0

        def add_tiles(count: int, start: int) -> None:
            is_narrow = self.size <= FEW_TOKENS or (start >= 0 and count <= 2 * self._narrow)
            tiles, step = (narrow, self._narrow) if is_narrow else (wide, self._wide)
            # The last tiles read the most, so they go first and the GPU does not end on them.
            for offset in reversed(range(0, count, step)):
                tiles += (history, first + offset, min(step, count - offset), start + offset)

        for segment in batch.segments:
            end = segment.end
            add_tiles(segment.count, segment.start)
            histories[history : history + end] = memoryview(segment.slots)[:end]
            history += end
            first += segment.count
        # Padding lies before position zero, so it attends to nothing and stays finite.
        add_tiles(self.size - first, first - self.size)
        host[self._starts[2] :][: self.size] = JUNK_SLOT
        loras = [(tables[key], start, stop) for key, start, stop in batch.spans if key in tables]
        entries = [len(loras), *(number for lora in loras for number in lora)]
        sections: list[Any] = [
            part.numpy() for part in (batch.ids, batch.positions, batch.slots, batch.wanted)
        ]
        for start, room, numbers in zip(
            self._starts, self._lengths, (*sections, entries, narrow, wide), strict=False
        ):
            host[start : start + room][: len(numbers)] = numbers
        return staged

    def view(self, batch: ForwardBatch, buffer: Tensor, with_lora: bool) -> ForwardBatch:
        """The batch in a buffer on the device. Its padding counts as the last adapter's."""
        pairs = zip(self._starts, self._lengths, strict=False)
        ids, positions, slots, wanted, tables, narrow, wide = (buffer[at : at + room] for at, room in pairs)
        return replace(
            batch,
            ids=ids,
            positions=positions,
            slots=slots,
            wanted=wanted[: len(batch.wanted)],
            spans=[*batch.spans[:-1], batch.spans[-1]._replace(stop=self.size)],
            tiles=Tiles(narrow, wide, buffer[self.header :]),
            lora_tables=tables if with_lora else None,
        )


def history_length(batch: ForwardBatch) -> int:
    """Rows that share a prefix each list it."""
    return sum(segment.end for segment in batch.segments)
