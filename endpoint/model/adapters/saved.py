"""An adapter's files, and what its config asks for."""

import hashlib
import io
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import peft
import safetensors.torch
import torch

from endpoint.errors import SetupError
from endpoint.model.llava import UNUSED
from endpoint.model.sources import ADAPTER_CONFIG, Source

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# The original LLaVA saves here what it trains beside a LoRA.
_LLAVA_PROJECTORS = "non_lora_trainables.bin"
# These say where the adapter came from or how it was trained, and change nothing that it computes.
_INERT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("runtime_config", "lora_dropout", "megatron_core", "qalora_group_size", "eva_config"),
}
_PLAIN_OPTIONS = {
    *("peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("fan_in_fan_out", "target_parameters"),
}
# A config keeps these after they have done their work, or though they had none. The tensors show which.
_LEFTOVERS = {
    *("corda_config", "loftq_config", "lora_ga_config", "astra_config", "megatron_config", "use_qalora"),
    *("ensure_weight_tying", "trainable_token_indices", "lora_B_layout"),
}
_STARTS_FROM_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
# These subtract part of the base's weights, in a way that peft repeats when it loads.
# The fast PiSSA, `pissa_niter_N`, is not among them: its decomposition starts from random numbers.
_REPEATABLE_STARTS = ("pissa", "olora", "loftq")
_UPGRADE = f"which peft {peft.__version__} does not know; install a newer peft, or merge the adapter"


@dataclass(frozen=True)
class SavedAdapter:
    source: Source
    # From adapter_config.json, less what is inert or unknown and unset. Reading the tensors drops leftovers.
    options: dict[str, Any]
    # Whether the peft that saved it multiplied an embedding's LoRA by the embedding's own scale.
    scales_embeddings: bool
    # How the columns of lora_B are ordered for stacked experts. None for Unsloth's, if it does not say.
    expert_layout: str | None
    # The tokens that end its replies, besides the deployment's.
    stop_tokens: tuple[int, ...] = ()

    @property
    def is_plain_lora(self) -> bool:
        used = {name for name, value in self.options.items() if _is_set(value)}
        return self.options["peft_type"] == "LORA" and used <= _PLAIN_OPTIONS

    @property
    def start(self) -> str:
        """The initialization, if it is one that changes the base's weights."""
        return str(self.options.get("init_lora_weights", "")).lower()

    @property
    def rebuilds_base(self) -> bool:
        return bool(self.start or self.options.get("layer_replication"))

    def config(self) -> Any:
        config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[self.options["peft_type"]]
        return config_class(**self.options, inference_mode=True)

    def read(self) -> "AdapterWeights":
        """Reads the file once and whole, since a trainer may overwrite it while the adapter is in use."""
        tensors: dict[str, torch.Tensor] = {}
        digest = hashlib.sha256()
        weight_file = next(name for name in _WEIGHT_FILES if name in self.source.files)
        for name in (weight_file, *self.source.files & {_LLAVA_PROJECTORS}):
            digest.update(data := self.source.path(name).read_bytes())
            try:
                if name.endswith(".safetensors"):
                    tensors |= safetensors.torch.load(data)
                else:
                    tensors |= torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            except Exception as error:
                raise self.fault(
                    f"has an unreadable {name} ({type(error).__name__}); if it is a Git LFS "
                    "pointer or was cut short, download it again"
                ) from None
        if _LLAVA_PROJECTORS in self.source.files:
            unused = [key for key in tensors if ".lora_" not in key and any(name in key for name in UNUSED)]
            tensors = {key: tensor for key, tensor in tensors.items() if key not in unused}
        if not tensors:
            raise self.fault("holds no tensors; save it again")
        for key, tensor in tensors.items():
            if not tensor.numel() or not tensor.isfinite().all():
                raise self.fault(f"has an empty or non-finite tensor, {key}; use another checkpoint")
        digest.update(json.dumps(self.options, sort_keys=True).encode())
        options = {name: value for name, value in self.options.items() if self._is_in_effect(name, tensors)}
        _refuse_unknown(self.source, options)
        return AdapterWeights(replace(self, options=options), tensors, digest.hexdigest())

    def _is_in_effect(self, option: str, keys: Collection[str]) -> bool:
        if option == "trainable_token_indices":
            return any("trainable_tokens" in key for key in keys)
        if option == "ensure_weight_tying":
            # It has work to do only where the file holds one side of the tie.
            return len({any(re.search(side, key) for key in keys) for side in ("embed|wte", "lm_head")}) > 1
        return option not in _LEFTOVERS or (option, self.start) == ("loftq_config", "loftq")

    def fault(self, reason: str) -> SetupError:
        return SetupError(f"the adapter {self.source.location!r} {reason}")


@dataclass(frozen=True)
class AdapterWeights:
    saved: SavedAdapter
    tensors: dict[str, torch.Tensor]
    # Of the file and the options. State files depend on it, so it may not change.
    digest: str


def read_adapter(source: Source) -> SavedAdapter:
    """Reads the config alone."""
    subject = f"the adapter {source.location!r}"
    if not source.is_adapter:
        raise SetupError(f"{subject} has no {ADAPTER_CONFIG}; give the folder that peft saved")
    if source.files.isdisjoint(_WEIGHT_FILES):
        raise SetupError(f"{subject} has no weights: neither {' nor '.join(_WEIGHT_FILES)}")
    saved = source.json(ADAPTER_CONFIG)
    if saved.get("peft_type") not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        raise SetupError(f"{subject} is of type {saved.get('peft_type')!r}, {_UPGRADE}")
    if saved.get("task_type") not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise SetupError(f"{subject} was trained for {saved['task_type']}, not for generating text")

    options = {name: value for name, value in saved.items() if not _is_inert(name)}
    start = options.pop("init_lora_weights", True)
    if start not in _STARTS_FROM_BASE:
        if str(start).lower() not in _REPEATABLE_STARTS:
            raise SetupError(
                f"{subject} has init_lora_weights = {start!r}, whose change to the base cannot be "
                "repeated; convert it to a plain LoRA with save_pretrained(..., "
                "path_initial_model_for_weight_conversion=<the adapter before training>), or merge it"
            )
        options["init_lora_weights"] = start
    known = _known_options(options)
    options = {name: value for name, value in options.items() if name in known or _is_set(value)}
    _refuse_unknown(source, {name: value for name, value in options.items() if name not in _LEFTOVERS})
    by_unsloth = any("unsloth" in name for name in (*saved, *(saved.get("auto_mapping") or ())))
    layout = saved.get("lora_B_layout") or (None if by_unsloth else "rank_major")
    if layout not in (None, "rank_major", "grouped_by_expert"):
        raise SetupError(f"{subject} has lora_B_layout = {layout!r}, which is not known; merge the adapter")
    # The release that began to record its version, 0.18, also began to apply the scale.
    return SavedAdapter(
        source, options, scales_embeddings=bool(saved.get("peft_version")), expert_layout=layout
    )


def _known_options(options: Mapping[str, Any]) -> set[str]:
    return {
        field.name for field in fields(peft.PEFT_TYPE_TO_CONFIG_MAPPING[options["peft_type"]]) if field.init
    }


def _refuse_unknown(source: Source, options: Mapping[str, Any]) -> None:
    """peft would drop an option that it does not know."""
    if name := min(options.keys() - _known_options(options), default=None):
        raise SetupError(f"the adapter {source.location!r} has {name} = {options[name]!r}, {_UPGRADE}")


def used_options(saved: Mapping[str, Any]) -> set[str]:
    """The options of an adapter_config.json that a peft must know to load it."""
    return {name for name, value in saved.items() if _is_set(value) and not _is_inert(name)} - _LEFTOVERS


def _is_inert(name: str) -> bool:
    return name in _INERT or "unsloth" in name


def _is_set(value: object) -> bool:
    return not (value is None or value is False or value in ([], {}, ""))
