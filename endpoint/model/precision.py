"""Where the weights go, and in what precision."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from endpoint import values
from endpoint.errors import SetupError
from endpoint.model import compat
from endpoint.settings import Settings

_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
}
_DEVICE_MAPS = ("balanced", "balanced_low_0", "sequential")
_QUANTIZED_BYTES = {"4bit": 0.6, "8bit": 1.1}
# The rest of a GPU is for the key/value pool and the activations.
_SHARE_FOR_WEIGHTS = 0.85


@dataclass(frozen=True)
class Precision:
    # A torch device, one of accelerate's device maps, or "auto": one GPU if the model fits, else all.
    device: str
    dtype: torch.dtype
    # "none", "4bit", "8bit", or the method of a checkpoint that was quantized in another way.
    quantization: str
    # Whether the files are already quantized, so that loading must not do it again.
    prequantized: bool

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def quantization_options(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        if self.prequantized or self.quantization == "none":
            return {}
        if self.quantization == "8bit":
            return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
        nf4 = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=self.dtype
        )
        return {"quantization_config": nf4}

    def device_map(self, parameters: int) -> Any:
        if self.device != "auto":
            return self.device if self.device in _DEVICE_MAPS else {"": self.device}
        needed = parameters * _QUANTIZED_BYTES.get(self.quantization, self.dtype.itemsize)
        free, _ = torch.cuda.mem_get_info(0)
        return {"": "cuda:0"} if needed <= _SHARE_FOR_WEIGHTS * free else "auto"


def choose_precision(config: Any, location: str, settings: Settings, is_adapter: bool) -> Precision:
    device = _device(settings.device)
    on_gpu = device in ("auto", *_DEVICE_MAPS) or device.startswith("cuda")
    stored = _stored_quantization(config)
    wanted: str = settings.quantization
    if wanted == "auto":
        wanted = stored or ("4bit" if is_adapter and on_gpu else "none")
    original = f"set {'base_model' if is_adapter else 'model'} to the unquantized original"
    if stored and wanted != stored:
        raise SetupError(
            f"quantization is {wanted!r}, but {location!r} is stored quantized ({stored}); "
            f"leave quantization at 'auto', or {original}"
        )
    if wanted in _QUANTIZED_BYTES and not on_gpu and not compat.QUANTIZES_ON_CPU:
        subject = f"{location!r} is stored in {wanted}, which" if stored else f"quantization {wanted!r}"
        raise SetupError(
            f"{subject} needs a CUDA GPU under transformers {compat.VERSION}; use a GPU, install "
            f"transformers 5, or {original if stored else 'set quantization to none'}"
        )
    dtype = _dtype(settings.dtype, compat.stored_dtype(config), device, wanted != "none")
    return Precision(device, dtype, wanted, stored is not None)


def _stored_quantization(config: Any) -> str | None:
    options = getattr(config, "quantization_config", None)
    if not options:
        return None
    for name in _QUANTIZED_BYTES:
        if options.get(f"load_in_{name}"):
            return name
    return str(options.get("quant_method", "unknown"))


def _device(setting: str) -> str:
    name = setting.strip().lower()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return name if gpus else "cpu"
    name = {"gpu": "cuda", "-1": "cpu"}.get(name, f"cuda:{name}" if name.isdigit() else name)
    try:
        device = torch.device("cuda" if name in _DEVICE_MAPS else name)
    except RuntimeError:
        raise SetupError(
            f"device {setting!r} is not known; use auto, cpu, cuda, cuda:N or {', '.join(_DEVICE_MAPS)}"
        ) from None
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise SetupError(f"device is {setting!r}, but torch sees {gpus} CUDA devices; set device to auto")
    backend = getattr(torch, device.type, None)
    if not hasattr(backend, "is_available") or not backend.is_available():  # type: ignore[union-attr]
        raise SetupError(f"device {setting!r} is not available on this machine; set device to auto")
    return "cpu" if device.type == "cpu" else "cuda:0" if name == "cuda" else name


def _dtype(setting: str, stored: object, device: str, quantized: bool) -> torch.dtype:
    name = setting.strip().lower().removeprefix("torch.")
    if name in _DTYPES:
        return _DTYPES[name]
    if name != "auto":
        raise SetupError(f"dtype {setting!r} is not known; {values.suggestion(name, ['auto', *_DTYPES])}")
    if device == "cpu":
        return torch.float32
    dtype = _DTYPES.get(str(stored).removeprefix("torch."), torch.float32)
    if dtype == torch.float32 and quantized:
        dtype = torch.bfloat16
    if dtype == torch.bfloat16 and torch.cuda.is_available():
        # Older GPUs, such as the T4, only emulate bfloat16.
        major, _ = torch.cuda.get_device_capability(device if device.startswith("cuda") else 0)
        return dtype if major >= 8 else torch.float16
    return dtype
