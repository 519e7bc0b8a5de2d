"""What the handler's speed is held against: the memory's bandwidth, and transformers' own `generate`."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from endpoint.model.loaded import LoadedModel

_PLAIN_TOKENS = 32


def measure_bandwidth(device: torch.device) -> float:
    """Bytes a second: the best of reading and of copying a tensor that is larger than any cache."""
    on_gpu = device.type == "cuda"
    source = torch.ones(2**26 if on_gpu else 2**25, device=device)
    target = torch.empty_like(source)
    repeats = 100 if on_gpu else 1
    rates = []
    read: Callable[[], Tensor] = source.sum
    copy: Callable[[], Tensor] = partial(target.copy_, source)
    for run, moved in [(read, source.nbytes), (copy, 2 * source.nbytes)] * 3:
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        if on_gpu:
            torch.cuda.synchronize(device)
        rates.append(repeats * moved / (time.perf_counter() - start))
    return max(rates)


def weight_bytes(model: Any) -> int:
    """What a dense model's pass reads: everything but the input embedding, of which it takes a few rows."""
    tensors = [*model.parameters(), *model.buffers()]
    scales = [tensor.quant_state.absmax for tensor in tensors if hasattr(tensor, "quant_state")]
    embedding = model.get_input_embeddings().weight
    unread = 0 if embedding is model.get_output_embeddings().weight else embedding.nbytes
    return sum(tensor.nbytes for tensor in tensors + scales) - unread


def plain_generate(loaded: LoadedModel, prompt: str, streams: int, seconds: float) -> int:
    """Greedy, with the default adapter. Gives the tokens generated. The handler must be idle."""
    ids = torch.tensor([loaded.tokenizer.encode(prompt)] * streams, device=loaded.device)
    generated = 0

    def count(tokens: Tensor, scores: Tensor) -> Tensor:
        nonlocal generated
        generated += streams
        return scores

    with torch.inference_mode():
        loaded.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=_PLAIN_TOKENS,
            max_new_tokens=_PLAIN_TOKENS,
            max_time=seconds,
            pad_token_id=0,
            logits_processor=[count],
        ).cpu()
    return generated
