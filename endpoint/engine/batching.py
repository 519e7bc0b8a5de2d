"""Continuous batching: a step is schedule, forward, hand out the logits."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from endpoint.decoding.logits import Floats
from endpoint.decoding.protocol import Guessable
from endpoint.engine.job import Job, not_finite
from endpoint.engine.prefixes import PrefixTree
from endpoint.engine.scheduler import Row, Scheduler
from endpoint.model.loaded import LoadedModel
from endpoint.runners.interface import Runner, Segment
from endpoint.settings import Settings


class Batching:
    def __init__(
        self,
        loaded: LoadedModel,
        runner: Runner,
        settings: Settings,
        *,
        context_length: int,
        width: int,
        paths_off: Mapping[str, str],
    ) -> None:
        """`paths_off` is what `info()` says of the faster paths that `runner` is not."""
        self._runner = runner
        self._paths_off = paths_off
        self.context_length = context_length
        self.width = width
        # On a CPU the pass itself keeps every core busy.
        self.overlaps = loaded.device.type != "cpu"
        self._tree = PrefixTree(runner.capacity)
        self._scheduler = Scheduler(
            self._tree,
            max_rows=width,
            chunk=settings.prefill_chunk or runner.prefill_chunk,
            guesses=runner.draft_tokens if settings.draft_tokens is None else settings.draft_tokens,
        )
        self._tokens = 0

    def step(self, jobs: list[Job], between_tokens: Callable[[], None]) -> None:
        self._run(self._scheduler.plan(jobs))

    def release(self, job: Job) -> None:
        self._scheduler.release(job)

    def info(self) -> dict[str, Any]:
        paths = {**self._paths_off, **self._runner.info()}
        return {"engine": "batching", **paths, "cache_tokens": self._tree.capacity}

    def stats(self) -> dict[str, int]:
        return {
            "slots_total": self._tree.capacity,
            "slots_used": self._tree.capacity - self._tree.available,
            "slots_cached": self._tree.idle,
            "computed_tokens": self._tokens,
            "reused_tokens": self._scheduler.reused_tokens,
            "compiled_graphs": 0,
            "cuda_graphs": 0,
            "compiled_steps": 0,
            **self._runner.stats(),
        }

    def _run(self, rows: list[Row]) -> None:
        if not rows:
            return
        try:
            logits = self._wait_for(self._forward(rows), rows)
        except Exception as error:
            if len(rows) == 1:
                rows[0].job.fail(error)
                return
        else:
            end = 0
            for row in rows:
                start, end = end, end + 1 + len(row.guess)
                if not row.job.done:
                    self._hand_out(row, logits[start:end])
            return
        # Halves need less memory and single out the row at fault. By now the failed pass is freed.
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            self._run([row for row in half if not row.job.done])

    def _wait_for(self, logits: Tensor, rows: list[Row]) -> Floats:
        for row in rows if self.overlaps else ():
            if isinstance(row.path, Guessable):
                row.job.work(row.path.meanwhile)
        return logits.cpu().numpy()

    def _hand_out(self, row: Row, logits: Floats) -> None:
        if not np.isfinite(logits.max()):
            # Before the commit, so that nobody else is given these keys and values.
            row.job.fail(not_finite())
            return
        self._tree.commit(row.sequence, row.count)
        if row.sequence.cached == len(row.sequence.tokens):
            row.job.answer(row.path, logits[0])
            for length in range(1, len(logits)):
                row.job.foresee(row.path + row.guess[:length], logits[length])

    def _forward(self, rows: list[Row]) -> Tensor:
        self._tokens += sum(row.count for row in rows)
        return self._runner.run([_segment(row) for row in rows])


def _segment(row: Row) -> Segment:
    prompt = row.job.prompt
    return Segment(
        tokens=row.sequence.tokens,
        slots=row.sequence.slots,
        start=row.sequence.cached,
        count=row.count,
        logit_rows=1 + len(row.guess),
        adapter=row.job.adapter,
        prompt_length=len(prompt.ids),
        media=prompt.media,
    )
