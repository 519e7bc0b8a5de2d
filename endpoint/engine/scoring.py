"""The log-probabilities of a prompt's own tokens."""

from collections.abc import Collection, Generator, Mapping

from torch import Tensor

from endpoint.decoding.logits import Floats
from endpoint.decoding.protocol import Path
from endpoint.model.loaded import LoadedModel
from endpoint.prompt.prompt import Prompt
from endpoint.runners.interface import Segment, consecutive_slots
from endpoint.runners.probe import plain_logits
from endpoint.runners.stock.runner import StockRunner

_CHUNK = 128


def score_prompt(
    loaded: LoadedModel, prompt: Prompt, adapter: str, *, pooled: bool
) -> Generator[Collection[Path], Mapping[Path, Floats], list[float | None]]:
    """Runs as part of a decoder, and pauses between chunks so that other requests go on.

    It has a small pool of its own, because a cached prefix has no logits.
    """
    ids = list(prompt.ids)
    if prompt.media or not pooled:
        return [None, *_logprobs(plain_logits(loaded, ids, adapter, dict(prompt.media)), ids[1:])]
    runner = StockRunner(loaded, len(ids))
    slots = consecutive_slots(len(ids))
    logprobs: list[float | None] = [None]
    for start in range(0, len(ids) - 1, _CHUNK):
        count = min(_CHUNK, len(ids) - 1 - start)
        logits = runner.run([Segment(ids, slots, start, count, count, adapter)])
        logprobs += _logprobs(logits, ids[start + 1 : start + 1 + count])
        yield ()
    return logprobs


def _logprobs(logits: Tensor, following: list[int]) -> list[float | None]:
    """None for a token that the model reads but cannot write."""
    pairs = zip(following, logits, strict=False)
    return [float(row.float().log_softmax(-1)[token]) if token < len(row) else None for token, row in pairs]
