# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
"""Causal attention that reads the pool in place, for decoding, drafts and prefill alike."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["window"])
def attend(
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
    `merge` must follow.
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
def merge(
    partial,
    log_totals,
    out,
    rows,
    HEAD: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Weighs the splits of `attend` by their totals. A row is one head of one token. Grid: (rows / ROWS,)."""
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
