"""A forward pass whose decoder blocks run in one native call, with no padding and no copy of any history."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from endpoint.model.loaded import LoadedModel
from endpoint.runners.cpu.blocks import NativeBlocks
from endpoint.runners.stock.runner import Runner, Work


class NativeRunner(Runner):
    """The embeddings, the angles, the last norm and the output layer are still the model's own modules."""

    def __init__(self, loaded: LoadedModel, capacity: int) -> None:
        super().__init__(loaded, capacity)
        self._blocks = NativeBlocks(loaded.model)
        states = torch.empty(0, self._blocks.key_heads, 0, self._blocks.head_size, dtype=torch.float32)
        self._blocks.attach([self.pool.layer(index, states, states) for index in range(len(self._blocks))])

    def run(
        self, work: list[Work], adapters: list[str], media: Mapping[str, Tensor] | None = None, keep: int = 1
    ) -> Tensor:
        counts = np.array([count for _, count in work])
        ids, tokens = np.zeros((len(work), counts.max()), np.int64), []
        for row, (sequence, count) in enumerate(work):
            start, (slots, slot_count) = sequence.cached, sequence.slots.buffer_info()
            if start + count > slot_count:
                raise IndexError("a token has no slot")
            ids[row, :count] = sequence.tokens[start : start + count]
            tokens += [(row, start + offset, count - offset, slots) for offset in range(count)]
        table, ends = np.array(tokens, np.int64), counts.cumsum()[:, None]
        last = np.maximum(ends - np.arange(keep, 0, -1), ends - counts[:, None])
        model = self._loaded.model
        with self._loaded.adapters.applied(adapters):
            # Adapters on the outer layers tell the rows apart by the first axis.
            hidden = model.model.embed_tokens(torch.from_numpy(ids)).flatten(0, 1)
            if len(tokens) < ids.size:
                hidden = hidden[torch.from_numpy(np.arange(ids.shape[1]) < counts[:, None]).flatten()]
            cos, sin = model.model.rotary_emb(hidden, torch.from_numpy(table[None, :, 1]))
            self._blocks.run(hidden, cos[0].contiguous(), sin[0].contiguous(), torch.from_numpy(table))
            return model.lm_head(model.model.norm(hidden[torch.from_numpy(last)]))
