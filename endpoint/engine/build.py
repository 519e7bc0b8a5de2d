"""Choosing how a model is served: in batches, or through `generate`."""

import logging

import torch

from endpoint.engine.batching import Batching
from endpoint.engine.fallback import Fallback
from endpoint.errors import SetupError, UnavailableError
from endpoint.kernels.cpu.library import trim_heap
from endpoint.model import compat
from endpoint.model.loaded import LoadedModel
from endpoint.model.memory import RECURRENT_LAYERS, layer_kinds
from endpoint.prompt.prompt import Prompt
from endpoint.runners.build import build_runner, without_triton
from endpoint.runners.forward import on_device, unwrapped
from endpoint.runners.hybrid.cache import is_hybrid
from endpoint.settings import Settings

log = logging.getLogger(__name__)

Backend = Batching | Fallback


def build_backend(loaded: LoadedModel, settings: Settings, image_prompt: Prompt | None) -> Backend:
    """Call on the model thread. `image_prompt` is a prompt with an image, for a model that takes them."""
    inputs = image_prompt and {"input_ids": torch.tensor([image_prompt.ids]), **image_prompt.media}
    loaded.adapters.prove_on_picture(on_device(loaded, inputs) if inputs else None)
    try:
        runner, plan = build_runner(loaded, settings, _batched_context(loaded, settings), image_prompt)
    except UnavailableError as error:
        reason = str(error)
    else:
        # The check's passes leave much freed memory behind.
        trim_heap()
        return Batching(loaded, runner, plan, settings)
    if settings.engine == "batching":
        raise SetupError(f"engine: this model cannot be batched, because {reason}; set engine to auto")
    without_triton(settings, f"the model runs through `generate`, because {reason}")
    log.warning("Requests run one at a time through `generate`, uncompiled: %s", reason)
    return Fallback(loaded, reason)


def _batched_context(loaded: LoadedModel, settings: Settings) -> int:
    """Raises `UnavailableError` if batching is ruled out without a trial."""
    config = unwrapped(loaded.model).config
    if settings.engine == "generate":
        raise UnavailableError("the `engine` setting asks for it")
    if config.is_encoder_decoder:
        raise UnavailableError("it is an encoder-decoder")
    if loaded.adapters.adds_tokens:
        raise UnavailableError("its adapter adds virtual tokens")
    # A state that the pool misses may move the check's logits by less than 16-bit rounding does.
    if RECURRENT_LAYERS.intersection(layer_kinds(config)) and not is_hybrid(config):
        raise UnavailableError("its recurrent layers keep their state in a way of their own")
    longest = _independent_length(loaded)
    if longest < min(settings.max_total_tokens or 0, loaded.context_length):
        raise UnavailableError(
            f"past {longest} tokens its rows affect one another, and max_total_tokens is higher"
        )
    return min(longest, settings.max_total_tokens or longest)


def _independent_length(loaded: LoadedModel) -> int:
    """The longest context in which the rows of a batch cannot affect one another."""
    config = unwrapped(loaded.model).config.get_text_config()
    rope = compat.rope_options(config)
    limits: list[int | None] = [loaded.context_length]
    kind = rope.get("rope_type") or rope.get("type")
    # These choose their frequencies by the largest position in the batch.
    if kind in ("longrope", "su"):
        limits += [rope.get("original_max_position_embeddings")]
        limits += [getattr(config, "original_max_position_embeddings", None)]
    if kind == "dynamic":
        limits.append(config.max_position_embeddings)
    # Attention in chunks is left to a mask, which our kernels do not read.
    limits.append(getattr(config, "attention_chunk_size", None))
    return min(limit for limit in limits if limit)
