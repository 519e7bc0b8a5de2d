"""The forward pass: the model's own code over a flat batch, with our layers in it."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from endpoint.layers.attention import IMPLEMENTATION, AttentionKernel
from endpoint.layers.batch import ZERO_SLOT, ForwardBatch
from endpoint.layers.pool import Pool, padded_histories, read, write
from endpoint.model import compat
from endpoint.model.loaded import LoadedModel
from endpoint.runners.positions import GridPositions, fitted_media
from endpoint.runners.survey import attention_configs, attention_named

MakeAttention = Callable[[Pool, ForwardBatch], AttentionKernel]


class Forward:
    """A pass in three parts, so that a faster form can replace one and a CUDA graph can record `body`."""

    def __init__(self, loaded: LoadedModel, pool: Pool) -> None:
        self.loaded = loaded
        self.pool = pool
        self.router = loaded.adapters.router

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """The wanted logits as [row, vocabulary], in a new float32 tensor."""
        with self.router.running(batch):
            return self.logits(batch, self.body(batch, self.embed(batch)))

    def embed(self, batch: ForwardBatch) -> Tensor:
        return batch.ids

    def body(self, batch: ForwardBatch, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def logits(self, batch: ForwardBatch, outputs: Tensor) -> Tensor:
        return outputs.float()

    def serves(self, adapter: str) -> bool:
        return True

    def adapters_changed(self) -> None:
        """Called between passes."""


class ModelForward(Forward):
    """The tokens are one long row. They are a rectangle only where the model itself looks along its rows."""

    def __init__(self, loaded: LoadedModel, pool: Pool, make_attention: MakeAttention | None) -> None:
        """Without `make_attention` the model runs its own, as it does on a prompt with images."""
        super().__init__(loaded, pool)
        self.make_attention = make_attention
        self.grid = GridPositions.of(loaded.model)
        self._configs = attention_configs(loaded.model)
        # Models differ in which arguments they take, and remote code keeps old names.
        self._accepted = set(inspect.signature(loaded.model.forward).parameters)
        # For a hybrid model, the cache that holds the rows' recurrent states.
        self.make_cache: Callable[[ForwardBatch, bool], PoolCache] | None = None

    def body(self, batch: ForwardBatch, inputs: Tensor) -> Tensor:
        first, model = batch.segments[0], self.loaded.model
        ours = None if first.has_images else self.make_attention
        cache = None
        if self.make_cache:
            cache = self.make_cache(batch, not ours)
        elif not ours:
            cache = PoolCache(self.pool, batch, copies=True)
        ids = inputs.view(len(batch.segments) if cache else 1, -1)
        media = fitted_media(first.media or {}, first.count) if first.has_images else {}
        arguments: dict[str, Any] = {"use_cache": bool(cache), **on_device(self.loaded, media)}
        if cache:
            arguments["cache" if "cache" in self._accepted else "past_key_values"] = cache
        # A model that lays images out on a grid finds their positions itself.
        if "position_ids" in self._accepted and not (media and self.grid):
            arguments["position_ids"] = batch.positions.view_as(ids)
        if "cache_position" in self._accepted and not cache:
            arguments["cache_position"] = batch.positions
        # With no mask, some models look for padding among the ids, which waits on the device.
        mask = cache.mask() if cache and not ours else torch.ones_like(ids)
        with ExitStack() as stack:
            if ours:
                self.router.attend = ours(self.pool, batch)
                stack.enter_context(attention_named(self._configs, IMPLEMENTATION))
            # Whatever the model does to its logits afterwards, such as a soft cap, it still does.
            stack.enter_context(
                model.get_output_embeddings().register_forward_pre_hook(
                    lambda _, given: (
                        given[0].flatten(0, 1).index_select(0, batch.wanted.to(given[0].device))[None]
                    )
                )
            )
            logits = model(input_ids=ids, attention_mask=mask, **arguments).logits.flatten(0, 1)
        # A model may use its output layer's weight without calling the layer.
        return logits if len(logits) == len(batch.wanted) else logits[batch.wanted]


class PoolCache(compat.CacheBase):
    """One pass's view of the pool, for a batch that is a rectangle.

    With `copies`, each layer gets back its rows' histories as if they were left-padded. So the model builds
    its own causal, sliding or ALiBi mask, and runs its own attention.
    """

    is_compileable = False

    def __init__(self, pool: Pool, batch: ForwardBatch, copies: bool) -> None:
        super().__init__()
        self._pool = pool
        self._slots = batch.slots
        self._histories = padded_histories(batch.segments, batch.ids.device) if copies else None
        self._length = max(segment.end for segment in batch.segments)
        self.new_tokens = batch.segments[0].count

    def __bool__(self) -> bool:
        return True

    def mask(self) -> Tensor | None:
        assert self._histories is not None
        return (self._histories != ZERO_SLOT).long()

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self._histories is None:
            return key_states, value_states
        keys, values = self._pool.layer(layer_idx, key_states, value_states)
        for store, states in ((keys, key_states), (values, value_states)):
            write(store, self._slots, states.transpose(1, 2).flatten(0, 1))
        return read(keys, self._histories).to(key_states), read(values, self._histories).to(value_states)

    def get_seq_length(self, layer_idx: int | None = 0) -> int:
        return self._length - self.new_tokens

    def get_mask_sizes(self, query: Any, layer_idx: int) -> tuple[int, int]:
        return self._length, 0

    def get_max_cache_shape(self, layer_idx: int = 0) -> None:
        return None


def on_device(loaded: LoadedModel, media: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.to(loaded.device, loaded.dtype if tensor.is_floating_point() else None)
        for name, tensor in media.items()
    }


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PEFT one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
