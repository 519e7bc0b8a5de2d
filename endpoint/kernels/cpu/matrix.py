"""Weights in the layout that matmul.h reads.

Outputs are cut into panels of two vectors. Within a panel the weights go input by input, and each 32-bit lane
holds as many as fit, lowest bits first: the first vector's, the second's, then those of the next input.
Arithmetic is float32 in every format, on exactly the weights that were given.
"""

import ctypes
from collections.abc import Iterator, Sequence
from enum import IntEnum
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
_ROWS_AT_ONCE = 1024


class Format(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    CODE4 = 4


class Matrix:
    """`entries` is [output, input]. `scales` is [output, 1], or [output, block] for the 4-bit format."""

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
        lanes = kernels().lanes()
        first = _words(format, entries[:1], lanes)
        panels = first.new_empty((-(-self.outputs // (2 * lanes)), *first.shape[1:]))
        for rows, own in zip(
            entries.split(_ROWS_AT_ONCE), panels.split(_ROWS_AT_ONCE // (2 * lanes)), strict=True
        ):
            own.copy_(_words(format, rows, lanes))
        parts = (
            panels,
            None if scales is None else _in_panels(scales.float(), lanes),
            None if bias is None else _in_panels(bias.float()[:, None], lanes),
            None if codes is None else codes.float(),
        )
        self._parts = [None if part is None else part.contiguous() for part in parts]
        addresses = (None if part is None else part.data_ptr() for part in self._parts)
        self._structure = WeightsStruct(format, self.inputs, self.outputs, *addresses)
        self.address = ctypes.addressof(self._structure)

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

    def unpacked(self) -> Tensor:
        panels, scales, _, codes = self._parts
        assert panels is not None
        if self.format is Format.CODE4:
            panels = torch.stack((panels & 15, panels >> 4), dim=-1).flatten(-2)
        if self.format is not Format.FLOAT32:
            panels = panels.transpose(2, 3).reshape(len(panels), self.inputs, -1)
        weights = panels.float() if codes is None else codes[panels.long()]
        if scales is not None:
            weights *= scales.repeat_interleave(self.inputs // scales.shape[1], dim=1)
        return weights.transpose(1, 2).flatten(0, 1)[: self.outputs].contiguous()


class Lora:
    """`down` is [rank, input], and `up` is [rank, output] with the scale in it."""

    def __init__(self, down: Tensor, up: Tensor) -> None:
        if len(down) != len(up):
            raise ValueError(f"the factors have ranks {len(down)} and {len(up)}")
        self.rank = len(down)
        self.down = Matrix(Format.FLOAT32, down.float())
        self.up = Matrix(Format.FLOAT32, up.T.float())
        self.structure = LoraStruct(self.down.address, self.up.address)
        self.address = ctypes.addressof(self.structure)


class LoraTable(Protocol):
    """One or more LoRAs, side by side at `address`. `rank` is the highest."""

    address: int
    rank: int


def spans(loras: Sequence[tuple[LoraTable, int, int]], rows: int) -> AdaptersStruct:
    if not loras:
        return AdaptersStruct()
    if not all(0 <= start <= stop <= rows for _, start, stop in loras):
        raise ValueError(f"a LoRA's rows are not among the {rows} that there are")
    each = (SpanStruct * len(loras))(*((table.address, start, stop) for table, start, stop in loras))
    return AdaptersStruct(each, len(loras), max(table.rank for table, _, _ in loras))


def _words(format: Format, entries: Tensor, lanes: int) -> Tensor:
    panels = _in_panels(entries.bfloat16() if format is Format.BFLOAT16 else entries, lanes)
    if format is not Format.FLOAT32:
        per_lane = 8 if format is Format.CODE4 else 4 // panels.itemsize
        panels = panels.reshape(len(panels), -1, per_lane, lanes).transpose(2, 3)
    return panels[..., 0::2] | panels[..., 1::2] << 4 if format is Format.CODE4 else panels


def _in_panels(table: Tensor, lanes: int) -> Tensor:
    """[output, column] as [panel, column, output in the panel], with zeros to fill the last panel."""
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
