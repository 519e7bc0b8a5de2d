"""Check and time this machine's path, with your model or with random weights."""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from endpoint.cli.bench.shapes import SHAPES
from endpoint.cli.bench.workloads import WORKLOADS, Traffic
from endpoint.cli.options import add_settings_flags
from endpoint.errors import RequestError, SetupError
from endpoint.settings import Settings

if TYPE_CHECKING:
    from endpoint.handler import EndpointHandler

# What the checks at load decided.
_FACTS = (
    "dtype",
    "quantization",
    "engine",
    "engine_reason",
    "triton",
    "triton_path",
    "layers",
    "attention",
    "blocks",
    "sampler",
    "compile",
    "native",
    "cache_tokens",
)
# A workload that takes less than this runs again, so that its figure leaves out what is done once.
_REPEAT_UNDER_SECONDS = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape", choices=SHAPES, help="a Llama of this size with random weights, not --model"
    )
    parser.add_argument("--lora", action="store_true", help="with --shape: add a LoRA, over NF4 on a GPU")
    parser.add_argument("--folder", type=Path, help="with --shape: keep the weights there for the next run")
    parser.add_argument(
        "--only",
        action="append",
        metavar="TEXT",
        help="only the workloads with this in their name; repeat it",
    )
    parser.add_argument(
        "--seconds", type=float, default=280, help="stop after this long, loading included (default: 280)"
    )
    add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + args.seconds
    if args.shape and args.model:
        raise SetupError("give --model or --shape, not both")
    if not args.shape and (args.lora or args.folder):
        raise SetupError("--lora and --folder are for --shape; give an adapter of your own as --model")
    names = [name for name in WORKLOADS if any(text in name for text in args.only or [""])]
    if not names:
        raise SetupError(f"--only matches no workload; they are: {'; '.join(WORKLOADS)}")

    from endpoint.handler import EndpointHandler

    with ExitStack() as stack:
        if args.shape:
            args.model = _random_model(
                args, args.folder or stack.enter_context(tempfile.TemporaryDirectory())
            )
        settings = {setting.name: getattr(args, setting.name) for setting in fields(Settings)}
        # The usual limit on a request's time would cut a slow workload short unseen.
        settings["max_time"] = max(1.0, args.seconds)
        settings["max_time_limit"] = settings["max_time"]
        start = time.monotonic()
        handler = stack.enter_context(EndpointHandler(settings.pop("model") or "", **settings))
        print(f"Started in {time.monotonic() - start:.0f} s")
        _report(handler, names, lambda: deadline - time.monotonic())
    return 0


def _random_model(args: argparse.Namespace, parent: str | Path) -> str:
    from safetensors import SafetensorError

    from endpoint.cli.bench.random_model import write_model

    folder = Path(parent, args.shape).resolve()
    try:
        write_model(folder, args.shape)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"the random weights cannot be written ({error}); name another --folder") from None
    return str(folder / ("lora" if args.lora else "base"))


def _report(handler: "EndpointHandler", names: list[str], seconds_left: Callable[[], float]) -> None:
    import torch

    from endpoint.cli.bench import baselines

    loaded = handler.service.loaded
    info = handler.info()
    on_gpu = loaded.device.type == "cuda"
    bandwidth = baselines.measure_bandwidth(loaded.device)
    hardware = torch.cuda.get_device_name(loaded.device) if on_gpu else str(loaded.device)
    print(f"{loaded.name} on {hardware}, torch {torch.__version__}, memory at {bandwidth / 1e9:.0f} GB/s")
    for fact in _FACTS:
        if info.get(fact) is not None:
            print(f"  {fact}: {info[fact]}")
    print(f"  max_batch_size: {handler.service.width}")
    # A CPU's packed layers are not among the model's tensors.
    weights = baselines.weight_bytes(loaded.model) if on_gpu else 0
    traffic = Traffic(handler, seconds_left)

    def plain(streams: int) -> int:
        return baselines.plain_generate(loaded, traffic.prompt(16), streams, seconds_left())

    runs = {f"plain generate, {streams} greedy": partial(plain, streams) for streams in (1, 32)}
    runs |= {name: partial(WORKLOADS[name], traffic) for name in names}
    print(
        "\n| Workload | Seconds | Tokens | Tokens/s | Passes | Weights read, of bandwidth |\n"
        + "|---" * 6
        + "|"
    )
    for name, workload in runs.items():
        print(f"| {name} | {_measure(handler, workload, seconds_left, weights / bandwidth)} |", flush=True)
    captured = handler.info()["stats"].get("cuda_graphs", 0) - info["stats"].get("cuda_graphs", 0)
    if on_gpu:
        peak = torch.cuda.max_memory_reserved(loaded.device)
        print(f"\nPeak memory {peak / 1e9:.1f} GB. CUDA graphs captured during traffic: {captured}")


def _measure(
    handler: "EndpointHandler",
    workload: Callable[[], int],
    seconds_left: Callable[[], float],
    least_pass: float,
) -> str:
    """A row's cells. `least_pass` is how long reading the weights takes, or zero if that is not known."""
    cells = "not run: no time was left"
    for _ in range(2):
        if seconds_left() <= 0:
            break
        before = handler.info()["stats"].get("forward_passes", 0)
        start = time.perf_counter()
        try:
            tokens = workload()
        except RequestError as error:
            return f"not run: {error}"
        seconds = time.perf_counter() - start
        if seconds_left() <= 0:
            return "cut short: no time was left"
        passes = handler.info()["stats"].get("forward_passes", 0) - before
        share = f"{passes * least_pass / seconds:.0%}" if passes and least_pass else ""
        cells = f"{seconds:.3f} | {tokens} | {tokens / seconds:.1f} | {passes or ''} | {share}"
        if seconds > _REPEAT_UNDER_SECONDS:
            break
    return cells
