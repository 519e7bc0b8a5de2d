"""Quantizes stacked experts as they are read, which bitsandbytes does for linear layers only.

It needs transformers 5, before which each expert was a few linear layers.
"""

from typing import Any

import torch
from bitsandbytes.functional import quantize_4bit
from torch import Tensor, nn
from transformers.integrations.bitsandbytes import Bnb4bitQuantize
from transformers.quantizers import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

from endpoint.layers.experts import projection_sizes, quant_states

METHOD = "bitsandbytes_with_experts"
_BLOCK = 64


def _stacked(model: nn.Module, parameter: str) -> tuple[Any, str] | None:
    """The module and the weight's name, if it is one of experts that can each be quantized."""
    path, _, name = parameter.rpartition(".")
    module = model.get_submodule(path)
    _, inputs, outputs = projection_sizes(module).get(name, (0, 1, 1))
    return None if inputs * outputs % _BLOCK else (module, name)


class _Quantize(Bnb4bitQuantize):  # type: ignore[misc]
    def convert(self, input_dict: dict[str, Any], **options: Any) -> dict[str, Tensor]:
        converted = {}
        for parameter, value in input_dict.items():
            if place := _stacked(options["model"], parameter):
                converted[parameter] = _quantized(*place, value[0] if isinstance(value, list) else value)
            else:
                converted |= super().convert({parameter: value}, **options)
        return converted


def _quantized(module: Any, name: str, stack: Tensor) -> Tensor:
    """Each expert as a linear layer would be. The scales are views of one tensor, which Triton reads."""
    if stack.shape != getattr(module, name).shape:
        raise ValueError(f"its {name} is {list(stack.shape)}, and its config asks for another size")
    rows, states = zip(
        *(
            quantize_4bit(weight.contiguous(), blocksize=_BLOCK, quant_type="nf4")
            for weight in (stack.mT if module.is_transposed else stack)
        ),
        strict=True,
    )
    scales = torch.stack([state.absmax for state in states])
    for state, own in zip(states, scales, strict=True):
        state.absmax, state.code, state.scales, state.stack = own, states[0].code, scales, stack.shape
    quant_states(module, name).extend(states)
    return nn.Parameter(torch.stack(rows).flatten(1), requires_grad=False)


@register_quantizer(METHOD)
class _Quantizer(Bnb4BitHfQuantizer):  # type: ignore[misc]
    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return bool(_stacked(model, param_name)) or super().param_needs_quantization(
            model, param_name, **options
        )

    def get_quantize_ops(self) -> _Quantize:
        return _Quantize(self)
