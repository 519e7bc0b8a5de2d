"""Speed and perplexity of 4-bit and 8-bit weights on a CPU: python -m benchmarks.quantized

Each round times every case once, so that a ratio compares neighbours in time. Medians are reported.
"""

import argparse
import math
import statistics
import time
from pathlib import Path

from endpoint import EndpointHandler

CASES = {
    "full precision": {},
    "4bit, bitsandbytes": {"quantization": "4bit", "native": "off"},
    "4bit, native": {"quantization": "4bit"},
    "8bit, bitsandbytes": {"quantization": "8bit", "native": "off"},
    "8bit, native": {"quantization": "8bit"},
}


def rate(handler, number, streams, tokens):
    prompts = [f"{number}.{stream} Tell a story." for stream in range(streams)]
    start = time.perf_counter()
    handler({"inputs": prompts, "min_new_tokens": tokens, "max_new_tokens": tokens, "temperature": 0})
    return streams * tokens / (time.perf_counter() - start)


def perplexity(handler, text):
    options = {"template": "raw", "max_new_tokens": 1, "details": True, "decoder_input_details": True}
    prefill = handler({"inputs": text} | options)[0]["details"]["prefill"][1:]
    return math.exp(-statistics.fmean(token["logprob"] for token in prefill))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).parent.parent / "LICENSE")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    text = " ".join(args.text.read_text().split()[:1500])
    shared = {"device": "cpu", "draft_tokens": 0, "max_time": 3600, "cache_tokens": 4096}
    rates, perplexities = {(name, streams): [] for name in CASES for streams in (1, 16)}, {}
    for number in range(args.rounds):
        for name, options in CASES.items():
            # One at a time: each model thread keeps OpenMP workers, and idle ones slow the others.
            with EndpointHandler(args.model, **shared, **options) as handler:
                for streams in (1, 16):
                    rates[name, streams].append(rate(handler, number, streams, args.tokens))
                if name not in perplexities:
                    perplexities[name] = perplexity(handler, text)

    def cell(name, streams):
        pairs = zip(rates[name, streams], rates["full precision", streams], strict=True)
        ratio = statistics.median(own / full for own, full in pairs)
        return f"{statistics.median(rates[name, streams]):.0f} ({ratio:.2f}x)"

    print("| Weights and kernels | 1 stream, tokens/s | 16 streams | Perplexity |\n|---|---|---|---|")
    for name in CASES:
        print(f"| {name} | {cell(name, 1)} | {cell(name, 16)} | {perplexities[name]:.3f} |")


if __name__ == "__main__":
    main()
