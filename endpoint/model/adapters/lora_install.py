"""Puts plain LoRAs into a model as routed layers, and takes them out. The base's weights never change."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from endpoint.model.adapters import BASE
from endpoint.model.adapters.lora_keys import MatchedLora, match_lora, unknown_module
from endpoint.model.adapters.routing import (
    Factors,
    RoutedCopies,
    RoutedLayer,
    RoutedLora,
    Router,
    WidenedHead,
)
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
        self._router = Router()
        # For each site with a row for each token, how many rows it has now.
        self._token_rows = {name: _token_rows(site) for name, site in sites.items() if site.role}
        self._widen(loras.values())
        self._layers: dict[str, RoutedLora] = {}
        self._copies: dict[str, RoutedCopies] = {}
        self._keys = list(loras)
        for key, lora in loras.items():
            self._put(key, lora)
        self._renumber()
        # The versions whose tensors the compiled graphs read. Later versions may take their places.
        self._slots: tuple[str, ...] = ()
        self._slots_are_plain = True
        self.numbers: dict[str, int] = {}

    @property
    def mixable(self) -> bool:
        return all(layer.mixes for layer in self._routed())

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
        self._keys.append(key)
        self._put(key, lora)
        self._renumber()

    def remove(self, key: str) -> None:
        self._keys.remove(key)
        for name, layer in list(self._layers.items()):
            layer.remove(key)
            if not layer.blocks and not layer.pinned:
                self._sites[name].put(self._layers.pop(name).base_layer)
        for name, copies in list(self._copies.items()):
            copies.remove(key)
            if not copies.owners:
                self._put_under_lora(name, self._copies.pop(name).base_layer)
        self.numbers.pop(key, None)
        self._renumber()

    def select(self, rows: Sequence[str]) -> None:
        self._router.select(rows)

    def select_by_number(self, rows: Tensor) -> None:
        if not self._router.is_pinned:
            self._pin()
        self._router.select_by_number(rows)

    def assign_numbers(self, default: str) -> None:
        """Chooses the versions that compiled graphs serve."""
        # Python chooses an adapter's own copy of a module, so a graph holds for that adapter alone.
        with_copies = {key for copies in self._copies.values() for key in copies.owners}
        plain = [key for key in self._keys if key not in with_copies]
        if not self._router.is_pinned:
            self._slots_are_plain = default not in with_copies
            self._slots = (*plain, BASE) if self._slots_are_plain else (default,)
            self.numbers = {key: number for number, key in enumerate(self._slots)}
        elif self._slots_are_plain:
            self._fill_free_slots([key for key in reversed(plain) if key not in self.numbers])

    def _fill_free_slots(self, keys: list[str]) -> None:
        """Lets later versions run in the graphs, where they fit the room of one that was freed."""
        for key in keys:
            for number, slot in enumerate(self._slots):
                if number not in self.numbers.values() and self._fits(key, slot):
                    for layer in self._layers.values():
                        layer.fill(slot, key)
                    self.numbers[key] = number
                    break

    def _fits(self, key: str, slot: str) -> bool:
        return all(layer.fits(slot, key) for layer in self._layers.values())

    def _pin(self) -> None:
        self._router.pin(self._slots)
        for layer in self._layers.values():
            layer.pin()

    def _routed(self) -> list[RoutedLayer]:
        return [*self._layers.values(), *self._copies.values()]

    def _renumber(self) -> None:
        self._router.forget_layouts()
        for layer in self._routed():
            layer.register_layouts()
        self._router.select([BASE])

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

    def _put(self, key: str, lora: MatchedLora) -> None:
        for name, tensors in lora.replacements.items():
            site = self._sites[name]
            own = _with_tensors(site, tensors)
            if site.role:
                own = _widened(site, own, self._token_rows[name])
            if name not in self._copies:
                under = self._layers[name].base_layer if name in self._layers else site.module
                self._copies[name] = RoutedCopies(under, self._router, _device_of(site))
                self._put_under_lora(name, self._copies[name])
            self._copies[name].add(key, own.eval())
        for name, factors in lora.factors.items():
            site = self._sites[name]
            if site.role:
                factors = _widened_factors(site, factors, self._token_rows[name])
            if name not in self._layers:
                self._layers[name] = RoutedLora(site.module, self._router, _device_of(site))
                site.put(self._layers[name])
            self._layers[name].add(key, factors)

    def _put_under_lora(self, name: str, module: nn.Module) -> None:
        if name in self._layers:
            self._layers[name].base_layer = module.eval()
        else:
            self._sites[name].put(module)


def _token_rows(site: Site) -> int:
    inputs, outputs = site.widths
    return outputs if site.role == "head" else inputs


def _rows_needed(lora: MatchedLora, name: str) -> int:
    return max(map(len, lora.replacements.get(name, {}).values()), default=0)


def _device_of(site: Site) -> torch.device:
    module = site.innermost
    tensor = next(iter((*module.parameters(), *module.buffers())), None)
    if tensor is None:
        # A layer that was packed for the CPU's kernels shows no tensors.
        return torch.device("cpu")
    # Offloaded weights are fetched by accelerate's hook, which knows where they run.
    return torch.device(module._hf_hook.execution_device if tensor.is_meta else tensor.device)


def _with_tensors(site: Site, tensors: Mapping[str, Tensor]) -> nn.Module:
    module = site.innermost
    if site.kind != "linear" or isinstance(module, nn.Linear | Conv1D):
        return _copy(module, tensors)
    # The layer was packed for the CPU's kernels, so its copy starts from a plain one.
    weight = tensors.get("weight")
    if weight is None:
        weight = module.weight
    bias = tensors.get("bias", module.bias)
    linear = nn.Linear(module.in_features, len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight.float(), requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias.float(), requires_grad=False)
    return linear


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


def _widened_factors(site: Site, factors: Factors, rows: int) -> Factors:
    down, up = factors
    if site.role == "head":
        return down, functional.pad(up, (0, rows - up.shape[1]))
    return functional.pad(down, (0, rows - down.shape[1])), up
