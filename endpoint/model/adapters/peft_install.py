"""Adapters other than plain LoRAs, such as DoRA, IA3 and prompt tuning, which peft runs one at a time."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import peft
import torch
from torch import Tensor

from endpoint.model.adapters.saved import SavedAdapter
from endpoint.model.loaded import BASE
from endpoint.runners.cpu.quantized import keep_stored_layout

_PREFIX = "base_model.model."


class PeftSwitch:
    def __init__(
        self, model: Any, adapters: Mapping[str, SavedAdapter], tensors: Mapping[str, dict[str, Tensor]]
    ) -> None:
        # DoRA dequantizes its base layers, and would misread rearranged weights.
        keep_stored_layout(model)
        # peft finds an adapter's keys by looking for its name in them, so no name may contain another.
        self._slots = {name: f"slot{index}x" for index, name in enumerate(adapters)}
        self._current: str | None = None
        self._disabled = ExitStack()
        self.base_is_intact = True
        self.adds_tokens = False
        self.wrapped: Any = None
        for name, adapter in adapters.items():
            config = adapter.config()
            alters_base = _resize(model, config, tensors[name]) or adapter.rebuilds_base
            alters_base |= _overwrites_base(model, config, tensors[name])
            if alters_base and len(adapters) > 1:
                raise adapter.fault(
                    "changes the weights of its base, so it cannot share one; deploy it alone"
                )
            self.base_is_intact &= not alters_base
            # These look at the whole prompt or keep state, which only peft's own `generate` provides for.
            self.adds_tokens |= config.is_prompt_learning or config.is_adaption_prompt
            self.adds_tokens |= bool(adapter.options.get("alora_invocation_tokens"))
            if self.wrapped is None:
                self.wrapped = peft.get_peft_model(model, config, adapter_name=self._slots[name])
            else:
                self.wrapped.add_adapter(self._slots[name], config)
            self._fill(self._slots[name], adapter, tensors[name])
        self.wrapped.eval()

    def select(self, rows: Sequence[str]) -> None:
        if len(set(rows)) > 1:
            raise RuntimeError("these adapters cannot share a batch")
        if rows[0] == self._current:
            return
        self._current = None
        self._disabled.close()
        if rows[0] == BASE:
            self._disabled.enter_context(self.wrapped.disable_adapter())
        else:
            self.wrapped.set_adapter(self._slots[rows[0]])
        # Switching marks the adapter as trainable.
        self.wrapped.requires_grad_(False)
        self._current = rows[0]

    def _fill(self, slot: str, adapter: SavedAdapter, tensors: dict[str, Tensor]) -> None:
        # After a resize, peft saves a copied module twice and reads back only the shorter key.
        tensors = {
            key: tensor
            for key, tensor in tensors.items()
            if ".modules_to_save." not in key or key.replace(".modules_to_save.", ".") not in tensors
        }
        count = len(tensors)
        try:
            result = peft.set_peft_model_state_dict(self.wrapped, tensors, adapter_name=slot)
        except KeyError as error:
            raise adapter.fault(f"has no tensor {error}, which its config calls for; save it again") from None
        prompt = self.wrapped.peft_config[slot].is_prompt_learning
        if unused := [key for key in result.unexpected_keys if not (prompt and key == "prompt_embeddings")]:
            raise adapter.fault(
                f"has tensors that match nothing in the model ({len(unused)} of {count}, such as "
                f"{unused[0].replace(f'.{slot}', '')}); check that base_model is the model it was trained on"
            )
        # A parameter that layers share is saved once, so it is missing only if it is under all its names.
        parameters = list(self.wrapped.named_parameters(remove_duplicate=False))
        missing = set(result.missing_keys)
        filled = {id(parameter) for key, parameter in parameters if key not in missing}
        for key, parameter in parameters:
            if slot in key and id(parameter) not in filled and not prompt and "ranknum" not in key:
                raise adapter.fault(
                    f"has no tensor for {key.replace(f'.{slot}', '')}, which its config calls for; "
                    "it is incomplete, or base_model is wrong"
                )


def _resize(model: Any, config: Any, tensors: Mapping[str, Tensor]) -> bool:
    """Gives the model as many tokens as the saved tensors have."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    names = tuple(f"{_PREFIX}{name}." for name, module in model.named_modules() if module in ends)
    sizes = [
        len(tensor)
        for key, tensor in tensors.items()
        if key.startswith(names) and key.endswith(".weight") and ".lora_" not in key
    ]
    present = len(ends[0].weight)
    if not sizes and isinstance(tokens := getattr(config, "trainable_token_indices", None), list):
        sizes = [present, max(tokens) + 1]
    if not sizes or max(sizes) == present:
        return False
    model.resize_token_embeddings(max(sizes), mean_resizing=False)
    with torch.no_grad():
        for end in (model.get_input_embeddings(), model.get_output_embeddings()):
            end.weight[present:] = end.weight[:present].mean(0)
    return True


def _overwrites_base(model: Any, config: Any, tensors: Mapping[str, Tensor]) -> bool:
    def bare(key: str) -> str:
        for level in ("base_layer", "original_module", "token_adapter"):
            key = key.replace(f".{level}.", ".")
        return key.removeprefix(_PREFIX)

    base = {bare(key): each for key, each in model.named_parameters(remove_duplicate=False)}
    copied = getattr(config, "modules_to_save", None) or ()
    for key, tensor in tensors.items():
        is_copy = ".original_module." not in key and any(f".{name}." in key for name in copied)
        present = base.get(bare(key))
        if present is not None and not is_copy and not torch.equal(tensor.to(present), present):
            return True
    return False
