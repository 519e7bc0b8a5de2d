"""Adapters that are not zero, saved by peft itself."""

import json
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from endpoint.model import compat
from endpoint.model.bitsandbytes_fixes import keep_stored_layout


def load_base(base, quantization="none", device="cpu", dtype=torch.float32, auto_class=AutoModelForCausalLM):
    options = compat.dtype_option(dtype)
    if (device, quantization) != ("cpu", "none"):
        options["device_map"] = {"": device}
    if quantization == "4bit":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    elif quantization == "8bit":
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True)
    model = auto_class.from_pretrained(base, **options).eval()
    # Otherwise bitsandbytes rounds the activations to bfloat16 on some processors.
    keep_stored_layout(model)
    return model


def dequantized(base, quantization):
    """A float32 model with the weights that quantizing leaves."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    plain = load_base(base)
    for name, weight in load_base(base, quantization).named_parameters():
        if hasattr(weight, "quant_state"):
            plain.get_parameter(name).data = dequantize_4bit(weight.data, weight.quant_state)
        elif hasattr(weight, "SCB"):
            plain.get_parameter(name).data = weight.data * weight.SCB[:, None] / 127
    if quantization == "4bit":
        # bitsandbytes leaves stacked experts alone, so each is quantized here as a linear layer would be.
        for module in (each for each in plain.modules() if "is_transposed" in vars(each)):
            for stack in (each for name, each in module.named_parameters() if name.endswith("_proj")):
                for weight in stack.data.mT if module.is_transposed else stack.data:
                    weight.copy_(dequantize_4bit(*quantize_4bit(weight.contiguous(), quant_type="nf4")))
    return plain


def with_adapter(model, adapter):
    return peft.PeftModel.from_pretrained(model, adapter).eval()


def train(model, seed=0, strength=0.1, config=None, **options):
    """Wraps `model` in an adapter and moves everything trainable, as training would."""
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    torch.manual_seed(seed)
    wrapped = peft.get_peft_model(model, config or peft.LoraConfig(**defaults | options))
    with torch.no_grad():
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter += strength * torch.randn_like(parameter)
    return wrapped.eval()


def save(folder, base, seed=0, **options):
    """An adapter-only folder for `base`, a model folder or a Hub id. Options go to `train`."""
    train(load_base(base), seed, **options).save_pretrained(str(folder))
    return str(folder)


def reference(base, adapter, **options):
    """The adapter as plain peft runs it. On a CPU, bitsandbytes' own 8-bit layers round the activations."""
    if options == {"quantization": "8bit"}:
        return with_adapter(dequantized(base, "8bit"), adapter)
    return with_adapter(load_base(base, **options), adapter)


def edit_json(folder, name="adapter_config.json", **changes):
    file = Path(folder, name)
    saved = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(saved | changes))


def edit_tensors(folder, change, name="adapter_model.safetensors"):
    file = Path(folder, name)
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(change(tensors), file, metadata={"format": "pt"})
