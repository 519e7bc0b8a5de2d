# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
"""What lies between the products of a decoder block: norms, RoPE and the gate.

A product leaves partial sums as [split, token, output], and these kernels add them up as they read. That
fills the GPU when there are few tokens and needs no atomics, so every run gives the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


@triton.jit
def summed(parts, offsets, mask, part_size, SPLITS: tl.constexpr):
    total = tl.load(parts + offsets, mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(parts + split * part_size + offsets, mask, 0.0)
    return total


@triton.jit
def add_parts(parts, out, size, BLOCK: tl.constexpr, SPLITS: tl.constexpr):
    """Grid: (size / BLOCK,)."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, summed(parts, at, at < size, size, SPLITS), at < size)


@triton.jit
def _add_norm(
    residual,
    parts,
    weight,
    out,
    scale,
    epsilon,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Grid: (tokens,)."""
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0) * WIDTH + column
    x = tl.load(residual + at, inside, 0.0)
    if parts is not None:
        added = summed(parts, at, inside, tl.num_programs(0) * WIDTH, SPLITS)
        x = (x.to(tl.float32) + scale * added).to(x.dtype)
        tl.store(residual + at, x, inside)
    wide = x.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + epsilon)
    tl.store(out + at, normed * tl.load(weight + column, inside, 0.0).to(tl.float32), inside)


def add_norm(residual: Tensor, parts: Tensor | None, scale: float, norm: Norm) -> Tensor:
    """Adds `parts` times `scale` to `residual`, and gives its RMS norm."""
    tokens, width = residual.shape
    out = torch.empty_like(residual)
    block = triton.next_power_of_2(width)
    # With more threads than columns, some would read a copy of the residual while others overwrite it.
    warps = min(16 if tokens <= 64 else 8, triton.cdiv(block, 128))
    splits = 0 if parts is None else len(parts)
    _add_norm[(tokens,)](
        residual, parts, norm.weight, out, float(scale), norm.epsilon, width, block, splits, num_warps=warps
    )
    return out


@triton.jit
def _gated_silu(parts, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr):
    """Grid: (tokens, WIDTH / BLOCK)."""
    token = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = token * (2 * WIDTH) + column
    part_size = tl.num_programs(0) * (2 * WIDTH)
    gate = summed(parts, at, column < WIDTH, part_size, SPLITS)
    up = summed(parts, at + WIDTH, column < WIDTH, part_size, SPLITS)
    tl.store(out + token * WIDTH + column, gate / (1 + tl.exp(-gate)) * up, column < WIDTH)


def gated_silu(parts: Tensor, dtype: torch.dtype) -> Tensor:
    """`parts` holds the gate and then the up projection."""
    splits, tokens, both = parts.shape
    out = parts.new_empty((tokens, both // 2), dtype=dtype)
    _gated_silu[(tokens, triton.cdiv(both // 2, 1024))](parts, out, both // 2, 1024, splits)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _rotate_and_store(
    parts,
    norms,
    cos,
    sin,
    positions,
    slots,
    queries,
    keys,
    values,
    tokens,
    epsilon,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Grid: (tokens / TOKENS, HEADS + 2 * KEY_HEADS)."""
    HALF: tl.constexpr = HEAD // 2
    WIDTH: tl.constexpr = (HEADS + 2 * KEY_HEADS) * HEAD
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    head = tl.program_id(1)
    d = tl.arange(0, HALF_BLOCK)[None, :]
    live = token < tokens
    inside = live[:, None] & (d < HALF)
    at = token[:, None] * WIDTH + head * HEAD + d
    first = summed(parts, at, inside, tokens * WIDTH, SPLITS)
    second = summed(parts, at + HALF, inside, tokens * WIDTH, SPLITS)

    if head < HEADS + KEY_HEADS:
        if norms is not None:
            weight = norms + (head >= HEADS).to(tl.int32) * HEAD + d
            factor = tl.rsqrt(tl.sum(first * first + second * second, 1) / HEAD + epsilon)[:, None]
            first = first * factor * tl.load(weight, d < HALF, 0.0)
            second = second * factor * tl.load(weight + HALF, d < HALF, 0.0)
        if cos is not None:
            angle = tl.load(positions + token, live, 0)[:, None] * HALF + d
            cosine = tl.load(cos + angle, inside, 0.0)
            sine = tl.load(sin + angle, inside, 0.0)
            turned = first * cosine - second * sine
            second = second * cosine + first * sine
            first = turned

    slot = tl.load(slots + token, live, 0)[:, None]
    if head < HEADS:
        target = queries + (token[:, None] * HEADS + head) * HEAD + d
    elif head < HEADS + KEY_HEADS:
        target = keys + (slot * KEY_HEADS + head - HEADS) * HEAD + d
    else:
        target = values + (slot * KEY_HEADS + head - HEADS - KEY_HEADS) * HEAD + d
    tl.store(target, first, inside)
    tl.store(target + HALF, second, inside)


def rotate_and_store(
    parts: Tensor,
    norms: Norm | None,
    angles: tuple[Tensor, Tensor] | None,
    positions: Tensor,
    slots: Tensor,
    stores: tuple[Tensor, Tensor],
) -> Tensor:
    """Splits the fused projection, applies RoPE, puts the keys and values in the pool, and gives the queries.

    `norms` has the weights of the queries' norm and then of the keys'. `angles` are cosines and sines.
    """
    splits, tokens, width = parts.shape
    _, key_heads, size = stores[0].shape
    heads = width // size - 2 * key_heads
    queries = stores[0].new_empty((tokens, heads, size))
    weight, epsilon = norms or (None, 0.0)
    inputs = (parts, weight, *(angles or (None, None)), positions, slots)
    sizes = (heads, key_heads, size, triton.next_power_of_2(size // 2), 4, splits)
    _rotate_and_store[(triton.cdiv(tokens, 4), heads + 2 * key_heads)](
        *inputs, queries, *stores, tokens, epsilon, *sizes, num_warps=2
    )
    return queries
