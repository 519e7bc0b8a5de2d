"""Sixteen streams over four LoRAs against sixteen over one, and the cost of replacing a LoRA while serving.

Run: python -m benchmarks.adapters
"""

import argparse
import statistics
import tempfile
import time
from contextlib import closing

import peft
import psutil
import torch
from transformers import AutoModelForCausalLM

from endpoint.events import collect
from endpoint.request import Request, Sampling
from endpoint.service import Service
from endpoint.settings import Settings

STREAMS = 16
NAMES = ("a", "b", "c", "d")


def save_adapters(model_id: str, rank: int, folder: str) -> dict[str, str]:
    """Random LoRAs on every linear layer, as QLoRA places them."""
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model_id), config)
    torch.manual_seed(0)
    for name in NAMES:
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.normal_(std=0.02)
        model.save_pretrained(f"{folder}/{name}")
    return {name: f"{folder}/{name}" for name in NAMES}


def tokens_per_second(service: Service, names: tuple[str, ...], tokens: int, run: int) -> float:
    """Prefill included. The prompts differ from their first token on, so none finds a cached prefix."""
    requests = [
        Request(
            prompt=(1000 + run * STREAMS + stream, *range(300, 307)),
            adapter=names[stream % len(names)],
            sampling=Sampling(temperature=0, min_new_tokens=tokens),
            max_new_tokens=tokens,
            max_time=600,
        )
        for stream in range(STREAMS)
    ]
    start = time.perf_counter()
    replies = collect(service.stream(requests))
    seconds = time.perf_counter() - start
    return sum(reply.samples[0].finished.generated_tokens for reply in replies) / seconds


def measure_mixing(service: Service, tokens: int, pairs: int) -> None:
    tokens_per_second(service, NAMES, 4, run=0)
    rates: dict[int, list[float]] = {1: [], len(NAMES): []}
    for pair in range(pairs):
        # The order alternates, so that a machine that speeds up or slows down favours neither.
        for place, count in enumerate(sorted(rates, reverse=pair % 2 == 1), start=1):
            rates[count].append(tokens_per_second(service, NAMES[:count], tokens, 2 * pair + place))
    for count, measured in rates.items():
        print(f"adapters in the batch: {count}, {statistics.median(measured):.0f} tokens/s")
    ratios = [four / one for one, four in zip(*rates.values(), strict=True)]
    print(f"four against one: {statistics.median(ratios):.0%}, from {min(ratios):.0%} to {max(ratios):.0%}")


def measure_swaps(service: Service, paths: list[str], count: int) -> None:
    """Memory is compared from the second swap on, by when the allocator has room for two versions."""
    seconds = []
    megabytes = []
    for swap in range(count):
        start = time.perf_counter()
        service.load_adapter(NAMES[0], paths[swap % len(paths)])
        seconds.append(time.perf_counter() - start)
        collect(service.stream([Request(prompt=(300, 301), adapter=NAMES[0], max_new_tokens=2)]))
        megabytes.append(psutil.Process().memory_info().rss / 1e6)
    print(f"replacing one of {len(NAMES)} adapters: {statistics.median(seconds):.2f} s")
    print(f"memory after 2 swaps: {megabytes[1]:.0f} MB, after {count}: {megabytes[-1]:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=32, help="new tokens for each stream")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--swaps", type=int, default=50, help="at least 2")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        adapters = save_adapters(args.model, args.rank, folder)
        with closing(Service(args.model, Settings(adapters=adapters, compile="off"))) as service:
            measure_mixing(service, args.tokens, args.pairs)
            measure_swaps(service, list(adapters.values()), args.swaps)


if __name__ == "__main__":
    main()
