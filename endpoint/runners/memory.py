"""The memory plan: how what the weights leave free is shared among passes, the pool and recurrent states."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
from torch import Tensor

from endpoint.errors import SetupError, UnavailableError
from endpoint.model.memory import PassSizes
from endpoint.runners.hybrid.runner import STATES_PER_ROW
from endpoint.settings import Default, Settings

log = logging.getLogger(__name__)

# Of what passes leave free. The rest is for images and for adapters that are loaded later, and on a CPU for
# everything else on the machine.
_GPU_SHARE = 0.85
_CPU_SHARE = 0.25
# The CUDA graphs themselves, the kernels' code and cuBLAS's workspaces.
_GPU_OVERHEAD = 2**29
# The prompt tokens in one step. A larger pass than the last is no faster for each token, and could overflow
# the Triton kernels' offsets of 32 bits.
_CPU_CHUNK, _GPU_CHUNK, _LARGEST_CHUNK = 256, 2048, 8192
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
    """What a model needs beside its weights, in bytes."""

    # For one slot and for one recurrent state, on each device.
    slot: Counter[torch.device]
    attention_layers: int
    state: Counter[torch.device] = field(default_factory=Counter)
    # As `pass_bytes` gives it.
    passes: int = 0


@dataclass(frozen=True)
class MemoryPlan:
    # The slots of the pool.
    capacity: int
    context_length: int
    # The most rows in a step.
    width: int
    states: int
    # The most tokens of padded history in one copy, for attention that does not read the pool in place.
    max_history: int | None


def prefill_chunk(settings: Settings, on_gpu: bool) -> int:
    if on_gpu:
        return min(settings.prefill_chunk or _GPU_CHUNK, _LARGEST_CHUNK)
    return settings.prefill_chunk or _CPU_CHUNK


def pass_bytes(sizes: PassSizes, itemsize: int, settings: Settings) -> int:
    """What passes take on a GPU."""
    tokens = prefill_chunk(settings, on_gpu=True) + _WIDEST_DEFAULT
    # An MLP that is not fused keeps several wide tensors alive, and 4-bit layers are decoded one by one.
    numbers = 8 * tokens * sizes.widest + sizes.largest
    # Float32 logits, and the sampler's few copies of them.
    return (
        numbers * itemsize
        + 4 * (6 * _WIDEST_DEFAULT * sizes.vocabulary + sizes.nested_scales)
        + _GPU_OVERHEAD
    )


def plan_memory(footprint: Footprint, settings: Settings, context_length: int) -> MemoryPlan:
    """Raises `SetupError` if the pool does not fit, and `UnavailableError` if the states do not."""
    slot_bytes = footprint.slot or Counter({torch.device("cpu"): _SLOT_RECORD_BYTES})
    free = {device: free_bytes(device) for device in {*slot_bytes, *footprint.state}}
    share = {device: _share(device, size, footprint.passes) for device, size in free.items()}
    on_gpu = all(device.type == "cuda" for device in free)
    width = _batch_width(settings, settings.cache_tokens or _fitting(slot_bytes, share), on_gpu)
    states = 0
    if footprint.state:
        states = min(_STATES_WANTED_PER_ROW * width, _fitting(footprint.state, share) // 2)
        width = _width_with_states(width, states, settings)
        for device, size in footprint.state.items():
            free[device] -= states * size
            share[device] -= states * size
    most = _fitting(slot_bytes, free)
    capacity = settings.cache_tokens or min(
        _fitting(slot_bytes, share), _wanted_slots(settings, width, context_length)
    )
    if not 2 <= capacity <= most:
        raise SetupError(
            f"cache_tokens: the free memory holds keys and values for {most} tokens, not "
            f"{max(capacity, 2)}; lower it, set quantization to 4bit, or use a larger device"
        )
    layers_per_device = footprint.attention_layers / len(slot_bytes)
    max_history = int(most * _HISTORY_SHARE * layers_per_device / _HISTORY_COPIES)
    return MemoryPlan(
        capacity=capacity,
        context_length=min(capacity, context_length),
        width=width,
        states=states,
        max_history=max_history if footprint.slot else None,
    )


def _batch_width(settings: Settings, slots: int, on_gpu: bool) -> int:
    """`max_batch_size`, whose default grows with a GPU's pool. A CPU gains nothing from more rows."""
    width = int(settings.max_batch_size)
    if on_gpu and isinstance(settings.max_batch_size, Default):
        while width < _WIDEST_DEFAULT and 2 * width * _TOKENS_PER_ROW <= slots:
            width *= 2
    return width


def _wanted_slots(settings: Settings, width: int, context_length: int) -> int:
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


def pool_room(footprint: Footprint, room: int) -> int:
    """The slots that the plan allows, with this many bytes beside the weights on each device."""
    return _fitting(
        footprint.slot, {device: _share(device, room, footprint.passes) for device in footprint.slot}
    )


def bytes_per_row(tensors: Iterable[Tensor]) -> Counter[torch.device]:
    sizes: Counter[torch.device] = Counter()
    for tensor in tensors:
        sizes[tensor.device] += tensor[0].nbytes
    return sizes


def _share(device: torch.device, free: int, passes: int) -> int:
    if device.type != "cuda":
        return int(free * _CPU_SHARE)
    # Where memory is that tight, the engine halves the passes that do not fit.
    return int(max(free - passes, free // 4) * _GPU_SHARE)


def _fitting(sizes: Mapping[torch.device, int], room: Mapping[torch.device, int]) -> int:
    return min(room[device] // size for device, size in sizes.items())


def _width_with_states(width: int, states: int, settings: Settings) -> int:
    rows = states // STATES_PER_ROW
    if not rows:
        raise UnavailableError("the free memory does not hold its recurrent states")
    if rows < settings.max_batch_size:
        log.warning("The free memory holds the recurrent states of %d rows, which limits the batch", rows)
    return min(width, rows)
