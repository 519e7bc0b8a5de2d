"""Runs a short prompt through the model, to prove that adapters took effect and to see whether they mix."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from endpoint.errors import SetupError
from endpoint.layers.copies import Copies
from endpoint.layers.router import bare_name, routed_layers
from endpoint.model.adapters import BASE
from endpoint.model.adapters.lora_install import LoraSwitch
from endpoint.model.adapters.peft_install import PeftSwitch
from endpoint.model.adapters.saved import AdapterWeights

log = logging.getLogger(__name__)

# Two different primes, so that the axes of any layer's output can be told apart.
_PROBE_ROWS, _PROBE_TOKENS = 3, 5
# A token that only another adapter has gets a logit far below this.
_ABSENT_LOGIT = -5000


class Proof:
    """Raises `SetupError` for an adapter that does nothing, or too much."""

    def __init__(self, switch: LoraSwitch | PeftSwitch, takes_images: bool) -> None:
        self._switch = switch
        self._takes_images = takes_images
        self.picture: Mapping[str, Tensor] | None = None
        # Adapters that change no text, until it is known whether there is a picture to try them on.
        self._waiting: dict[str, AdapterWeights] | None = {} if takes_images else None
        # By key, the largest change of a logit that the base has too. Without any change there is no entry.
        self.changes: dict[str, float] = {}

    def use_picture(self, inputs: Mapping[str, Tensor] | None) -> None:
        """`inputs` are those of a prompt with a picture, if the model is given any."""
        waiting, self._waiting, self.picture = self._waiting, None, inputs
        self.check(waiting or {})

    def check(self, adapters: Mapping[str, AdapterWeights]) -> None:
        """`adapters` is by key."""
        if not adapters:
            return
        model = self._switch.model
        self._switch.select([BASE])
        with _output_shapes(model) as shapes:
            plain = probe_logits(model)
        _find_mixing(model, shapes, self._takes_images)
        for key, weights in adapters.items():
            if self._differs(key, weights, plain):
                continue
            if self._waiting is not None:
                self._waiting[key] = weights
                continue
            moved = _moved_layers(weights.tensors)
            if self.picture:
                self._switch.select([BASE])
                if self._differs(key, weights, probe_logits(model, self.picture), self.picture):
                    continue
            elif self._takes_images:
                # Its image encoder never runs here.
                ran = set(map(bare_name, shapes))
                moved = [name for name in moved if name.removeprefix("base_model.model.") in ran]
            # An activated LoRA waits for its tokens.
            if moved and not self._switch.adds_tokens:
                raise weights.saved.fault(
                    f"has no effect: the model does not use {moved[0]}; check base_model"
                )
            location = weights.saved.source.location
            log.warning("the adapter %r changes nothing on a short prompt; it may be untrained", location)

    def _differs(
        self, key: str, weights: AdapterWeights, plain: Tensor, inputs: Mapping[str, Tensor] | None = None
    ) -> bool:
        self._switch.select([key])
        logits = probe_logits(self._switch.model, inputs)
        if plain.isfinite().all() and not logits.isfinite().all():
            raise weights.saved.fault("makes the model's output overflow; set dtype to bfloat16 or float32")
        if torch.equal(logits, plain):
            return False
        shared = (logits > _ABSENT_LOGIT) & (plain > _ABSENT_LOGIT)
        self.changes[key] = float((logits - plain).where(shared, 0).abs().max())
        return True


def probe_logits(model: Any, inputs: Mapping[str, Tensor] | None = None) -> Tensor:
    """Of the last few tokens of `inputs`, or of a short text."""
    ids = torch.arange(_PROBE_ROWS * _PROBE_TOKENS, device=model.device).view(_PROBE_ROWS, -1) + 5
    given = dict(inputs or {"input_ids": ids})
    if model.config.is_encoder_decoder:
        given["decoder_input_ids"] = ids[: len(given["input_ids"])]
    with torch.no_grad():
        return model(**given, attention_mask=torch.ones_like(given["input_ids"])).logits[:, -_PROBE_TOKENS:]


def require_finite(logits: Tensor, dtype: torch.dtype) -> None:
    if dtype == torch.float16 and logits.isnan().any():
        raise SetupError("the model's numbers overflow in float16; set dtype to bfloat16 or float32")
    if not logits.isfinite().any():
        raise SetupError("the model's logits are not finite; set dtype to float32, or check its weights")


@contextmanager
def _output_shapes(model: nn.Module) -> Iterator[dict[str, tuple[int, ...]]]:
    """By name, for each module that runs."""
    shapes: dict[str, tuple[int, ...]] = {}
    names = {module: name for name, module in model.named_modules()}

    def record(module: nn.Module, inputs: object, output: object) -> None:
        shapes[names[module]] = tuple(getattr(output, "shape", ()))

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(record))
        yield shapes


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
