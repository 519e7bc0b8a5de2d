"""What an adapter changes besides LoRAs on linear layers: whole modules, the embedding, the vocabulary."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from endpoint.layers.linear import Factors, device_of
from endpoint.layers.router import RoutedLayer, Wrapper

# Stands for "never": finite, so that differences of logits are too, and within float16.
_NO_TOKEN = -1e4


class Copies(RoutedLayer):
    """A module of which some adapters have their own version. Those are its `parts`."""

    def _stands_for(self) -> nn.Module:
        keys = self.router.adapters
        return self.parts.get(keys[0], self.base_layer) if len(keys) == 1 else self.base_layer

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        modules = {key: self.parts.get(key, self.base_layer) for key in self.router.adapters}
        if len(set(modules.values())) == 1:
            return self._call(next(iter(modules.values())), x, *args, **kwargs)
        # Token ids have no axis after that of the tokens.
        shape = x.shape[:2] if x.ndim > 2 or not x.is_floating_point() else x.shape[:1]
        flat = x.flatten(0, len(shape) - 1)
        pieces = []
        for key, start, stop in self.router.spans(shape, self.is_head):
            with self.router.only(key):
                pieces.append(self._call(modules[key], flat[None, start:stop], *args, **kwargs)[0])
        return torch.cat(pieces).unflatten(0, shape)

    def _call(self, module: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        # accelerate's hook, which moves the input to the weights, stays with the original.
        if module is not self.base_layer and hasattr(self.base_layer, "_hf_hook"):
            x = x.to(device_of(self.base_layer))
        return module(x, *args, **kwargs)


class LoraEmbedding(Wrapper):
    def __init__(self, base_layer: nn.Module, factors: Factors) -> None:
        super().__init__(base_layer)
        down, self._up = (factor.to(device_of(base_layer)) for factor in factors)
        # Tokens that only another adapter knows get no change.
        self._down = functional.pad(down, (0, self.num_embeddings - down.shape[1])).T.contiguous()

    def forward(self, ids: Tensor) -> Tensor:
        out = self.base_layer(ids)
        out += functional.embedding(ids.to(self._down.device), self._down) @ self._up
        return out


class WidenedHead(Wrapper):
    """An output layer that never chooses the tokens that another adapter added."""

    def __init__(self, base_layer: nn.Module, width: int) -> None:
        super().__init__(base_layer)
        self.out_features = width

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self.base_layer(hidden)
        return functional.pad(logits, (0, self.out_features - logits.shape[-1]), value=_NO_TOKEN)
