"""From one row of logits to one token, in NumPy."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from endpoint.request import Sampling

Floats = NDArray[np.floating]
Ids = NDArray[np.intp]
Mask = NDArray[np.bool_]
IMPOSSIBLE = -np.inf

# A running sum over a whole vocabulary is slow, so a draw first chooses a block of this many ids.
BLOCK = 256
_IMPOSSIBLE_BITS = np.float32(IMPOSSIBLE).view(np.int32)


def log_sum(logs: Floats) -> float:
    peak = logs.max(initial=IMPOSSIBLE)
    if peak == IMPOSSIBLE:
        return IMPOSSIBLE
    return float(peak) + float(np.log(np.exp(logs - peak).sum(dtype=np.float64)))


def only(scores: Floats, allowed: Mask) -> Floats:
    """`scores` with every token that is not allowed made impossible."""
    # Each token gets a ceiling of plus or minus infinity, by setting the sign bit. np.where would branch on
    # each token, and is up to ten times slower.
    ceilings = np.left_shift(allowed, 31, dtype=np.int32)
    ceilings ^= _IMPOSSIBLE_BITS
    return np.minimum(scores, ceilings.view(np.float32))


def best(scores: Floats, count: int) -> Ids:
    """The ids of up to `count` highest scores that are possible at all, best first."""
    ids = np.flatnonzero(scores > IMPOSSIBLE)
    if len(ids) > count:
        ids = ids[np.argpartition(scores[ids], -count)[-count:]]
    return ids[np.argsort(-scores[ids], kind="stable")]


def take_uniforms(rng: np.random.Generator, size: int) -> tuple[float, float]:
    """The numbers that `draw` would take among `size` tokens: for the block, and for the id within it."""
    numbers = rng.random(2 if size > BLOCK else 1).tolist()
    return numbers[0], numbers[-1]


def draw(logs: Floats, uniform: Callable[[], float]) -> int | None:
    """An index in proportion to exp(logs), or None if all are impossible."""
    peak = logs.max(initial=IMPOSSIBLE)
    if peak == IMPOSSIBLE:
        return None
    weights = np.exp(logs - peak)
    start = 0
    if len(weights) > BLOCK:
        start = BLOCK * _pick(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)), uniform())
    return start + _pick(weights[start : start + BLOCK], uniform())


def _pick(weights: Floats, uniform: float) -> int:
    totals = weights.cumsum(dtype=np.float64)
    return int(totals.searchsorted((1 - uniform) * totals[-1]))


def warp(scores: Floats, options: Sampling) -> Floats:
    """Temperature, then top-k, top-p, min-p and typical-p, in transformers' order. Not normalised."""
    peak = scores.max()
    if peak == IMPOSSIBLE:
        return scores
    scores = scores - peak
    if options.temperature not in (None, 1):
        scores /= np.float32(options.temperature)
    if options.top_k and 0 < options.top_k < len(scores):
        scores = only(scores, scores >= np.partition(scores, -options.top_k)[-options.top_k])
    if options.top_p is not None and options.top_p < 1:
        scores = only(scores, scores >= _nucleus_floor(scores, options.top_p))
    if options.min_p:
        scores = only(scores, scores >= np.log(options.min_p))
    if options.typical_p is not None and options.typical_p < 1:
        scores = only(scores, _typical(scores, options.typical_p))
    return scores


def _nucleus_floor(scores: Floats, top_p: float) -> float:
    """The lowest score inside the nucleus. The highest score is 0."""
    total = float(np.exp(scores).sum(dtype=np.float64))
    # Tokens below this weigh less than 1 - top_p together, so there is no need to sort them.
    negligible = min(0.0, float(np.log((1 - top_p) * total / len(scores))))
    ranked = np.sort(scores[scores >= negligible])[::-1]
    last = int(np.exp(ranked).cumsum(dtype=np.float64).searchsorted(top_p * total))
    return float(ranked[min(last, len(ranked) - 1)])


def _typical(scores: Floats, mass: float) -> Mask:
    ids = np.flatnonzero(scores > IMPOSSIBLE)
    logs = scores[ids] - log_sum(scores)
    odds = np.exp(logs)
    distance = np.abs(logs - (odds * logs).sum())
    order = np.argsort(distance)
    last = min(int(odds[order].cumsum(dtype=np.float64).searchsorted(mass)), len(ids) - 1)
    kept = np.zeros(len(scores), dtype=np.bool_)
    kept[ids[distance <= distance[order[last]]]] = True
    return kept
