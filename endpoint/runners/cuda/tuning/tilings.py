"""Finding tiles for attention that fit the card's shared memory and give the right numbers."""

from array import array
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from endpoint.errors import UnavailableError
from endpoint.runners.cuda.batch import BatchBuffer
from endpoint.runners.cuda.pool_attention import (
    NARROW_TILINGS,
    WIDE_TILINGS,
    AttentionTiling,
    PoolAttention,
    Scoring,
)
from endpoint.runners.cuda.tuning.choice import KernelNeeds
from endpoint.runners.cuda.tuning.comparison import fault_of
from endpoint.runners.interface import Segment
from endpoint.runners.slots import RESERVED_SLOTS

# The size of a pass, and the cached and new tokens of each of its sequences.
Trial = tuple[int, Sequence[tuple[int, int]]]

_NARROW_TRIALS: list[Trial] = [(16, [(0, 1), (1100, 3), (64, 1)]), (48, [(300, 1), (5, 37)])]
_WIDE_TRIALS: list[Trial] = [(256, [(0, 37), (150, 170), (9, 1), (300, 2)])]


def choose_tilings(needs: KernelNeeds) -> tuple[AttentionTiling, AttentionTiling]:
    heads = needs.heads
    # Without tensor cores, a large tile takes minutes to compile and spills its registers.
    first = 0 if needs.has_tensor_cores else -1
    narrow = _first_sound(
        needs,
        NARROW_TILINGS[first:],
        lambda each: PoolAttention(heads, each, WIDE_TILINGS[-1]),
        _NARROW_TRIALS,
    )
    wide = _first_sound(
        needs, WIDE_TILINGS[first:], lambda each: PoolAttention(heads, narrow, each), _WIDE_TRIALS
    )
    return narrow, wide


def _first_sound(
    needs: KernelNeeds,
    tilings: Sequence[AttentionTiling],
    attention_with: Callable[[AttentionTiling], PoolAttention],
    trials: list[Trial],
) -> AttentionTiling:
    heads = needs.heads
    sinks = torch.randn(heads.queries, device=needs.device).to(needs.dtype) if needs.has_sinks else None
    cap = 2.0 if needs.capped else None
    scorings = [Scoring(heads.size**-0.5, window, cap, sinks) for window in (None, 100)]
    for tiling in tilings:
        compare = partial(attend_both_ways, attention_with(tiling), needs.dtype, needs.device)
        runs = [partial(compare, trial, scoring) for trial in trials for scoring in scorings]
        fault = next(filter(None, (fault_of(tiling, run) for run in runs)), None)
        if fault is None:
            return tiling
    raise UnavailableError(f"no tiling of attention works: {fault}")


def attend_both_ways(
    attention: PoolAttention, dtype: torch.dtype, device: torch.device, trial: Trial, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """The kernel's result and torch's. The slots are scattered in a pool of NaN, so a stray read shows."""
    size, sequences = trial
    heads = attention.heads
    used = sum(cached + count for cached, count in sequences)
    free = (RESERVED_SLOTS + torch.randperm(2 * used)).tolist()
    shape = (2, RESERVED_SLOTS + 2 * used, heads.keys, heads.size)
    keys, values = (each.clone() for each in torch.full(shape, torch.nan, dtype=dtype, device=device))
    queries = torch.randn((size, heads.queries, heads.size), device=device).to(dtype)
    segments: list[Segment] = []
    expected = []
    for cached, count in sequences:
        slots = [free.pop() for _ in range(cached + count)]
        keys[slots] = torch.randn_like(keys[slots])
        values[slots] = torch.randn_like(values[slots])
        first = sum(segment.count for segment in segments)
        expected.append(_plain_attention(queries[first : first + count], keys[slots], values[slots], scoring))
        segments.append(Segment([0] * len(slots), array("q", slots), cached, count, 0, ""))
    buffer = BatchBuffer([size], attention.tile_sizes, used, device)
    buffer.upload(segments, size, {})
    found = attention(queries, (keys, values), buffer.batches[size], scoring)
    return found[: sum(segment.count for segment in segments)], torch.cat(expected)


def _plain_attention(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """All are [token, head, size], and the queries are those of the last tokens."""
    group = queries.shape[1] // keys.shape[1]
    keys = keys.float().repeat_interleave(group, 1)
    values = values.float().repeat_interleave(group, 1)
    scores = torch.einsum("qhd,khd->hqk", queries.float(), keys) * scoring.scale
    if scoring.cap:
        scores = scoring.cap * torch.tanh(scores / scoring.cap)
    positions = torch.arange(len(keys), device=keys.device)
    behind = positions[-len(queries) :, None] - positions
    scores = scores.masked_fill((behind < 0) | (behind >= (scoring.window or len(keys))), -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.float()[:, None, None].expand(-1, len(queries), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(keys)], values)
