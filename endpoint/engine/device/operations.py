"""The steps of decoding/logits.py for scores of [row, vocabulary]. Nothing here waits on the device."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint.decoding.logits import BLOCK, IMPOSSIBLE, Ids
from endpoint.decoding.questions import Draw, Survey
from endpoint.decoding.reference import LEAST_LOGIT
from endpoint.decoding.tokens import TokenMask
from endpoint.request import Sampling

# From each question's row of logits: its token and, if it `reports`, its log-probability and `StepRecord`.
Choose = Callable[[Sequence[Draw], Tensor], Tensor]

_NO_IDS: Ids = np.zeros(0, np.intp)


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # A copy from memory that is not pinned may wait for the pass that is still running.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def flat_ids(ids_by_row: Sequence[Ids], like: Tensor) -> Tensor:
    """Each row's token ids, as places in `like.view(-1)`."""
    starts = np.arange(len(ids_by_row)) * like.shape[1]
    places = np.concatenate(ids_by_row) + np.repeat(starts, [len(ids) for ids in ids_by_row])
    return upload(places.astype(np.int64, copy=False), like.device)


def packed(masks: Sequence[TokenMask | None], like: Tensor) -> Tensor:
    """The masks' bits as [row, byte]."""
    everything = np.full(-(-like.shape[1] // 8), 255, np.uint8)
    bits = np.concatenate([everything if mask is None else mask.bits for mask in masks])
    return upload(bits.reshape(len(masks), -1), like.device)


def forbidden(masks: Sequence[TokenMask | None], like: Tensor) -> Tensor | None:
    """True for each token outside its row's mask. None if no row has a mask."""
    if not any(masks):
        return None
    bits = packed(masks, like).unsqueeze(2) & _bit_values(like.device)
    return bits.flatten(1)[:, : like.shape[1]] == 0


@cache
def _bit_values(device: torch.device) -> Tensor:
    return upload(1 << np.arange(8, dtype=np.uint8), device)


def without(scores: Tensor, ruled_out: Tensor | None) -> Tensor:
    return scores if ruled_out is None else scores.masked_fill(ruled_out, IMPOSSIBLE)


def less_peak(scores: Tensor) -> Tensor:
    """A row in which nothing is possible stays so."""
    return scores - scores.amax(1, keepdim=True).nan_to_num(neginf=0.0)


def normalized(scores: Tensor) -> Tensor:
    return scores - scores.logsumexp(1, keepdim=True).nan_to_num(neginf=0.0)


def chosen(questions: Sequence[Draw], logits: Tensor) -> Tensor:
    ruled_out = forbidden([question.mask for question in questions], logits)
    tokens = _tokens(questions, logits, ruled_out)
    if not any(question.reports for question in questions):
        return tokens[:, None]
    own = logits.log_softmax(1)
    logprobs, (highest, favourites) = own.gather(1, tokens[:, None])[:, 0], own.max(1)
    columns = tokens, logprobs, without(own, ruled_out).logsumexp(1), favourites, highest
    return torch.stack([column.double() for column in columns], 1)


def _tokens(questions: Sequence[Draw], logits: Tensor, ruled_out: Tensor | None) -> Tensor:
    scores = penalized(logits, questions)
    if ruled_out is not None:
        scores = without(scores, ruled_out)
        # The grammar outranks a model that rules out every legal token, and `min_new_tokens`.
        legal = without(logits.clamp(min=LEAST_LOGIT), ruled_out)
        scores = torch.where(scores.amax(1, keepdim=True) == IMPOSSIBLE, legal, scores)
    options = [question.task.sampling for question in questions]
    samples = np.array([bool(each.do_sample) for each in options])
    if not samples.any():
        return scores.argmax(1)
    uniforms = np.array([question.uniforms for question in questions])
    tokens = drawn(warped(scores, options), uniforms, torch.arange(len(scores), device=scores.device))
    return tokens if samples.all() else torch.where(upload(samples, scores.device), tokens, scores.argmax(1))


def penalized(logits: Tensor, questions: Sequence[Draw | Survey]) -> Tensor:
    """After biases, penalties and the tokens that may not be drawn. It may be `logits` itself."""
    biases = [each.task.penalties.biases(len(each.path), each.output) for each in questions]
    has_penalties = any(question.task.penalties.counts for question in questions)
    if not (any(biases) or has_penalties):
        return logits
    scores = logits.clone(memory_format=torch.contiguous_format)
    if any(biases):
        places = [each.tokens + row * scores.shape[1] for row, found in enumerate(biases) for each in found]
        values = np.concatenate([each.values for found in biases for each in found])
        device = scores.device
        scores.view(-1).index_add_(0, upload(np.concatenate(places), device), upload(values, device))
    if has_penalties:
        _apply_penalties(scores, questions)
    return scores


def _apply_penalties(scores: Tensor, questions: Sequence[Draw | Survey]) -> None:
    """In place. A token that occurs twice is written twice, with the same value."""
    penalties = [question.task.penalties for question in questions]
    table = [
        (each.repetition, each.options.frequency_penalty or 0, each.options.presence_penalty or 0)
        for each in penalties
    ]
    repetition, frequency, presence = upload(np.array(table, np.float32), scores.device).unbind(1)
    outputs = [_NO_IDS if question.output is None else question.output for question in questions]
    flat, size = scores.view(-1), scores.shape[1]
    written = flat_ids(outputs, scores)
    seen = torch.cat([written, flat_ids([each.seen_before for each in penalties], scores)])
    before, penalty = flat[seen], repetition[seen // size]
    flat[seen] = torch.where(before < 0, before * penalty, before / penalty)
    counts = torch.zeros_like(flat).index_add_(0, written, torch.ones_like(written, dtype=flat.dtype))
    rows = written // size
    flat[written] -= counts[written] * frequency[rows] + presence[rows]


def warped(scores: Tensor, options: Sequence[Sampling]) -> Tensor:
    """Temperature, then top-k, top-p, min-p and typical-p. A greedy row keeps its order. Not normalised."""
    size = scores.shape[1]
    table = np.array([warpers(each, size) for each in options], np.float64)
    _, counts, masses, floors, typical_masses = table.T
    temperature, top_k, top_p, floor, typical_p = upload(table.T[:, :, None].copy(), scores.device).unbind()
    scores = less_peak(scores).div_(temperature.float())
    is_truncated = (counts < size) | (masses < 1)
    if is_truncated.any():
        # Only top-p without top-k needs the whole order. It is exact however wide the nucleus is.
        longest = int(counts[is_truncated].max())
        ranked = scores.sort(descending=True).values if longest == size else scores.topk(longest).values
        if (counts < size).any():
            kth = ranked.gather(1, top_k.long().clamp(max=longest) - 1)
            scores = without(scores, (scores < kth) & (top_k < size))
        if (masses < 1).any():
            total = scores.exp().sum(1, keepdim=True, dtype=torch.float64)
            last = _first_reaching(ranked.exp(), top_p * total)
            outside = scores < ranked.gather(1, last)
            scores = without(scores, outside if (masses < 1).all() else outside & (top_p < 1))
    if (floors > IMPOSSIBLE).any():
        scores = without(scores, scores < floor.float())
    if (typical_masses < 1).any():
        scores = without(scores, _atypical(scores, typical_p) & (typical_p < 1))
    return scores


def warpers(options: Sampling, size: int) -> tuple[float, float, float, float, float]:
    """Temperature, top-k, top-p, the log of min-p, and typical-p, each at its neutral value if it is off."""
    if not options.do_sample:
        return 1, size, 1, IMPOSSIBLE, 1
    return (
        options.temperature or 1,
        options.top_k if options.top_k and 0 < options.top_k < size else size,
        1 if options.top_p is None else options.top_p,
        np.log(options.min_p) if options.min_p else IMPOSSIBLE,
        options.typical_p or 1,
    )


def _atypical(scores: Tensor, mass: Tensor) -> Tensor:
    logs = normalized(scores)
    odds = logs.exp()
    distance = (logs - (odds * logs).nansum(1, keepdim=True)).abs()
    ranked, order = distance.sort()
    return distance > ranked.gather(1, _first_reaching(odds.gather(1, order), mass))


def _search(totals: Tensor, target: Tensor) -> Tensor:
    return torch.searchsorted(totals, target).clamp_(max=totals.shape[1] - 1)


def _first_reaching(weights: Tensor, target: Tensor) -> Tensor:
    """[row, 1]: the first place at which the running sum of the weights reaches `target`."""
    return _search(weights.cumsum(1, dtype=torch.float64), target)


def drawn(logs: Tensor, uniforms: NDArray[np.float64], rows: Tensor) -> Tensor:
    """A token in proportion to exp(logs) for each pair of uniform numbers, from its entry of `rows`.

    The highest of a row's `logs` should be near 0.
    """
    first, second = upload(np.ascontiguousarray(1 - uniforms.T[:, :, None]), logs.device).unbind()
    blocks = torch.nn.functional.pad(logs.exp(), (0, -logs.shape[1] % BLOCK)).view(len(logs), -1, BLOCK)
    totals = blocks.sum(2).cumsum(1, dtype=torch.float64)[rows]
    block = _search(totals, first * totals[:, -1:])
    totals = blocks[rows, block[:, 0]].cumsum(1, dtype=torch.float64)
    place = _search(totals, second * totals[:, -1:])
    # A row of NaN must not lead to an index outside it, which would be fatal on a GPU.
    return place.add_(block, alpha=BLOCK).clamp_(max=logs.shape[1] - 1).view(-1)
