"""Many clients, mixed requests and failing steps, against a tiny model on loopback.

    python -m benchmarks.soak
    python -m benchmarks.soak --requests 100000 --mix long

The faults come from PyTorch hooks that this script puts on the loaded model. A prompt with a poisoned token
must fail, and no other request may notice. Exits with 1, and says why, if anything is amiss.
"""

import argparse
import gc
import json
import logging
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from benchmarks.traffic import ADMIN_KEY, MIXES, POISONS, VERSIONS, Traffic
from endpoint.events import Ended, Failed
from tests import tiny
from tests.server import models, running

# Small, so that every cache is full and evicting before the warm-up is over.
SETTINGS = {"cache_tokens": 1024, "grammar_cache_mb": 1, "trie_cache_mb": 0.25, "max_queue": 48}
ROUNDS = 10
WARM_UP_ROUNDS = 2
ALLOWED_GROWTH = 0.03


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    injected: Counter = field(default_factory=Counter)
    # How often a request met a full queue, and was sent again.
    retries: int = 0
    megabytes: list[float] = field(default_factory=list)
    objects: list[int] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def memory_problems(self) -> list[str]:
        return [
            f"{name} grew from {series[WARM_UP_ROUNDS - 1]} to {series[-1]}"
            for name, series in (("memory", self.megabytes), ("the number of objects", self.objects))
            if series[-1] > series[WARM_UP_ROUNDS - 1] * (1 + ALLOWED_GROWTH)
        ]


def save_model(folder: Path) -> str:
    """With the versions of an adapter beside it. It thinks when it is asked to."""
    tokenizer = models.thinking_tokenizer()
    tokenizer.add_tokens(list(POISONS), special_tokens=True)
    for seed, version in enumerate(VERSIONS, 1):
        models.save_adapter(folder / version, tiny.make_model(vocab_size=len(tokenizer)), seed)
    return tiny.save(folder / "model", tiny.make_model(vocab_size=len(tokenizer)), tokenizer)


def inject_faults(service, injected: Counter, seed: int) -> None:
    """Passes fail at their very end, when their keys and values have already been written."""
    model = service.loaded.model
    chance = random.Random(seed)
    poisons = error, memory, nan = service.loaded.tokenizer.convert_tokens_to_ids(list(POISONS))
    latest = {}

    def embedded(_, inputs, output):
        ids = latest["ids"] = inputs[0]
        if (ids == nan).any():
            injected["NaN"] += 1
            return output.masked_fill((ids == nan)[..., None], torch.nan)

    def scored(_, inputs, logits):
        ids = latest["ids"]
        if (ids == error).any():
            injected["exception"] += 1
            raise RuntimeError("injected")
        # A batch that is too large for once is nobody's fault.
        if (ids == memory).any() or (len(ids) > 1 and chance.random() < 0.03):
            injected["out of memory"] += 1
            raise torch.OutOfMemoryError("injected")
        logits[..., poisons] -= 1e4  # So that no sample poisons itself.

    model.get_input_embeddings().register_forward_hook(embedded)
    model.get_output_embeddings().register_forward_hook(scored)


def watch_endings(service) -> list[list[str]]:
    """For each request that the service accepts: its last event, and whatever came after that."""
    endings = []
    start = service.start

    def watched(requests, deliver):
        own = [[] for _ in requests]

        def note(event):
            if own[event.item] or isinstance(event, Ended | Failed):
                own[event.item].append(type(event).__name__)
            deliver(event)

        cancel = start(requests, note)
        endings.extend(own)
        return cancel

    service.start = watched
    return endings


def leftovers(server, endings: list[list[str]]) -> list[str]:
    """What is still held, or has not ended once, when every client has gone."""

    def state() -> dict[str, float]:
        lines = server.call("/metrics").body.decode().splitlines()
        ended = ("tgi_request_success ", "tgi_request_failure{")
        answered = sum(float(line.split()[-1]) for line in lines if line.startswith(ended))
        stats = server.service.stats()
        return {name: stats[name] for name in ("running", "queued", "slots_used")} | {
            "unanswered requests": server.metric("tgi_request_count") - answered,
            "requests that did not end exactly once": sum(len(events) != 1 for events in endings),
        }

    deadline = time.monotonic() + 10
    while any((found := state()).values()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return [f"{name}: {count}" for name, count in found.items() if count]


def soak(requests: int, clients: int, seed: int = 0, rounds: int = ROUNDS, mix: str = "even") -> Report:
    report = Report()
    with (
        tempfile.TemporaryDirectory() as folder,
        running.serve(
            save_model(Path(folder)), adapter_folder=folder, admin_key=ADMIN_KEY, **SETTINGS
        ) as server,
        ThreadPoolExecutor(clients) as threads,
    ):
        inject_faults(server.service, report.injected, seed)
        endings = watch_endings(server.service)
        traffic = Traffic(server, seed, mix)
        for part in range(rounds):
            for outcome, problem in threads.map(traffic.one, range(part, requests, rounds)):
                report.outcomes[outcome] += 1
                report.problems += [problem] if problem else []
            report.problems += leftovers(server, endings)
            endings.clear()
            gc.collect()
            report.megabytes.append(round(psutil.Process().memory_info().rss / 2**20, 1))
            report.objects.append(len(gc.get_objects()))
        report.retries = traffic.full_queues
        # This one needs the whole pool, so a slot that was lost without being counted shows too.
        whole = {"prompt": [5] * (SETTINGS["cache_tokens"] - 1), "max_tokens": 1}
        if server.call("/v1/completions", whole).status != 200:
            report.problems.append("a request as long as the pool failed afterwards")
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mix", choices=MIXES, default="even", help="long makes costly requests rarer")
    args = parser.parse_args()
    logging.getLogger("endpoint").setLevel(logging.CRITICAL)  # Each injected fault would log a traceback.
    began = time.perf_counter()
    cpu_before = time.process_time()
    report = soak(args.requests, args.clients, args.seed, mix=args.mix)
    report.problems += report.memory_problems()
    cost = {
        "seconds": round(time.perf_counter() - began),
        "cpu_seconds": round(time.process_time() - cpu_before),
    }
    print(json.dumps(vars(report) | cost, indent=1))
    return bool(report.problems)


if __name__ == "__main__":
    sys.exit(main())
