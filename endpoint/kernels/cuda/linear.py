"""Launches linear layers that share an input as one product, with a LoRA for each token.

The weights are read where the model holds them, so they are held once and the model stays whole.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from triton import cdiv, next_power_of_2

from endpoint.kernels.cuda import elementwise, lora, matmul
from endpoint.kernels.cuda.card import Card

# The highest rank of a LoRA that the kernels serve.
RANK_ROOM = 512


class Tiling(NamedTuple):
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1


class Weights(NamedTuple):
    module: nn.Module
    inputs: int
    outputs: int
    bias: Tensor | None
    # None for a layer that only its own code can run.
    data: Tensor | None = None
    # For 4-bit weights, as kernels/cuda/matmul.py describes them.
    scales: Tensor | None = None
    code: Tensor | None = None
    scale_block: int = 0

    @classmethod
    def of(cls, layer: Any, inputs: int, outputs: int, dtype: torch.dtype) -> "Weights":
        bias = getattr(layer, "bias", None)
        own = cls(layer, inputs, outputs, bias.data.to(dtype) if isinstance(bias, Tensor) else None)
        if inputs * outputs >= 2**31:
            return own
        if type(layer) is nn.Linear and "forward" not in vars(layer):
            usable = type(layer.weight) is nn.Parameter and layer.weight.dtype == dtype
            return own._replace(data=layer.weight.data) if usable and layer.weight.is_contiguous() else own
        if type(layer).__name__ != "Linear4bit" or inputs % 64 or layer.weight.quant_state.blocksize % 64:
            return own
        state = layer.weight.quant_state
        scales = state.absmax
        if state.nested:
            from bitsandbytes.functional import dequantize_blockwise

            # Decoded once, they take what the scales of a singly quantized layer do.
            scales = dequantize_blockwise(state.absmax, state.state2) + state.offset
        data = layer.weight.data.flatten().view(torch.int16)
        code = state.code.to(data.device, torch.float32)
        return own._replace(
            data=data, scales=scales.float().contiguous(), code=code, scale_block=state.blocksize
        )

    def dense(self, dtype: torch.dtype) -> Tensor:
        assert self.data is not None
        if self.code is None:
            return self.data
        out = self.data.new_empty((self.outputs, self.inputs), dtype=dtype)
        blocks = out.numel() // 64
        matmul.dequantize[(cdiv(blocks, 64),)](
            self.data, self.scales, self.code, out, blocks, self.scale_block, 64
        )
        return out


def lora_table(factors: Mapping[int, Sequence[Tensor]], layers: int, device: torch.device) -> Tensor:
    """What kernels/cuda/lora.py calls a table. The factors are contiguous float32, and must outlive it."""
    rows = [(0, 0, 0)] * layers
    for layer, (down, up) in factors.items():
        rows[layer] = (down.data_ptr(), up.data_ptr(), len(down))
    return torch.tensor(rows, dtype=torch.int64, device=device)


class TritonLinear:
    def __init__(self, weights: Sequence[Weights], first_layer: int, dtype: torch.dtype, card: Card) -> None:
        """There are up to three layers. `first_layer` is their place in an adapter's table."""
        self.weights = list(weights)
        self.first_layer = first_layer
        self._card = card
        first = weights[0]
        self._sizes = (*(each.outputs for each in weights), 0, 0)[:3]
        self._bias = None
        if biased := [each.bias for each in weights if each.bias is not None]:
            biases = [
                biased[0].new_zeros(each.outputs) if each.bias is None else each.bias for each in weights
            ]
            self._bias = torch.cat(biases)
        # Whether `multiply` can read them all as one.
        self._alike = all(each.data is not None and each.scale_block == first.scale_block for each in weights)
        self._table = matmul.lookup_table(first.code, dtype)

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        """As a linear layer gives it. `adapters` is as kernels/cuda/lora.py describes it."""
        first = self.weights[0]
        if adapters is None and first.code is None and len(self.weights) == 1:
            # With no LoRA and nobody to add up partial sums, cuBLAS needs one launch for our two.
            return first.module(x)
        parts = self.parts(x.reshape(-1, x.shape[-1]).contiguous(), adapters)
        out = parts[0]
        if len(parts) > 1 or parts.dtype != x.dtype:
            out = x.new_empty(out.shape)
            elementwise.add_parts[(cdiv(out.numel(), 1024),)](parts, out, out.numel(), 1024, len(parts))
        return out.view(*x.shape[:-1], -1)

    @staticmethod
    def takes(factors: Sequence[Tensor]) -> bool:
        return len(factors[0]) <= RANK_ROOM

    def parts(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        """Partial sums as [split, token, output]. `x` is contiguous."""
        if tiling := self.tiling(len(x)):
            return self._fused(x, adapters, tiling)
        out = self._by_library(x)
        if adapters is not None:
            shrunk = self._shrink(x, adapters, None)
            block = _token_block(len(x))
            sizes = (len(x), *self._sizes, self.first_layer, len(self.weights))
            lora.expand[(cdiv(len(x), block), self._column_blocks(128))](
                out, adapters, shrunk, *sizes, block, 128, RANK_ROOM, len(shrunk)
            )
        return out[None]

    def tiling(self, tokens: int) -> Tiling | None:
        """None where cuBLAS is faster, even if 4-bit weights must be decoded for it first."""
        first = self.weights[0]
        if not (self._alike and self._card.tensor_cores) or tokens > (256 if first.scale_block else 64):
            return None
        tiling = Tiling(64, 256, 4, 3) if first.scale_block else Tiling(64, 128, 4, 4)
        if self._card.shared_bytes < 128 * 1024:
            tiling = tiling._replace(depth=tiling.depth // 2, stages=3)
        programs = self._column_blocks(tiling.columns) * cdiv(tokens, _token_block(tokens))
        # Splitting the inputs gives every processor work, at the price of partial sums to write and read.
        most = min(8 if tokens <= 64 else 2, next_power_of_2(cdiv(first.inputs, 4 * tiling.depth)))
        return tiling._replace(splits=min(most, next_power_of_2(cdiv(3 * self._card.processors, programs))))

    def _column_blocks(self, columns: int) -> int:
        return sum(cdiv(outputs, columns) for outputs in self._sizes)

    def _fused(self, x: Tensor, adapters: Tensor | None, tiling: Tiling) -> Tensor:
        first = self.weights[0]
        # The kernel always takes three layers, and never reads one that has no outputs.
        weights = [*self.weights, first, first][:3]
        planes = None if first.code is None else torch.empty_like(x)
        shrunk = self._shrink(x, adapters, planes)
        tokens = len(x)
        block = _token_block(tokens)
        parts = x.new_empty((tiling.splits, tokens, sum(self._sizes)), dtype=torch.float32)
        matmul.multiply[(cdiv(tokens, block), self._column_blocks(tiling.columns), tiling.splits)](
            x if planes is None else planes,
            *(each.data for each in weights),
            *(each.scales for each in weights),
            *(first.code, self._table, self._bias, adapters, None if adapters is None else shrunk, parts),
            *(tokens, first.inputs, *self._sizes, self.first_layer, len(self.weights)),
            *(block, tiling.columns, tiling.depth, tiling.stages, first.scale_block, RANK_ROOM, len(shrunk)),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return parts

    def _shrink(self, x: Tensor, adapters: Tensor | None, planes: Tensor | None) -> Tensor:
        tokens, inputs = x.shape
        layers, depth, block = len(self.weights), 256 // x.element_size(), _token_block(tokens)
        splits = min(8 if tokens <= 256 else 2, cdiv(inputs, depth))
        lanes = min(4, self._card.processors)
        room = 0 if adapters is None else RANK_ROOM
        shrunk = x.new_empty((splits, tokens, layers, room), dtype=torch.float32)
        if adapters is not None or planes is not None:
            lora.shrink[(cdiv(tokens, block), splits, layers * lanes * lanes)](
                *(x, planes, adapters, None if adapters is None else shrunk),
                *(tokens, inputs, self.first_layer, layers, block, depth, RANK_ROOM, lanes),
                num_stages=3,
            )
        return shrunk

    def _by_library(self, x: Tensor) -> Tensor:
        out = x.new_empty((len(x), sum(self._sizes)))
        for each, target in zip(self.weights, out.split(self._sizes, dim=1), strict=False):
            if each.data is None:
                target.copy_(each.module(x))
            elif each.bias is None:
                torch.mm(x, each.dense(x.dtype).T, out=target)
            else:
                torch.addmm(each.bias, x, each.dense(x.dtype).T, out=target)
        return out


def _token_block(tokens: int) -> int:
    return next((block for block in (16, 32) if tokens <= block), 64)
