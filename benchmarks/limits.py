"""Each limit just past its default, and the cost of ten times the usual prompt, grammar and `n`.

    python -m benchmarks.limits [refusals] [scale] [ambiguous]

The server runs in a process of its own, under a cap on memory and CPU time (Linux). Exits with 1 if a refusal
is missing, does not say why, takes over two seconds or harms the next request.
"""

import argparse
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import psutil

from endpoint.settings import Settings
from tests import pictures
from tests.conftest import REAL_MODEL
from tests.server import limits
from tests.server.running import Server, until

MEMORY_CAP, CPU_CAP, REFUSAL_SECONDS = 8 * 2**30, 900, 2


class Capped(Server):
    def __init__(self, port: int, process: psutil.Process) -> None:
        super().__init__(port)
        self.process = process

    def measure(self, route: str, body: object):
        """The answer, its seconds, and how many megabytes the server grew by at most."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        before = peak = self.process.memory_info().rss
        with ThreadPoolExecutor(1) as thread:
            began = time.perf_counter()
            answer = thread.submit(self.call, route, body)
            while wait([answer], 0.01).not_done:
                peak = max(peak, self.process.memory_info().rss)
        return answer.result(), time.perf_counter() - began, (peak - before) / 2**20


@contextmanager
def capped(model: str):
    command = [sys.executable, "-m", "endpoint", "serve", "--model", model, "--port", "0"]
    # The pool's default size follows the machine's free memory, which knows nothing of the cap.
    command += ["--cache-tokens", "16384"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
            resource.prlimit(process.pid, resource.RLIMIT_CPU, (CPU_CAP, CPU_CAP))
            pattern = re.compile(r"listening on \S+:(\d+).* serving ", re.DOTALL)
            port = until(lambda: pattern.search(Path(log.name).read_text()), 120)[1]
            server = Capped(int(port), psutil.Process(process.pid))
            server.call("/", limits.PLAIN)
            yield server
        finally:
            process.kill()


def refused(server: Capped, label: str, words: str, request: tuple) -> bool:
    answer, seconds, megabytes = server.measure(*request)
    right = 400 <= answer.status < 500 and words in answer.body.decode() and seconds <= REFUSAL_SECONDS
    right = right and server.call("/", limits.PLAIN).status == 200
    note = "" if right else f" WRONG: {answer.body[:200].decode()}"
    print(f"| {label} | {answer.status} | {seconds:.2f} s | {megabytes:.0f} MB |{note}", flush=True)
    return right


def past_defaults(server: Capped, makers: dict) -> list[bool]:
    values = {name: value for name in makers if (value := getattr(Settings(), name)) is not None}
    return [refused(server, name, name, makers[name](int(value) + 1)) for name, value in values.items()]


def refusals(server: Capped) -> bool:
    settings, context = Settings(), server.call("/info").json["max_total_tokens"]
    results = past_defaults(server, limits.TEXT)
    for label, words, request in (
        ("max_total_tokens", f"context of {context}", limits.of_tokens(context + 1)),
        (
            "longest prompt",
            f"context of {context}",
            ("/", {"inputs": "a " * (settings.max_prompt_chars // 2)}),
        ),
        ("max_compile_time", "grammar", limits.slow_to_compile(settings.max_grammar_bytes // 12)),
        (
            "20,000 rules",
            "max_grammar_rules",
            ("/", limits.PLAIN | {"grammar": limits.chain_of_rules(20_000)}),
        ),
        ("body of empty lists", "max_body_bytes", ("/", b'{"inputs":[%s[]]}' % (b"[]," * 10_000_000))),
    ):
        results.append(refused(server, label, words, request))
    with tempfile.TemporaryDirectory() as folder, capped(pictures.save_llava(folder)) as vision:
        results += past_defaults(vision, limits.IMAGES)
    return all(results) & full_queue(server)


def full_queue(server: Capped) -> bool:
    settings, connections = Settings(), []
    room, batch = settings.max_batch_size + settings.max_queue, settings.max_batch_size
    try:
        for _ in range(room // batch):
            connections.append(server.send("/", {"inputs": ["a"] * batch, "min_new_tokens": 500}))
        until(lambda: server.metric("tgi_queue_size") == settings.max_queue)
        answer, seconds, megabytes = server.measure("/", limits.PLAIN)
    finally:
        for connection in connections:
            connection.close()
    until(lambda: server.metric("tgi_batch_current_size") == 0)
    print(f"| max_queue | {answer.status} | {seconds:.2f} s | {megabytes:.0f} MB |", flush=True)
    return b"max_queue" in answer.body and seconds <= REFUSAL_SECONDS


def scale(server: Capped) -> bool:
    def request(label: str, tokens: int = 200, rules: int = 50, n: int = 4) -> dict:
        # Each has a prompt and a grammar of its own, so that no cache helps it.
        grammar = limits.many_rules(rules).replace("::= r1", '::= (r1 " ")+', 1) + f"\n# {label}"
        options = {"grammar": grammar, "n": n, "min_new_tokens": 16, "max_new_tokens": 16, "max_time": 600}
        return {"inputs": label + " word" * tokens, "template": "raw", "alignment": "mask"} | options

    statuses = set()
    for label, change in (
        ("warm-up", {}),
        ("usual", {}),
        ("prompt x 10", {"tokens": 2000}),
        ("grammar x 10", {"rules": 500}),
        ("n x 10", {"n": 40}),
    ):
        answer, seconds, megabytes = server.measure("/", request(label, **change))
        statuses.add(answer.status)
        print(f"| {label} | {answer.status} | {seconds:.2f} s | {megabytes:.0f} MB |", flush=True)
    return statuses == {200}


def ambiguous(server: Capped) -> bool:
    """The pauses in a plain stream, alone and beside a very ambiguous grammar."""
    heavy = {"inputs": "once upon a time", "template": "raw", "grammar": limits.AMBIGUOUS, "seed": 0}
    heavy |= {"min_new_tokens": 400, "alignment": "mask"}
    for label, body in (
        ("no grammar", heavy | {"grammar": "", "max_time": 4}),
        ("n=1", heavy),
        ("n=8", heavy | {"n": 8}),
    ):
        options = {"max_tokens": 2000, "stream": True, "logprobs": 0, "extra_body": {"min_tokens": 2000}}
        with ThreadPoolExecutor(1) as thread, server.complete("Once", **options) as stream:
            next(stream)
            times, other = [time.perf_counter()], thread.submit(server.call, "/", body)
            while not other.done() and next(stream):
                times.append(time.perf_counter())
        pause, seconds = max(later - earlier for earlier, later in pairwise(times)), times[-1] - times[0]
        figures = f"{len(times) / seconds:.1f} tokens/s | longest pause {pause:.2f} s | for {seconds:.0f} s"
        print(
            f"| {label} | {figures} | {other.result().status} {other.result().body[:90].decode()}", flush=True
        )
    return server.call("/health").status == 200


def main() -> int:
    parts = {part.__name__: part for part in (scale, ambiguous, refusals)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--model", default=REAL_MODEL)
    args = parser.parse_args()
    with capped(args.model) as server:
        results = [parts[name](server) for name in args.parts]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
