"""Timing cases side by side. Each round runs every case once, so that a ratio compares neighbours in time."""

import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace

from transformers import AutoTokenizer

from benchmarks.jobs import Job, Prompt, UnavailableError
from benchmarks.release import unpack
from benchmarks.workers import Worker

OURS, UNDRAFTED = "ours", "ours, no drafting"
PLAIN, BATCHING = "plain generate", "transformers batching"
RELEASE = "release"
NOT_RUN = "not run"
WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class Case:
    engine: str
    work: str
    # From the round's number. Round 0 is a warm-up.
    jobs: Callable[[int], list[Job]]


class Bench:
    """Starts each engine when it is first needed, and keeps it until the end."""

    def __init__(self, model, settings, threads, rounds, tokens, release):
        self.release = release
        self._release_folder = tempfile.TemporaryDirectory()
        self.model, self.rounds, self.tokens = model, rounds, tokens
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.workers, self.unavailable = {}, {}
        self._threads = threads
        undrafted = settings | {"draft_tokens": 0}
        self._engines = {
            OURS: ("benchmarks.our_engine:Ours", {"model": model, "settings": settings}),
            UNDRAFTED: ("benchmarks.our_engine:Ours", {"model": model, "settings": undrafted}),
            RELEASE: (
                "benchmarks.release:released_engine",
                {"folder": self._release_folder.name, "model": model, "settings": settings},
            ),
            PLAIN: ("benchmarks.transformers_peers:Plain", {"model": model}),
            BATCHING: ("benchmarks.transformers_peers:ContinuousBatching", {"model": model}),
        }

    def prompt(self, user, system=None):
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": user})
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return Prompt(messages, text, self.tokenizer.encode(text, add_special_tokens=False))

    def fresh_worker(self, engine):
        """The caller closes it."""
        progress(f"loading {engine}")
        if engine == RELEASE:
            unpack(self.release, self._release_folder.name)
        engine_class, options = self._engines[engine]
        return Worker(engine_class, self._threads, **options)

    def worker(self, engine):
        """None for a peer that cannot run here."""
        if engine not in self.workers and engine not in self.unavailable:
            try:
                self.workers[engine] = self.fresh_worker(engine)
            except UnavailableError as error:
                self.unavailable[engine] = str(error)
        return self.workers.get(engine)

    def measure(self, cases):
        """For each (engine, work), a `Result` for each round, or none if the engine cannot run."""
        results = {(case.engine, case.work): [] for case in cases}
        cases = [case for case in cases if self.worker(case.engine)]
        for case in cases:
            jobs = [replace(job, tokens=min(job.tokens, WARM_UP_TOKENS)) for job in case.jobs(0)]
            self.workers[case.engine].run(jobs)
        for number in range(1, self.rounds + 1):
            for case in cases:
                result = self.workers[case.engine].run(case.jobs(number))
                progress(f"round {number}, {case.work}, {case.engine}: {result.seconds:.2f} s")
                results[case.engine, case.work].append(result)
        return results

    def close(self):
        for worker in self.workers.values():
            worker.close()
        self._release_folder.cleanup()


def progress(message):
    print(message, file=sys.stderr, flush=True)


def median(values, form):
    return format(statistics.median(values), form) if values else NOT_RUN


def ratio(tops, bottoms, form="{:.2f}x", minus=0):
    """The median of the rounds' own ratios, and their range."""
    if not tops or not bottoms:
        return NOT_RUN
    ratios = [
        top / bottom - minus if bottom else float("inf") for top, bottom in zip(tops, bottoms, strict=True)
    ]
    middle, low, high = (form.format(pick(ratios)) for pick in (statistics.median, min, max))
    return f"{middle} ({low} to {high})" if len(ratios) > 1 else middle


def megabytes(size):
    return f"{size / 1e6:,.0f}"


def peak(results):
    return megabytes(results[-1].peak_bytes) if results else NOT_RUN


def print_table(header, rows):
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
