"""The attention layer, which writes and reads the pool, and its kernels in C and in torch."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from endpoint.kernels.cpu import attention as native
from endpoint.layers.batch import ZERO_SLOT, ForwardBatch, Segment
from endpoint.layers.pool import Pool, padded_histories, read, write
from endpoint.layers.router import Router, by_number, numbered

# Its name in transformers' registry of attention functions.
IMPLEMENTATION = "grammar_endpoint_pool"


@dataclass(eq=False)
class Attention:
    """What one of the model's attention modules computes between its projections."""

    router: Router
    # Its layer of the pool. That is an earlier module's if it `shares` that one's keys and values.
    index: int
    shares: bool
    heads: int
    key_heads: int
    size: int
    scale: float
    # How many tokens a token attends to, itself included.
    window: int | None
    cap: float | None
    number: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.number = numbered(self)


class AttentionKernel(Protocol):
    def __call__(
        self, layer: Attention, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """All are [token, head, size], for the tokens of the batch that it was made for."""


class NativeAttention:
    def __init__(self, pool: Pool, batch: ForwardBatch) -> None:
        self._pool = pool
        self._table = batch.token_table

    def __call__(
        self, layer: Attention, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        stores = self._pool.layer(layer.index, keys, values)
        new_keys, new_values = (None, None) if layer.shares else (keys, values)
        options: dict[str, Any] = {"scale": layer.scale, "window": layer.window, "cap": layer.cap}
        return native.attend(queries, new_keys, new_values, stores, self._table, sinks=sinks, **options)


class TorchAttention:
    """It copies the histories, for one rectangle of neighbouring segments at a time."""

    def __init__(self, pool: Pool, batch: ForwardBatch) -> None:
        self._pool = pool
        self._slots = batch.slots
        groups: list[list[Segment]] = []
        for segment in batch.segments:
            if not groups or not pool.may_pad(groups[-1], segment):
                groups.append([])
            groups[-1].append(segment)
        self._tokens = [len(group) * group[0].count for group in groups]
        self._histories = [padded_histories(group, batch.ids.device) for group in groups]

    def __call__(
        self, layer: Attention, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        stores = self._pool.layer(layer.index, keys, values)
        if not layer.shares:
            write(stores[0], self._slots, keys)
            write(stores[1], self._slots, values)
        pairs = zip(queries.split(self._tokens), self._histories, strict=True)
        return torch.cat([_attend(layer, own, stores, slots.to(own.device), sinks) for own, slots in pairs])


def _attend(
    layer: Attention, queries: Tensor, stores: tuple[Tensor, Tensor], histories: Tensor, sinks: Tensor | None
) -> Tensor:
    rows, length = histories.shape
    count, group = len(queries) // rows, layer.heads // layer.key_heads
    keys, values = (read(store, histories).to(queries.dtype) for store in stores)
    # The query heads that share a key head become more tokens of it, so that no key is repeated.
    queries = queries.view(rows, count, layer.key_heads, group, -1).permute(0, 2, 3, 1, 4).flatten(2, 3)
    places = torch.arange(length, device=queries.device)
    own = places[-count:, None]
    visible = ((places <= own) & (places > own - (layer.window or length))).repeat(group, 1)
    visible = visible & (histories != ZERO_SLOT)[:, None, None]
    if layer.cap is None and sinks is None:
        mixed = functional.scaled_dot_product_attention(queries, keys, values, visible, scale=layer.scale)
    else:
        scores = (queries @ keys.mT).float() * layer.scale
        if layer.cap:
            scores = layer.cap * torch.tanh(scores / layer.cap)
        totals = scores.masked_fill_(~visible, -torch.inf).logsumexp(-1, keepdim=True)
        if sinks is not None:
            # A sink is one more score, whose value is zero.
            totals = totals.logaddexp(sinks.float().view(-1, group, 1).repeat_interleave(count, 1))
        mixed = (scores - totals).exp().to(values.dtype) @ values
    return mixed.unflatten(2, (group, count)).permute(0, 3, 1, 2, 4).reshape(rows * count, layer.heads, -1)


def _attend_in_pool(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, s_aux: Tensor | None = None, **__: Any
) -> tuple[Tensor, None]:
    """As transformers calls it: with [row, head, token, size], for a result of [row, token, head, size]."""
    layer = module.pool_attention
    states = [each.transpose(1, 2).flatten(0, 1).to(value.dtype) for each in (query, key, value)]
    if torch.compiler.is_compiling():
        mixed = torch.ops.grammar_endpoint.attention(*states, s_aux, layer.number)
    else:
        mixed = layer.router.attend(layer, *states, s_aux)
    return mixed.unflatten(0, (len(query), -1)), None


@torch.library.custom_op("grammar_endpoint::attention", mutates_args=())
def _attention(queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, number: Tensor) -> Tensor:
    layer = by_number(number)
    return layer.router.attend(layer, queries, keys, values, sinks).contiguous()


@_attention.register_fake
def _output_shape(
    queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, number: Tensor
) -> Tensor:
    return queries.new_empty(queries.shape)


ALL_ATTENTION_FUNCTIONS[IMPLEMENTATION] = _attend_in_pool
