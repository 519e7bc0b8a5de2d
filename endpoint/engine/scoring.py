"""The log-probabilities of a prompt's own tokens."""

from collections.abc import Collection, Generator, Mapping

from torch import Tensor

from endpoint.decoding.logits import Floats
from endpoint.decoding.protocol import Path
from endpoint.engine.prefixes import PrefixTree, Sequence
from endpoint.model.loaded import LoadedModel
from endpoint.prompt.prompt import Prompt
from endpoint.runners.probe import plain_logits
from endpoint.runners.stock.runner import Runner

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
    runner, sequence, logprobs = Runner(loaded, len(ids)), Sequence(None, ids), list[float | None]([None])
    PrefixTree(len(ids)).allocate(sequence)
    while count := min(_CHUNK, len(ids) - 1 - sequence.cached):
        logits = runner.run([(sequence, count)], [adapter], keep=count)[0]
        logprobs += _logprobs(logits, ids[sequence.cached + 1 : sequence.cached + 1 + count])
        sequence.cached += count
        yield ()
    return logprobs


def _logprobs(logits: Tensor, following: list[int]) -> list[float | None]:
    """None for a token that the model reads but cannot write."""
    pairs = zip(following, logits, strict=False)
    return [float(row.float().log_softmax(-1)[token]) if token < len(row) else None for token, row in pairs]
