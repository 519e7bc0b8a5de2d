"""Starting the runner: choose the kernels, size the pool, capture the graphs and check them."""

import logging

import torch

from endpoint.errors import UnavailableError
from endpoint.model.loaded import LoadedModel
from endpoint.prompt.prompt import Prompt
from endpoint.runners import probe
from endpoint.runners.cuda import budget
from endpoint.runners.cuda.batch import MOST_ROWS, BatchBuffer
from endpoint.runners.cuda.check import LoadCheck
from endpoint.runners.cuda.forward import FlatForward
from endpoint.runners.cuda.fused import FusedForward
from endpoint.runners.cuda.own_forward import OwnForward
from endpoint.runners.cuda.pool_attention import INTERPRETED, PoolAttention
from endpoint.runners.cuda.runner import CudaRunner
from endpoint.runners.cuda.tuning.choice import KernelNeeds, choose
from endpoint.runners.memory import batch_width, free_bytes, wanted_slots
from endpoint.runners.stock.runner import StockRunner
from endpoint.settings import Settings

log = logging.getLogger(__name__)

# The load check's texts cross the tiles and splits of attention, and the longest a window of 4,096 tokens.
_CHECKED_TOKENS = 1100
_MOST_CHECKED_TOKENS = 5200
# The interpreter takes milliseconds for each program of a kernel.
_INTERPRETED_SIZES = [16, 80]
_INTERPRETED_TOKENS = 80
_INTERPRETED_SLOTS = 2**15
_LEAST_SLOTS = 16


def start_runner(
    loaded: LoadedModel, settings: Settings, context: int, image_prompt: Prompt | None, modest: bool
) -> CudaRunner:
    """`modest` is for a second try after the memory ran out: half the pool, and no long text in the check."""
    _require_interpreter_on_cpu(loaded)
    with torch.cuda.device(loaded.device if loaded.device.type == "cuda" else -1):
        forward = _forward_for(loaded)
        attention = _tuned(loaded, forward)
        chunk = settings.prefill_chunk or 2048
        model_sizes = _model_sizes(loaded, forward)
        capacity = _capacity(loaded, settings, context, model_sizes, chunk, modest)
        if capacity < context:
            log.warning("The key/value pool limits the context to %d of %d tokens", capacity, context)
            context = capacity
        sizes = _INTERPRETED_SIZES if INTERPRETED else budget.pass_sizes(min(chunk + MOST_ROWS, capacity))
        least = _INTERPRETED_TOKENS if INTERPRETED else _CHECKED_TOKENS
        most = min(least if modest else _MOST_CHECKED_TOKENS, context, capacity // 3)
        check = LoadCheck(loaded, forward, least, most)
        # What the check's own passes left cached would otherwise be split up by the pool.
        torch.cuda.empty_cache()

        forward.prepare(attention, sizes[-1], context)
        buffer = BatchBuffer(sizes, attention.tile_sizes, context, loaded.device)
        # The stock pass copies each history in each layer, so it gets few rows at a time.
        stock = StockRunner(loaded, capacity, max_history=capacity // 8)
        runner = CudaRunner(loaded, forward, buffer, stock, context, chunk)
        if captures(loaded.device):
            runner.capture()
        runner.distance = check.verify(runner)
        if image_prompt and (reason := _image_obstacle(loaded, runner, context, image_prompt)):
            raise UnavailableError(f"after an image, {reason}")
        if runner.graph_count and not INTERPRETED:
            runner.measure_draft_budget()
    runner.restart_counts()
    log.info("Triton runs %s", runner.info()["triton_path"])
    return runner


def captures(device: torch.device) -> bool:
    return device.type == "cuda"


def _require_interpreter_on_cpu(loaded: LoadedModel) -> None:
    if loaded.device.type == "cuda":
        if INTERPRETED:
            raise UnavailableError("TRITON_INTERPRET is set, which is only for a CPU")
    elif loaded.device.type != "cpu" or not INTERPRETED:
        raise UnavailableError(
            "it needs a CUDA device, or on a CPU TRITON_INTERPRET=1 from the process's start"
        )
    elif loaded.dtype == torch.bfloat16:
        raise UnavailableError("Triton's interpreter computes wrongly in bfloat16")


def _forward_for(loaded: LoadedModel) -> FlatForward:
    try:
        return FusedForward(loaded)
    except UnavailableError as error:
        log.info("The decoder blocks are not fused: %s", error)
    return OwnForward(loaded)


def _tuned(loaded: LoadedModel, forward: FlatForward) -> PoolAttention:
    """Sets each product's methods."""
    scorings = forward.scorings.values()
    needs = KernelNeeds(
        device=loaded.device,
        dtype=loaded.dtype,
        heads=forward.heads,
        capped=any(scoring.cap for scoring in scorings),
        has_sinks=any(scoring.sinks is not None for scoring in scorings),
        shapes=tuple(dict.fromkeys(product.shape for product in forward.products)),
        with_lora=len(loaded.adapters.keys) > 1,
        fused=isinstance(forward, FusedForward),
    )
    answer = choose(needs)
    for product in forward.products:
        product.methods = answer.methods[needs.shapes.index(product.shape)]
    return PoolAttention(forward.heads, answer.narrow, answer.wide)


def _model_sizes(loaded: LoadedModel, forward: FlatForward) -> budget.ModelSizes:
    shapes = {product.shape for product in forward.products}
    heads = forward.heads
    return budget.ModelSizes(
        bytes_per_slot=2 * len(forward.scorings) * heads.keys * heads.size * loaded.dtype.itemsize,
        bytes_per_number=loaded.dtype.itemsize,
        widest_product=max((shape.inputs + sum(shape.outputs) for shape in shapes), default=0),
        largest_4bit_layer=max(
            (shape.inputs * max(shape.outputs) for shape in shapes if shape.storage != "plain"), default=0
        ),
        vocabulary=loaded.vocab_size,
    )


def _capacity(
    loaded: LoadedModel,
    settings: Settings,
    context: int,
    model_sizes: budget.ModelSizes,
    chunk: int,
    modest: bool,
) -> int:
    fitting = _INTERPRETED_SLOTS
    if loaded.device.type == "cuda":
        free = free_bytes(loaded.device)
        fitting = budget.pool_slots(free, model_sizes, budget.pass_sizes(chunk + MOST_ROWS)[-1])
    if settings.cache_tokens:
        capacity = settings.cache_tokens
    elif fitting < min(context, 2048):
        raise UnavailableError(f"the free memory would leave it a pool of only {fitting} tokens")
    else:
        width = batch_width(settings, fitting, on_gpu=loaded.device.type == "cuda")
        capacity = min(fitting, wanted_slots(settings, width, context)) // (2 if modest else 1)
    if capacity < _LEAST_SLOTS:
        raise UnavailableError(f"a pool of {capacity} tokens is too small for its load check")
    return capacity


def _image_obstacle(
    loaded: LoadedModel, runner: CudaRunner, context: int, image_prompt: Prompt
) -> str | None:
    length = min(probe.SHORT_TRIAL, context)
    if probe.trial_slots(length, image_prompt) > runner.capacity:
        return "the pool has no room for the load check"
    return probe.obstacle(loaded, runner, length, image_prompt)
