"""Puts plain LoRAs into a model as routed layers. The base's own weights are never changed."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn
from torch.nn import functional

from endpoint.model.adapters.lora_keys import Lora, widths
from endpoint.model.adapters.routing import RoutedCopies, RoutedLora, Router, WidenedHead


def install_loras(model: Any, loras: Mapping[str, Lora]) -> Router:
    router = Router()
    modules = dict(model.named_modules(remove_duplicate=False))
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    by_token = {
        name
        for name, module in modules.items()
        if module is head or (isinstance(module, nn.Embedding) and module.weight is embedding.weight)
    }
    size = max(
        (len(tensor) for lora in loras.values() for name in by_token for tensor in _own(lora, name).values()),
        default=0,
    )
    changed = {name for lora in loras.values() for name in (*lora.factors, *lora.replacements)}
    # Children come first, so that a copy of their parent shares the routed children.
    for name in sorted(changed | (by_token if size else set()), reverse=True):
        module = modules[name]
        device = _device_of(module)
        layer = module
        copies = {owner: _copy(module, own) for owner, lora in loras.items() if (own := _own(lora, name))}
        factors = {owner: lora.factors[name] for owner, lora in loras.items() if name in lora.factors}
        if name in by_token and size:
            rows = max(size, widths(module)[module is head])
            widen = _widened_head if module is head else _widened_embedding
            layer = widen(module, rows)
            copies = {owner: widen(each, rows) for owner, each in copies.items()}
            factors = {owner: _widened_factors(pair, rows, module is head) for owner, pair in factors.items()}
            if module is head:
                model.config.get_text_config().vocab_size = rows
        if copies:
            layer = RoutedCopies(layer, copies, router, device)
        if factors:
            layer = RoutedLora(layer, factors, router, device)
        parent, _, attribute = name.rpartition(".")
        setattr(modules[parent], attribute, layer.eval())
    return router


def _own(lora: Lora, name: str) -> dict[str, Tensor]:
    return lora.replacements.get(name, {})


def _device_of(module: Any) -> torch.device:
    device: torch.device = next(iter((*module.parameters(), *module.buffers()))).device
    # Offloaded weights are fetched by accelerate's hook, which knows where they run.
    return torch.device(module._hf_hook.execution_device) if device.type == "meta" else device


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


def _widened_head(head: Any, rows: int) -> nn.Module:
    return head if head.out_features == rows else WidenedHead(head, rows)


def _widened_embedding(embedding: Any, rows: int) -> nn.Module:
    """A token that only another adapter knows reads as the average token."""
    weight = embedding.weight
    if len(weight) == rows:
        return embedding
    average = weight.mean(0).expand(rows - len(weight), -1)
    return _copy(embedding, {"weight": torch.cat([weight, average])})


def _widened_factors(pair: tuple[Tensor, Tensor], rows: int, is_head: bool) -> tuple[Tensor, Tensor]:
    down, up = pair
    if is_head:
        return down, functional.pad(up, (0, rows - up.shape[1]))
    return functional.pad(down, (0, rows - down.shape[1])), up
