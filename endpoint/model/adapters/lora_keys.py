"""Matches each tensor of a plain LoRA to its place in the base model."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor

from endpoint.layers.experts import ExpertFactors
from endpoint.layers.linear import Factors
from endpoint.model.adapters.expert_keys import EXPERT_KEY, expert_factors
from endpoint.model.adapters.saved import AdapterWeights, SavedAdapter
from endpoint.model.adapters.sites import Site, embed_scale, own_tensors

log = logging.getLogger(__name__)

_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])(?:\.\w+)?\.weight|embedding_([AB])(?:\.\w+)?)")
_PEFT_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save(\.default)?)(?=\.)")
# Levels that trainers add around a model, or that transformers has moved between versions.
_LEVELS = {
    *("base_model", "model", "module", "language_model", "vision_model"),
    *("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"),
}


@dataclass
class MatchedLora:
    # By site.
    factors: dict[str, Factors] = field(default_factory=dict)
    experts: dict[str, ExpertFactors] = field(default_factory=dict)
    # By site, then by parameter: tensors that take the place of the base's.
    replacements: dict[str, dict[str, Tensor]] = field(default_factory=dict)


def match_lora(weights: AdapterWeights, sites: Mapping[str, Site]) -> MatchedLora | None:
    """Accounts for every tensor, or gives None for an adapter that only peft may be able to place."""
    adapter = weights.saved
    if not adapter.is_plain_lora:
        return None
    is_stacked = any(site.experts for site in sites.values())
    places = _places({_module_of(key, is_stacked) for key in weights.tensors}, sites)
    if places is None:
        return None
    config = adapter.config()
    halves: dict[str, dict[str, Tensor]] = defaultdict(dict)
    stacks: dict[str, dict[str, dict[str, Tensor]]] = defaultdict(dict)
    whole = {}
    for key, tensor in weights.tensors.items():
        site = sites[places[_module_of(key, is_stacked)]]
        if site.experts and (expert := EXPERT_KEY.fullmatch(key)):
            stacks[expert[1]].setdefault(expert[2], {})[expert[3]] = tensor
        elif factor := _FACTOR.fullmatch(key):
            if site.kind != ("linear" if factor[2] else "embedding") and not _is_router(site):
                return None
            if halves[factor[1]].setdefault(factor[2] or factor[3], tensor) is not tensor:
                raise adapter.fault(f"holds more than one adapter's tensors for {factor[1]}; save only one")
        elif key.rpartition(".")[2] in site.replaceable:
            whole[key] = tensor
        else:
            return None

    lora = MatchedLora(replacements=_replacements(whole, places, sites, config))
    for saved, pair in halves.items():
        if len(pair) < 2:
            raise adapter.fault(f"has only lora_{next(iter(pair))} for {saved}; save it again")
        names: tuple[str, ...] = (places[saved], saved.removeprefix("base_model.model."))
        if _is_router(sites[places[saved]]):
            names += tuple(f"{name}.weight" for name in names)
        rank = _by_pattern(config.rank_pattern, names, config.r)
        if pair["A"].ndim != 2 or (len(pair["A"]), pair["B"].shape[-1]) != (rank, rank):
            raise adapter.fault(f"has rank {rank} in its config, but {len(pair['A'])} in {saved}")
        site, scale = sites[places[saved]], _scale(config, names, "", rank)
        if adapter.scales_embeddings:
            scale *= embed_scale(site.innermost) or 1
        down, up = pair["A"].float(), pair["B"].float().T * scale
        if not _is_router(site):
            lora.factors[places[saved]] = (down, up)
        elif site.replaceable["weight"] == (up.shape[1], down.shape[1]):
            # It is small, and does more than a product, so the adapter gets a merged copy.
            lora.replacements[places[saved]] = {"weight": site.innermost.weight.float().cpu() + up.T @ down}
        else:
            return None
    for saved, own in stacks.items():
        scales = partial(_scale, config, (places[saved], saved.removeprefix("base_model.model.")))
        lora.experts[places[saved]] = expert_factors(
            adapter, saved, own, sites[places[saved]].experts, scales
        )
    _check_complete(adapter, config, lora, sites)
    _check_shapes(adapter, lora, sites)
    _drop_unchanged(lora, sites)
    return lora


def unknown_module(weights: AdapterWeights, sites: Mapping[str, Site]) -> str | None:
    """A module of the adapter that the model does not have, under any name that it may go by."""
    is_stacked = any(site.experts for site in sites.values())
    saved = {_module_of(key, is_stacked) for key in weights.tensors}
    if _places(saved, sites) is not None:
        return None
    names = {name.removeprefix("base_model.model.") for name in saved}
    return min(names - sites.keys(), default=None)


def _is_router(site: Site) -> bool:
    """Of a mixture of experts, under transformers 5."""
    return not site.kind and len(site.replaceable.get("weight", ())) == 2 and hasattr(site.parent, "experts")


def _scale(config: Any, names: tuple[str, ...], suffix: str, rank: int) -> float:
    alpha = _by_pattern(config.alpha_pattern, tuple(name + suffix for name in names), config.lora_alpha)
    return float(alpha / (math.sqrt(rank) if config.use_rslora else rank))


def _module_of(key: str, is_stacked: bool = False) -> str:
    """`is_stacked` says that the model has no module for each expert."""
    factor = (is_stacked and EXPERT_KEY.fullmatch(key)) or _FACTOR.fullmatch(key)
    return factor[1] if factor else _PEFT_WRAPPER.sub("", key).rpartition(".")[0]


def _places(saved: set[str], sites: Mapping[str, Site]) -> dict[str, str] | None:
    """The module that each saved name means, if each means exactly one."""
    exact = {name: name.removeprefix("base_model.model.") for name in saved}
    if all(name in sites for name in exact.values()):
        return exact if len(set(exact.values())) == len(saved) else None

    def essence(parts: list[str]) -> tuple[str, ...]:
        # transformers 5 renamed Mixtral's.
        return tuple(part.replace("block_sparse_moe", "mlp") for part in parts if part not in _LEVELS)

    candidates = defaultdict(list)
    for name in sites:
        candidates[essence(name.split("."))].append(name)
    paths = {name: name.split(".") for name in saved}
    for cut in range(min(map(len, paths.values()))):
        if len({tuple(parts[:cut]) for parts in paths.values()}) > 1:
            break
        # An unknown prefix is dropped only from before a model's top, never from inside one.
        if cut and not any(parts[cut] in _LEVELS for parts in paths.values()):
            continue
        found = {name: candidates[essence(parts[cut:])] for name, parts in paths.items()}
        places = {name: matches[0] for name, matches in found.items() if len(matches) == 1}
        if len(set(places.values())) == len(saved):
            log.warning("adapter keys are renamed to fit the model, such as %s to %s", *min(places.items()))
            return places
    return None


def _by_pattern(patterns: dict[str, Any] | None, names: tuple[str, ...], default: Any) -> Any:
    patterns = patterns or {}
    keys = (get_pattern_key(list(patterns), name) for name in names)
    return next((patterns[key] for key in keys if key in patterns), default)


def _is_saved_whole(name: str, config: Any) -> bool:
    return any(f".{each}." in f".{name}." for each in config.modules_to_save or ())


def _replacements(
    whole: dict[str, Tensor], places: dict[str, str], sites: Mapping[str, Site], config: Any
) -> dict[str, dict[str, Tensor]]:
    """A module in `modules_to_save` is a copy. Any other tensor is the base's own, so its ties hold."""
    tied: dict[tuple[str, str], Tensor] = {}
    direct, copied = {}, {}
    for key, tensor in whole.items():
        name, attribute = places[_module_of(key)], key.rpartition(".")[2]
        if _is_saved_whole(name, config) and ".original_module." not in key:
            copied[name, attribute] = tensor
        else:
            direct[name, attribute] = tensor
            tied |= dict.fromkeys(sites[name].ties.get(attribute, ()), tensor)
    replacements: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for (name, attribute), tensor in (tied | direct | copied).items():
        replacements[name][attribute] = tensor
    return dict(replacements)


def _check_complete(adapter: SavedAdapter, config: Any, lora: MatchedLora, sites: Mapping[str, Site]) -> None:
    # A whole stack may be absent: an image model's text half is often trained as a model of its own.
    stacks = {_stack_of(name) for name in lora.factors}
    filled = {*lora.factors, *lora.experts, *lora.replacements}
    untouched = _untouched_parts(filled, sites)
    for name, site in sites.items():
        if name in lora.factors or name.startswith(untouched):
            continue
        if _is_saved_whole(name, config):
            is_expected = site.has_parameters and _stack_of(name) in (name, *stacks)
            is_absent = is_expected and name not in lora.replacements
        else:
            may_be_target = site.kind == "linear" and _stack_of(name) in stacks and config.target_modules
            is_absent = bool(may_be_target and check_target_module_exists(config, name))
        if is_absent:
            raise adapter.fault(
                f"has no tensors for {name}, which its config names; it is incomplete, or base_model is wrong"
            )


def _stack_of(name: str) -> str:
    """The list of blocks that holds a module, or the module itself if it is in none."""
    return re.split(r"\.\d+\.", name)[0]


def _untouched_parts(filled: set[str], sites: Mapping[str, Site]) -> tuple[str, ...]:
    """The prefixes of parts with their own blocks, such as an image encoder, that get no tensor at all."""
    parts = {_stack_of(name).rpartition(".")[0] + "." for name in sites if _stack_of(name) != name}
    return tuple(part for part in parts if not any(name.startswith(part) for name in filled))


def _check_shapes(adapter: SavedAdapter, lora: MatchedLora, sites: Mapping[str, Site]) -> None:
    """Only the number of tokens may differ from the base's."""

    def require(name: str, saved: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        if saved != wanted:
            raise adapter.fault(
                f"does not fit its base: {name} is {list(saved)} in the adapter and {list(wanted)} in the "
                "model; set base_model to the model that it was trained on"
            )

    for name, tensors in lora.replacements.items():
        site = sites[name]
        first_fixed_axis = 1 if site.role else 0
        for attribute, tensor in tensors.items():
            wanted = site.replaceable.get(attribute, ())
            require(name, tuple(tensor.shape[first_fixed_axis:]), wanted[first_fixed_axis:])
    for name, (down, up) in lora.factors.items():
        site = sites[name]
        inputs, outputs = site.widths
        weight = lora.replacements.get(name, {}).get("weight")
        if weight is not None and site.kind == "embedding":
            inputs = len(weight)
        if weight is not None and site.role == "head":
            outputs = len(weight)
        require(name, (down.shape[1], up.shape[1]), (inputs, outputs))


def _drop_unchanged(lora: MatchedLora, sites: Mapping[str, Site]) -> None:
    def is_same(saved: Tensor, present: Tensor | None) -> bool:
        # A packed layer shows no weight to compare with.
        return present is not None and torch.equal(saved.to(present), present)

    for name, tensors in list(lora.replacements.items()):
        present = own_tensors(sites[name].innermost)
        if all(is_same(tensor, present.get(attribute)) for attribute, tensor in tensors.items()):
            del lora.replacements[name]
