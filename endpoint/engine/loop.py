"""The model thread. Nothing else touches the model, the pool or a trie."""

import atexit
import gc
import itertools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from endpoint.engine.build import Backend
from endpoint.engine.job import Job
from endpoint.engine.mask_threads import MaskThreads
from endpoint.errors import GenerationError, OverloadedError

log = logging.getLogger(__name__)
Result = TypeVar("Result")
_ALL_PAUSED_SECONDS = 0.01


class Engine:
    def __init__(self, build: Callable[[], Backend], device: torch.device, max_queue: int) -> None:
        self._device = device
        self._max_queue = max_queue
        self._changed = threading.Condition()
        # The jobs of each call to `submit`, in the order of their turns. Replaced, never changed in place.
        self._callers: list[list[Job]] = []
        self._running: list[Job] = []
        self._calls: list[tuple[Callable[[], Any], Future[Any]]] = []
        self._prompt_tokens = 0
        self._mask_threads = MaskThreads()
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
        """Takes all of them or none. Together they get one caller's share of the batch."""
        with self._changed:
            if self._stopped:
                raise GenerationError(self._stopped)
            unfinished = sum(not (job.done or job.cancelled) for job in self._jobs())
            if unfinished and unfinished + len(jobs) > self.backend.width + self._max_queue:
                raise OverloadedError(f"the queue is full (max_queue is {self._max_queue}); try again later")
            # A backend that runs one job at a time has no other to go on with.
            for job in jobs if self.backend.width > 1 else ():
                job.mask_threads = self._mask_threads
            if jobs:
                self._callers = [*self._callers, list(jobs)]
                self._changed.notify()

    def call(self, function: Callable[[], Result]) -> Future[Result]:
        """Runs `function` on the model thread between two steps. That thread may call this, but not wait."""
        future: Future[Result] = Future()
        with self._changed:
            if self._stopped:
                future.set_exception(GenerationError(self._stopped))
            else:
                self._calls.append((function, future))
                self._changed.notify()
        return future

    def stats(self) -> dict[str, int]:
        count = sum(not job.done for job in self._jobs())
        running = min(count, self.backend.width)
        own = {"running": running, "queued": count - running, "prompt_tokens": self._prompt_tokens}
        return own | self.backend.stats()

    def close(self) -> None:
        with self._changed:
            self._stopped = self._stopped or "the handler is closed"
            self._changed.notify()
        atexit.unregister(self.close)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _jobs(self) -> list[Job]:
        return [job for jobs in self._callers for job in jobs]

    def _main(self, build: Callable[[], Backend], built: Future[Backend]) -> None:
        with torch.inference_mode():
            try:
                if self._device.type == "cuda" and self._device.index is not None:
                    torch.cuda.set_device(self._device)  # Each thread starts on device 0.
                backend = build()
            except BaseException as error:
                built.set_exception(error)
                return
            if backend.overlaps:
                # A device makes tokens so fast that full collections come often, and one that walks all of
                # torch and transformers stops every stream for a third of a second.
                gc.collect()
                gc.freeze()
            built.set_result(backend)
            try:
                while self._wait():
                    self._run_calls()
                    self._step(backend)
            except BaseException as error:
                log.exception("the engine stopped")
                with self._changed:
                    self._stopped = f"the engine stopped: {type(error).__name__}: {error}"
            for job in self._jobs():
                job.fail(GenerationError(self._stopped))
            self._sweep(backend)
            self._mask_threads.close()
            if backend.overlaps:
                gc.unfreeze()
            for _, future in self._calls:
                if future.set_running_or_notify_cancel():
                    future.set_exception(GenerationError(self._stopped))
            self._calls = []

    def _wait(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._callers or self._calls or self._stopped)
            return not self._stopped

    def _run_calls(self) -> None:
        with self._changed:
            calls = self._calls
            self._calls = []
        for function, future in calls:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

    def _step(self, backend: Backend) -> None:
        self._mask_threads.collect()
        self._end_overdue()
        self._sweep(backend)
        running = self._admit(backend)
        backend.step(running, self._end_overdue)
        if any(job.failed for job in running):
            # After a fault, this raises if the device itself is lost, and that stops the engine.
            torch.zeros(1, device=self._device).item()
        self._sweep(backend)

    def _admit(self, backend: Backend) -> list[Job]:
        """One job of each caller, then a second of each, so that a large batch cannot keep others waiting."""
        turns = itertools.chain.from_iterable(itertools.zip_longest(*self._callers))
        ready = (job for job in turns if job and not (job.is_paused and job.is_paused()))
        running = list(itertools.islice(ready, backend.width))
        if self._callers and not running:
            time.sleep(_ALL_PAUSED_SECONDS)
        if running != self._running:
            # A job that has to make way gives up its slots, and later resumes from what is still cached.
            for job in set(self._running).difference(running):
                backend.release(job)
            self._running = running
        self._mask_threads.begin_step([job.grammar for job in running])
        for job in running:
            if not (job.started or job.is_held):
                self._prompt_tokens += len(job.prompt.ids)
                job.take_turn()
        return [job for job in running if job.started and not job.done]

    def _end_overdue(self) -> None:
        now = time.monotonic()
        for job in self._jobs():
            if job.cancelled or self._stopped:
                job.fail(GenerationError(self._stopped or "the request was cancelled"))
            elif now >= job.deadline:
                job.expire()

    def _sweep(self, backend: Backend) -> None:
        finished = [job for job in self._jobs() if job.done]
        if not finished:
            return
        for job in finished:
            backend.release(job)
        self._running = [job for job in self._running if not job.done]
        with self._changed:
            # A caller who has just been served goes to the back of the line.
            in_line = sorted(self._callers, key=lambda jobs: any(job.done for job in jobs))
            left = ([job for job in jobs if not job.done] for jobs in in_line)
            self._callers = [jobs for jobs in left if jobs]
        for job in finished:
            try:
                job.on_release()
            except Exception:
                log.exception("a finished request could not be released")
