"""Says what a deployment would load, and then tries it."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate import init_empty_weights

from endpoint.cli.check.files import is_inside, lfs_pointers
from endpoint.cli.check.report import Report
from endpoint.errors import SetupError
from endpoint.model.adapters.proof import probe_logits
from endpoint.model.loaded import BASE, LoadedModel
from endpoint.model.plan import LoadPlan, plan_load
from endpoint.model.sources import Source, explained
from endpoint.prompt.prompt import Prompt, Prompter
from endpoint.request import Request
from endpoint.runners.probe import plain_logits
from endpoint.service import Service
from endpoint.settings import Settings

# With the scales that bitsandbytes stores beside each block.
_QUANTIZED_BYTES = {"4bit": 0.5625, "8bit": 1.0}
# A token that only one of two compared models has gets a logit far below this in the other.
_ABSENT_LOGIT = -5000


def check_model(path: str, settings: Settings, report: Report, *, weights: bool) -> None:
    plan = plan_load(path, settings)
    _describe(plan, report)
    _warn_of_files(path, plan, settings, report)
    _describe_prompts(plan, settings, report)
    needed = explained("the model cannot be built", lambda: _describe_memory(plan, settings, report))
    untried = "the engine path" + " and the adapter's effect" * bool(plan.adapters)
    if not weights:
        report.fact("not tried", f"{untried}: the weights were not read")
    elif plan.precision.device == "cpu" and needed > (free := psutil.virtual_memory().available):
        report.problem(
            f"the weights need {_size(needed)} and this machine has {_size(free)} free, so {untried} "
            "cannot be tried; pass --dtype bfloat16, --quantization 4bit or --no-weights"
        )
    else:
        _try(path, settings, report)


def _named(source: Source) -> str:
    return f"{source.location} at {source.sha[:8]}" if source.sha else source.location


def _describe(plan: LoadPlan, report: Report) -> None:
    images = ", takes images" if plan.processor is not None else ""
    report.fact("base", f"{_named(plan.base)} ({plan.config.model_type}{images})")
    for name, adapter in plan.adapters.items():
        rank = f", rank {adapter.options['r']}" if "r" in adapter.options else ""
        report.fact("adapter", f"{name}: {_named(adapter.source)} ({adapter.options['peft_type']}{rank})")
    precision = plan.precision
    quantized = "not quantized" if precision.quantization == "none" else precision.quantization
    report.fact("precision", f"{precision.dtype_name}, {quantized}, on device {precision.device}")
    report.fact("context", f"{plan.context_length:,} tokens")
    report.fact("tokenizer", f"{plan.tokenizer_source.location} ({len(plan.tokenizer):,} tokens)")


def _warn_of_files(path: str, plan: LoadPlan, settings: Settings, report: Report) -> None:
    """They load here, and would not on a host."""
    if plan.source.is_adapter and not plan.base.sha:
        folder = Path(path or plan.source.location).expanduser()
        # A setting's path can start at the uploaded folder, and a recorded one cannot.
        if not (settings.base_model and is_inside(Path(plan.base.location), folder)):
            report.warn("the base is a folder here, which a host will not have; set base_model to its Hub id")
    for source in (plan.base, *(adapter.source for adapter in plan.adapters.values())):
        for name in lfs_pointers(source):
            report.warn(f"{source.path(name)} is a Git LFS pointer; run `git lfs pull` to fetch it")


def _describe_prompts(plan: LoadPlan, settings: Settings, report: Report) -> None:
    tokenizer = plan.tokenizer
    with report.section():
        prompt = Prompter(tokenizer, plan.processor, plan.config, settings).build(Request("Hello"))
        kind = "chat" if prompt.is_chat else "raw" if tokenizer.chat_template else "none, so no chats"
        report.fact("template", f"{kind}; 'Hello' becomes {len(prompt.ids)} tokens:\n{prompt.text!r}")
        if "hello" not in prompt.text.lower():
            report.problem(
                "the template leaves out the user's message; set chat_template to one that reads "
                "each message's role and content"
            )
    known = sorted(token for token in plan.end_tokens if token < len(tokenizer))
    names = [f"{tokenizer.convert_ids_to_tokens(token)} ({token})" for token in known]
    report.fact("end tokens", ", ".join(names) or "none")
    if not names:
        report.warn(
            "with no end token, free text runs to its limit; set eos_token_id in generation_config.json"
        )


def _describe_memory(plan: LoadPlan, settings: Settings, report: Report) -> float:
    """Returns the bytes that the weights take here."""
    with init_empty_weights():
        model = plan.auto_class.from_config(
            copy.deepcopy(plan.config), trust_remote_code=settings.trust_remote_code
        )
    model.tie_weights()
    total = sum(each.numel() for each in model.parameters())
    # Embeddings and the output layer are never quantized.
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    whole = sum(weight.numel() for weight in {layer.weight for layer in ends if layer is not None})

    def weights(itemsize: int, quantization: str) -> float:
        return whole * itemsize + (total - whole) * _QUANTIZED_BYTES.get(quantization, itemsize)

    itemsize = plan.precision.dtype.itemsize
    here = weights(itemsize, plan.precision.quantization)
    lines = [
        f"about {_size(here)} for {total:,} parameters",
        f"on a GPU, {_size(weights(2, 'none'))} in 16 bits or {_size(weights(2, '4bit'))} in 4bit",
    ]
    if numbers := _cached_numbers(plan.config.get_text_config()):
        context = min(plan.context_length, settings.max_total_tokens or plan.context_length)
        lines.append(f"plus {_size(numbers * itemsize * context)} of keys and values for each full context")
    report.fact("memory", "\n".join(lines))
    return here


def _cached_numbers(config: Any) -> int:
    """For one token, or 0 if the config does not describe ordinary attention."""
    try:
        heads = config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        shared = 1 if getattr(config, "multi_query", False) else getattr(config, "num_key_value_heads", None)
        return 2 * config.num_hidden_layers * (shared or heads) * width
    except (AttributeError, TypeError):
        return 0


def _size(count: float) -> str:
    unit, scale = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 0)) if count >= pair[1])
    return f"{count / (scale or 1e3):.1f} {unit}"


def _try(path: str, settings: Settings, report: Report) -> None:
    service = Service(path, replace(settings, compile="off"))
    service.close()  # From here the model is this thread's.
    info, loaded = service.info(), service.loaded
    report.fact("engine", _engine_path(info, settings))
    pictured = service.prompter.probe()
    if not (plain := _logits(loaded, loaded.adapters.names[-1], pictured)).isfinite().any():
        raise SetupError("the model's logits are not finite; set dtype to float32, or check its weights")
    for name in loaded.adapters.names:
        if name == BASE:
            continue
        if BASE not in loaded.adapters.names:
            report.fact("logits", f"{name} changes the base's own weights, so the two cannot be compared")
        else:
            _compare(name, _logits(loaded, name, pictured), plain, report)


def _engine_path(info: dict[str, Any], settings: Settings) -> str:
    if info["engine"] != "batching":
        return f"generate, one request at a time, because {info['engine_reason']}"
    path = f"batching, with room for {info['cache_tokens']:,} tokens on this machine"
    if info["device"] != "cpu":
        return path
    # A check never compiles, so what it loaded differs from the deployment in this.
    native = "off: the step is compiled" if settings.compile == "on" else info["native"]
    return f"{path}\nnative CPU kernels {native}"


def _compare(name: str, adapted: torch.Tensor, plain: torch.Tensor, report: Report) -> None:
    in_adapted, in_plain = adapted > _ABSENT_LOGIT, plain > _ABSENT_LOGIT
    if change := float((adapted - plain).where(in_adapted & in_plain, 0).abs().max()):
        report.fact("logits", f"the adapter {name} changes the logits, by up to {change:.3g}")
    elif (in_adapted & ~in_plain).any():
        report.warn(f"the adapter {name} adds tokens but changes no other logit; see that it was trained")
    else:
        report.problem(f"the adapter {name} does not change the logits; use a trained checkpoint")


def _logits(loaded: LoadedModel, adapter: str, pictured: Prompt | None) -> torch.Tensor:
    with torch.inference_mode():
        if pictured is not None:
            return plain_logits(loaded, list(pictured.ids), adapter, dict(pictured.media))[-1].float()
        with loaded.adapters.applied([adapter]):
            return probe_logits(loaded.model)[:, -1].float()
