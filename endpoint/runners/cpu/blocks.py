"""A Llama-style model's decoder blocks, described to the native kernels."""

from collections.abc import Sequence
from ctypes import addressof, c_void_p
from typing import Any

import torch
from torch import Tensor

from endpoint.errors import UnavailableError
from endpoint.kernels.cpu.library import kernels
from endpoint.kernels.cpu.matrix import Format, Matrix
from endpoint.kernels.cpu.structures import (
    BlockStruct,
    LoraStruct,
    ModelStruct,
    NormStruct,
    PassStruct,
    ProjectionStruct,
)
from endpoint.model.adapters.routing import Router
from endpoint.runners.cpu.linear import PackedLinear
from endpoint.runners.llama import DecoderBlock, DecoderStack, Projection, RmsNorm


class NativeBlocks:
    """Shares the model's packed weights. Raises `UnavailableError` for a model that it cannot run."""

    def __init__(self, decoder: DecoderStack) -> None:
        self._library = kernels()
        self._width = decoder.width
        self.key_heads = decoder.key_heads
        self.head_size = decoder.head_size
        lanes = self._library.lanes()
        if any(size % lanes for size in (decoder.width, decoder.feed_width, decoder.head_size)):
            raise UnavailableError(f"its sizes are not multiples of {lanes}")
        self._router: Router | None = None
        # What the structures point to.
        self._kept: list[object] = []
        self._most_rank = 0
        self._blocks = (BlockStruct * len(decoder.blocks))(*map(self._block, decoder.blocks))
        self._model = ModelStruct(
            blocks=self._blocks,
            block_count=len(decoder.blocks),
            width=decoder.width,
            heads=decoder.heads,
            key_heads=decoder.key_heads,
            head_size=decoder.head_size,
            feed_width=decoder.feed_width,
            most_rank=self._most_rank,
        )

    def __len__(self) -> int:
        return len(self._blocks)

    def attach(self, stores: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each block's keys and values, as float32 [slot, head, dimension]."""
        self._stores = stores
        for block, (keys, values) in zip(self._blocks, stores, strict=True):
            block.keys = keys.data_ptr()
            block.values = values.data_ptr()

    def run(self, hidden: Tensor, cos: Tensor, sin: Tensor, tokens: Tensor) -> None:
        """Changes `hidden` in place. All have one row for each token; `tokens` holds kernels.c's `token`."""
        for tensor, size in ((hidden, self._width), (cos, self.head_size), (sin, self.head_size)):
            is_plain = tensor.dtype == torch.float32 and tensor.is_contiguous()
            if not is_plain or tensor.shape != (len(tokens), size):
                raise ValueError(f"expected float32 rows of {size}, not {tensor.dtype} {tensor.shape}")
        work = PassStruct(tokens.data_ptr(), len(tokens), hidden.data_ptr(), cos.data_ptr(), sin.data_ptr())
        if self._router:
            chosen = self._router.selection
            pairs = zip(chosen.masks, chosen.spans, strict=True)
            addresses = [mask.data_ptr() if span else None for mask, span in pairs]
            work.masks = (c_void_p * len(addresses))(*addresses)
            work.mask_rows = len(chosen.rows)
        if self._library.run_blocks(addressof(self._model), addressof(work), torch.get_num_threads()):
            raise MemoryError(f"no memory for a pass of {len(tokens)} tokens")

    def _block(self, block: DecoderBlock) -> BlockStruct:
        return BlockStruct(
            query=self._projection(block.query),
            key=self._projection(block.key),
            value=self._projection(block.value),
            output=self._projection(block.output),
            gate=self._projection(block.gate),
            up=self._projection(block.up),
            down=self._projection(block.down),
            attention_norm=self._norm(block.attention_norm),
            feed_norm=self._norm(block.feed_norm),
            query_norm=self._norm(block.query_norm),
            key_norm=self._norm(block.key_norm),
            window=block.window,
            scale=block.scale,
        )

    def _projection(self, projection: Projection) -> ProjectionStruct:
        base = projection.base
        if type(base) is not PackedLinear or not isinstance(base.matrix, Matrix):
            raise UnavailableError(f"its blocks hold a {type(base).__name__}")
        loras = []
        if projection.routed:
            self._router = projection.routed.router
            loras = [self._lora(block, projection) for block in projection.routed.blocks]
        address = self._address(base.matrix, projection.inputs, projection.outputs)
        return ProjectionStruct(address, (LoraStruct * len(loras))(*loras), len(loras))

    def _lora(self, block: Any, projection: Projection) -> LoraStruct:
        rank = len(block.down)
        self._most_rank = max(self._most_rank, rank)
        down = self._address(Matrix(Format.FLOAT32, block.down.float()), projection.inputs, rank)
        up = self._address(Matrix(Format.FLOAT32, block.up.T.float()), rank, projection.outputs)
        return LoraStruct(down, up, block.layout)

    def _address(self, matrix: Matrix, inputs: int, outputs: int) -> int:
        if (matrix.inputs, matrix.outputs) != (inputs, outputs):
            raise UnavailableError("a layer's size differs from the model's config")
        self._kept.append(matrix)
        return matrix.address

    def _norm(self, norm: RmsNorm | None) -> NormStruct:
        if norm is None:
            return NormStruct()
        if not norm.weight.is_cpu:
            raise UnavailableError("a norm is not on the CPU")
        weights = norm.weight.float().contiguous()
        self._kept.append(weights)
        return NormStruct(weights.data_ptr(), norm.epsilon)
