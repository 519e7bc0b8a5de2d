"""Continuous batching. A step is schedule, run, sample, emit.

A device would stand idle while a large batch emits. So the tokens that were drawn go into the next pass at
once, and their decoders take them while it runs.
"""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from endpoint.decoding.protocol import Questions
from endpoint.decoding.questions import ScorePrompt
from endpoint.engine import scoring
from endpoint.engine.device.choice import choose_sampler
from endpoint.engine.job import Job, not_finite
from endpoint.engine.prefixes import PrefixTree
from endpoint.engine.sampler import Asked, HostSampler, LogitRow
from endpoint.engine.scheduler import Row, Scheduler
from endpoint.layers.batch import Segment
from endpoint.model.loaded import LoadedModel
from endpoint.runners.memory import MemoryPlan, prefill_chunk
from endpoint.runners.runner import Runner
from endpoint.settings import Settings

log = logging.getLogger(__name__)

# A row that has run, with its logits.
Computed = tuple[Row, Sequence[LogitRow]]


class Batching:
    def __init__(self, loaded: LoadedModel, runner: Runner, plan: MemoryPlan, settings: Settings) -> None:
        self._runner = runner
        self.context_length = plan.context_length
        self.width = plan.width
        self._sampler, self._sampler_info = choose_sampler(loaded.device, loaded.vocab_size, settings.triton)
        # Masks are computed while a pass runs, except on a CPU, where the pass keeps every core busy.
        self.overlaps = loaded.device.type != "cpu" or self._sampler.looks_ahead
        self._tree = PrefixTree(plan.capacity)
        self._scheduler = Scheduler(
            self._tree,
            max_rows=plan.width,
            chunk=prefill_chunk(settings, on_gpu=loaded.device.type != "cpu"),
            draft_tokens=runner.draft_tokens if settings.draft_tokens is None else settings.draft_tokens,
        )
        self._computed_tokens = 0
        # The jobs that will take their tokens during the next pass, with the questions that drew them.
        self._ahead: dict[Job, Questions] = {}

    def step(self, jobs: list[Job], between_tokens: Callable[[], None]) -> None:
        # A deadline may have moved a decoder on since.
        ahead = [job for job in jobs if self._ahead.get(job) is job.questions]
        self._ahead.clear()
        computed = self._run(self._scheduler.plan(jobs, ahead))
        self._emit(ahead)
        for job in jobs:
            job.prepare()
        self._sample(jobs, computed)
        if self.overlaps and self._scheduler.may_run_ahead(jobs):
            now = time.monotonic()
            self._ahead = {job: job.questions for job in jobs if job.rests_until <= now and job.goes_on()}
        self._emit([job for job in jobs if job not in self._ahead], alone=not self._ahead)

    def release(self, job: Job) -> None:
        self._ahead.pop(job, None)
        self._scheduler.release(job)

    def drop_prefixes(self, adapter: str) -> None:
        """Frees the cached prefixes of an adapter that no request uses any more."""
        self._tree.drop(lambda namespace: namespace[0] == adapter)

    def adapters_changed(self) -> None:
        self._runner.adapters_changed()

    def info(self) -> dict[str, Any]:
        return {
            "engine": "batching",
            **self._runner.info(),
            "sampler": self._sampler_info,
            "cache_tokens": self._tree.capacity,
        }

    def stats(self) -> dict[str, int]:
        return {
            "slots_total": self._tree.capacity,
            "slots_used": self._tree.capacity - self._tree.available,
            "slots_cached": self._tree.idle,
            "computed_tokens": self._computed_tokens,
            "reused_tokens": self._scheduler.reused_tokens,
            "drafted_tokens": self._scheduler.drafted_tokens,
            "accepted_draft_tokens": self._scheduler.accepted_draft_tokens,
            **self._runner.stats(),
        }

    def _run(self, rows: list[Row]) -> list[Computed]:
        """Starts the pass. A device may still be working on the logits that this returns."""
        if not rows:
            return []
        try:
            self._computed_tokens += sum(row.count for row in rows)
            result = self._runner.run([_segment(row) for row in rows])
            logits = self._sampler.rows(result)
        except Exception as error:
            if len(rows) == 1:
                rows[0].job.fail(error)
                return []
        else:
            computed = []
            start = 0
            for row in rows:
                computed.append((row, logits[start : start + row.logit_rows]))
                start += row.logit_rows
            return computed
        # Two halves need less memory, and single out the row at fault. They run outside the `except` block,
        # whose traceback would keep the failed pass's tensors alive.
        first = self._run([row for row in rows[: len(rows) // 2] if not row.job.done])
        return first + self._run([row for row in rows[len(rows) // 2 :] if not row.job.done])

    def _sample(self, jobs: list[Job], computed: list[Computed]) -> None:
        """Answers every question that now has its logits, with one wait for the device."""
        extra: dict[Job, list[Asked]] = {}
        for row, logits in computed:
            if not row.job.done and (asked := self._hand_over(row, logits)):
                extra[row.job] = asked
        finite = self._answer(jobs, extra, [each for _, logits in computed for each in logits])
        end = 0
        for row, logits in computed:
            end += len(logits)
            if False in finite[end - len(logits) : end]:
                # A failed job's slots are not committed, so nobody else is given these keys and values.
                row.job.fail(not_finite())
            if row.job.done:
                continue
            if isinstance(row.question, ScorePrompt):
                scoring.add_chunk(row.question, extra.get(row.job, []))
            self._tree.commit(row.sequence, row.count)

    def _hand_over(self, row: Row, logits: Sequence[LogitRow]) -> list[Asked]:
        """Gives a row's logits to its job. Returns the questions that they raise besides the job's own."""
        job, question = row.job, row.question
        if row.is_ahead:
            if (path := self._scheduler.catch_up(row)) is not None:
                job.receive(path, logits[0])
            return []
        if row.is_last_chunk:
            own = logits[-1 - len(row.draft)]
            job.receive(question.path, self._sampler.copy(own) if question.is_start else own)
            path = question.path
            for earlier in reversed(logits[len(logits) - 1 - row.chain : -1]):
                path = path.parent
                job.receive(path, earlier)
        if isinstance(question, ScorePrompt):
            if row.is_last_chunk:
                question.answer = question.so_far  # This step's answers will complete it.
            return scoring.ask_about_chunk(question, job.prompt.ids, row.end, logits)
        if not (row.draft and question.speculator):
            return []
        path = question.path
        for token, drafted in zip(row.draft, logits[1:], strict=True):
            path = path.then(token)
            job.receive_drafted(path, drafted)
        if not self._sampler.looks_ahead:
            return []
        ahead = job.find_masks(partial(question.speculator.ahead, question, row.draft)) or []
        return list(zip(ahead, logits[1:], strict=False))

    def _answer(self, jobs: list[Job], extra: dict[Job, list[Asked]], fresh: list[LogitRow]) -> list[bool]:
        """Says of each fresh row whether it is finite. A failure ends only the jobs that cause it."""
        asked = [each for job in jobs if not job.done for each in job.asked() + extra.get(job, [])]
        try:
            return self._sampler.answer(asked, fresh)
        except Exception:
            log.exception("sampling failed, so each request is tried alone on the host")
        host = HostSampler()
        finite = host.answer([], [_on_host(row) for row in fresh])
        for job in jobs:
            pairs = [] if job.done else job.asked() + extra.get(job, [])
            still_open = [(question, _on_host(row)) for question, row in pairs if question.answer is None]
            job.work(partial(host.answer, still_open))
        return finite

    def _emit(self, jobs: list[Job], alone: bool = False) -> None:
        """Resumes the decoders that have their answers. They send their events and ask again.

        A slow job sits out, unless these are `alone` in the batch and all of them would.
        """
        answer_now = None if self._sampler.looks_ahead else self._sampler.answer
        now = time.monotonic()
        free = [job for job in jobs if not job.is_held]
        for job in [job for job in free if job.rests_until <= now] or (free if alone else ()):
            if not (job.done or job.missing or job.is_held):
                job.take_turn(answer_now)


def _on_host(row: LogitRow) -> LogitRow:
    return torch.as_tensor(row).cpu().numpy()


def _segment(row: Row) -> Segment:
    prompt = row.job.prompt
    return Segment(
        tokens=row.sequence.tokens,
        slots=row.sequence.slots,
        start=row.sequence.cached,
        count=row.count,
        logit_rows=row.logit_rows,
        adapter=row.job.adapter,
        prompt_length=len(prompt.ids),
        media=prompt.media,
    )
