"""Continuous batching: a step is schedule, forward, hand out the logits."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from endpoint.decoding.logits import Floats
from endpoint.decoding.protocol import Guessable
from endpoint.engine.job import Job, not_finite
from endpoint.engine.prefixes import PrefixTree
from endpoint.engine.scheduler import Row, Scheduler
from endpoint.model.loaded import LoadedModel
from endpoint.runners.stock.compiled import CompiledStep
from endpoint.runners.stock.runner import Runner


class Batching:
    def __init__(
        self,
        loaded: LoadedModel,
        runner: Runner,
        compiled: CompiledStep | None,
        *,
        not_native: str | None,
        context_length: int,
        width: int,
        chunk: int,
        max_history: int | None,
        guesses: int,
    ) -> None:
        self._loaded, self._runner, self._compiled = loaded, runner, compiled
        self.context_length, self.width = context_length, width
        # On a CPU the pass itself keeps every core busy.
        self.overlaps = loaded.device.type != "cpu"
        self._native = f"off: {not_native}" if not_native else "on"
        self._tree = PrefixTree(runner.pool.capacity)
        self._scheduler = Scheduler(
            self._tree,
            max_rows=width,
            chunk=chunk,
            max_history=max_history,
            guesses=guesses,
            mixable=loaded.adapters.mixable,
        )
        self._passes = self._tokens = 0

    def step(self, jobs: list[Job], between_tokens: Callable[[], None]) -> None:
        for rows in self._scheduler.plan(jobs):
            self._run([row for row in rows if not row.job.done])

    def release(self, job: Job) -> None:
        self._scheduler.release(job)

    def info(self) -> dict[str, Any]:
        compiled = self._compiled
        status = "off" if compiled is None else f"failed: {compiled.failure}" if compiled.failure else "on"
        return {
            "engine": "batching",
            "compile": status,
            "native": self._native,
            "cache_tokens": self._tree.capacity,
        }

    def stats(self) -> dict[str, int]:
        return {
            "slots_total": self._tree.capacity,
            "slots_used": self._tree.capacity - self._tree.available,
            "slots_cached": self._tree.idle,
            "forward_passes": self._passes,
            "computed_tokens": self._tokens,
            "reused_tokens": self._scheduler.reused_tokens,
            "compiled_graphs": self._compiled.graphs if self._compiled else 0,
            "cuda_graphs": self._compiled.cuda_graphs if self._compiled else 0,
            "compiled_steps": self._compiled.steps if self._compiled else 0,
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
            for row, scores in zip(rows, logits, strict=True):
                self._hand_out(row, scores[-1 - len(row.guess) :])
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
        work, adapters = [(row.sequence, row.count) for row in rows], [row.job.adapter for row in rows]
        self._passes += 1
        self._tokens += sum(row.count for row in rows)
        if rows[0].has_images:
            return self._runner.run(work, adapters, rows[0].job.prompt.media)
        if self._compiled and rows[0].count == 1:
            logits = self._compiled.run(work, adapters)
            if logits is not None:
                return logits
        return self._runner.run(work, adapters, keep=1 + max(len(row.guess) for row in rows))
