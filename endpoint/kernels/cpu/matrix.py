"""Weights in the layout that matmul.h reads.

Outputs are cut into panels of two vectors. Within a panel the weights go input by input, and each 32-bit lane
holds as many as fit, lowest bits first: the first vector's, the second's, then those of the next input.
Arithmetic is float32, on exactly the weights that were given, except for what rounded.h describes.
"""

import copy
import ctypes
import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from endpoint.errors import UnavailableError
from endpoint.kernels.cpu.library import call, kernels
from endpoint.kernels.cpu.structures import AdaptersStruct, LoraStruct, SpanStruct, WeightsStruct

# Inputs that share a scale in the 4-bit format.
CODE_BLOCK = 64
# Checking and converting a piece at a time keeps the temporary copies small.
_ROWS_AT_ONCE = 256
_OWN_PAGES_FROM = 1 << 16


class Format(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    CODE4 = 4
    # Float32 with one vector to a panel, for a LoRA's first factor where the rank is no more than that.
    NARROW = 5


class Matrix:
    """`entries` is [output, input]. `scales` is [output, 1], or [output, block] for the 4-bit format.

    That format's entries stand for its sixteen `codes`, which lie between -1 and 1.
    """

    def __init__(
        self,
        format: Format,
        entries: Tensor,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
        codes: Tensor | None = None,
    ) -> None:
        self.format = format
        self.outputs, self.inputs = entries.shape
        width = 2 * kernels().lanes()
        self._words = _in_huge_pages(_words(format, entries[:1]), -(-self.outputs // width))
        for rows, own in zip(
            entries.split(_ROWS_AT_ONCE), self._words.split(_ROWS_AT_ONCE // width), strict=True
        ):
            own.copy_(_words(format, rows))
        self._scales = None if scales is None else _in_panels(scales.float()).contiguous()
        self._codes = None if codes is None else codes.float().contiguous()
        self._describe(bias)

    @classmethod
    def lossless(cls, weight: Tensor, bias: Tensor | None = None) -> "Matrix":
        """Weights of any floating type, in 16 bits if that holds every one of them."""
        weight = weight.detach()
        if all(torch.equal(rows.bfloat16().to(rows.dtype), rows) for rows in weight.split(_ROWS_AT_ONCE)):
            return cls(Format.BFLOAT16, weight, bias)
        if all(torch.equal(halves.float() * scales, rows) for rows, halves, scales in _as_halves(weight)):
            _, halves, scales = zip(*_as_halves(weight), strict=True)
            return cls(Format.FLOAT16, torch.cat(halves), bias, torch.cat(scales))
        return cls(Format.FLOAT32, weight, bias)

    def multiply(self, x: Tensor, loras: Sequence[tuple["Lora", int, int]] = ()) -> Tensor:
        """Each LoRA is added for the rows of the flattened `x` from its start to its stop."""
        if x.dtype != torch.float32 or not x.is_cpu or x.shape[-1] != self.inputs:
            raise ValueError(f"expected float32 rows of {self.inputs} on the CPU, not {x.dtype} {x.shape}")
        x, out = x.contiguous(), x.new_empty((*x.shape[:-1], self.outputs))
        rows = x.numel() // self.inputs
        for lora, _, _ in loras:
            self.require_fit(lora)
        call(
            "run_product", self.address, x.data_ptr(), out.data_ptr(), rows, ctypes.byref(spans(loras, rows))
        )
        return out

    def require_fit(self, lora: "Lora") -> None:
        if (lora.down.inputs, lora.up.outputs) != (self.inputs, self.outputs):
            raise ValueError(f"the LoRA is not for {self.inputs} inputs and {self.outputs} outputs")

    def with_bias(self, bias: Tensor | None) -> "Matrix":
        """Shares the weights."""
        twin = copy.copy(self)
        twin._describe(bias)
        return twin

    def rows(self, index: Tensor) -> Tensor:
        """The float32 weights of these outputs."""
        if index.numel() and not 0 <= index.min() <= index.max() < self.outputs:
            raise IndexError(f"there are only {self.outputs} rows")
        lanes = kernels().lanes()
        panel, place = index // (2 * lanes), index % (2 * lanes)
        if self.format in (Format.FLOAT32, Format.NARROW):
            return self._words[panel, :, place]
        half, words = place // lanes, self._words.unflatten(-1, (-1, 1 if self._codes is not None else 2))
        if self._codes is None:
            weights = words[panel, :, place % lanes, :, half].flatten(-2).float()
        else:
            pairs = words[panel, :, place % lanes].flatten(-3)
            weights = self._codes[(pairs >> 4 * half[..., None] & 15).long()]
        if self._scales is not None:
            scales = self._scales[panel, :, place]
            weights *= scales.repeat_interleave(self.inputs // scales.shape[-1], dim=-1)
        return weights

    def unpacked(self) -> Tensor:
        return torch.cat([self.rows(index) for index in torch.arange(self.outputs).split(_ROWS_AT_ONCE)])

    def _describe(self, bias: Tensor | None) -> None:
        self._bias = None if bias is None else _in_panels(bias.float()[:, None]).contiguous()
        parts = (self._words, self._scales, self._bias, self._codes)
        addresses = (None if part is None else part.data_ptr() for part in parts)
        self._structure = WeightsStruct(self.format, self.inputs, self.outputs, *addresses)
        self.address = ctypes.addressof(self._structure)


class Lora:
    """`down` is [rank, input], and `up` is [rank, output] with the scale in it."""

    def __init__(self, down: Tensor, up: Tensor) -> None:
        if len(down) != len(up):
            raise ValueError(f"the factors have ranks {len(down)} and {len(up)}")
        self.rank = len(down)
        self.down = Matrix(Format.NARROW if self.rank <= kernels().lanes() else Format.FLOAT32, down.float())
        self.up = Matrix.lossless(up.T.float())
        self.structure = LoraStruct(self.down.address, self.up.address)
        self.address = ctypes.addressof(self.structure)


class LoraTable(Protocol):
    """One or more LoRAs, side by side at `address`. `rank` is the highest."""

    address: int
    rank: int


def spans(loras: Sequence[tuple[LoraTable, int, int]], rows: int) -> AdaptersStruct:
    if not loras:
        return AdaptersStruct()
    edges = [0, *chain.from_iterable(sorted(each[1:] for each in loras)), rows]
    if edges != sorted(edges):
        raise ValueError(f"the LoRAs' rows overlap, or are not among the {rows} that there are")
    each = (SpanStruct * len(loras))(
        *(SpanStruct(table.address, start, stop) for table, start, stop in loras)
    )
    return AdaptersStruct(each, len(loras), max(table.rank for table, _, _ in loras))


def _words(format: Format, entries: Tensor) -> Tensor:
    lanes = kernels().lanes()
    panels = _in_panels(entries.bfloat16() if format is Format.BFLOAT16 else entries)
    if format is Format.NARROW:
        return panels[..., :lanes]
    if format is not Format.FLOAT32:
        per_lane = 8 if format is Format.CODE4 else 4 // panels.itemsize
        panels = panels.reshape(len(panels), -1, per_lane, lanes).transpose(2, 3)
    return panels[..., 0::2] | panels[..., 1::2] << 4 if format is Format.CODE4 else panels


def _in_huge_pages(panel: Tensor, count: int) -> Tensor:
    """Room for so many such panels. With small pages, a step spends much of its time finding them."""
    if count * panel.nbytes < _OWN_PAGES_FROM:
        return panel.new_empty((count, *panel.shape[1:]))
    pages = mmap.mmap(-1, count * panel.nbytes, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=panel.dtype).view(count, *panel.shape[1:])


def _in_panels(table: Tensor) -> Tensor:
    """[output, column] as [panel, column, output in the panel], with zeros to fill the last panel."""
    lanes = kernels().lanes()
    padded = functional.pad(table.detach(), (0, 0, 0, -len(table) % (2 * lanes)))
    return padded.reshape(-1, 2 * lanes, table.shape[1]).transpose(1, 2)


def _as_halves(weight: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Rows are scaled to the top of float16's range: subnormal numbers are slow on some processors."""
    for rows in map(Tensor.float, weight.split(_ROWS_AT_ONCE)):
        scales = 2.0 ** (rows.abs().amax(1, keepdim=True).frexp().exponent - 15).clamp(-100, 100)
        yield rows, (rows / scales).half(), scales


def sound() -> bool:
    """Whether the kernels build here and multiply rightly, since the model's own layers will rest on them."""
    weight, x = (torch.arange(rows * 64, dtype=torch.float32).view(rows, 64).sin() for rows in (40, 13))
    try:
        return all(
            torch.allclose(Matrix.lossless(each).multiply(x), x @ each.T, atol=1e-3)
            for each in (weight, weight.bfloat16().float(), weight.half().float())
        )
    except UnavailableError:
        return False
