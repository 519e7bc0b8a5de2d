"""The jobs of a decision, which together give the events of one request."""

import logging
import time
from collections.abc import Callable

from endpoint.decisions.decision import Decision, Part
from endpoint.decoding.protocol import Decoder
from endpoint.engine.job import Job
from endpoint.events import Ended, Event, Failed, Finished, Started
from endpoint.model.adapters.registry import Lease

log = logging.getLogger(__name__)


class DecisionJobs:
    """Only the model thread runs its callbacks."""

    def __init__(
        self, decision: Decision, lease: Lease, salt: str, deadline: float, emit: Callable[[Event], None]
    ) -> None:
        self._decision = decision
        self._lease = lease
        self._emit = emit
        self._parts = decision.parts()
        self._has_started = False
        self._has_failed = False
        self._running = self._unreleased = len(self._parts)
        self.jobs = [
            Job(self._run(part), part.prompt, lease.key, deadline, self._fail, self._release, salt)
            for part in self._parts
        ]

    def _run(self, part: Part) -> Decoder[None]:
        if not (self._has_started or self._has_failed):
            self._has_started = True
            self._emit(self._started())
        yield from part.decoder
        self._running -= 1
        if not (self._running or self._has_failed):
            answers = self._decision.answers()
            self._emit(
                Finished(
                    index=0, generated_text="", finish_reason="eos_token", generated_tokens=0, answers=answers
                )
            )
            self._emit(Ended(cached_tokens=self._cached_tokens(), warnings=self._decision.doubts()))

    def _started(self) -> Started:
        return Started(
            prompt_tokens=self._decision.prompt_tokens,
            seed=None,
            warnings=self._decision.warnings,
            adapter=self._lease.name,
            fingerprint=self._lease.fingerprint,
            admitted_at=time.perf_counter(),
        )

    def _cached_tokens(self) -> int:
        """What an earlier request had left, and the shared prompt for each question but the first."""
        return sum(
            job.cached_tokens + (part.queries - 1) * len(part.prompt.ids)
            for job, part in zip(self.jobs, self._parts, strict=True)
            if part.queries and job.cached_tokens is not None
        )

    def _fail(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            for job in self.jobs:
                job.cancelled = True
            try:
                self._emit(Failed(error=error))
            except Exception:
                log.exception("a failure could not be delivered")

    def _release(self) -> None:
        self._unreleased -= 1
        if not self._unreleased:
            self._lease.release()
