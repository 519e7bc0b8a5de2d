"""The model thread. Nothing else touches the model, the pool or a trie."""

import atexit
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

import torch

from endpoint.engine.build import Backend
from endpoint.engine.job import Job
from endpoint.errors import GenerationError, OverloadedError

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, build: Callable[[], Backend], device: torch.device, max_queue: int) -> None:
        self._device, self._max_queue = device, max_queue
        self._changed = threading.Condition()
        # In order of arrival. The first `backend.width` are running. Replaced, never changed in place.
        self._jobs: list[Job] = []
        # Why no more requests are taken.
        self._stopped: str | None = None
        built: Future[Backend] = Future()
        self._thread = threading.Thread(target=self._main, args=(build, built), name="model", daemon=True)
        self._thread.start()
        self.backend = built.result()
        # A thread that is inside torch when the interpreter exits aborts the process.
        atexit.register(self.close)

    @property
    def healthy(self) -> bool:
        return self._stopped is None

    def submit(self, jobs: list[Job]) -> None:
        """Takes all of them or none."""
        with self._changed:
            if self._stopped:
                raise GenerationError(self._stopped)
            unfinished = sum(not (job.done or job.cancelled) for job in self._jobs)
            if unfinished and unfinished + len(jobs) > self.backend.width + self._max_queue:
                raise OverloadedError(f"the queue is full (max_queue is {self._max_queue}); try again later")
            self._jobs = self._jobs + jobs
            self._changed.notify()

    def stats(self) -> dict[str, int]:
        count = sum(not job.done for job in self._jobs)
        running = min(count, self.backend.width)
        return {"running": running, "queued": count - running} | self.backend.stats()

    def close(self) -> None:
        with self._changed:
            self._stopped = self._stopped or "the handler is closed"
            self._changed.notify()
        atexit.unregister(self.close)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _main(self, build: Callable[[], Backend], built: Future[Backend]) -> None:
        with torch.inference_mode():
            try:
                if self._device.type == "cuda" and self._device.index is not None:
                    torch.cuda.set_device(self._device)  # Each thread starts on device 0.
                backend = build()
            except BaseException as error:
                built.set_exception(error)
                return
            built.set_result(backend)
            try:
                while self._wait():
                    self._step(backend)
            except BaseException as error:
                log.exception("the engine stopped")
                with self._changed:
                    self._stopped = f"the engine stopped: {type(error).__name__}: {error}"
            for job in self._jobs:
                job.fail(GenerationError(self._stopped))
                backend.release(job)
            self._jobs = []

    def _wait(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._stopped)
            return not self._stopped

    def _step(self, backend: Backend) -> None:
        self._end_overdue()
        running = [job for job in self._jobs if not job.done][: backend.width]
        self._advance(running)
        self._sweep(backend)
        running = [job for job in running if not job.done]
        backend.step(running, self._end_overdue)
        if any(job.done for job in running):
            # After a fault, this raises if the device itself is lost, and that stops the engine.
            torch.zeros(1, device=self._device).item()

    def _advance(self, running: list[Job]) -> None:
        now = time.monotonic()
        for job in [job for job in running if job.rests_until <= now] or running:
            job.take_turn()

    def _end_overdue(self) -> None:
        now = time.monotonic()
        for job in self._jobs:
            if job.cancelled or self._stopped:
                job.fail(GenerationError(self._stopped or "the request was cancelled"))
            elif now >= job.deadline:
                job.expire()

    def _sweep(self, backend: Backend) -> None:
        if finished := [job for job in self._jobs if job.done]:
            for job in finished:
                backend.release(job)
            with self._changed:
                self._jobs = [job for job in self._jobs if not job.done]
