"""Runs a short text through the model, to prove that adapters took effect and to see whether they mix."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from endpoint.layers.copies import Copies
from endpoint.layers.router import bare_name, routed_layers
from endpoint.model.adapters import BASE
from endpoint.model.adapters.lora_install import LoraSwitch
from endpoint.model.adapters.peft_install import PeftSwitch
from endpoint.model.adapters.saved import AdapterWeights

log = logging.getLogger(__name__)

# Two different primes, so that the axes of any layer's output can be told apart.
_PROBE_ROWS, _PROBE_TOKENS = 3, 5


def prove_effects(
    switch: LoraSwitch | PeftSwitch, adapters: Mapping[str, AdapterWeights], takes_images: bool
) -> None:
    """Raises `SetupError` for an adapter that does nothing, or too much. `adapters` is by key."""
    switch.select([BASE])
    with _output_shapes(switch.model) as shapes:
        plain = probe_logits(switch.model)
    _find_mixing(switch.model, shapes, takes_images)
    ran = set(map(bare_name, shapes))
    for key, weights in adapters.items():
        switch.select([key])
        logits = probe_logits(switch.model)
        if plain.isfinite().all() and not logits.isfinite().all():
            raise weights.saved.fault("makes the model's output overflow; set dtype to bfloat16 or float32")
        if not torch.equal(logits, plain):
            continue
        moved = _moved_layers(weights.tensors)
        if takes_images:
            # An image encoder does not run on text.
            moved = [name for name in moved if name.removeprefix("base_model.model.") in ran]
        # An activated LoRA waits for its tokens.
        if moved and not switch.adds_tokens:
            raise weights.saved.fault(f"has no effect: the model does not use {moved[0]}; check base_model")
        location = weights.saved.source.location
        log.warning("the adapter %r changes nothing on a short text; it may be untrained", location)


def probe_logits(model: Any) -> Tensor:
    ids = torch.arange(_PROBE_ROWS * _PROBE_TOKENS, device=model.device).view(_PROBE_ROWS, -1) + 5
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    with torch.no_grad():
        return model(**inputs).logits


@contextmanager
def _output_shapes(model: nn.Module) -> Iterator[dict[str, tuple[int, ...]]]:
    """By name, for each module that runs."""
    shapes: dict[str, tuple[int, ...]] = {}
    names = {module: name for name, module in model.named_modules()}

    def record(module: nn.Module, inputs: object, output: object) -> None:
        shapes[names[module]] = tuple(getattr(output, "shape", ()))

    hooks = [module.register_forward_hook(record) for module in names]
    try:
        yield shapes
    finally:
        for hook in hooks:
            hook.remove()


def _find_mixing(model: nn.Module, shapes: Mapping[str, tuple[int, ...]], takes_images: bool) -> None:
    """Tells each routed layer whether it takes the batch's tokens in order."""
    for name, layer in routed_layers(model).items():
        if re.search(r"\bexperts\.", name):
            # An expert sees some of the tokens, in an order of its own.
            layer.mixes = False
        elif name in shapes:
            leading = shapes[name][:-1]
            layer.mixes = leading[:2] in ((_PROBE_ROWS, _PROBE_TOKENS), (_PROBE_ROWS * _PROBE_TOKENS,))
        else:
            # A prompt with images runs alone. But a copy that is idle while its parent runs may be used
            # through its weight, as Qwen3.5's conv1d is.
            layer.mixes = takes_images and not (
                isinstance(layer, Copies) and name.rpartition(".")[0] in shapes
            )


def _moved_layers(tensors: Mapping[str, Tensor]) -> list[str]:
    """The layers whose LoRA is not zero."""
    return [key.partition(".lora_B")[0] for key, each in tensors.items() if ".lora_B" in key and each.any()]
