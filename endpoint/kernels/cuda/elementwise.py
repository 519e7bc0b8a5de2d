# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
"""What lies between the products of a decoder block: norms, RoPE and the gate.

A product leaves partial sums as [split, token, output], and these kernels add them up as they read. That
fills the GPU when there are few tokens and needs no atomics, so every run gives the same bits.
"""

import triton
import triton.language as tl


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


@triton.jit(do_not_specialize=["tokens"])
def add_norm(
    residual,
    parts,
    weight,
    out,
    tokens,
    epsilon,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Adds `parts`, if any, to `residual`, and puts its RMS norm in `out`. Grid: (tokens / TOKENS,)."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    column = tl.arange(0, BLOCK)
    inside = (token < tokens)[:, None] & (column < WIDTH)[None, :]
    at = token[:, None] * WIDTH + column[None, :]
    x = tl.load(residual + at, inside, 0.0)
    if parts is not None:
        x = (x.to(tl.float32) + summed(parts, at, inside, tokens * WIDTH, SPLITS)).to(x.dtype)
        tl.store(residual + at, x, inside)
    wide = x.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 1) / WIDTH + epsilon)[:, None]
    tl.store(out + at, normed * tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)[None, :], inside)


@triton.jit(do_not_specialize=["tokens"])
def gated_silu(
    parts, out, tokens, WIDTH: tl.constexpr, BLOCK: tl.constexpr, TOKENS: tl.constexpr, SPLITS: tl.constexpr
):
    """`parts` holds the gate and then the up projection. Grid: (tokens / TOKENS, WIDTH / BLOCK)."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = (token < tokens)[:, None] & (column < WIDTH)[None, :]
    at = token[:, None] * (2 * WIDTH) + column[None, :]
    gate = summed(parts, at, inside, tokens * (2 * WIDTH), SPLITS)
    up = summed(parts, at + WIDTH, inside, tokens * (2 * WIDTH), SPLITS)
    tl.store(out + token[:, None] * WIDTH + column[None, :], gate / (1 + tl.exp(-gate)) * up, inside)


@triton.jit(do_not_specialize=["tokens"])
def rotate_and_store(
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
    """Splits the fused projection, applies RoPE and writes the pool.

    `norms`, if given, holds the weights of the queries' norm and then of the keys'.
    Grid: (tokens / TOKENS, HEADS + 2 * KEY_HEADS).
    """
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
