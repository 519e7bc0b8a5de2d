"""Launches attention over the pool."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import JITFunction, cdiv, next_power_of_2

from endpoint.kernels.cuda import attention as kernels
from endpoint.runners.cuda.batch import FEW_TOKENS, Batch, TileSizes

# The interpreter runs programs one by one in Python, so it gets few large ones.
INTERPRETED = not isinstance(kernels.attend, JITFunction)
_NO_WINDOW = 2**30


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


class Scoring(NamedTuple):
    """How one layer's scores are made."""

    scale: float
    window: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None


class AttentionTiling(NamedTuple):
    # Query rows in a program. A token has one for each head that shares a key head.
    rows: int
    keys: int
    warps: int
    stages: int


# Best first. Each later one needs less shared memory.
NARROW_TILINGS = (AttentionTiling(16, 64, 4, 3), AttentionTiling(16, 32, 4, 2), AttentionTiling(16, 16, 4, 1))
WIDE_TILINGS = (
    AttentionTiling(128, 64, 8, 3),
    AttentionTiling(64, 64, 4, 2),
    AttentionTiling(64, 32, 4, 2),
    AttentionTiling(32, 16, 4, 1),
)


class PoolAttention:
    def __init__(self, heads: Heads, narrow: AttentionTiling, wide: AttentionTiling) -> None:
        self.heads = heads
        group = heads.queries // heads.keys
        self._narrow = narrow._replace(rows=max(narrow.rows, next_power_of_2(group)))
        self._wide = wide._replace(rows=max(wide.rows, next_power_of_2(group)))
        self._head_block = max(16, next_power_of_2(heads.size))
        self.tile_sizes = TileSizes(self._narrow.rows // group, self._wide.rows // group)

    def __call__(
        self, queries: Tensor, stores: tuple[Tensor, Tensor], batch: Batch, scoring: Scoring
    ) -> Tensor:
        """`queries` and the result are contiguous [token, head, size]. The stores hold these tokens too."""
        tokens, heads, size = queries.shape
        out = torch.empty_like(queries)

        def attend(tiles: Tensor, tiling: AttentionTiling, target: Tensor, log_totals: Tensor | None) -> None:
            splits = 1 if log_totals is None else log_totals.shape[-1]
            kernels.attend[(len(tiles) // 4, self.heads.keys, splits)](
                queries,
                *stores,
                scoring.sinks,
                batch.histories,
                tiles,
                target,
                log_totals,
                float(scoring.scale),
                float(scoring.cap or 0),
                min(scoring.window or _NO_WINDOW, _NO_WINDOW),
                HEADS=heads,
                KEY_HEADS=self.heads.keys,
                HEAD=size,
                HEAD_BLOCK=self._head_block,
                ROWS=tiling.rows,
                KEYS=tiling.keys,
                CAPPED=bool(scoring.cap),
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )

        if tokens > FEW_TOKENS:
            attend(batch.wide_tiles, self._wide, out, None)
            attend(batch.narrow_tiles, self._narrow, out, None)
            return out
        # Few tiles would leave most of the GPU idle while each reads a long history.
        splits = 16 if tokens <= 16 else 4
        merged_rows = 1
        if INTERPRETED:
            splits = 2
            merged_rows = 256
        partial = queries.new_empty((tokens, heads, splits, size), dtype=torch.float32)
        log_totals = queries.new_empty((tokens, heads, splits), dtype=torch.float32)
        attend(batch.narrow_tiles, self._narrow, partial, log_totals)
        rows = tokens * heads
        kernels.merge[(cdiv(rows, merged_rows),)](
            partial, log_totals, out, rows, size, self._head_block, merged_rows, splits, num_warps=1
        )
        return out
