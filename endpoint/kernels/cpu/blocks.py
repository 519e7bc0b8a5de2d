"""The decoder blocks of Llama and its kin, all in one call."""

from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from ctypes import addressof, byref
from dataclasses import dataclass

from torch import Tensor

from endpoint.errors import UnavailableError
from endpoint.kernels.cpu.attention import TokenTable, attach
from endpoint.kernels.cpu.library import call, require_floats
from endpoint.kernels.cpu.matrix import Lora, Matrix, spans
from endpoint.kernels.cpu.structures import AttentionStruct, BlockStruct, LoraStruct, NormStruct, PassStruct


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class Block:
    """Attention, then a SiLU-gated MLP, each after a norm and each added to the residual."""

    # Without `key` and `value`, `query` gives all three side by side. Without `up`, `gate` gives both.
    query: Matrix
    key: Matrix | None = None
    value: Matrix | None = None
    output: Matrix
    gate: Matrix
    up: Matrix | None = None
    down: Matrix
    attention_norm: Norm
    mlp_norm: Norm
    # Of each head, before it is turned.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    heads: int
    key_heads: int
    head_size: int
    scale: float
    # How many tokens a token attends to, itself included. Zero means all.
    window: int = 0
    rotates: bool = True
    residual_scale: float = 1.0

    @property
    def projections(self) -> tuple[Matrix | None, ...]:
        return self.query, self.key, self.value, self.output, self.gate, self.up, self.down


class AdapterTable:
    """One adapter's LoRA for each projection of each block."""

    def __init__(self, loras: Sequence[Lora | None]) -> None:
        self._loras = loras
        self._structures = (LoraStruct * len(loras))(
            *(lora.structure if lora else LoraStruct() for lora in loras)
        )
        self.address = addressof(self._structures)
        self.rank = max((lora.rank for lora in loras if lora), default=0)


class NativeBlocks:
    """Raises `UnavailableError` for blocks whose sizes do not fit together."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self._width = blocks[0].query.inputs
        # What the structures point to.
        self._norms: list[Tensor] = []
        self._stores: Sequence[tuple[Tensor, Tensor]] = ()
        self._structures = (BlockStruct * len(blocks))(*map(self._structure, blocks))

    def __len__(self) -> int:
        return len(self._blocks)

    def attach(self, stores: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each block's keys and values, as float32 [slot, head, size]."""
        for structure, own in zip(self._structures, stores, strict=True):
            attach(structure.attention, own)
        self._stores = stores

    def adapter_table(self, loras: Mapping[Matrix, Lora]) -> AdapterTable:
        """From an adapter's LoRAs, by the matrix that each adds to. Those outside the blocks are left out."""
        matrices = [matrix for block in self._blocks for matrix in block.projections]
        for matrix in matrices:
            if matrix and matrix in loras:
                matrix.require_fit(loras[matrix])
        return AdapterTable([loras.get(matrix) if matrix else None for matrix in matrices])

    def run(
        self,
        hidden: Tensor,
        cos: Tensor,
        sin: Tensor,
        table: TokenTable,
        loras: Sequence[tuple[AdapterTable, int, int]] = (),
        wanted: Sequence[int] | None = None,
    ) -> Tensor:
        """The last block's rows for the `wanted` tokens, or for all. They overwrite `hidden`.

        All have a row for each token. The angles may cover only the start of a head. Each sequence's wanted
        tokens are its last, in order.
        """
        count, rotary_size = len(table), cos.shape[-1]
        require_floats(hidden, count, self._width)
        require_floats(cos, count, rotary_size)
        require_floats(sin, count, rotary_size)
        if not self._stores or any(rotary_size > block.head_size for block in self._blocks):
            raise ValueError("the blocks have no stores, or the angles are wider than a head")
        addresses = (table.address, hidden.data_ptr(), cos.data_ptr(), sin.data_ptr())
        work = PassStruct(self._structures, *addresses, len(self), count, rotary_size, spans(loras, count))
        if wanted is None or len(wanted) == count:
            call("run_blocks", byref(work))
            return hidden
        places, tokens = array("q", wanted), table.only(wanted)
        own = [(lora, bisect_left(places, start), bisect_left(places, stop)) for lora, start, stop in loras]
        ending = PassStruct(
            self._structures,
            tokens.address,
            hidden.data_ptr(),
            count=len(places),
            adapters=spans(own, len(places)),
        )
        work.ending, work.wanted = addressof(ending), places.buffer_info()[0]
        call("run_blocks", byref(work))
        return hidden[: len(places)]

    def _structure(self, block: Block) -> BlockStruct:
        width, inner = self._width, block.down.inputs
        queries, keys = block.heads * block.head_size, block.key_heads * block.head_size
        shapes = [
            *(
                [(width, queries), (width, keys), (width, keys)]
                if block.key
                else [(width, queries + 2 * keys), None, None]
            ),
            (queries, width),
            *([(width, inner), (width, inner)] if block.up else [(width, 2 * inner), None]),
            (inner, width),
        ]
        if shapes != [matrix and (matrix.inputs, matrix.outputs) for matrix in block.projections]:
            raise UnavailableError("a layer's size differs from the model's config")
        if block.heads % block.key_heads or not block.residual_scale:
            raise UnavailableError("its query heads do not divide among its key heads, or it has no residual")
        return BlockStruct(
            projections=tuple(matrix and matrix.address for matrix in block.projections),
            attention_norm=self._norm(block.attention_norm, width),
            mlp_norm=self._norm(block.mlp_norm, width),
            query_norm=self._norm(block.query_norm, block.head_size),
            key_norm=self._norm(block.key_norm, block.head_size),
            attention=AttentionStruct(
                heads=block.heads,
                key_heads=block.key_heads,
                size=block.head_size,
                window=block.window,
                scale=block.scale,
            ),
            rotates=block.rotates,
            residual_scale=block.residual_scale,
        )

    def _norm(self, norm: Norm | None, size: int) -> NormStruct:
        if norm is None:
            return NormStruct()
        if not norm.weight.is_cpu or norm.weight.shape != (size,):
            raise UnavailableError("a norm is not on the CPU, or its size differs from the model's config")
        self._norms.append(norm.weight.detach().float().contiguous())
        return NormStruct(self._norms[-1].data_ptr(), norm.epsilon)
