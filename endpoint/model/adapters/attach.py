"""Attaches adapters to their base, proves that they took effect, and chooses among them."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from endpoint.errors import RequestError
from endpoint.model.adapters.lora_install import install_loras
from endpoint.model.adapters.lora_keys import match_lora
from endpoint.model.adapters.peft_install import PeftSwitch
from endpoint.model.adapters.routing import RoutedLayer, Router
from endpoint.model.adapters.saved import SavedAdapter
from endpoint.model.loaded import BASE

log = logging.getLogger(__name__)

# Two different primes, so that the axes of any layer's output can be told apart.
_PROBE_ROWS, _PROBE_TOKENS = 3, 5


@dataclass
class AdapterSet:
    """Implements `Adapters`. With no arguments it is a model that has none."""

    default: str = BASE
    names: tuple[str, ...] = (BASE,)
    mixable: bool = True
    adds_tokens: bool = False
    _select: Callable[[Sequence[str]], None] = lambda rows: None
    # peft takes milliseconds to switch, so its choice stays from one good step to the next.
    _lingers: bool = False
    numbers: Mapping[str, int] = field(default_factory=lambda: {BASE: 0})
    _router: Router | None = None

    def resolve(self, name: str | None) -> str:
        if name is None:
            return self.default
        if name not in self.names:
            cause = "cannot be served, as the adapter changed its weights" if name == BASE else "is not known"
            raise RequestError("adapter_id", f"{name[:100]!r} {cause}; use one of: {', '.join(self.names)}")
        return name

    @contextmanager
    def applied(self, rows: Sequence[str]) -> Iterator[None]:
        distinct = {self.resolve(name) for name in set(rows)}
        if len(distinct) > 1 and not self.mixable:
            raise RuntimeError(f"the adapters {sorted(distinct)} cannot share a batch")
        stays = False
        try:
            self._select(rows)
            yield
            stays = self._lingers
        finally:
            if not stays:
                self._select([self.default])

    @contextmanager
    def applied_by_number(self, rows: Tensor) -> Iterator[None]:
        with self.applied([self.default]):
            if self._router:
                self._router.select_by_number(tuple(self.numbers), rows if self.mixable else rows[:1])
            yield


def attach_adapters(
    model: Any, saved: Mapping[str, SavedAdapter], default: str, takes_images: bool
) -> tuple[Any, AdapterSet]:
    """Returns the model to call from now on. Raises `SetupError` rather than leave a tensor unused."""
    tensors = {name: adapter.tensors() for name, adapter in saved.items()}
    loras = {name: lora for name in saved if (lora := match_lora(saved[name], tensors[name], model))}
    runner = model
    if len(loras) == len(saved):
        router = install_loras(model, loras)
        # Python chooses an adapter's own copy of a module, so a graph holds for that adapter alone.
        plain_names = [name for name in loras if not loras[name].replacements] + [BASE]
        numbers = {name: n for n, name in enumerate(plain_names if default in plain_names else [default])}
        adapters = AdapterSet(default, (*saved, BASE), _select=router.select, numbers=numbers, _router=router)
    else:
        switch = PeftSwitch(model, saved, tensors)
        names = (*saved, BASE) if switch.base_is_intact else tuple(saved)
        if default == BASE and not switch.base_is_intact:
            raise next(iter(saved.values())).fault("changes the weights of its base; deploy it as the model")
        adapters = AdapterSet(
            default, names, False, switch.adds_tokens, switch.select, _lingers=True, numbers={default: 0}
        )
        runner = switch.wrapped if switch.adds_tokens else model

    adapters._select([BASE])
    with _output_shapes(model) as shapes:
        plain = probe_logits(runner)
    if adapters.mixable:
        adapters.mixable = _find_rows(model, shapes, takes_images)
    for name, adapter in saved.items():
        with adapters.applied([name]):
            logits = probe_logits(runner)
        if plain.isfinite().all() and not logits.isfinite().all():
            raise adapter.fault("makes the model's output overflow; set dtype to bfloat16 or float32")
        if torch.equal(logits, plain):
            # An image encoder does not run on text, and an activated LoRA waits for its tokens.
            reached = [
                path for path in _moved_layers(tensors[name]) if not takes_images or _ran(path, shapes)
            ]
            if reached and not adapters.adds_tokens:
                raise adapter.fault(f"has no effect: the model does not use {reached[0]}; check base_model")
            log.warning("the adapter %r changes nothing on a short text; it may be untrained", name)
    adapters._select([default])
    return runner, adapters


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


def _find_rows(model: nn.Module, shapes: Mapping[str, tuple[int, ...]], takes_images: bool) -> bool:
    """Tells each routed layer where the rows are. False if text runs through one that cannot know."""
    mixable = True
    for name, layer in model.named_modules():
        if not isinstance(layer, RoutedLayer):
            continue
        shape = shapes.get(name, ())
        # An expert sees some of the tokens, in an order of its own.
        if re.search(r"\bexperts\.", name):
            mixable = False
        elif len(shape) > 2 and shape[0] == _PROBE_ROWS:
            layer.rows_are = "first"
        elif len(shape) == 2 and shape[0] == _PROBE_ROWS * _PROBE_TOKENS:
            layer.rows_are = "merged"
        elif name in shapes or not takes_images:
            mixable = False
    return mixable


def _moved_layers(tensors: Mapping[str, Tensor]) -> list[str]:
    """The layers whose LoRA is not zero."""
    return [key.partition(".lora_B")[0] for key, each in tensors.items() if ".lora_B" in key and each.any()]


def _ran(saved_name: str, shapes: Mapping[str, object]) -> bool:
    return saved_name.removeprefix("base_model.model.") in shapes
