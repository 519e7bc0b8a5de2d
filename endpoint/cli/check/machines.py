"""The machines that Inference Endpoints rents, and how much context a model has on each."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from endpoint.model.adapters.saved import SavedAdapter
from endpoint.model.memory import WeightCounts, cached_numbers
from endpoint.model.precision import SHARE_FOR_WEIGHTS, choose_quantization, gpu_dtype, named_dtype
from endpoint.runners.memory import Footprint, pass_bytes, pool_room
from endpoint.settings import Settings

# What CUDA itself takes of each GPU.
_CUDA_GB = 1
# A machine is not recommended for less context than this, unless the model has no more.
_USEFUL_CONTEXT = 4096


@dataclass(frozen=True)
class Machine:
    instance_type: str
    count: int
    # Of each GPU, as the platform's price list gives it.
    gigabytes: int
    capability: tuple[int, int]

    @property
    def name(self) -> str:
        return f"{self.instance_type} x{self.count}"

    @property
    def flags(self) -> str:
        return f"--accelerator gpu --instance-type {self.instance_type} --instance-size x{self.count}"


_T4 = Machine("nvidia-t4", 1, 14, (7, 5))
USUAL_MACHINE = Machine("nvidia-l4", 1, 24, (8, 9))
# Each list is in the order of price.
_SINGLE_GPUS = (
    _T4,
    USUAL_MACHINE,
    Machine("nvidia-a10g", 1, 24, (8, 6)),
    Machine("nvidia-l40s", 1, 48, (8, 9)),
    Machine("nvidia-a100", 1, 80, (8, 0)),
    Machine("nvidia-h200", 1, 141, (9, 0)),
)
_SEVERAL_GPUS = (
    Machine("nvidia-a100", 2, 80, (8, 0)),
    Machine("nvidia-l40s", 4, 48, (8, 9)),
    Machine("nvidia-a100", 4, 80, (8, 0)),
    Machine("nvidia-a100", 8, 80, (8, 0)),
    Machine("nvidia-h200", 8, 141, (9, 0)),
)


@dataclass(frozen=True)
class Fit:
    machine: Machine
    precision: str
    # The longest request, or 0 if the weights do not fit.
    context: int
    # For all requests together. None if the config does not tell.
    cache_tokens: int | None

    def __str__(self) -> str:
        start = (
            f"{self.machine.name:<16}{self.machine.count * self.machine.gigabytes:>4} GB  {self.precision}: "
        )
        if not self.context:
            return start + "does not fit"
        room = "" if self.cache_tokens is None else f", room for {self.cache_tokens:,} tokens in all"
        return f"{start}a context of {self.context:,}{room}"


@dataclass(frozen=True)
class MemoryNeeds:
    """What decides how much of a GPU a deployment takes."""

    config: Any
    weights: WeightCounts
    context: int
    # The adapter that the deployment points at.
    adapter: SavedAdapter | None
    settings: Settings

    def fits(self) -> list[Fit]:
        """One for each single GPU, and for the least set of several if no single one will do."""
        singles = [self._on(machine) for machine in _SINGLE_GPUS]
        if any(map(self._is_useful, singles)):
            return singles
        several = [self._on(machine) for machine in _SEVERAL_GPUS]
        return [*singles, next(filter(self._is_useful, several), several[-1])]

    def recommended(self) -> Machine | None:
        """The T4 is passed over, as it lacks the bfloat16 in which most models were trained."""
        useful = [fit.machine for fit in self.fits() if self._is_useful(fit) and fit.machine is not _T4]
        return useful[0] if useful else None

    def _is_useful(self, fit: Fit) -> bool:
        return fit.context >= min(self.context, _USEFUL_CONTEXT)

    def _on(self, machine: Machine) -> Fit:
        stored = self.weights.prequantized
        quantization = choose_quantization(stored, self.settings, self.adapter, on_gpu=True)
        dtype = named_dtype(self.settings.dtype) or gpu_dtype(self.config, quantization, machine.capability)
        is_float = quantization == "none" or (stored and not stored.stays_quantized(machine.capability))
        precision = str(dtype).removeprefix("torch.") if is_float else quantization
        weights = self.weights.size(dtype.itemsize, quantization, machine.capability)
        free = machine.count * (machine.gigabytes - _CUDA_GB) * 1e9
        if weights > SHARE_FOR_WEIGHTS * free:
            return Fit(machine, precision, 0, 0)
        token_bytes = cached_numbers(self.config) * dtype.itemsize
        if not token_bytes:
            return Fit(machine, precision, self.context, None)
        passes = machine.count * pass_bytes(self.weights.passes, dtype.itemsize, self.settings)
        footprint = Footprint(Counter({torch.device("cuda"): token_bytes}), 1, passes=passes)
        tokens = pool_room(footprint, int(free - weights))
        # Rounded down to two digits, which is all that an estimate can bear.
        step = 10 ** max(len(str(tokens)) - 2, 0)
        tokens -= tokens % step
        return Fit(machine, precision, min(self.context, tokens), tokens)
