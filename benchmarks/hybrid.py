"""Sixteen streams on hybrid models, batched and through `generate`: python -m benchmarks.hybrid

The weights are random, in the shapes of Qwen3.5-0.8B's and LFM2-350M's layers, so nothing is downloaded.
Each round times both engines once, so that a ratio compares neighbours in time. Medians are reported.
"""

import argparse
import statistics
import tempfile

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.quantized import rate
from endpoint import EndpointHandler
from tests import tiny

STREAMS = 16
ENGINES = ("generate", "batching")
# Each model's sizes, and the kinds of layer that it repeats.
SHAPES = {
    "qwen3_5_text": (
        {
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
        },
        ["linear_attention", "linear_attention", "linear_attention", "full_attention"],
    ),
    "lfm2": (
        {"hidden_size": 1024, "intermediate_size": 6656, "num_attention_heads": 16, "num_key_value_heads": 8},
        ["conv", "conv", "full_attention"],
    ),
}


def save(folder, model_type, repeats, vocabulary):
    sizes, pattern = SHAPES[model_type]
    config = AutoConfig.for_model(
        model_type,
        **sizes,
        layer_types=pattern * repeats,
        num_hidden_layers=len(pattern) * repeats,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
        eos_token_id=2,
    )
    torch.manual_seed(0)
    return tiny.save(folder, AutoModelForCausalLM.from_config(config).bfloat16())


def measure(folder, tokens, rounds):
    """Tokens a second in each round, by engine."""
    rates = {engine: [] for engine in ENGINES}
    for number in range(rounds):
        for engine in ENGINES:
            # One at a time: each model thread keeps OpenMP workers, and idle ones slow the others.
            with EndpointHandler(
                folder, engine=engine, device="cpu", template="raw", max_time=3600
            ) as handler:
                rates[engine].append(rate(handler, number, STREAMS, tokens))
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder or Hub id, instead of random weights")
    parser.add_argument("--repeats", type=int, default=2, help="of each model's pattern of layers")
    parser.add_argument("--vocabulary", type=int, default=32768)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"| Model | `generate`, tokens/s | Batched, {STREAMS} streams |\n|---|---|---|")
    for name in [args.model] if args.model else SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            path = args.model or save(folder, name, args.repeats, args.vocabulary)
            rates = measure(path, args.tokens, args.rounds)
        pairs = zip(rates["batching"], rates["generate"], strict=True)
        ratio = statistics.median(batched / alone for batched, alone in pairs)
        alone, batched = (statistics.median(rates[engine]) for engine in ENGINES)
        print(f"| {name} | {alone:.0f} | {batched:.0f} ({ratio:.1f}x) |", flush=True)


if __name__ == "__main__":
    main()
