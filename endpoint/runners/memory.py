"""Sizing the pool, the recurrent states and the batch from the memory that the model leaves free."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from endpoint.errors import SetupError, UnavailableError
from endpoint.runners.hybrid.runner import STATES_PER_ROW
from endpoint.settings import Default, Settings

log = logging.getLogger(__name__)

# Of the free memory. The rest is for activations, and on a CPU for everything else on the machine.
_GPU_SHARE = 0.7
_CPU_SHARE = 0.25
# What one layer's copy of a batch's history may take.
_HISTORY_SHARE = 0.1
# Attention may repeat that copy for each query head that shares a key head, usually up to eight.
_HISTORY_COPIES = 8
# A GPU's default batch doubles for as long as the pool holds this many tokens for each row.
_TOKENS_PER_ROW = 1024
_WIDEST_DEFAULT = 256
# Beside the states in use, there is room for snapshots and for the places where samples fork.
_STATES_WANTED_PER_ROW = 8
# What the engine's own record of a slot takes, which is all that a model with no attention layer needs.
_SLOT_RECORD_BYTES = 512
# The files with a container's memory limit and usage, in versions 2 and 1 of cgroups.
_CGROUPS = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


@dataclass(frozen=True)
class Footprint:
    """The bytes that one slot and one recurrent state take on each device."""

    slot: Counter[torch.device]
    attention_layers: int
    state: Counter[torch.device] = field(default_factory=Counter)


@dataclass(frozen=True)
class PoolSizes:
    capacity: int
    context_length: int
    # The most rows in a step.
    width: int
    states: int
    # The most tokens of padded history in one pass, for a runner that copies it.
    max_history: int | None


def size_pool(footprint: Footprint, settings: Settings, context_length: int) -> PoolSizes:
    """Raises `SetupError` if the pool does not fit, and `UnavailableError` if the states do not."""
    slot_bytes = footprint.slot or Counter({torch.device("cpu"): _SLOT_RECORD_BYTES})
    free = {device: free_bytes(device) for device in {*slot_bytes, *footprint.state}}
    share = {device: int(size * _share_of(device)) for device, size in free.items()}
    on_gpu = all(device.type == "cuda" for device in free)
    width = batch_width(settings, settings.cache_tokens or _fitting(slot_bytes, share), on_gpu)
    states = 0
    if footprint.state:
        states = min(_STATES_WANTED_PER_ROW * width, _fitting(footprint.state, share) // 2)
        width = _width_with_states(width, states, settings)
        for device, size in footprint.state.items():
            free[device] -= states * size
            share[device] -= states * size
    most = _fitting(slot_bytes, free)
    capacity = settings.cache_tokens or min(
        _fitting(slot_bytes, share), wanted_slots(settings, width, context_length)
    )
    if not 2 <= capacity <= most:
        raise SetupError(
            f"cache_tokens: the free memory holds keys and values for {most} tokens, not "
            f"{max(capacity, 2)}; lower it, set quantization to 4bit, or use a larger device"
        )
    if capacity < context_length:
        log.warning(
            "The key/value pool limits the context to %d of the model's %d tokens", capacity, context_length
        )
    layers_per_device = footprint.attention_layers / len(slot_bytes)
    max_history = int(most * _HISTORY_SHARE * layers_per_device / _HISTORY_COPIES)
    return PoolSizes(
        capacity=capacity,
        context_length=min(capacity, context_length),
        width=width,
        states=states,
        max_history=max_history if footprint.slot else None,
    )


def batch_width(settings: Settings, slots: int, on_gpu: bool) -> int:
    """`max_batch_size`, whose default grows with a GPU's pool. A CPU gains nothing from more rows."""
    width = int(settings.max_batch_size)
    if on_gpu and isinstance(settings.max_batch_size, Default):
        while width < _WIDEST_DEFAULT and 2 * width * _TOKENS_PER_ROW <= slots:
            width *= 2
    return width


def wanted_slots(settings: Settings, width: int, context_length: int) -> int:
    """The default pool where memory is plentiful. A batch that grew with the GPU is not all full contexts."""
    full_rows = min(width, settings.max_batch_size)
    return max(full_rows * context_length, width * min(context_length, _TOKENS_PER_ROW))


def free_bytes(device: torch.device) -> int:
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


def _share_of(device: torch.device) -> float:
    return _GPU_SHARE if device.type == "cuda" else _CPU_SHARE


def _fitting(sizes: Mapping[torch.device, int], room: Mapping[torch.device, int]) -> int:
    return min(room[device] // size for device, size in sizes.items())


def _width_with_states(width: int, states: int, settings: Settings) -> int:
    rows = states // STATES_PER_ROW
    if not rows:
        raise UnavailableError("the free memory does not hold its recurrent states")
    if rows < settings.max_batch_size:
        log.warning("The free memory holds the recurrent states of %d rows, which limits the batch", rows)
    return min(width, rows)
