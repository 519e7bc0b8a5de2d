"""Reads the weights that a plan names."""

import hashlib
import logging
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as library_logging

from endpoint.errors import SetupError, UnavailableError
from endpoint.kernels.cpu.library import kernels
from endpoint.kernels.cpu.matrix import sound
from endpoint.layers.linear import device_of, pack_linears
from endpoint.model import compat
from endpoint.model.adapters import BASE
from endpoint.model.adapters.proof import probe_logits, require_finite
from endpoint.model.adapters.registry import AdapterRegistry
from endpoint.model.adapters.saved import AdapterWeights
from endpoint.model.bitsandbytes_fixes import (
    keep_activations_whole,
    keep_stored_layout,
)
from endpoint.model.decision_config import read_decision_config
from endpoint.model.llava import OriginalLlava, OriginalLlavaConfig
from endpoint.model.loaded import LoadedModel
from endpoint.model.memory import WeightCounts, count_weights
from endpoint.model.packing import packed_as_read
from endpoint.model.plan import OWN_ADAPTER, LoadPlan, fit_to_adapters, plan_load
from endpoint.model.prequantized import expand_now
from endpoint.model.sources import Source, explained
from endpoint.model.tokenizer import tokenizer_digest
from endpoint.settings import Settings

log = logging.getLogger(__name__)

_SCALE = re.compile(r"(.+)\.(weight_scale\w*|scale_weight|scales)")


def load_model(path: str, settings: Settings) -> LoadedModel:
    """`path` is a model folder, an adapter folder, a Hub id or empty. Raises `SetupError`."""
    with bars_only_on_a_terminal():
        plan = plan_load(path, settings)
        return explained(f"{plan.source.location!r} cannot be loaded", lambda: _load(plan, settings))


@contextmanager
def bars_only_on_a_terminal() -> Iterator[None]:
    """In a log, the libraries' progress bars are lines of noise."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if on_terminal or not library_logging.is_progress_bar_enabled():
        yield
        return
    library_logging.disable_progress_bar()
    try:
        yield
    finally:
        library_logging.enable_progress_bar()


def _load(plan: LoadPlan, settings: Settings) -> LoadedModel:
    # Before the base, which can take minutes, so that a damaged file shows at once.
    adapter_weights = {name: adapter.read() for name, adapter in plan.adapters.items()}
    plan = fit_to_adapters(plan, adapter_weights.values())
    facts = plan.facts()
    log.info("loading %s", ", ".join(f"{name}={value}" for name, value in facts.items()))
    native_off = _why_not_native(plan.precision.device, plan.precision.dtype, settings)
    with packed_as_read() if _packs_as_read(plan, native_off) else nullcontext():
        model = _load_base(
            plan, settings, adapter_weights.get(OWN_ADAPTER) if plan.source.is_adapter else None
        )
    device = device_of(model.get_input_embeddings())
    keep_stored_layout(model)
    keep_activations_whole(model)
    spread = sorted({str(place) for place in (getattr(model, "hf_device_map", None) or {}).values()})
    if len(spread) > 1 and not {"cpu", "disk"}.isdisjoint(spread):
        log.warning("the model does not fit the GPUs and will be slow; quantization = 4bit needs less memory")
    adapters = AdapterRegistry(
        model,
        adapter_weights,
        OWN_ADAPTER if plan.source.is_adapter else BASE,
        takes_images=plan.has_vision,
        fingerprint=_fingerprinter(plan, settings),
        read=plan.read_named,
    )
    model = adapters.model
    if native_off is None:
        pack_linears(model)
    vocab_size = _logits_width(model, plan)
    return LoadedModel(
        model=model,
        tokenizer=plan.tokenizer,
        processor=plan.processor,
        adapters=adapters,
        name=plan.name,
        end_tokens=frozenset(token for token in plan.end_tokens if token < vocab_size),
        vocab_size=vocab_size,
        context_length=plan.context_length,
        default_sampling=plan.default_sampling,
        decision_config=read_decision_config(plan.base),
        device=device,
        dtype=plan.precision.dtype,
        native_off=native_off,
        facts=facts | {"device": str(device), "devices": spread if len(spread) > 1 else [str(device)]},
    )


def loaded_bytes(plan: LoadPlan, counts: WeightCounts, settings: Settings) -> float:
    """The most that the weights take. On the C kernels, only peft and stacked experts widen 16-bit ones."""
    precision = plan.precision
    stay_narrow = (
        str(compat.stored_dtype(plan.config)).endswith("float16")
        and all(adapter.is_plain_lora for adapter in plan.adapters.values())
        and not (counts.fused_experts and precision.quantization != "4bit")
        and _packs_as_read(plan, _why_not_native(precision.device, precision.dtype, settings))
    )
    itemsize = 2 if stay_narrow else precision.dtype.itemsize
    return counts.size(itemsize, precision.quantization, precision.capability)


def _packs_as_read(plan: LoadPlan, native_off: str | None) -> bool:
    # Other libraries' quantized layers may do anything with the weights that they are given.
    return not (native_off or compat.OLD_STACK) and plan.precision.quantization in ("none", "4bit", "8bit")


def _why_not_native(device: str, dtype: torch.dtype, settings: Settings) -> str | None:
    """None if the C kernels are to run the model. Raises `SetupError` if `native` is on and cannot be."""
    if settings.native == "on" and settings.triton == "on":
        raise SetupError("native and triton are both on, and only one can run the model; set one to auto")
    try:
        if settings.native == "off" or settings.triton == "on" or not settings.packed_weights:
            raise UnavailableError("a setting turns it off")
        if device != "cpu" or dtype != torch.float32:
            raise UnavailableError("it is for float32 on a CPU")
        kernels()
        if not sound():
            raise UnavailableError("the kernels multiply wrongly as they were built here")
    except UnavailableError as error:
        if settings.native == "on":
            raise SetupError(f"native is on, but {error}; set native to auto") from None
        return str(error)
    return None


def _logits_width(model: Any, plan: LoadPlan) -> int:
    if plan.processor is not None:
        # Some of these do not run without an image.
        return model.get_output_embeddings().out_features
    subject = "the model does not run"
    if plan.images_need:
        subject = f"the model cannot take images, as {plan.images_need}; nor does it run without one"
    logits = explained(subject, lambda: probe_logits(model))
    require_finite(logits, plan.precision.dtype)
    # Some models drop the padding of their output layer.
    return logits.shape[-1]


def _load_base(plan: LoadPlan, settings: Settings, own: AdapterWeights | None) -> Any:
    precision = plan.precision
    if precision.prequantized:
        precision.prequantized.require_packages(plan.base.location)
        if precision.prequantized.stays_quantized(precision.capability):
            precision.prequantized.use_kernels(plan.config)
    weight_bytes = 0.0
    if precision.device == "auto" or precision.quantization != "none":
        counts = count_weights(plan.auto_class, plan.config, settings.trust_remote_code)
        weight_bytes = counts.size(precision.dtype.itemsize, precision.quantization, precision.capability)
        if warning := counts.left_unquantized(precision.quantization):
            log.warning("%s", warning)
    with _without_adapter(plan.base) as location:
        model, report = plan.auto_class.from_pretrained(
            location,
            config=plan.config,
            device_map=plan.precision.device_map(weight_bytes),
            output_loading_info=True,
            trust_remote_code=settings.trust_remote_code,
            **plan.base.options,
            **plan.precision.quantization_options(plan.config),
            **compat.dtype_option(plan.precision.dtype),
        )
    # transformers fills these with random numbers and carries on.
    missing = sorted(set(report["missing_keys"]) & dict(model.named_parameters()).keys())
    if isinstance(model, OriginalLlava):
        model.load_tower(precision.dtype)
        missing = model.fill_projectors(missing, own.tensors if own else {})
    if missing:
        raise SetupError(
            f"{plan.base.location!r} lacks {len(missing)} weights of {type(model).__name__}, such as "
            f"{missing[0]}; it is incomplete, or not a model that generates text"
        )
    owners = dict(model.named_modules())
    for key in report["unexpected_keys"]:
        if (scale := _SCALE.fullmatch(key)) and scale[1] in owners:
            raise SetupError(
                f"{plan.base.location!r} holds quantized weights whose scales were not read, such as {key}; "
                "its config.json needs its quantization_config, or else use the original model"
            )
    expand_now(model)
    if plan.precision.prequantized and plan.precision.quantization in ("4bit", "8bit"):
        _cast_unquantized(model, plan.precision.dtype)
    # peft 0.15 takes any device map to mean that there is a GPU.
    if {str(place) for place in getattr(model, "hf_device_map", {}).values()} == {"cpu"}:
        del model.hf_device_map
    return model.eval().requires_grad_(False)


def _cast_unquantized(model: Any, dtype: torch.dtype) -> None:
    """transformers 5 leaves a quantized checkpoint's other weights in their stored half precision."""
    for weight in model.parameters():
        if weight.dtype in (torch.float16, torch.bfloat16) and not hasattr(weight, "quant_state"):
            weight.data = weight.data.to(dtype)


@contextmanager
def _without_adapter(base: Source) -> Iterator[str]:
    """transformers applies an adapter that lies beside the weights, and ours would come on top."""
    if not base.is_adapter:
        yield base.location
        return
    with tempfile.TemporaryDirectory() as folder:
        for name in base.files:
            if "/" not in name and not name.startswith("adapter_"):
                Path(folder, name).symlink_to(base.path(name))
        yield folder


def _fingerprinter(plan: LoadPlan, settings: Settings) -> Callable[[str], str]:
    """From an adapter's digest to its fingerprint. State files hold these, so they may not change."""
    other_numbers = settings.native == "on" and plan.precision.quantization != "none"
    tower = [plan.config.tower()] if isinstance(plan.config, OriginalLlavaConfig) else []
    shared = (
        *(source.weights_digest() for source in (plan.base, *tower)),
        plan.precision.quantization + " native" * other_numbers,
        plan.precision.dtype_name,
        tokenizer_digest(plan.tokenizer),
    )
    return lambda digest: hashlib.sha256(" ".join((*shared, digest)).encode()).hexdigest()
