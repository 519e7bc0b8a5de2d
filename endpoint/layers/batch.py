"""The inputs of one forward pass, as plain data that every layer reads."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from endpoint.kernels.cpu.attention import TokenTable, token_table

# Padding reads a slot that stays zero and writes to one that nothing reads, so it cannot spread a NaN.
ZERO_SLOT = 0
JUNK_SLOT = 1
RESERVED_SLOTS = 2


@dataclass(frozen=True, slots=True)
class Segment:
    """Consecutive tokens of one sequence, to be computed in one run.

    `tokens` and `slots` belong to the whole sequence and are not copied. They are read only during the run,
    and only up to `end`.
    """

    tokens: Sequence[int]
    # The pool's slot for each token. Those before `start` are computed, and the run writes the others.
    slots: "array[int]"
    start: int
    count: int
    # How many of the last tokens need logits: none within a prompt, one to draw the next token, and more to
    # check a draft or to score a prompt.
    logit_rows: int
    # The key that `InstalledAdapters.applied` takes.
    adapter: str
    # Samples fork at the end of their prompt, so a recurrent model keeps its state there.
    prompt_length: int = 0
    # The image inputs of the sequence's prompt, on each of its segments. They shift some models' positions,
    # and a recurrent model may have to read them again.
    media: Mapping[str, Tensor] | None = None

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def has_images(self) -> bool:
        """Images go through the model at once, so only a sequence's first segment holds them."""
        return self.start == 0 and bool(self.media)


class Span(NamedTuple):
    """Consecutive rows that have one adapter."""

    adapter: str
    start: int
    stop: int


@dataclass(frozen=True)
class ForwardBatch:
    """The segments' tokens one after another, with nothing between them."""

    segments: Sequence[Segment]
    # For each token. Its slot is where its keys and values go.
    ids: Tensor
    positions: Tensor
    slots: Tensor
    # The tokens whose logits are wanted.
    wanted: Tensor
    # The adapters of the tokens, and of the wanted ones.
    spans: list[Span]
    logit_spans: list[Span]
    # Only in a batch for the Triton kernels, which describe them: the histories, and the LoRAs in use.
    tiles: Any = None
    lora_tables: Tensor | None = None

    @classmethod
    def of(cls, segments: Sequence[Segment], shifts: Sequence[int] = ()) -> "ForwardBatch":
        """On the host. `shifts` are added to each segment's positions."""
        ids, positions, slots, wanted = (array("q") for _ in range(4))
        for segment, shift in zip(segments, shifts or [0] * len(segments), strict=True):
            start, end = segment.start, segment.end
            if min(len(segment.slots), len(segment.tokens)) < end:
                raise IndexError("a segment reaches past its tokens or slots")
            ids.extend(segment.tokens[start:end])
            positions.extend(range(start + shift, end + shift))
            slots.extend(segment.slots[start:end])
            wanted.extend(range(len(ids) - segment.logit_rows, len(ids)))
        tensors = [
            torch.from_numpy(np.frombuffer(part, np.int64)) for part in (ids, positions, slots, wanted)
        ]
        spans = spans_of((segment.adapter, segment.count) for segment in segments)
        logit_spans = spans_of((segment.adapter, segment.logit_rows) for segment in segments)
        return cls(segments, tensors[0], tensors[1], tensors[2], tensors[3], spans, logit_spans)

    def to(self, device: torch.device) -> "ForwardBatch":
        if device == self.ids.device:
            return self
        ids, positions, slots, wanted = (
            sent(each, device) for each in (self.ids, self.positions, self.slots, self.wanted)
        )
        return replace(self, ids=ids, positions=positions, slots=slots, wanted=wanted)

    def only_wanted(self) -> "ForwardBatch":
        """For the layers that come after the wanted tokens were picked out."""
        return replace(self, spans=self.logit_spans)

    @cached_property
    def token_table(self) -> TokenTable:
        """The histories, as the C kernels read them."""
        return token_table((segment.slots, segment.start, segment.count) for segment in self.segments)


def spans_of(parts: Iterable[tuple[str, int]]) -> list[Span]:
    """From an adapter and a number of rows for each part."""
    spans, start = [], 0
    for adapter, own in groupby(parts, lambda part: part[0]):
        spans.append(Span(adapter, start, start := start + sum(count for _, count in own)))
    return spans


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A blocking copy would wait for the GPU. CUDA has read unpinned memory by the time that it returns."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def consecutive_slots(count: int, first: int = RESERVED_SLOTS) -> "array[int]":
    """Slots for a sequence that is run while loading, when no request owns any."""
    return array("q", range(first, first + count))
