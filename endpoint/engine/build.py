"""Choosing how a model is served: by the fastest runner that passes its check, or through `generate`."""

import logging
from contextlib import suppress
from typing import NamedTuple

from endpoint.engine.batching import Batching
from endpoint.engine.fallback import Fallback
from endpoint.errors import SetupError, UnavailableError
from endpoint.model.loaded import LoadedModel
from endpoint.prompt.prompt import Prompt
from endpoint.runners import probe
from endpoint.runners.cpu.linear import packing_obstacle
from endpoint.runners.cpu.runner import NativeRunner
from endpoint.runners.cuda.build import cuda_runner
from endpoint.runners.hybrid.cache import is_hybrid
from endpoint.runners.hybrid.runner import STATES_PER_ROW, HybridRunner
from endpoint.runners.interface import Runner
from endpoint.runners.memory import Footprint, PoolSizes, batch_width, size_pool
from endpoint.runners.stock.compiled import CompiledRunner
from endpoint.runners.stock.pool import bytes_per_row
from endpoint.runners.stock.runner import StockRunner, unwrapped
from endpoint.settings import Settings

log = logging.getLogger(__name__)

Backend = Batching | Fallback


class _Chosen(NamedTuple):
    runner: Runner
    context_length: int
    width: int
    # What `info()` says of the faster paths that the runner is not.
    paths_off: dict[str, str]


def build_backend(loaded: LoadedModel, settings: Settings, image_prompt: Prompt | None) -> Backend:
    """Call on the model thread. `image_prompt` is a prompt with an image, for a model that takes them."""
    try:
        context_length = _pooled_context(loaded, settings)
        footprint = _try_on_pool(loaded, image_prompt)
        if footprint.state:
            chosen = _hybrid(loaded, settings, size_pool(footprint, settings, context_length))
        else:
            chosen = _fastest(loaded, settings, footprint, context_length, image_prompt)
    except UnavailableError as error:
        return _fallback(loaded, settings, str(error))
    return Batching(
        loaded,
        chosen.runner,
        settings,
        context_length=chosen.context_length,
        width=chosen.width,
        paths_off=chosen.paths_off,
    )


def _pooled_context(loaded: LoadedModel, settings: Settings) -> int:
    """Raises `UnavailableError` if the settings rule batching out."""
    if settings.engine == "generate":
        raise UnavailableError("the `engine` setting asks for it")
    longest = probe.independent_length(loaded)
    if longest < min(settings.max_total_tokens or 0, loaded.context_length):
        raise UnavailableError(
            f"past {longest} tokens its rows affect one another, and max_total_tokens is higher"
        )
    return min(longest, settings.max_total_tokens or longest)


def _try_on_pool(loaded: LoadedModel, image_prompt: Prompt | None) -> Footprint:
    """Runs the model's own forward pass on a small pool. Raises `UnavailableError` if that goes wrong."""
    if reason := probe.unpoolable(loaded):
        raise UnavailableError(reason)
    length = probe.trial_length(loaded)
    slots = probe.trial_slots(length, image_prompt)
    runner: StockRunner
    states = []
    if is_hybrid(unwrapped(loaded.model).config):
        try:
            runner = HybridRunner(loaded, slots, states=probe.TRIAL_ROWS * STATES_PER_ROW)
        except UnavailableError:
            raise
        except Exception as failure:
            raise UnavailableError(probe.raised_on_pool(failure)) from None
        states = runner.states.tensors
    else:
        runner = StockRunner(loaded, slots)
    if reason := probe.obstacle(loaded, runner, length, image_prompt):
        raise UnavailableError(reason)
    if not runner.pool.layers and not states:
        raise UnavailableError("it keeps nothing in the cache that it is given")
    return Footprint(runner.pool.bytes_per_slot(), len(runner.pool.layers), bytes_per_row(states))


def _fallback(loaded: LoadedModel, settings: Settings, reason: str) -> Fallback:
    if settings.engine == "batching":
        raise SetupError(f"engine: this model cannot be batched, because {reason}; set engine to auto")
    _without_triton(settings, f"the model runs through `generate`, because {reason}")
    log.warning("Requests run one at a time through `generate`, uncompiled: %s", reason)
    return Fallback(loaded, reason)


def _hybrid(loaded: LoadedModel, settings: Settings, sizes: PoolSizes) -> _Chosen:
    reason = "the model has recurrent layers"
    paths_off = {"compile": "off", "native": f"off: {reason}", "triton": _without_triton(settings, reason)}
    if settings.compile == "on":
        log.warning("compile is on, but decoding stays eager, because %s", reason)
    runner = HybridRunner(loaded, sizes.capacity, sizes.states, sizes.max_history)
    return _Chosen(runner, sizes.context_length, sizes.width, paths_off)


def _fastest(
    loaded: LoadedModel,
    settings: Settings,
    footprint: Footprint,
    context_length: int,
    image_prompt: Prompt | None,
) -> _Chosen:
    try:
        return _with_triton(loaded, settings, context_length, image_prompt)
    except UnavailableError as error:
        paths_off = {"compile": "off", "triton": _without_triton(settings, str(error))}
    # Sized only now, when a runner that failed has given its memory back.
    sizes = size_pool(footprint, settings, context_length)
    runner: Runner
    if _compiles(loaded, settings, footprint):
        _warn_if_native_is_lost(loaded, settings)
        paths_off["native"] = "off: the step is compiled"
        runner = CompiledRunner(loaded, sizes.capacity, sizes.max_history, sizes.context_length)
    elif reason := _native_ruled_out(loaded, settings) or _native_fault(loaded):
        paths_off["native"] = f"off: {reason}"
        runner = StockRunner(loaded, sizes.capacity, sizes.max_history)
        runner.allocate_pool()
    else:
        runner = NativeRunner(loaded, sizes.capacity, sizes.max_history)
    return _Chosen(runner, sizes.context_length, sizes.width, paths_off)


def _with_triton(
    loaded: LoadedModel, settings: Settings, context_length: int, image_prompt: Prompt | None
) -> _Chosen:
    if settings.triton == "off":
        raise UnavailableError("a setting turns it off")
    if settings.triton == "auto" and loaded.device.type != "cuda":
        raise UnavailableError("it is for a CUDA device")
    if settings.triton == "auto" and settings.compile == "on":
        raise UnavailableError("the compile setting asks for torch.compile")
    try:
        runner = cuda_runner(loaded, settings, context_length, image_prompt)
    except UnavailableError as error:
        log.warning("The model runs in torch, not in the faster Triton kernels: %s", str(error))
        raise
    width = batch_width(settings, runner.capacity, on_gpu=loaded.device.type == "cuda")
    paths_off = {"compile": "off", "native": "off: the Triton kernels run the model"}
    return _Chosen(runner, min(context_length, runner.capacity), width, paths_off)


def _without_triton(settings: Settings, reason: str) -> str:
    """What `info()` says. Raises `SetupError` if the settings insist on Triton."""
    if settings.triton == "on":
        raise SetupError(f"triton is on, but {reason}; set triton to auto")
    return f"off: {reason}"


def _native_fault(loaded: LoadedModel) -> str | None:
    length = probe.trial_length(loaded)
    try:
        reason = probe.obstacle(loaded, NativeRunner(loaded, probe.trial_slots(length)), length)
    except UnavailableError as error:
        reason = str(error)
    if reason:
        log.info("The decoder blocks run in torch, not in the faster native kernels: %s", reason)
    return reason


def _native_ruled_out(loaded: LoadedModel, settings: Settings) -> str | None:
    return "a setting turns it off" if settings.native == "off" else packing_obstacle(loaded, settings)


def _warn_if_native_is_lost(loaded: LoadedModel, settings: Settings) -> None:
    if _native_ruled_out(loaded, settings):
        return
    with suppress(UnavailableError):
        NativeRunner(loaded, capacity=1)
        log.warning("compile is on, so the faster native kernels are off; on a CPU, set compile to auto")


def _compiles(loaded: LoadedModel, settings: Settings, footprint: Footprint) -> bool:
    if settings.compile != "auto":
        return settings.compile == "on"
    # Most of the gain comes from CUDA graphs, which need the whole step on one GPU.
    return loaded.device.type == "cuda" and len(footprint.slot) == 1
