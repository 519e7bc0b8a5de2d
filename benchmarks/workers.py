"""Each engine in a process of its own, so that its peak memory and its OpenMP threads are its own too."""

import multiprocessing
import os
import pkgutil
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.jobs import Result

# OpenMP workers spin for a while after their last task, which would slow the next engine.
SETTLE_SECONDS = 0.1

_engine = None


class Worker:
    def __init__(self, engine_class, threads, **options):
        """`engine_class` is a dotted name, so that only the new process imports its libraries."""
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            self.description = self._pool.submit(_load, engine_class, threads, options).result()
        except BaseException:
            self._pool.shutdown()
            raise

    def run(self, jobs):
        """Times the jobs inside the engine's process."""
        time.sleep(SETTLE_SECONDS)
        return self._pool.submit(_run, jobs).result()

    def call(self, method, *arguments):
        time.sleep(SETTLE_SECONDS)
        return self._pool.submit(_call, method, arguments).result()

    def peak_bytes(self):
        return self._pool.submit(peak_bytes).result()

    def close(self):
        self.call("close")
        self._pool.shutdown()


def _load(engine_class, threads, options):
    global _engine
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    _engine = pkgutil.resolve_name(engine_class)(threads=threads, **options)
    return _engine.describe()


def _run(jobs):
    result, start = Result(), time.perf_counter()
    for job in jobs:
        texts, tokens = _engine.generate(job)
        result.texts += texts
        result.tokens += tokens
    result.seconds = time.perf_counter() - start
    for job in jobs:
        if not job.may_end and result.tokens != len(result.texts) * job.tokens:
            raise RuntimeError(f"{len(result.texts)} replies of {job.tokens} tokens came to {result.tokens}")
    result.peak_bytes = peak_bytes()
    return result


def _call(method, arguments):
    return getattr(_engine, method)(*arguments)


def peak_bytes(process="self"):
    """The most that has been resident. getrusage would start from the peak of the parent process."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])
