"""Answering a step's questions on the device, with one read of a few numbers for each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from endpoint.decoding.questions import Draw, Score, Survey
from endpoint.engine.device.batches import Arrays, DrawBatch, ScoreBatch, SurveyBatch
from endpoint.engine.sampler import Asked, LogitRow

_BATCH_TYPES: dict[type, Any] = {Draw: DrawBatch, Survey: SurveyBatch, Score: ScoreBatch}
# Sorting takes about ten times the memory of what it sorts, so a batch holds at most this many logits.
_LOGITS_AT_ONCE = 2**23


class TorchSampler:
    """Its random numbers come from each sample's own generator, so it draws what NumPy would."""

    looks_ahead = True

    def rows(self, logits: Tensor) -> Sequence[LogitRow]:
        return logits.unbind(0)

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
                batches.append(_BATCH_TYPES[question_type](questions, torch.stack(rows)))
        checks = {"finite": torch.stack(tuple(fresh)).amax(1).isfinite()} if fresh else {}
        checked, *results = self._read([checks, *(batch.results for batch in batches)])
        for batch, arrays in zip(batches, results, strict=True):
            batch.finish(arrays)
        return (checked["finite"] > 0).tolist() if fresh else []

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
