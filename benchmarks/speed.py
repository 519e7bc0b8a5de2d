"""Speed on a CPU beside plain `generate` and transformers' batching: python -m benchmarks.speed

Each engine has its own process, and they run one at a time. The report is Markdown on standard output.
"""

import argparse
import os
import platform
import re
import time
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import psutil

LIBRARIES = ("torch", "transformers", "llguidance", "numpy")


def processor():
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    vectors = [flag for flag in ("avx2", "avx512f", "amx_tile", "sve") if flag in text.split()]
    return " ".join(
        [name[1] if name else platform.machine(), *([f"({', '.join(vectors)})"] if vectors else [])]
    )


def usable_cores():
    cores = psutil.cpu_count(logical=False) or os.cpu_count()
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


def setting(text):
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form name=value")
    return name, value


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments(workloads):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--only", nargs="+", choices=workloads, default=workloads, help="the workloads to run"
    )
    parser.add_argument("--release", default="HEAD", metavar="COMMIT", help="for the workload `release`")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--tokens", type=positive, default=96, help="the length of a chat reply")
    parser.add_argument("--threads", type=positive, default=usable_cores(), help="for every engine")
    parser.add_argument(
        "--set",
        type=setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a setting of the handler",
    )
    return parser.parse_args()


def main():
    # Every engine's process imports this module again, and must not be charged for the others' libraries.
    from benchmarks.pairing import NOT_RUN, Bench, megabytes, print_table, progress
    from benchmarks.workloads import WORKLOADS

    args, start = parse_arguments(list(WORKLOADS)), time.perf_counter()
    python = platform.python_version()
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    print(f"# {args.model}\n\n{processor()}, {args.threads} threads. Python {python}, {libraries}.")
    print(
        f"Rounds: {args.rounds}. Figures are medians. Ratios are taken within a round, and show their range."
    )
    print("Peak MB is the most resident memory that the engine's process has had so far, loading included.\n")
    with closing(
        Bench(args.model, dict(args.set), args.threads, args.rounds, args.tokens, args.release)
    ) as bench:
        for name in args.only:
            WORKLOADS[name](bench)
        rows = [
            [name, worker.description, megabytes(worker.peak_bytes())]
            for name, worker in bench.workers.items()
        ]
        rows += [[name, reason, NOT_RUN] for name, reason in bench.unavailable.items()]
    if rows:
        print("## Engines\n")
        print_table(["Engine", "Setup", "Peak MB"], rows)
    progress(f"done in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
