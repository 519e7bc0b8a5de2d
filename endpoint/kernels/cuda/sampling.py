# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
"""From a row of logits to its token in one launch: the mask, temperature, top-k, top-p, min-p and the draw.

One program serves a row, which stays in the L2 cache while it is read again and again. That finds the edge
of a nucleus however wide it is, without sorting the vocabulary.
"""

import triton
import triton.language as tl


@triton.jit
def _tile(start, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return start + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _legal(scores, bits, at, SIZE: tl.constexpr):
    byte = tl.load(bits + (at >> 3), at < SIZE, 0).to(tl.int32)
    return tl.where((byte >> (at & 7)) & 1 != 0, scores, float("-inf"))


@triton.jit
def _copy_legal(source, bits, out, least, SIZE: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr):
    """Makes what the mask forbids impossible, and nothing else lower than `least`. Returns the highest."""
    peaks = tl.full([WIDTH], float("-inf"), tl.float32)
    for start in range(0, SIZE, DEPTH * WIDTH):
        at = _tile(start, DEPTH, WIDTH)
        scores = _legal(tl.maximum(tl.load(source + at, at < SIZE, 0.0), least), bits, at, SIZE)
        tl.store(out + at, scores, at < SIZE)
        peaks = tl.maximum(peaks, tl.max(scores, 0))
    tl.debug_barrier()
    return tl.max(peaks, 0)


@triton.jit
def _warped(scores, at, peak, scale, SIZE: tl.constexpr):
    return (tl.load(scores + at, at < SIZE, float("-inf")) - peak) * scale


@triton.jit
def _floor(
    scores,
    peak,
    scale,
    low,
    goal,
    BY_MASS: tl.constexpr,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A score, from `low` up, such that the fewest best tokens that reach `goal` are those at or above it.

    The goal is their number, or with `BY_MASS` their share of the weight from `low` up. Each round keeps a
    quarter of the range, until one score is left in it.
    """
    high = tl.full([], 1e-6, tl.float32)
    rounds = 0
    while rounds < 20:
        step = (high - low) * 0.25
        first, second, third = low + step, low + 2 * step, low + 3 * step
        sum0, sum1 = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
        sum2, sum3 = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
        least = tl.full([WIDTH], float("inf"), tl.float32)
        most = tl.full([WIDTH], float("-inf"), tl.float32)
        for start in range(0, SIZE, DEPTH * WIDTH):
            logs = _warped(scores, _tile(start, DEPTH, WIDTH), peak, scale, SIZE)
            weights = tl.exp(logs) if BY_MASS else tl.full([DEPTH, WIDTH], 1.0, tl.float32)
            sum0 += tl.sum(tl.where(logs >= low, weights, 0.0), 0)
            sum1 += tl.sum(tl.where(logs >= first, weights, 0.0), 0)
            sum2 += tl.sum(tl.where(logs >= second, weights, 0.0), 0)
            sum3 += tl.sum(tl.where(logs >= third, weights, 0.0), 0)
            least = tl.minimum(least, tl.min(tl.where(logs >= low, logs, float("inf")), 0))
            most = tl.maximum(most, tl.max(tl.where(logs < high, logs, float("-inf")), 0))
        if BY_MASS:
            # The peak's weight is 1, so no goal is lower than one token.
            goal = tl.where(rounds == 0, tl.maximum(goal * tl.sum(sum0, 0), 0.5), goal)
        reach1, reach2, reach3 = tl.sum(sum1, 0) >= goal, tl.sum(sum2, 0) >= goal, tl.sum(sum3, 0) >= goal
        lowest, highest = tl.min(least, 0), tl.max(most, 0)
        low = tl.maximum(
            lowest, tl.where(reach3, third, tl.where(reach2, second, tl.where(reach1, first, low)))
        )
        high = tl.where(reach3, high, tl.where(reach2, third, tl.where(reach1, second, first)))
        rounds = tl.where(lowest < highest, rounds + 1, 20)
    return low


@triton.jit
def _pick(weights, uniform, COUNT: tl.constexpr):
    """A place in proportion to the weights. If they are NaN, it is still one of theirs."""
    totals = tl.where(weights > 0, tl.cumsum(weights.to(tl.float64), 0), -1.0)
    reached = totals >= (1 - uniform) * tl.max(totals, 0)
    return tl.min(tl.where(reached, tl.arange(0, COUNT), COUNT - 1), 0)


@triton.jit
def _report(logits, bits, token, out, SIZE: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr):
    """The model's own log-probabilities of the token and the mask, and its favourite with that one's."""
    peaks = tl.full([WIDTH], -1e30, tl.float32)
    legal_peaks = tl.full([WIDTH], -1e30, tl.float32)
    for start in range(0, SIZE, DEPTH * WIDTH):
        at = _tile(start, DEPTH, WIDTH)
        own = tl.load(logits + at, at < SIZE, float("-inf"))
        peaks = tl.maximum(peaks, tl.max(own, 0))
        legal_peaks = tl.maximum(legal_peaks, tl.max(_legal(own, bits, at, SIZE), 0))
    peak, legal_peak = tl.max(peaks, 0), tl.max(legal_peaks, 0)
    sums, legal_sums = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
    best = tl.full([WIDTH], SIZE - 1, tl.int32)
    for start in range(0, SIZE, DEPTH * WIDTH):
        at = _tile(start, DEPTH, WIDTH)
        own = tl.load(logits + at, at < SIZE, float("-inf"))
        sums += tl.sum(tl.exp(own - peak), 0)
        legal_sums += tl.sum(tl.exp(_legal(own, bits, at, SIZE) - legal_peak), 0)
        best = tl.minimum(best, tl.min(tl.where(own == peak, at, SIZE), 0))
    total = tl.log(tl.sum(sums, 0))
    tl.store(out, (tl.load(logits + token) - peak - total).to(tl.float64))
    tl.store(out + 1, (legal_peak - peak + tl.log(tl.sum(legal_sums, 0)) - total).to(tl.float64))
    tl.store(out + 2, tl.min(best, 0).to(tl.float64))
    tl.store(out + 3, (-total).to(tl.float64))


@triton.jit
def draw_tokens(
    logits,
    penalized,
    masks,
    table,
    scratch,
    out,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Draws as decoding/logits.py does: a block of ids, and then an id in it. Grid: (rows,).

    A row of `table` is the temperature (0 for greedy), top-k, top-p, the log of min-p, two uniform
    numbers, and whether to report. A row of `scratch` has room for `STRIDE` scores, and for the sum of each
    of `BLOCKS` blocks. A row of `out` is the token, and then the four numbers of `_report`.
    """
    row = tl.program_id(0).to(tl.int64)
    scores = scratch + row * (STRIDE + BLOCKS)
    sums = scores + STRIDE
    bits = masks + row * ((SIZE + 7) // 8)
    table += row * 7
    peak = _copy_legal(penalized + row * SIZE, bits, scores, float("-inf"), SIZE, DEPTH, WIDTH)
    if peak == float("-inf"):
        # The grammar outranks a model that rules out every legal token, and `min_new_tokens`.
        peak = _copy_legal(logits + row * SIZE, bits, scores, -1e30, SIZE, DEPTH, WIDTH)
    temperature = tl.load(table).to(tl.float32)
    if temperature == 0:
        best = tl.full([WIDTH], SIZE, tl.int32)
        for start in range(0, SIZE, DEPTH * WIDTH):
            at = _tile(start, DEPTH, WIDTH)
            is_peak = tl.load(scores + at, at < SIZE, float("-inf")) == peak
            best = tl.minimum(best, tl.min(tl.where(is_peak, at, SIZE), 0))
        token = tl.min(best, 0)
    else:
        scale = 1 / temperature
        top_k, top_p = tl.load(table + 1).to(tl.float32), tl.load(table + 2).to(tl.float32)
        # Below this, float32 gives a token no weight.
        floor = tl.full([], -104.0, tl.float32)
        if top_k < SIZE:
            floor = _floor(scores, peak, scale, floor, top_k, False, SIZE, DEPTH, WIDTH)
        if top_p < 1:
            # All the tokens below -32 together weigh less than float32 can add to the peak's.
            floor = _floor(scores, peak, scale, tl.maximum(floor, -32.0), top_p, True, SIZE, DEPTH, WIDTH)
        floor = tl.maximum(floor, tl.load(table + 3).to(tl.float32))
        for first in range(0, SIZE, DEPTH * WIDTH):
            logs = _warped(scores, _tile(first, DEPTH * WIDTH // BLOCK, BLOCK), peak, scale, SIZE)
            blocks = first // BLOCK + tl.arange(0, DEPTH * WIDTH // BLOCK)
            tl.store(sums + blocks, tl.sum(tl.where(logs >= floor, tl.exp(logs), 0.0), 1), blocks < BLOCKS)
        tl.debug_barrier()
        every = tl.arange(0, BLOCKS)
        block = _pick(tl.load(sums + every, every * BLOCK < SIZE, 0.0), tl.load(table + 4), BLOCKS)
        own = _warped(scores, block * BLOCK + tl.arange(0, BLOCK), peak, scale, SIZE)
        token = block * BLOCK + _pick(tl.where(own >= floor, tl.exp(own), 0.0), tl.load(table + 5), BLOCK)
    token = tl.minimum(token, SIZE - 1)
    tl.store(out + row * 5, token.to(tl.float64))
    if tl.load(table + 6) != 0:
        _report(logits + row * SIZE, bits, token, out + row * 5 + 1, SIZE, DEPTH, WIDTH)
