"""Building the fastest runner that passes the check at load."""

import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

import torch

from endpoint.errors import SetupError, UnavailableError, first_line
from endpoint.layers.attention import NativeAttention, TorchAttention
from endpoint.layers.batch import Segment, consecutive_slots
from endpoint.layers.pool import Pool
from endpoint.model import compat
from endpoint.model.adapters import BASE
from endpoint.model.loaded import LoadedModel
from endpoint.model.memory import PassSizes
from endpoint.prompt.prompt import Prompt
from endpoint.runners.check import LoadCheck
from endpoint.runners.compiled import BlockCompiler, remove_compiled_blocks
from endpoint.runners.cuda import recorder
from endpoint.runners.forward import Forward, ModelForward
from endpoint.runners.fused import NativeForward
from endpoint.runners.hybrid.cache import is_hybrid
from endpoint.runners.hybrid.runner import STATES_PER_ROW, HybridRunner
from endpoint.runners.memory import (
    Footprint,
    MemoryPlan,
    bytes_per_row,
    pass_bytes,
    plan_memory,
    prefill_chunk,
)
from endpoint.runners.runner import Runner
from endpoint.runners.survey import survey_model
from endpoint.settings import Settings

log = logging.getLogger(__name__)
Result = TypeVar("Result")


class _Form(NamedTuple):
    """One way to run the pass. Each part is given up in turn, from the last, while the check fails."""

    attention: bool
    triton: bool = False
    compiled: bool = False
    fused: bool = False


def build_runner(
    loaded: LoadedModel, settings: Settings, context_length: int, image_prompt: Prompt | None
) -> tuple[Runner, MemoryPlan]:
    """Raises `UnavailableError` if even the plainest fails. The model is then as it was."""
    device = loaded.device
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return _Builder(loaded, settings, context_length, image_prompt).fastest()


def without_triton(settings: Settings, reason: str) -> str:
    """What `info()` says. Raises `SetupError` if the settings insist on Triton."""
    if settings.triton == "on":
        raise SetupError(f"triton is on, but {reason}; set triton to auto")
    return f"off: {reason}"


class _Builder:
    def __init__(
        self, loaded: LoadedModel, settings: Settings, context_length: int, image_prompt: Prompt | None
    ) -> None:
        self._loaded = loaded
        self._settings = settings
        self._chunk = prefill_chunk(settings, on_gpu=loaded.device.type != "cpu")
        self._is_hybrid = is_hybrid(loaded.model.config)
        self._survey = self._attempt(partial(survey_model, loaded))
        # Why each part of the fastest form was given up.
        self._reasons = defaultdict(str, attention=self._survey.reason, triton=self._why_not_triton())
        # No short check would show that these cut their masks to the window.
        self._trims_masks = compat.trims_sliding_masks(loaded.model.config.get_text_config())
        if self._trims_masks and (image_prompt or self._survey.reason):
            raise UnavailableError("its sliding layers need their own cache under transformers 4")
        self._plan = plan_memory(self._attempt(self._footprint), settings, context_length)
        if self._plan.capacity < context_length:
            log.warning(
                "The key/value pool limits the context to %d of %d tokens",
                self._plan.capacity,
                context_length,
            )
        most_tokens = min(context_length, max(40, self._plan.capacity // 3))
        self._check = self._attempt(partial(LoadCheck, loaded, most_tokens, image_prompt))

    def fastest(self) -> tuple[Runner, MemoryPlan]:
        for form, part in self._forms():
            try:
                runner = self._attempt(partial(self._checked, form))
            except UnavailableError as error:
                if form.compiled:
                    remove_compiled_blocks(self._loaded.model)
                if part == "triton":
                    # The forms above it failed for the same cause.
                    self._reasons |= {"compile": "", "fused": ""}
                self._reasons[part] = reason = str(error)
                log.info("The pass goes without %s, because %s", part, reason)
                continue
            runner.facts |= self._facts(form)
            runner.counts.clear()
            return runner, self._plan
        raise UnavailableError(reason)

    def _forms(self) -> Iterator[tuple[_Form, str]]:
        """Fastest first, each with the part that is blamed if it fails."""
        ours, setting = bool(self._survey.attention), self._settings.compile
        is_flat = ours and not self._is_hybrid
        if setting == "on" and not is_flat:
            log.warning("compile is on, but the blocks stay eager, as they keep a cache of their own")
        elif setting == "on" and not self._loaded.native_off:
            log.warning("compile is on, so no blocks are fused in C; on a CPU, set compile to auto")
        for triton in (False,) if self._reasons["triton"] else (True, False):
            if is_flat and setting != "on" and (triton or not self._loaded.native_off):
                yield _Form(ours, triton, fused=True), "fused"
            pays = (
                setting == "auto"
                and self._loaded.device.type == "cuda"
                and len(self._loaded.facts["devices"]) == 1
            )
            if is_flat and (setting == "on" or pays):
                yield _Form(ours, triton, compiled=True), "compile"
            if triton or ours:
                yield _Form(ours, triton), "triton" if triton else "attention"
        if not self._trims_masks:
            yield _Form(attention=False), "batching"

    def _facts(self, form: _Form) -> dict[str, str]:
        reasons, settings = self._reasons, self._settings
        if not form.triton and self._loaded.device.type == "cuda" and settings.triton == "auto":
            log.warning("The model runs in torch, not in the faster Triton kernels: %s", reasons["triton"])
        kernel = "triton" if form.triton else "torch" if self._loaded.native_off else "c"
        return {
            "triton": "on" if form.triton else without_triton(settings, reasons["triton"]),
            **({"compile": f"failed: {reasons['compile']}"} if reasons["compile"] else {}),
            "attention": kernel if form.attention else f"the model's own: {reasons['attention']}",
            "blocks": "fused"
            if form.fused
            else ": ".join(filter(None, ("the model's own", reasons["fused"]))),
        }

    def _why_not_triton(self) -> str:
        if self._settings.triton == "off":
            return "a setting turns it off"
        if self._settings.triton == "auto" and self._loaded.device.type != "cuda":
            return "it is for a CUDA device"
        return "" if find_spec("triton") else "Triton is not installed"

    def _attempt(self, work: Callable[[], Result]) -> Result:
        """Whatever goes wrong is raised as `UnavailableError`, once the memory is free again."""
        try:
            return work()
        except Exception as error:
            reason = str(error) if isinstance(error, UnavailableError) else f"it raised {first_line(error)}"
            log.debug("%s", reason, exc_info=True)
        # Only here has the traceback let go of the pool and the graphs.
        if self._loaded.device.type == "cuda":
            gc.collect()
            try:
                torch.cuda.empty_cache()
                # After a bad memory access, every later call to CUDA fails.
                torch.zeros(1, device=self._loaded.device).item()
            except RuntimeError as error:
                raise SetupError(
                    f"the GPU is unusable in this process, as {reason}; set triton to off"
                ) from error
        raise UnavailableError(reason)

    def _footprint(self) -> Footprint:
        """Measured on one token."""
        loaded = self._loaded
        own = ModelForward(loaded, Pool(4), TorchAttention if self._survey.attention else None)
        runner = HybridRunner(own, STATES_PER_ROW, self._chunk) if self._is_hybrid else Runner(own)
        runner.run([Segment([5], consecutive_slots(1), 0, 1, 1, loaded.adapters.default)])
        states = runner.states.tensors if isinstance(runner, HybridRunner) else []
        if not own.pool.layers and not states:
            raise UnavailableError("it keeps nothing in the cache that it is given")
        slot = bytes_per_row(store for layer in own.pool.layers.values() for store in layer)
        passes = pass_bytes(PassSizes.of(loaded.model), loaded.dtype.itemsize, self._settings)
        return Footprint(slot, len(own.pool.layers), bytes_per_row(states), passes)

    def _checked(self, form: _Form) -> Runner:
        if self._loaded.device.type == "cuda":
            # A closed handler may still hold graphs, whose release during a capture would break it. And the
            # pool would split up what the check's own passes left cached.
            gc.collect()
            torch.cuda.empty_cache()
        with suppress(torch.OutOfMemoryError):
            return self._verified(self._runner(form))
        if self._settings.cache_tokens is None:
            half = self._plan.capacity // 2
            self._plan = replace(
                self._plan, capacity=half, context_length=min(half, self._plan.context_length)
            )
        gc.collect()
        return self._verified(self._runner(form))

    def _verified(self, runner: Runner) -> Runner:
        graphed: list[Any] = [forward for forward in runner.faster if hasattr(forward, "graphs")]
        distance = self._check.distance(runner, graphed[0].sizes if graphed else ())
        if graphed and self._loaded.device.type == "cuda":
            runner.draft_tokens = graphed[-1].draft_tokens()
        if runner.triton:
            runner.facts["triton_path"] += f"; logits within {distance:.2%} of the model's own"
        return runner

    def _runner(self, form: _Form) -> Runner:
        loaded, plan = self._loaded, self._plan
        pool = Pool(max(plan.capacity, self._check.slots), plan.max_history)
        kernels = None
        attention: Any = TorchAttention if loaded.native_off else NativeAttention
        if form.triton:
            from endpoint.runners.cuda.install import TritonKernels

            kernels = TritonKernels(loaded, self._survey)
            attention = kernels.make_attention
        own = ModelForward(loaded, pool, attention if form.attention else None)
        faster: list[Forward] = []
        if form.fused and kernels:
            from endpoint.runners.cuda.fused import TritonForward

            faster = [TritonForward(loaded, pool, kernels, plan.context_length)]
        elif form.fused:
            faster = [NativeForward(loaded, pool)]
        runner = (
            HybridRunner(own, plan.states, self._chunk, kernels)
            if self._is_hybrid
            else Runner(own, faster, kernels)
        )
        if form.compiled:
            runner.compiler = BlockCompiler(loaded, len(self._survey.attention))
            # torch compiles a size of 1 apart from all others. Few of a model's own sizes are 11.
            for count in (11, 1):
                runner.run(
                    [Segment([5] * count, consecutive_slots(count), 0, count, 1, loaded.adapters.default)]
                )
            runner.compiler.is_warm = True
        if kernels:
            path = "fused blocks" if form.fused else "the model's own forward pass"
            runner.facts["triton_path"] = f"{path}; {self._record(runner)}"
        return runner

    def _record(self, runner: Runner) -> str:
        """Puts CUDA graphs before the runner's other forms, and says how that went."""
        from endpoint.runners.cuda.graphs import GraphedForward

        if not recorder.has_graphs(self._loaded.device):
            return "no CUDA graphs, as the device has none"
        if self._is_hybrid or not runner.own.make_attention:
            return "no CUDA graphs, as the model keeps a cache of its own"
        adapters = self._loaded.adapters
        most_tokens = min(self._chunk + self._plan.width, self._plan.capacity)
        graphed = []
        try:
            if BASE in adapters.keys:
                graphed.append(GraphedForward([*runner.faster, runner.own][0], runner.triton, most_tokens))
            if not (graphed and graphed[0].serves(adapters.default)):
                graphed.append(GraphedForward(runner.own, runner.triton, most_tokens, adapters.default))
        except UnavailableError as error:
            if not graphed:
                return f"no CUDA graphs, as {error}"
        runner.faster[:0] = graphed
        return f"{runner.stats()['cuda_graphs']} CUDA graphs"
