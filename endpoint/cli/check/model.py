"""Says what a deployment would load, and then tries it."""

from pathlib import Path

import psutil

from endpoint.cli.check.files import is_inside, lfs_pointers, stray_tower
from endpoint.cli.check.machines import MemoryNeeds
from endpoint.cli.check.placement import place
from endpoint.cli.check.report import Report
from endpoint.cli.check.trial import try_model
from endpoint.model.memory import WeightCounts, cached_numbers, count_weights
from endpoint.model.plan import OWN_ADAPTER, LoadPlan, plan_load
from endpoint.model.prequantized import BITSANDBYTES
from endpoint.model.sources import Source, explained
from endpoint.model.weights import loaded_bytes
from endpoint.prompt.prompt import Prompter
from endpoint.request import Request
from endpoint.settings import Settings


def check_model(
    path: str, settings: Settings, report: Report, request: Request | None, *, weights: bool
) -> None:
    """`request` is run if the weights are read."""
    plan = plan_load(path, settings)
    _describe(plan, report)
    _warn_of_files(path, plan, settings, report)
    _describe_prompts(plan, settings, report)
    counts = explained(
        "the model cannot be built",
        lambda: count_weights(plan.auto_class, plan.config, settings.trust_remote_code),
    )
    context = min(plan.context_length, settings.max_total_tokens or plan.context_length)
    needed = loaded_bytes(plan, counts, settings)
    _describe_memory(plan, counts, needed, context, report)
    own = plan.adapters[OWN_ADAPTER] if plan.source.is_adapter else None
    _describe_placement(plan, MemoryNeeds(plan.config, counts, context, own, settings), report)
    if plan.precision.prequantized:
        plan.precision.prequantized.require_packages(plan.base.location)
    untried = "the engine path" + " and the adapter's effect" * bool(plan.adapters)
    if not weights:
        report.fact("not tried", f"{untried}: the weights were not read")
    elif plan.precision.device == "cpu" and needed > (free := psutil.virtual_memory().available):
        report.problem(
            f"the weights need {_size(needed)} and this machine has {_size(free)} free, so {untried} "
            "cannot be tried; pass --quantization 4bit or --no-weights"
        )
    else:
        try_model(path, settings, report, request)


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
    folder = Path(path or plan.source.location).expanduser()
    # A setting's path can start at the uploaded folder, and a recorded one cannot.
    is_carried = settings.base_model and is_inside(Path(plan.base.location), folder)
    if plan.source.is_adapter and not plan.base.sha and not is_carried:
        report.warn("the base is a folder here, which a host will not have; set base_model to its Hub id")
    if warning := stray_tower(plan.config, folder):
        report.warn(warning)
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


def _describe_memory(plan: LoadPlan, counts: WeightCounts, here: float, context: int, report: Report) -> None:
    """`here` is the bytes that the weights take on this machine."""
    itemsize = plan.precision.dtype.itemsize
    on_gpu = (
        f"on a GPU, {_size(counts.size(2, 'none'))} in 16 bits or {_size(counts.size(2, '4bit'))} in 4bit"
    )
    if (stored := counts.prequantized) and stored.method not in BITSANDBYTES:
        on_gpu = f"stored in {stored.method}, {_size(counts.stored_size(2))}"
        if stored.bytes_per_weight is None:
            on_gpu = f"stored in {stored.method}, which is counted as if it were 16 bits"
        elif not stored.stays_quantized(None):
            on_gpu += f", and {_size(2 * counts.total)} on a GPU that expands it to 16 bits"
    lines = [f"about {_size(here)} for {counts.total:,} parameters", on_gpu]
    if numbers := cached_numbers(plan.config):
        lines.append(f"plus {_size(numbers * itemsize * context)} of keys and values for each full context")
    report.fact("memory", "\n".join(lines))
    if warning := counts.left_unquantized(plan.precision.quantization):
        report.warn(warning)


def _describe_placement(plan: LoadPlan, needs: MemoryNeeds, report: Report) -> None:
    adapters = [adapter.source for adapter in plan.adapters.values()]
    placement = place(plan.base, adapters, needs.settings, needs)
    report.fact("hosts", placement.hosts())
    report.fact("GPUs", placement.gpus() or "")
    command = placement.command(Path(plan.source.location).name, repo=None)
    report.fact("deploy", f"after `endpoint pack` and its upload (this is billed):\n{command}")


def _size(count: float) -> str:
    unit, scale = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 0)) if count >= pair[1])
    return f"{count / (scale or 1e3):.1f} {unit}"
