"""Puts plain LoRAs into a model's layers, and takes them out. The base's weights never change."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn

from endpoint.layers.copies import Copies, LoraEmbedding, WidenedHead
from endpoint.layers.experts import install_experts
from endpoint.layers.linear import Linear, install_linears
from endpoint.layers.router import Router, routed_layers
from endpoint.model.adapters.lora_keys import MatchedLora, match_lora, unknown_module
from endpoint.model.adapters.saved import AdapterWeights
from endpoint.model.adapters.sites import Site


class LoraSwitch:
    """Gives each row of a batch its own plain LoRA."""

    adds_tokens = False
    base_is_intact = True
    # Choosing is cheap, so the default is chosen again after every pass.
    choice_lingers = False

    def __init__(self, model: Any, sites: Mapping[str, Site], loras: Mapping[str, MatchedLora]) -> None:
        self.model = model
        self._sites = sites
        self.router = Router()
        install_linears(model, self.router)
        install_experts(model, self.router)
        # For each site with a row for each token, how many rows it has now.
        self._token_rows = {name: _token_rows(site) for name, site in sites.items() if site.role}
        self._widen(loras.values())
        for key, lora in loras.items():
            self.add(key, lora)

    @property
    def mixable(self) -> bool:
        return all(layer.mixes for layer in routed_layers(self.model).values() if layer.parts)

    def match(self, weights: AdapterWeights) -> MatchedLora:
        """The part of a later load that needs no turn on the model thread."""
        lora = match_lora(weights, self._sites)
        if lora is None and weights.saved.is_plain_lora and (name := unknown_module(weights, self._sites)):
            raise weights.saved.fault(
                f"has tensors for {name}, which this model lacks; check that it was trained on this base, "
                "and try it with `endpoint check` before a restart"
            )
        if lora is None:
            raise weights.saved.fault(
                "is no plain LoRA on this model's layers, so peft must run it, which can only be arranged "
                "at the start; name it in the adapters setting and restart"
            )
        for name, rows in self._token_rows.items():
            needed = _rows_needed(lora, name)
            if needed > rows:
                raise weights.saved.fault(
                    f"has {needed} tokens in {name} and the deployment {rows}, which cannot grow while it "
                    "serves; name it in the adapters setting and restart"
                )
        return lora

    def add(self, key: str, lora: MatchedLora) -> None:
        """If this raises, `remove` takes out what it left."""
        for name, stacks in lora.experts.items():
            self._sites[name].module.add(key, stacks)
        for name in dict.fromkeys([*lora.replacements, *lora.factors]):
            site = self._sites[name]
            tensors, factors = lora.replacements.get(name), lora.factors.get(name)
            own = _with_tensors(site, tensors) if tensors else site.original
            if factors and site.kind == "linear":
                own.add(key, factors)
                if not tensors:
                    continue
            if site.role:
                own = _widened(site, own, self._token_rows[name])
            if factors and site.kind == "embedding":
                own = LoraEmbedding(own, factors)
            if not isinstance(site.module, Copies):
                site.put(Copies(site.module, self.router, is_head=site.role == "head"))
            site.module.parts[key] = own

    def remove(self, key: str) -> None:
        for layer in routed_layers(self.model).values():
            layer.parts.pop(key, None)
        for site in self._sites.values():
            if isinstance(site.module, Copies) and not site.module.parts:
                site.put(site.module.base_layer)

    def select(self, rows: Sequence[str]) -> None:
        self.router.select(rows)

    def _widen(self, loras: Collection[MatchedLora]) -> None:
        """Gives the embedding and the output layer as many tokens as the largest adapter has."""
        size = max((_rows_needed(lora, name) for lora in loras for name in self._token_rows), default=0)
        for name, rows in self._token_rows.items():
            if size > rows:
                site = self._sites[name]
                site.put(_widened(site, site.module, size))
                self._token_rows[name] = size
                if site.role == "head":
                    self.model.config.get_text_config().vocab_size = size


def _token_rows(site: Site) -> int:
    inputs, outputs = site.widths
    return outputs if site.role == "head" else inputs


def _rows_needed(lora: MatchedLora, name: str) -> int:
    return max(map(len, lora.replacements.get(name, {}).values()), default=0)


def _with_tensors(site: Site, tensors: Mapping[str, Tensor]) -> Any:
    original = site.original
    if not isinstance(original, Linear):
        return _copy(original, tensors)
    base: Any = original.base_layer
    if original.matrix:
        # Its own weights are gone, so the copy starts from a plain layer.
        base = nn.Linear(original.in_features, original.out_features, bias=False, device="meta")
        weight = tensors["weight"].float() if "weight" in tensors else original.matrix.unpacked()
        base.weight, base.bias = nn.Parameter(weight, requires_grad=False), original.bias
    own = Linear(_copy(base, tensors), original.router, original.is_head)
    if original.matrix:
        own.pack()
    return own


def _copy(module: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The module with other tensors. Whatever is not replaced is shared."""
    twin = copy.copy(module)
    vars(twin).update(
        {name: copy.copy(each) for name, each in vars(module).items() if isinstance(each, dict)}
    )
    if hasattr(twin, "_hf_hook"):
        # accelerate's wrapper around `forward` is bound to the original.
        remove_hook_from_module(twin)
        del twin.forward
    for name, tensor in tensors.items():
        present = getattr(module, name)
        own = tensor.to(present, copy=True)
        setattr(twin, name, nn.Parameter(own, requires_grad=False) if name in twin._parameters else own)
    if isinstance(twin, nn.Embedding):
        twin.num_embeddings = len(twin.weight)
    elif isinstance(twin, nn.Linear) and "weight" in tensors:
        twin.out_features = len(twin.weight)
    return twin


def _widened(site: Site, module: Any, rows: int) -> nn.Module:
    if site.role == "head":
        return module if module.out_features == rows else WidenedHead(module, rows)
    weight = module.weight
    if len(weight) == rows:
        return module
    # A token that only another adapter knows reads as the average token.
    average = weight.mean(0).expand(rows - len(weight), -1)
    return _copy(module, {"weight": torch.cat([weight, average])})
