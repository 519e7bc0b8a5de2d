"""Answering a step's questions on the device, with one read of a few numbers for each."""

from collections.abc import Sequence
from functools import partial
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from endpoint.decoding.questions import Draw, Score, Survey
from endpoint.engine.device.batches import Arrays, DrawBatch, ScoreBatch, SurveyBatch
from endpoint.engine.device.operations import Choose, chosen
from endpoint.engine.sampler import Asked, LogitRow

# Sorting takes about ten times the memory of what it sorts, so a batch holds at most this many logits.
_LOGITS_AT_ONCE = 2**23


class TorchSampler:
    """Its random numbers come from each sample's own generator, so it draws what NumPy would."""

    looks_ahead = True

    def __init__(self, choose: Choose = chosen) -> None:
        draws = partial(DrawBatch, choose=choose)
        self._batch_types: dict[type, Any] = {Draw: draws, Survey: SurveyBatch, Score: ScoreBatch}
        # The last pass's rows, and the tensor that they are views of.
        self._last: tuple[Sequence[Tensor], Tensor] | None = None

    def rows(self, logits: Tensor) -> Sequence[LogitRow]:
        self._last = logits.unbind(0), logits
        return self._last[0]

    def copy(self, row: LogitRow) -> LogitRow:
        return row.clone()

    def answer(self, asked: Sequence[Asked], fresh: Sequence[LogitRow] = ()) -> list[bool]:
        if not (asked or fresh):
            return []
        by_type: dict[type, list[Asked]] = {}
        for question, row in asked:
            question.prepare()
            by_type.setdefault(type(question), []).append((question, row))
        batches = []
        for question_type, pairs in by_type.items():
            most = max(1, _LOGITS_AT_ONCE // len(pairs[0][1]))
            for start in range(0, len(pairs), most):
                questions, rows = zip(*pairs[start : start + most], strict=True)
                batches.append(self._batch_types[question_type](questions, self._stacked(rows)))
        checks = {"peak": self._stacked(fresh).amax(1)} if fresh else {}
        self._last = None
        checked, *results = self._read([checks, *(batch.results for batch in batches)])
        for batch, arrays in zip(batches, results, strict=True):
            batch.finish(arrays)
        return np.isfinite(checked["peak"]).tolist() if fresh else []

    def _stacked(self, rows: Sequence[Tensor]) -> Tensor:
        """Usually they are the whole of the last pass, which needs no copy."""
        if self._last and len(rows) == len(self._last[0]) and all(map(is_, rows, self._last[0])):
            return self._last[1]
        return torch.stack(tuple(rows))

    def _read(self, results: list[dict[str, Tensor]]) -> list[Arrays]:
        """The step's one wait for the device."""
        tensors = [tensor.flatten().double() for result in results for tensor in result.values()]
        numbers = torch.cat(tensors).cpu().numpy()
        unpacked: list[Arrays] = []
        start = 0
        for result in results:
            arrays = {}
            for name, tensor in result.items():
                arrays[name] = numbers[start : start + tensor.numel()].reshape(tensor.shape)
                start += tensor.numel()
            unpacked.append(arrays)
        return unpacked
