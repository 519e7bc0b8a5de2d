"""The way in: gives a checked CUDA runner, or the reason why there is none. It imports without Triton."""

import gc
from importlib.util import find_spec

import torch

from endpoint.errors import SetupError, UnavailableError
from endpoint.model.loaded import LoadedModel
from endpoint.prompt.prompt import Prompt
from endpoint.runners.interface import Runner
from endpoint.runners.probe import first_line
from endpoint.settings import Settings


def cuda_runner(loaded: LoadedModel, settings: Settings, context: int, image_prompt: Prompt | None) -> Runner:
    """The runner sizes its own pool, which may hold fewer than `context` tokens.

    Whatever goes wrong is raised as `UnavailableError`. The model is then as it was, and the memory is free.
    If the device itself is lost, it is a `SetupError`.
    """
    _require_device(loaded)
    # A closed handler may still hold a pool, and graphs whose release during a capture would break it.
    gc.collect()
    for modest in (False, True):
        try:
            from endpoint.runners.cuda.startup import start_runner

            return start_runner(loaded, settings, context, image_prompt, modest)
        except Exception as error:
            was_memory = isinstance(error, torch.OutOfMemoryError)
            known = isinstance(error, UnavailableError)
            reason = str(error) if known else f"it raised {type(error).__name__}: {first_line(error)}"
        # Only here has the traceback let go of the pool and the graphs.
        _recover(loaded.device, reason)
        if not was_memory:
            break
    raise UnavailableError(reason)


def _recover(device: torch.device, reason: str) -> None:
    gc.collect()
    try:
        torch.cuda.empty_cache()
        # After a bad memory access, every later call to CUDA fails.
        torch.zeros(1, device=device).item()
    except RuntimeError as error:
        raise SetupError(
            f"the Triton path failed, as {reason}, and left the GPU unusable in this process; "
            "set triton to off"
        ) from error


def _require_device(loaded: LoadedModel) -> None:
    if find_spec("triton") is None:
        raise UnavailableError("Triton is not installed")
    if torch.version.hip:
        raise UnavailableError("its kernels are for NVIDIA's GPUs")
    if any(weight.device != loaded.device for weight in loaded.model.parameters()):
        raise UnavailableError("the model is not on one device")
