"""Choosing between batching and `generate`, and sizing the pool."""

import logging
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from endpoint.engine.batching import Batching
from endpoint.engine.fallback import Fallback
from endpoint.errors import SetupError
from endpoint.model.loaded import LoadedModel
from endpoint.prompt.prompt import Prompt
from endpoint.runners import probe
from endpoint.runners.cpu.runner import NativeRunner
from endpoint.runners.interface import Segment, UnavailableError, consecutive_slots
from endpoint.runners.stock.compiled import CompiledRunner
from endpoint.runners.stock.runner import StockRunner
from endpoint.settings import Settings

log = logging.getLogger(__name__)

Backend = Batching | Fallback

# Of the free memory. The rest is for activations, and on a CPU for everything else on the machine.
_POOL_SHARE = {"cuda": 0.7, "cpu": 0.25}
# What one layer's copy of a batch's history may take.
_HISTORY_SHARE = 0.1
_CGROUPS = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def build_backend(loaded: LoadedModel, settings: Settings, image_prompt: Prompt | None) -> Backend:
    """Call on the model thread. `image_prompt` is a prompt with an image, for a model that takes them."""
    length = probe.trial_length(loaded)
    trial = StockRunner(loaded, probe.trial_slots(length, image_prompt))
    context = probe.independent_length(loaded)
    if settings.engine == "generate":
        reason: str | None = "the `engine` setting asks for it"
    elif context < min(settings.max_total_tokens or 0, loaded.context_length):
        reason = f"past {context} tokens its rows affect one another, and max_total_tokens is higher"
    else:
        reason = probe.unpoolable(loaded) or probe.obstacle(loaded, trial, length, image_prompt)
    if reason is None:
        return _batching(loaded, settings, trial, min(context, settings.max_total_tokens or context))
    if settings.engine == "batching":
        raise SetupError(f"engine: this model cannot be batched, because {reason}; set engine to auto")
    log.warning("Requests run one at a time through `generate`, uncompiled: %s", reason)
    return Fallback(loaded, reason)


def _batching(loaded: LoadedModel, settings: Settings, trial: StockRunner, context: int) -> Batching:
    sizes = trial.pool.bytes_per_slot()
    fitting = {device: _free_bytes(device) // size for device, size in sizes.items()}
    share = min(int(slots * _POOL_SHARE.get(device.type, 0.25)) for device, slots in fitting.items())
    capacity = settings.cache_tokens or min(share, settings.max_batch_size * context)
    if not 2 <= capacity <= min(fitting.values()):
        raise SetupError(
            f"cache_tokens: the free memory holds keys and values for {min(fitting.values())} tokens, not "
            f"{max(capacity, 2)}; lower it, set quantization to 4bit, or use a larger device"
        )
    if capacity < context:
        log.warning("The key/value pool limits the context to %d of the model's %d tokens", capacity, context)
        context = capacity
    compiles = _compiles(loaded, settings, len(sizes))
    not_native = "the step is compiled" if compiles else _native_obstacle(loaded, settings)
    # Attention may repeat the copy for each query head that shares a key head, usually up to eight.
    max_history = int(min(fitting.values()) * _HISTORY_SHARE * len(trial.pool.layers) / len(sizes) / 8)
    runner: StockRunner | NativeRunner
    if compiles:
        runner = CompiledRunner(loaded, capacity, max_history, context)
    else:
        runner = StockRunner(loaded, capacity, max_history) if not_native else NativeRunner(loaded, capacity)
        # The first pass allocates the pool, so that a lack of memory shows now.
        runner.run([Segment([0], consecutive_slots(1), 0, 1, 1, loaded.adapters.default)])
        runner.passes = 0
    paths_off = {"compile": "off", "native": f"off: {not_native}"}
    width = settings.max_batch_size
    return Batching(loaded, runner, settings, context_length=context, width=width, paths_off=paths_off)


def _native_obstacle(loaded: LoadedModel, settings: Settings) -> str | None:
    if settings.native == "off" or not settings.packed_weights:
        return "a setting turns it off"
    if loaded.device.type != "cpu" or loaded.dtype != torch.float32:
        return "it is for float32 on a CPU"
    try:
        length = probe.trial_length(loaded)
        reason = probe.obstacle(loaded, NativeRunner(loaded, probe.trial_slots(length)), length)
    except UnavailableError as error:
        reason = str(error)
    if reason:
        log.info("The decoder blocks run in torch, not in the faster native kernels: %s", reason)
    return reason


def _compiles(loaded: LoadedModel, settings: Settings, devices: int) -> bool:
    if settings.compile != "auto":
        return settings.compile == "on"
    # Most of the gain comes from CUDA graphs, which need the whole step on one GPU.
    return loaded.device.type == "cuda" and devices == 1


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    # In a container, psutil reports the host's memory.
    for limit, usage in _CGROUPS:
        with suppress(OSError, ValueError):
            ceiling = int(Path("/sys/fs/cgroup", limit).read_text())
            # The group's usage counts file cache that can be dropped; this process's own memory cannot.
            used = min(int(Path("/sys/fs/cgroup", usage).read_text()), psutil.Process().memory_info().rss)
            free = min(free, ceiling - used)
    return free
