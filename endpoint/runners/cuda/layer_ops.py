"""Launches the kernels between the products of a fused block. `parts` are a product's partial sums."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from endpoint.kernels.cuda import elementwise
from endpoint.runners.cuda.batch import FEW_TOKENS, Batch
from endpoint.runners.cuda.pool_attention import INTERPRETED

if TYPE_CHECKING:
    from endpoint.runners.llama import RmsNorm


def add_norm(residual: Tensor, parts: Tensor | None, norm: "RmsNorm", out: Tensor) -> None:
    tokens, width = residual.shape
    step = 128 if INTERPRETED else 1
    block = next_power_of_2(width)
    # With more threads than columns, some would read a copy of the residual while others overwrite it.
    warps = min(16 if tokens <= FEW_TOKENS else 8, cdiv(block, 128))
    elementwise.add_norm[(cdiv(tokens, step),)](
        residual,
        parts,
        norm.weight,
        out,
        tokens,
        float(norm.epsilon),
        WIDTH=width,
        BLOCK=block,
        TOKENS=step,
        SPLITS=0 if parts is None else len(parts),
        num_warps=warps,
    )


def gated_silu(parts: Tensor, dtype: torch.dtype) -> Tensor:
    splits, tokens, both = parts.shape
    width = both // 2
    out = parts.new_empty((tokens, width), dtype=dtype)
    step = 128 if INTERPRETED else 1
    block = 256 if INTERPRETED else 1024
    elementwise.gated_silu[(cdiv(tokens, step), cdiv(width, block))](
        parts, out, tokens, WIDTH=width, BLOCK=block, TOKENS=step, SPLITS=splits
    )
    return out


def rotate_and_store(
    parts: Tensor,
    norms: "RmsNorm | None",
    angles: tuple[Tensor, Tensor],
    batch: Batch,
    stores: tuple[Tensor, Tensor],
) -> Tensor:
    """Gives the queries, and puts the keys and values in the pool. `angles` are cosines and sines."""
    splits, tokens, width = parts.shape
    _, key_heads, size = stores[0].shape
    heads = width // size - 2 * key_heads
    queries = stores[0].new_empty((tokens, heads, size))
    step = 128 if INTERPRETED else 4
    elementwise.rotate_and_store[(cdiv(tokens, step), heads + 2 * key_heads)](
        parts,
        norms.weight if norms else None,
        *angles,
        batch.positions,
        batch.slots,
        queries,
        *stores,
        tokens,
        float(norms.epsilon if norms else 0),
        HEADS=heads,
        KEY_HEADS=key_heads,
        HEAD=size,
        HALF_BLOCK=next_power_of_2(size // 2),
        TOKENS=step,
        SPLITS=splits,
        num_warps=2,
    )
    return queries
