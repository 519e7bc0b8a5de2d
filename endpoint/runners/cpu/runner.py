"""A forward pass whose decoder blocks run in one native call, with no padding and no copy of any history."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from endpoint.errors import UnavailableError
from endpoint.model.loaded import LoadedModel
from endpoint.runners.cpu.blocks import NativeBlocks
from endpoint.runners.interface import Segment
from endpoint.runners.llama import describe
from endpoint.runners.passes import flat_logits, run_in_passes
from endpoint.runners.stock.runner import StockRunner

log = logging.getLogger(__name__)

# The output layer runs on as many tokens of each row as any row needs, so a row that needs more goes alone.
_MOST_SHARED_LOGIT_ROWS = 16


class NativeRunner:
    """Implements `Runner`. The embeddings, the angles, the last norm and the output layer stay in torch."""

    draft_tokens = 9
    prefill_chunk = 256

    def __init__(self, loaded: LoadedModel, capacity: int, max_history: int | None = None) -> None:
        """Raises `UnavailableError` if the kernels cannot run this model."""
        self._loaded = loaded
        self.capacity = capacity
        self._passes = 0
        # It shares the pool, and takes over while an adapter is loaded that the kernels cannot run.
        self._stock = StockRunner(loaded, capacity, max_history)
        self._blocks: NativeBlocks | None = self._describe_blocks()
        self._status = "on"

    def run(self, segments: Sequence[Segment]) -> Tensor:
        if self._blocks is None:
            return self._stock.run(segments)
        return run_in_passes(segments, self._may_join, self._run_pass)

    def adapters_changed(self) -> None:
        # The old description must not be used again, whatever becomes of the new one.
        self._blocks = None
        try:
            self._blocks = self._describe_blocks()
        except UnavailableError as error:
            log.warning("The decoder blocks run in torch for as long as an adapter needs it: %s", error)
            self._status = f"off: {error}"
        else:
            self._status = "on"

    def info(self) -> dict[str, str]:
        return {"native": self._status}

    def stats(self) -> dict[str, int]:
        return {"forward_passes": self._passes + self._stock.stats()["forward_passes"]}

    def _describe_blocks(self) -> NativeBlocks:
        blocks = NativeBlocks(describe(self._loaded.model))
        no_states = torch.empty(0, blocks.key_heads, 0, blocks.head_size, dtype=torch.float32)
        pool = self._stock.pool
        blocks.attach([pool.layer(index, no_states, no_states) for index in range(len(blocks))])
        return blocks

    def _may_join(self, members: list[Segment], segment: Segment) -> bool:
        first = members[0]
        if max(first.logit_rows, segment.logit_rows) > _MOST_SHARED_LOGIT_ROWS:
            return False
        return self._loaded.adapters.mixable or first.adapter == segment.adapter

    def _run_pass(self, segments: Sequence[Segment]) -> Tensor:
        assert self._blocks is not None
        self._passes += 1
        table = torch.from_numpy(_token_table(segments))
        with self._loaded.adapters.applied([segment.adapter for segment in segments]):
            hidden = self._embed(segments)
            positions = table[None, :, 1]
            cos, sin = self._loaded.model.model.rotary_emb(hidden, positions)
            self._blocks.run(hidden, cos[0].contiguous(), sin[0].contiguous(), table)
            return flat_logits(self._padded_logits(segments, hidden), segments)

    def _embed(self, segments: Sequence[Segment]) -> Tensor:
        """An adapter on the embeddings tells the rows apart by the first axis, so the ids are padded."""
        counts = np.array([segment.count for segment in segments])
        ids = np.zeros((len(segments), counts.max()), np.int64)
        for row, segment in enumerate(segments):
            ids[row, : segment.count] = segment.tokens[segment.start : segment.end]
        hidden = self._loaded.model.model.embed_tokens(torch.from_numpy(ids)).flatten(0, 1)
        if counts.sum() == ids.size:
            return hidden
        is_token = np.arange(ids.shape[1]) < counts[:, None]
        return hidden[torch.from_numpy(is_token).flatten()]

    def _padded_logits(self, segments: Sequence[Segment], hidden: Tensor) -> Tensor:
        keep = max(1, *(segment.logit_rows for segment in segments))
        counts = np.array([segment.count for segment in segments])[:, None]
        ends = counts.cumsum(0)
        # A row with fewer tokens than `keep` repeats its first one.
        last_tokens = np.maximum(ends - np.arange(keep, 0, -1), ends - counts)
        model = self._loaded.model
        return model.lm_head(model.model.norm(hidden[torch.from_numpy(last_tokens)]))


def _token_table(segments: Sequence[Segment]) -> np.ndarray:
    """A `struct token` of kernels.c for each token."""
    tokens = []
    for row, segment in enumerate(segments):
        address, slot_count = segment.slots.buffer_info()
        if segment.end > slot_count:
            raise IndexError("a token has no slot")
        for position in range(segment.start, segment.end):
            tokens.append((row, position, segment.end - position, address))
    return np.array(tokens, np.int64)
