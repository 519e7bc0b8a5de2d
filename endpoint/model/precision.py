"""Where the weights go, and in what precision."""

import glob
import logging
import os
from dataclasses import dataclass
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from endpoint import values
from endpoint.errors import SetupError
from endpoint.model import compat
from endpoint.model.adapters.saved import SavedAdapter
from endpoint.model.llava import PROJECTORS, OriginalLlavaConfig
from endpoint.model.prequantized import BITSANDBYTES, Capability, Prequantized, read_prequantized
from endpoint.model.sources import Source
from endpoint.settings import Settings

log = logging.getLogger(__name__)

_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
}
_DEVICE_MAPS = ("balanced", "balanced_low_0", "sequential")
# Types of model, by how their names start, whose activations grow past float16's largest number.
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma4", "t5gemma", "glm4", "gpt_oss")
# The files through which NVIDIA's driver offers its GPUs.
_GPU_FILES = "/dev/nvidia[0-9]*"
# The rest of a GPU is for the key/value pool and the activations.
SHARE_FOR_WEIGHTS = 0.85


@dataclass(frozen=True)
class Precision:
    # A torch device, one of accelerate's device maps, or "auto": one GPU if the model fits, else all.
    device: str
    dtype: torch.dtype
    # "none", "4bit", "8bit", or the method of a checkpoint that was quantized in another way.
    quantization: str
    # Set if the files are already quantized, so that loading must not do it again.
    prequantized: Prequantized | None
    capability: Capability

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def quantization_options(self, config: Any) -> dict[str, Any]:
        """For `from_pretrained`."""
        if self.prequantized or self.quantization == "none":
            return {}
        options: dict[str, Any] = {"load_in_8bit": True}
        if self.quantization == "4bit":
            options = {
                "load_in_4bit": True,
                "bnb_4bit_quant_type": "nf4",
                "bnb_4bit_compute_dtype": self.dtype,
            }
        if config.model_type == "mamba" and not compat.OLD_STACK:
            # It multiplies by dt_proj's weight without calling the layer. A list replaces the usual lm_head.
            options["llm_int8_skip_modules"] = ["dt_proj", "lm_head"]
        if isinstance(config, OriginalLlavaConfig):
            # Its LoRAs come with whole projectors to put in their place.
            options["llm_int8_skip_modules"] = [*PROJECTORS, "lm_head"]
        quantization = BitsAndBytesConfig(**options)
        has_experts = any("expert" in name for name in config.get_text_config().to_dict())
        if has_experts and self.quantization == "4bit" and not compat.OLD_STACK:
            from endpoint.model.quantized_experts import METHOD

            quantization.quant_method = METHOD
        return {"quantization_config": quantization}

    def device_map(self, weight_bytes: float) -> Any:
        if self.device != "auto":
            return self.device if self.device in _DEVICE_MAPS else {"": self.device}
        free, _ = torch.cuda.mem_get_info(0)
        return {"": "cuda:0"} if weight_bytes <= SHARE_FOR_WEIGHTS * free else "auto"


def choose_precision(
    config: Any, base: Source, settings: Settings, adapter: SavedAdapter | None
) -> Precision:
    """`adapter` is the one that the deployment points at."""
    device = _device(settings.device)
    on_gpu = device in ("auto", *_DEVICE_MAPS) or device.startswith("cuda")
    location, prequantized = base.location, read_prequantized(base)
    if prequantized and prequantized.fault:
        raise SetupError(f"{location!r} cannot be loaded: {prequantized.fault}")
    stored = prequantized and prequantized.method
    wanted = choose_quantization(prequantized, settings, adapter, on_gpu)
    original = f"set {'base_model' if adapter else 'model'} to the unquantized original"
    remedy = original if stored else "set quantization to none"
    if stored and wanted != stored:
        raise SetupError(
            f"quantization is {wanted!r}, but {location!r} is stored quantized ({stored}); "
            f"leave quantization at 'auto', or {original}"
        )
    # OLoRA can be trained over quantized weights, and the others cannot.
    if adapter and adapter.start in ("pissa", "loftq") and wanted != "none":
        raise adapter.fault(
            f"was begun with {adapter.start}, whose change to the base can only be repeated on unquantized "
            f"weights; {remedy}"
        )
    if wanted in BITSANDBYTES and not on_gpu and not compat.QUANTIZES_ON_CPU:
        subject = f"{location!r} is stored in {wanted}, which" if stored else f"quantization {wanted!r}"
        raise SetupError(
            f"{subject} needs a CUDA GPU under transformers {compat.VERSION}; use a GPU, install "
            f"transformers 5, or {remedy}"
        )
    dtype = named_dtype(settings.dtype)
    capability = torch.cuda.get_device_capability(device if "cuda" in device else 0) if on_gpu else None
    if dtype is None:
        dtype = torch.float32 if device == "cpu" else gpu_dtype(config, wanted, capability)
    if dtype == torch.float16 and _overflows_float16(config):
        log.warning("%s models can overflow in float16; leave dtype at auto", config.model_type)
    return Precision(device, dtype, wanted, prequantized, capability)


def choose_quantization(
    stored: Prequantized | None, settings: Settings, adapter: SavedAdapter | None, on_gpu: bool
) -> str:
    if settings.quantization != "auto":
        return settings.quantization
    if stored:
        return stored.method
    # An adapter that changes its base was trained on what that change left of the exact weights.
    return "4bit" if on_gpu and adapter and not adapter.start else "none"


def named_dtype(setting: str) -> torch.dtype | None:
    """None for auto."""
    name = setting.strip().lower().removeprefix("torch.")
    if name != "auto" and name not in _DTYPES:
        raise SetupError(f"dtype {setting!r} is not known; {values.suggestion(name, ['auto', *_DTYPES])}")
    return _DTYPES.get(name)


def named_device(setting: str) -> str:
    """The setting in torch's spelling, whether or not this machine has such a device."""
    name = setting.strip().lower()
    if name in ("auto", *_DEVICE_MAPS):
        return name
    if name.isdigit():
        return f"cuda:{name}"
    name = {"gpu": "cuda", "-1": "cpu"}.get(name, name)
    try:
        torch.device(name)
    except RuntimeError:
        raise SetupError(
            f"device {setting!r} is not known; use auto, cpu, cuda, cuda:N or {', '.join(_DEVICE_MAPS)}"
        ) from None
    return name


def gpu_dtype(config: Any, quantization: str, capability: Capability) -> torch.dtype:
    """What `auto` means on a GPU."""
    # Older GPUs, such as the T4, only emulate it.
    has_bfloat16 = capability is None or capability >= (8, 0)
    dtype = _DTYPES.get(str(compat.stored_dtype(config)).removeprefix("torch."), torch.float32)
    if dtype == torch.float32 and quantization == "none":
        return dtype
    if _overflows_float16(config):
        return torch.bfloat16 if has_bfloat16 else torch.float32
    return torch.bfloat16 if has_bfloat16 and dtype != torch.float16 else torch.float16


def _overflows_float16(config: Any) -> bool:
    return any(each.model_type.startswith(_OVERFLOW_FLOAT16) for each in (config, config.get_text_config()))


def _device(setting: str) -> str:
    name = named_device(setting)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        if not gpus and (cause := _why_gpu_is_unseen()):
            log.warning(
                "THIS MACHINE HAS A GPU, BUT THE MODEL WILL RUN ON THE CPU, many times slower: %s", cause
            )
        return name if gpus else "cpu"
    device = torch.device("cuda" if name in _DEVICE_MAPS else name)
    if device.type == "cuda" and (device.index or 0) >= gpus:
        cause = None if gpus else _why_gpu_is_unseen()
        raise SetupError(
            f"device is {setting!r}, but torch sees {gpus} CUDA devices; {cause or 'set device to auto'}"
        )
    backend = getattr(torch, device.type, None)
    if not hasattr(backend, "is_available") or not backend.is_available():  # type: ignore[union-attr]
        raise SetupError(f"device {setting!r} is not available on this machine; set device to auto")
    if device.type == "cpu":
        return "cpu"
    return "cuda:0" if name == "cuda" else name


def _why_gpu_is_unseen() -> str | None:
    """None if the machine has no GPU, or it was hidden on purpose."""
    if not glob.glob(_GPU_FILES) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install one that has it"
    return (
        f"torch cannot start CUDA {torch.version.cuda}; install a torch whose CUDA the driver runs, "
        "and see that LD_LIBRARY_PATH leads to the driver's libcuda.so.1"
    )
