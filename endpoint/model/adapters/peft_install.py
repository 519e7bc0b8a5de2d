"""Adapters other than plain LoRAs, such as DoRA, IA3 and prompt tuning, which peft runs one at a time."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import peft
import torch
from packaging.version import Version
from torch import Tensor, nn

from endpoint.layers.experts import install_experts, quant_states
from endpoint.layers.linear import install_linears
from endpoint.layers.router import Router, Wrapper
from endpoint.model.adapters import BASE
from endpoint.model.adapters.expert_keys import EXPERT_KEY
from endpoint.model.adapters.saved import AdapterWeights, SavedAdapter
from endpoint.model.adapters.sites import embed_scale

_PREFIX = "base_model.model."
_PEFT_SCALES_EMBEDDINGS = Version(peft.__version__).release >= (0, 18)


class PeftSwitch:
    """Gives a whole batch one adapter. A freed adapter's slot waits for the next one of its form."""

    mixable = False
    # peft takes milliseconds to switch, so its choice stays from one good pass to the next.
    choice_lingers = True

    def __init__(self, model: Any, adapters: Mapping[str, AdapterWeights], default: str) -> None:
        self._base = model
        self._embed_scales = {name: embed_scale(module) for name, module in model.named_modules()}
        # By key, the name under which peft knows the adapter.
        self._slots: dict[str, str] = {}
        # By slot, the options that it was built with.
        self._forms: dict[str, str] = {}
        self._current: str | None = None
        self._disabled = ExitStack()
        self.base_is_intact = True
        self.adds_tokens = False
        self.wrapped: Any = None
        for key, weights in adapters.items():
            adapter = weights.saved
            config = adapter.config()
            if any(map(EXPERT_KEY.fullmatch, weights.tensors)):
                _require_plain_experts(model, adapter)
            alters_base = _resize(model, config, weights.tensors) or adapter.rebuilds_base
            alters_base |= _overwrites_base(model, config, weights.tensors)
            if alters_base and len(adapters) > 1:
                raise adapter.fault(
                    "changes the weights of its base, so it cannot share one; deploy it alone"
                )
            if alters_base and default == BASE:
                raise adapter.fault("changes the weights of its base; deploy it as the model")
            self.base_is_intact &= not alters_base
            # These look at the whole prompt or keep state, which only peft's own `generate` provides for.
            self.adds_tokens |= config.is_prompt_learning or config.is_adaption_prompt
            self.adds_tokens |= bool(adapter.options.get("alora_invocation_tokens"))
            self._put(key, weights)
        self.model: Any = self.wrapped if self.adds_tokens else model
        self.router = Router()
        install_linears(model, self.router)
        install_experts(model, self.router)

    def match(self, weights: AdapterWeights) -> AdapterWeights:
        """Layers that peft left alone at the start may be packed by now, and it cannot wrap or copy them."""
        adapter = weights.saved
        remedy = "name it in the adapters setting and restart"
        if not self.base_is_intact:
            raise adapter.fault("cannot join an adapter that changed the base's weights; restart with it")
        if _form(adapter) not in self._forms.values():
            raise adapter.fault(
                "differs in its adapter_config.json from each adapter that the deployment started with, "
                f"and peft, which runs them, can only be given new weights; {remedy}"
            )
        if adapter.options.get("modules_to_save") or adapter.options.get("trainable_token_indices"):
            raise adapter.fault(f"has copies of modules, which peft can only make at the start; {remedy}")
        return weights

    def add(self, key: str, weights: AdapterWeights) -> None:
        """If this raises, `remove` takes out what it left."""
        self._current = None
        self._disabled.close()
        # Parameters made in the model thread's inference mode could not be switched outside it.
        with torch.inference_mode(False), _wrappers_lifted(self._base):
            if _overwrites_base(self._base, weights.saved.config(), weights.tensors):
                raise weights.saved.fault("changes the weights of its base; deploy it as the model")
            self._put(key, weights)

    def remove(self, key: str) -> None:
        self._slots.pop(key, None)
        self._current = None

    def select(self, rows: Sequence[str]) -> None:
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

    def _put(self, key: str, weights: AdapterWeights) -> None:
        adapter = weights.saved
        tensors = self._with_embed_scales(weights)
        form = _form(adapter)
        free = [slot for slot, own in self._forms.items() if own == form and slot not in self._slots.values()]
        # peft finds an adapter's keys by looking for its name in them, so no name may contain another.
        slot = free[0] if free else f"slot{len(self._forms)}x"
        if self.wrapped is None:
            self.wrapped = peft.get_peft_model(self._base, adapter.config(), adapter_name=slot)
        elif not free:
            self.wrapped.add_adapter(slot, adapter.config())
        self._forms[slot] = form
        self._slots[key] = slot
        self._fill(slot, adapter, tensors)
        self.wrapped.eval()

    def _with_embed_scales(self, weights: AdapterWeights) -> dict[str, Tensor]:
        """The tensors that give, under the installed peft, the numbers of the peft that saved them."""
        adapter = weights.saved
        tensors = dict(weights.tensors)
        if adapter.scales_embeddings == _PEFT_SCALES_EMBEDDINGS:
            return tensors
        for key, tensor in weights.tensors.items():
            is_lora = ".lora_embedding_B" in key
            name = key.removeprefix(_PREFIX).partition(".lora_" if is_lora else ".token_adapter.")[0]
            scale = self._embed_scales.get(name.removesuffix(".trainable_tokens_delta"))
            if scale in (None, 1) or not (is_lora or "trainable_tokens_delta" in key):
                continue
            if not is_lora or adapter.options.get("use_dora"):
                wanted = "0.18 or later" if adapter.scales_embeddings else "0.17 or earlier"
                raise adapter.fault(
                    f"trains {name}, whose embed_scale peft {peft.__version__} treats differently from the "
                    f"peft that saved it; install peft {wanted}"
                )
            tensors[key] = tensor.float() * (scale if adapter.scales_embeddings else 1 / scale)
        return tensors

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


def _require_plain_experts(model: nn.Module, adapter: SavedAdapter) -> None:
    if adapter.expert_layout != "rank_major" and adapter.options.get("target_parameters"):
        raise adapter.fault(
            "has Unsloth's layout of experts, which peft misreads; deploy only plain LoRAs with it"
        )
    if any(quant_states(module, "down_proj") for module in model.modules() if "has_gate" in vars(module)):
        raise adapter.fault(
            "changes experts, and peft cannot do that in 4 bits; deploy only plain LoRAs, "
            "or set quantization to none"
        )


def _form(adapter: SavedAdapter) -> str:
    """peft saves the sets among its options as lists, in any order."""
    options = dict(adapter.options)
    for name, value in options.items():
        if name.endswith("_modules") and isinstance(value, list):
            options[name] = sorted(value)
    return json.dumps(options, sort_keys=True)


@contextmanager
def _wrappers_lifted(model: nn.Module) -> Iterator[None]:
    """peft finds layers by their names, which our wrappers lengthen."""
    lifted = []
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, Wrapper):
                lifted.append((parent, name, child))
                setattr(parent, name, child.base_layer)
    try:
        yield
    finally:
        for parent, name, child in lifted:
            setattr(parent, name, child)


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
