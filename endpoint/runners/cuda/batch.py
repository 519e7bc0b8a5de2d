"""A pass's inputs as the kernels read them: one buffer of int64, which is uploaded in one copy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from endpoint.runners.interface import Segment
from endpoint.runners.slots import JUNK_SLOT

# The most segments in one pass, and the most rows of logits.
MOST_ROWS = 256
# A pass of up to this many tokens has only narrow tiles, and splits each history among several programs.
FEW_TOKENS = 64
# The slots of all the histories of one pass take 8 bytes each. Rows that share a prefix each list it.
_MOST_HISTORY = 2**22


class TileSizes(NamedTuple):
    """The tokens in one tile of attention: narrow for decoding and drafts, and wide for prompts."""

    narrow: int
    wide: int


class Batch(NamedTuple):
    """Views of the buffer for passes of one size. The kernels describe `adapters` and the tiles."""

    ids: Tensor
    positions: Tensor
    slots: Tensor
    # The tokens whose logits are wanted, in the order of the segments.
    wanted: Tensor
    adapters: Tensor
    narrow_tiles: Tensor
    wide_tiles: Tensor
    histories: Tensor


class UploadedPass(NamedTuple):
    """What the host knows of a pass that it has uploaded."""

    logit_rows: int
    # The tokens of each adapter are consecutive.
    spans: dict[str, slice]


class BatchBuffer:
    """CUDA graphs read it by address, so it is allocated once.

    Every pass uploads its histories whole. That is 8 bytes for a token whose keys and values take attention
    thousands of times as many to read, and it leaves no copy on the device that could go stale.
    """

    def __init__(self, sizes: Sequence[int], tiles: TileSizes, context: int, device: torch.device) -> None:
        self._tiles = tiles
        self._largest = max(sizes)
        self._history_room = max(context, min(MOST_ROWS * context, _MOST_HISTORY))
        self._starts = {size: self._section_starts(size) for size in sizes}
        header = max(starts[-1] for starts in self._starts.values())
        self._buffer = torch.zeros(header + self._history_room, dtype=torch.int64, device=device)
        self.batches = {size: self._views(size) for size in sizes}

    def passes(self, segments: Sequence[Segment]) -> Iterator[list[Segment]]:
        """The segments in their order, cut and grouped into passes that fit the buffer."""
        members: list[Segment] = []
        tokens = logit_rows = history = 0
        for whole in segments:
            for segment in self._pieces(whole):
                if (
                    len(members) == MOST_ROWS
                    or tokens + segment.count > self._largest
                    or logit_rows + segment.logit_rows > MOST_ROWS
                    or history + segment.end > self._history_room
                ):
                    yield members
                    members = []
                    tokens = logit_rows = history = 0
                members.append(segment)
                tokens += segment.count
                logit_rows += segment.logit_rows
                history += segment.end
        yield members

    def upload(self, segments: Sequence[Segment], size: int, tables: Mapping[str, int]) -> UploadedPass:
        """Fills `batches[size]` without waiting on the device. `tables` has the address of each LoRA's."""
        starts = self._starts[size]
        length = starts[-1] + sum(segment.end for segment in segments)
        # A fresh tensor each time: torch reuses pinned memory only once the copy from it has run.
        staged = torch.empty(length, dtype=torch.int64, pin_memory=self._buffer.is_cuda)
        host = staged.numpy()
        host[: starts[-1]] = 0
        sections, uploaded = self._describe(segments, size, tables, host[starts[-1] :])
        for start, end, numbers in zip(starts, starts[1:], sections, strict=False):
            host[start:end][: len(numbers)] = numbers
        self._buffer[:length].copy_(staged, non_blocking=True)
        return uploaded

    def _describe(
        self, segments: Sequence[Segment], size: int, tables: Mapping[str, int], histories: np.ndarray
    ) -> tuple[list[list[int]], UploadedPass]:
        """Fills `histories`, and gives the other sections of a `Batch`."""
        ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        narrow: list[int] = []
        wide: list[int] = []
        spans: dict[str, slice] = {}
        ends = [0] * len(segments)
        history = 0

        def add_tiles(first: int, count: int, start: int) -> None:
            is_narrow = size <= FEW_TOKENS or (start >= 0 and count <= 2 * self._tiles.narrow)
            tiles = narrow if is_narrow else wide
            step = self._tiles.narrow if is_narrow else self._tiles.wide
            # The last tiles read the most, so they go first and the GPU does not end on them.
            for offset in reversed(range(0, count, step)):
                tiles += (history, first + offset, min(step, count - offset), start + offset)

        by_adapter = sorted(enumerate(segments), key=_adapter_of)
        for adapter, members in groupby(by_adapter, _adapter_of):
            first = len(ids)
            for index, segment in members:
                start, end = segment.start, segment.end
                if min(len(segment.slots), len(segment.tokens)) < end:
                    raise IndexError("a segment reaches past its tokens or slots")
                add_tiles(len(ids), segment.count, start)
                ids += segment.tokens[start:end]
                positions += range(start, end)
                slots += segment.slots[start:end]
                histories[history : history + end] = segment.slots[:end]
                history += end
                ends[index] = len(ids)
            spans[adapter] = slice(first, len(ids))

        # Padding lies before position zero, so it attends to nothing and stays finite.
        padding = size - len(ids)
        add_tiles(len(ids), padding, -padding)
        slots += [JUNK_SLOT] * padding

        wanted: list[int] = []
        for segment, end in zip(segments, ends, strict=True):
            wanted += range(end - segment.logit_rows, end)
        adapters = [0]
        for adapter, span in spans.items():
            if adapter in tables:
                adapters[0] += 1
                adapters += (tables[adapter], span.start, span.stop)
        return [ids, positions, slots, wanted, adapters, narrow, wide], UploadedPass(len(wanted), spans)

    def _pieces(self, segment: Segment) -> Iterator[Segment]:
        while segment.count > self._largest or segment.logit_rows > MOST_ROWS:
            without_logits = segment.count - segment.logit_rows
            count = min(self._largest, without_logits + MOST_ROWS)
            logit_rows = max(0, count - without_logits)
            yield replace(segment, count=count, logit_rows=logit_rows)
            segment = replace(
                segment,
                start=segment.start + count,
                count=segment.count - count,
                logit_rows=segment.logit_rows - logit_rows,
            )
        yield segment

    def _lengths(self, size: int) -> list[int]:
        """Of each section before the histories: the most that a pass of this size can need."""
        rows = min(size, MOST_ROWS)
        narrow = min(size, 2 * MOST_ROWS)
        # Each wide segment, and the padding, may end in a tile that is not full.
        wide_segments = min(rows, size // (2 * self._tiles.narrow + 1)) + 1
        wide = 0 if size <= FEW_TOKENS else size // self._tiles.wide + wide_segments
        return [size, size, size, rows, 1 + 3 * rows, 4 * narrow, 4 * wide]

    def _section_starts(self, size: int) -> list[int]:
        starts = [0]
        for length in self._lengths(size):
            # Triton compiles another variant of a kernel for a pointer that is not aligned to 16 bytes.
            starts.append(starts[-1] + length + length % 2)
        return starts

    def _views(self, size: int) -> Batch:
        starts = self._starts[size]
        lengths = [*self._lengths(size), self._history_room]
        return Batch(*(self._buffer[at : at + length] for at, length in zip(starts, lengths, strict=True)))


def _adapter_of(entry: tuple[int, Segment]) -> str:
    return entry[1].adapter
