# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
"""Causal attention that reads the pool in place, for decoding, drafts and prefill alike."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from endpoint.kernels.cuda.card import Card

# A pass of up to this many tokens has only narrow tiles, and splits each history among several programs.
FEW_TOKENS = 64
_NO_WINDOW = 2**30


class Tiles(NamedTuple):
    """A batch's histories, as `_attend` describes them. Narrow tiles are for decoding and drafts."""

    narrow: Tensor
    wide: Tensor
    histories: Tensor


class Tiling(NamedTuple):
    # Query rows in a program. A token has one for each head that shares a key head.
    rows: int
    keys: int
    warps: int
    stages: int


# Best first. Each later one needs less shared memory.
_NARROW = (Tiling(16, 64, 4, 3), Tiling(16, 32, 4, 2), Tiling(16, 16, 4, 1))
_WIDE = (Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(32, 16, 4, 1), _NARROW[-1])


class PagedAttention:
    """Launches the kernels for layers whose heads have these numbers and this size."""

    def __init__(self, heads: int, key_heads: int, size: int, card: Card) -> None:
        self._card = card
        self._head_block = max(16, triton.next_power_of_2(size))
        group = heads // key_heads
        self._narrow, self._wide = (self._fitting(tilings, group) for tilings in (_NARROW, _WIDE))
        # The most tokens in a narrow tile, and in a wide one.
        self.tile_tokens = (self._narrow.rows // group, self._wide.rows // group)

    def __call__(
        self,
        queries: Tensor,
        stores: tuple[Tensor, Tensor],
        tiles: Tiles,
        scale: float,
        window: int | None = None,
        cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`queries` and the result are contiguous [token, head, size]. The stores hold these tokens too."""
        tokens, heads, size = queries.shape
        key_heads = stores[0].shape[1]
        out = torch.empty_like(queries)
        scoring = (float(scale), float(cap or 0), min(window or _NO_WINDOW, _NO_WINDOW))

        def attend(own: Tensor, tiling: Tiling, target: Tensor, log_totals: Tensor | None = None) -> None:
            splits = 1 if log_totals is None else log_totals.shape[-1]
            tensors = (queries, *stores, sinks, tiles.histories, own, target, log_totals)
            sizes = (heads, key_heads, size, self._head_block, tiling.rows, tiling.keys, bool(cap))
            _attend[(len(own) // 4, key_heads, splits)](
                *tensors, *scoring, *sizes, num_warps=tiling.warps, num_stages=tiling.stages
            )

        if tokens > FEW_TOKENS:
            attend(tiles.wide, self._wide, out)
            attend(tiles.narrow, self._narrow, out)
            return out
        # Few tiles would leave most of the GPU idle while each reads a long history.
        splits = min(16 if tokens <= 16 else 4, triton.next_power_of_2(self._card.processors))
        partial = queries.new_empty((tokens, heads, splits, size), dtype=torch.float32)
        log_totals = queries.new_empty((tokens, heads, splits), dtype=torch.float32)
        attend(tiles.narrow, self._narrow, partial, log_totals)
        rows = tokens * heads
        _merge[(triton.cdiv(rows, 2),)](partial, log_totals, out, rows, size, self._head_block, 2, splits)
        return out

    def _fitting(self, tilings: tuple[Tiling, ...], group: int) -> Tiling:
        def fits(tiling: Tiling) -> bool:
            # The queries, the keys and values of each stage, and the scores.
            numbers = (tiling.rows + 2 * tiling.stages * tiling.keys) * self._head_block
            return 2 * (numbers + tiling.rows * tiling.keys) <= self._card.shared_bytes

        widened = [each._replace(rows=max(each.rows, triton.next_power_of_2(group))) for each in tilings]
        # Without tensor cores, a large tile takes minutes to compile and spills its registers.
        return next(filter(fits, widened if self._card.tensor_cores else ()), widened[-1])


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries,
    keys,
    values,
    sinks,
    histories,
    tiles,
    out,
    log_totals,
    scale,
    cap,
    window,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CAPPED: tl.constexpr,
):
    """Grid: (tiles, KEY_HEADS, splits).

    A tile is up to ROWS // GROUP consecutive tokens of one sequence. It is given as where the sequence's
    slots begin in `histories`, its first token in the batch, its number of tokens and its first position.
    Lengths are thus data, and one CUDA graph serves every history.

    With `log_totals`, each split takes a share of the history, `out` is [token, head, split, HEAD], and
    `_merge` must follow.
    """
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    LOG2_E: tl.constexpr = 1.4426950408889634
    tile = tiles + 4 * tl.program_id(0)
    count = tl.load(tile + 2).to(tl.int32)
    if count == 0:
        return
    history = histories + tl.load(tile)
    first = tl.load(tile + 1).to(tl.int32)
    start = tl.load(tile + 3).to(tl.int32)
    key_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)

    # The query heads that share a key head are rows of one product, so the keys are read once for all.
    row = tl.arange(0, ROWS)
    live = row // GROUP < count
    position = start + row // GROUP
    head = key_head * GROUP + row % GROUP
    query_row = (first + row // GROUP) * HEADS + head
    d = tl.arange(0, HEAD_BLOCK)
    own = live[:, None] & (d < HEAD)[None, :]
    query = tl.load(queries + query_row[:, None] * HEAD + d[None, :], own, 0.0)

    oldest = tl.maximum(start + 1 - window, 0)
    length = start + count
    share = (length - oldest + splits * KEYS - 1) // (splits * KEYS) * KEYS
    begin = oldest + split * share
    end = tl.minimum(begin + share, length)

    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    if sinks is not None:
        # A sink is one more score, whose value is zero. Only the first split counts it.
        peak = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * LOG2_E, peak)
        total += (split == 0).to(tl.float32)
    mixed = tl.full([ROWS, HEAD_BLOCK], 0.0, tl.float32)
    for block in range(begin, end, KEYS):
        at = block + tl.arange(0, KEYS)
        slot = tl.load(history + at, at < end, 0)
        offsets = (slot[:, None] * KEY_HEADS + key_head) * HEAD + d[None, :]
        known = (at < end)[:, None] & (d < HEAD)[None, :]
        key = tl.load(keys + offsets, known, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAPPED:
            # This is cap * tanh(scores / cap). The interpreter has no tanh.
            scores = cap - 2 * cap / (tl.exp2(scores * (2 * LOG2_E / cap)) + 1)
        behind = position[:, None] - at[None, :]
        visible = (behind >= 0) & (behind < window) & (at < end)[None, :]
        scores = tl.where(visible, scores * LOG2_E, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        fade = tl.exp2(peak - higher)
        value = tl.load(values + offsets, known, 0.0)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        peak = higher

    # A split with no keys, and a tile of padding, give zeros.
    total = tl.maximum(total, 1e-30)
    out_row = query_row * splits + split
    tl.store(out + out_row[:, None] * HEAD + d[None, :], mixed / total[:, None], own)
    if log_totals is not None:
        tl.store(log_totals + out_row, peak + tl.log2(total), live)


@triton.jit(do_not_specialize=["rows"])
def _merge(
    partial,
    log_totals,
    out,
    rows,
    HEAD: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Weighs the splits of `_attend`. A row is one head of one token. Grid: (rows / ROWS,)."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    part = row[:, None] * SPLITS + tl.arange(0, SPLITS)[None, :]
    logs = tl.load(log_totals + part, live[:, None], 0.0)
    weights = tl.exp2(logs - tl.max(logs, 1)[:, None])
    d = tl.arange(0, HEAD_BLOCK)
    own = live[:, None] & (d < HEAD)[None, :]
    parts = tl.load(partial + part[:, :, None] * HEAD + d[None, None, :], own[:, None, :], 0.0)
    mixed = tl.sum(weights[:, :, None] * parts, 1) / tl.sum(weights, 1)[:, None]
    tl.store(out + row[:, None] * HEAD + d[None, :], mixed, own)
