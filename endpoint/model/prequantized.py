"""Checkpoints that are stored quantized: their method, their size, and what it takes to load them."""

import importlib.util
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import transformers
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from endpoint.errors import SetupError
from endpoint.model import compat
from endpoint.model.sources import Source

BITSANDBYTES = ("4bit", "8bit")
# A GPU's compute capability. A CPU has none.
Capability = tuple[int, int] | None
_COMPRESSED = "compressed-tensors"
_FP8 = ("fp8", "mxfp8", "fbgemm_fp8")
_FIRST_FP8_GPU = (8, 9)
_EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "ignore")


@dataclass(frozen=True)
class Prequantized:
    # The config's `quantization_config`.
    options: Mapping[str, Any]

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Prequantized | None":
        """`config` is a config.json."""
        parts = (config, config.get("text_config") or {})
        options = next(filter(None, (part.get("quantization_config") for part in parts)), None)
        return cls(options) if options else None

    @property
    def method(self) -> str:
        bits = next((name for name in BITSANDBYTES if self.options.get(f"load_in_{name}")), None)
        # Only ModelOpt writes quant_algo, and its older releases write no method.
        unnamed = "modelopt" if "quant_algo" in self.options else "unknown"
        return bits or str(self.options.get("quant_method", unnamed))

    @property
    def fault(self) -> str | None:
        """transformers loads a method that it does not know without its scales, and carries on."""
        if self.method == "unknown":
            return "its quantization_config names no quant_method, as in MLX's files; use the original model"
        if self.method in (*BITSANDBYTES, *AUTO_QUANTIZATION_CONFIG_MAPPING):
            return None
        name = self.method
        if name.startswith("modelopt"):
            name = f"NVIDIA ModelOpt's {self.options.get('quant_algo') or 'format'}"
        return (
            f"its weights are stored in {name}, which transformers {compat.VERSION} cannot read; use the "
            "original model, with quantization = 4bit if it must be smaller"
        )

    def packages(self, old_stack: bool = compat.OLD_STACK) -> tuple[str, ...]:
        """What transformers needs to load the common methods. It names the package of any other itself."""
        awq = "autoawq" if old_stack else "gptqmodel"
        needed = {"awq": (awq,), "gptq": ("gptqmodel", "optimum"), _COMPRESSED: (_COMPRESSED,)}
        return needed.get(self.method, ())

    def require_packages(self, location: str) -> None:
        modules = {name: name.removeprefix("auto").replace("-", "_") for name in self.packages()}
        if missing := [name for name, module in modules.items() if not importlib.util.find_spec(module)]:
            raise SetupError(
                f"{location!r} is stored in {self.method}, whose library is not installed; run "
                f"`pip install {' '.join(missing)}`, and add the same to a host's requirements.txt"
            )

    def stays_quantized(self, capability: Capability) -> bool:
        """Where its library has no kernel for it, the weights are expanded as they load."""
        if self.method == "mxfp4":
            return capability is not None
        if self.method == _COMPRESSED and not self._has_fp8_kernel:
            return False
        return self.method not in (_COMPRESSED, *_FP8) or (capability or (0, 0)) >= _FIRST_FP8_GPU

    def use_kernels(self, config: Any) -> None:
        """compressed-tensors would expand FP8 weights even on a GPU that multiplies them."""
        option = "use_optimized_inference"
        if (
            self._has_fp8_kernel
            and option in inspect.signature(transformers.CompressedTensorsConfig).parameters
        ):
            config.quantization_config = {**self.options, option: True}

    @property
    def bytes_per_weight(self) -> float | None:
        """With the scales and zero points. None for a method whose layout is not known here."""
        if self.method in ("mxfp4", "mxfp8"):
            return (0.5 if self.method == "mxfp4" else 1) + 1 / 32
        if self.method in _FP8:
            return 1
        scheme = self._schemes[0] if self._schemes else self.options
        bits, group = scheme.get("bits") or scheme.get("num_bits"), scheme.get("group_size") or -1
        if not isinstance(bits, int):
            return None
        zero_point = 0 if self._schemes and scheme.get("symmetric", True) else bits / 8
        return bits / 8 + ((2 + zero_point) / group if group > 0 else 0)

    def covers(self, name: str, is_expert: bool) -> bool:
        """Whether it quantizes a linear layer, or a tensor of experts, that is not the output layer."""
        if self.method == "mxfp4":
            return is_expert
        patterns = [each for key in _EXCLUSIONS for each in self.options.get(key) or ()]
        return not any(
            re.match(each[3:], name) if each.startswith("re:") else f".{each}." in f".{name}."
            for each in patterns
        )

    @property
    def _schemes(self) -> list[Mapping[str, Any]]:
        """How each group of a compressed-tensors checkpoint stores its weights."""
        groups = (self.options.get("config_groups") or {}).values()
        return [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]

    @property
    def _has_fp8_kernel(self) -> bool:
        """The kernel takes one scale for each row or tensor, and none for blocks."""
        kinds = {(each.get("type"), each.get("num_bits"), each.get("strategy")) for each in self._schemes}
        return bool(kinds) and kinds <= {("float", 8, "channel"), ("float", 8, "tensor")}


def read_prequantized(source: Source) -> Prequantized | None:
    stored = Prequantized.of(source.json("config.json"))
    if stored is None and "hf_quant_config.json" in source.files:
        algorithm = source.json("hf_quant_config.json").get("quantization", {}).get("quant_algo")
        # Without one, ModelOpt has quantized only the keys and values.
        return Prequantized({"quant_algo": algorithm}) if algorithm else None
    return stored


def expand_now(model: Any) -> None:
    """compressed-tensors would expand its weights in the first pass, under the layers that hold them."""
    if not hasattr(model, "ct_decompress_hook"):
        return
    model.hf_quantizer.compressor.decompress_model(model)
    for layer in model.modules():
        scheme = getattr(layer, "quantization_scheme", None)
        if scheme and not (scheme.input_activations or scheme.output_activations):
            # It rounds nothing more, so it is a plain layer that any kernel can run.
            vars(layer).pop("forward", None)
