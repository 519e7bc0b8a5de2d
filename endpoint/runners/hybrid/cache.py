"""The `Cache` of a hybrid model: the pool for its attention layers, and transformers' own state layers."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import DynamicCache, cache_utils

from endpoint.layers.batch import ForwardBatch
from endpoint.layers.pool import Pool
from endpoint.runners.forward import PoolCache

# The attributes of a state layer that have a row for each sequence.
_STATE_NAMES = ("conv_states", "recurrent_states")
# A cache layer of any other kind may keep something that neither the pool nor the states would hold.
_KNOWN_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "LinearAttentionLayer",
}


def empty_layers(config: Any) -> list[Any]:
    return list(DynamicCache(config=config).layers)


def is_hybrid(config: Any) -> bool:
    """Under transformers 4 each such model has a cache class of its own, and none counts."""
    if not hasattr(cache_utils, "LinearAttentionLayer"):
        return False
    try:
        layers = empty_layers(config)
    except (AttributeError, KeyError):  # Remote code may name its layers in a way of its own.
        return False
    return any(map(_keeps_state, layers)) and all(type(layer).__name__ in _KNOWN_LAYERS for layer in layers)


def states_of(layers: list[Any], names: tuple[str, ...] = _STATE_NAMES) -> list[Tensor]:
    """Each as [row, ...], in an order that is the same for every pass of a model."""
    held = [getattr(layer, name) for layer in filter(_keeps_state, layers) for name in names]
    return [leaf for leaf in tree_leaves(held) if isinstance(leaf, Tensor)]


def all_states_filled(layers: list[Any]) -> bool:
    """Whether a pass has left a state in each layer that is meant to hold one."""
    return all(states_of([layer]) for layer in filter(_keeps_state, layers))


def with_states(layers: list[Any], states: Iterable[Tensor]) -> list[Any]:
    """Copies of layers that have been through a pass, holding `states` in the order of `states_of`."""
    remaining = iter(states)
    copies = [copy.copy(layer) for layer in layers]
    for layer in filter(_keeps_state, copies):
        for name in _STATE_NAMES:
            setattr(layer, name, tree_map_only(Tensor, lambda _: next(remaining), getattr(layer, name)))
    return copies


def _keeps_state(layer: Any) -> bool:
    return hasattr(layer, "conv_states")


class HybridCache(PoolCache):
    def __init__(
        self, pool: Pool, batch: ForwardBatch, copies: bool, layers: list[Any], stepwise: bool
    ) -> None:
        super().__init__(pool, batch, copies)
        self.layers = layers
        self._stepwise = stepwise and batch.segments[0].start > 0

    def mask(self) -> Tensor | None:
        """A model with no attention layer has no history to mask, and would lay it over the new tokens."""
        return super().mask() if self._pool.layers else None

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """A layer that is asked for the state after each new token takes the tokens one at a time."""
        return self.new_tokens if self._stepwise else 0
