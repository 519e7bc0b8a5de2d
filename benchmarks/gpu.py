"""Decoding speed on a GPU, with a random-weight 8B Llama and no network: python -m benchmarks.gpu

Times are of whole greedy requests with short prompts, sampling included, and without drafting. The
weights take 16 GB of disk. Rows are printed as they come, so a run that is cut short still tells something.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch

from benchmarks import random_llama
from endpoint import EndpointHandler

# The folder to load, the quantization, and whether to compile.
CASES = {
    "bf16-compiled": ("base", "none", "on"),
    "bf16": ("base", "none", "off"),
    "nf4-lora-compiled": ("lora", "4bit", "on"),
    "nf4-lora": ("lora", "4bit", "off"),
}
COLUMNS = ("Case", "Streams", "Start, s", "Tokens/s", "Peak GB", "Pool GB", "Weights GB/s", "Of bandwidth")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=random_llama.SHAPES, default="8b")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the weights there for the next run")
    args = parser.parse_args(arguments)
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device; `--shape tiny --device cpu` tries the code")

    bandwidth = measure_bandwidth(args.device)
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else "a CPU"
    print(f"{args.shape} on {hardware}, torch {torch.__version__}, memory read at {bandwidth / 1e9:.0f} GB/s")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.folder or Path(scratch)).resolve() / args.shape
        if not (folder / "lora/adapter_config.json").exists():  # The last file written.
            random_llama.write(folder, args.shape, args.device)
        torch.cuda.empty_cache()
        for case in args.cases:
            # A process for each, so that neither memory nor a CUDA fault carries over to the next.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                try:
                    rows = process.submit(measure, case, folder, bandwidth, args).result()
                except Exception as error:
                    failed.append(case)
                    print(f"{case} failed: {error.__cause__ or error}", file=sys.stderr, flush=True)
                else:
                    print(*rows, sep="\n", flush=True)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


def measure_bandwidth(device):
    """Bytes a second: the best of reading and of copying a tensor that is larger than any cache."""
    source = torch.ones(2**29 if device == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    rates = []
    for run, moved in [(source.sum, source.nbytes), (lambda: target.copy_(source), 2 * source.nbytes)] * 3:
        repeats = 20 if device == "cuda" else 1
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        if device == "cuda":
            torch.cuda.synchronize()
        rates.append(repeats * moved / (time.perf_counter() - start))
    return max(rates)


def weight_bytes(model):
    """What one forward pass reads: everything but the input embedding, of which it takes a few rows."""
    tensors = [*model.parameters(), *model.buffers()]
    scales = [tensor.quant_state.absmax for tensor in tensors if hasattr(tensor, "quant_state")]
    return sum(tensor.nbytes for tensor in tensors + scales) - model.get_input_embeddings().weight.nbytes


def measure(case, folder, bandwidth, args):
    name, quantization, compiling = CASES[case]
    cuda, start = args.device == "cuda", time.perf_counter()
    with EndpointHandler(
        folder / name,
        device=args.device,
        dtype="bfloat16",
        quantization=quantization,
        compile=compiling,
        engine="batching",
        draft_tokens=0,
        max_batch_size=max(args.streams),
        # Only what the run needs, or the pool would take most of the memory that is being measured.
        cache_tokens=max(args.streams) * (args.tokens + 64),
        max_time=3600,
    ) as handler:
        started = time.perf_counter() - start
        model = handler.service.loaded.model
        weights, rows = weight_bytes(model), []
        slot = 4 * model.config.num_hidden_layers * model.config.num_key_value_heads * model.config.head_dim
        pool = slot * handler.info()["cache_tokens"]
        for streams in args.streams:
            if cuda:
                torch.cuda.reset_peak_memory_stats()
            # The first round records the CUDA graphs.
            rounds = [decode(handler, streams, args.tokens, number) for number in range(args.rounds + 1)][1:]
            tokens, passes = (statistics.median(rates) for rates in zip(*rounds, strict=True))
            # Reserved, because what a CUDA graph works in does not count as allocated.
            peak = torch.cuda.max_memory_reserved() if cuda else psutil.Process().memory_info().rss
            rows.append(
                f"| {case} | {streams} | {started:.0f} | {tokens:.1f} | {peak / 1e9:.1f} | {pool / 1e9:.1f} "
                f"| {passes * weights / 1e9:.1f} | {passes * weights / bandwidth:.0%} |"
            )
        info = handler.info()
    if info["compile"] != compiling:
        raise RuntimeError(f"compile is {info['compile']}")
    if compiling == "on" and not info["stats"]["cuda_graphs" if cuda else "compiled_steps"]:
        raise RuntimeError(f"the steps did not run as {'CUDA graphs' if cuda else 'compiled code'}")
    return rows


def decode(handler, streams, tokens, number):
    """Tokens and forward passes a second."""
    prompts = [f"{streams} {number} {stream}: Hello" for stream in range(streams)]
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "temperature": 0, "template": "raw"}
    before, start = handler.info()["stats"]["forward_passes"], time.perf_counter()
    replies = handler({"inputs": prompts, "details": True} | options)
    seconds = time.perf_counter() - start
    generated = sum(reply[0]["details"]["generated_tokens"] for reply in replies)
    return generated / seconds, (handler.info()["stats"]["forward_passes"] - before) / seconds


if __name__ == "__main__":
    main()
