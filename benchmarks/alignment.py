"""The alignment methods side by side: python -m benchmarks.alignment --grammars ../shared/grammars

Every row starts from an empty trie, and its time includes learning. For the binary grammar, total variation
is against the enumerated truth. The other languages are too large for that, so there it compares a coarse
outcome with a separate, larger run of `exact`, and the `exact` row shows the noise of the comparison.
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.truth import BINARY_LANGUAGE, frequencies, total_variation, true_odds
from endpoint import EndpointHandler, GrammarLogitsProcessor

METHODS = ("mask", "asap", "exact", "smc")
REVIEW = {
    "type": "object",
    "properties": {
        "sentiment": {"enum": ["positive", "negative", "mixed"]},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "required": ["sentiment", "stars"],
    "additionalProperties": False,
}


@dataclass
class Case:
    name: str
    prompt: str
    grammar: object
    n: int
    max_new_tokens: int
    outcome: Callable[[str], object]
    against_one_at_a_time: bool = False


def cases(folder, n):
    def text(name):
        return (folder / name).read_text()

    binary = text("transformers-GAD/test/binary_len_5_0.ebnf")
    yield Case("binary_len_5_0", "Generate a random binary string of length 5.", binary, 1000, 8, str)
    prompt = 'Rate "Good food, slow service" as JSON with "sentiment" (positive, negative or mixed) '
    prompt += 'and "stars" (1 to 5).'
    yield Case(
        "JSON schema",
        prompt,
        {"type": "json", "value": REVIEW},
        n,
        32,
        lambda t: tuple(json.loads(t).values()),
    )
    prompt = 'Reply with only a small JSON object that describes a pet, like {"name": "Rex", "age": 3}.'
    yield Case(
        "json.gbnf", prompt, text("llama.cpp/json.gbnf"), n, 32, lambda t: "".join(t.split())[:10], True
    )
    prompt = "Examples of queries: answer(state(all)), answer(longest(river(all))), "
    prompt += "answer(largest(city(all))). Reply with one more query only."
    yield Case("geo_query", prompt, text("transformers-CFG/geo_query.ebnf"), n, 16, lambda t: t[:11], True)


def measure(handler, case, method, n, seed):
    payload = {"inputs": case.prompt, "grammar": case.grammar, "alignment": method, "n": n, "seed": seed}
    passes, start = handler.info()["stats"]["forward_passes"], time.perf_counter()
    items = handler(
        payload | {"max_new_tokens": case.max_new_tokens, "temperature": 1, "max_attempts": 10**6}
    )
    rate = n / (time.perf_counter() - start)
    assert method != "exact" or all(item["alignment"]["exact"] for item in items)
    return {
        "odds": frequencies(
            [case.outcome(item["generated_text"]) if item["valid"] else None for item in items]
        ),
        "attempts": sum(item["alignment"]["attempts"] for item in items) / n if method != "mask" else 1,
        "passes": (handler.info()["stats"]["forward_passes"] - passes) / n,
        "rate": rate,
    }


def masked_generate_rate(model, tokenizer, case, n=10):
    messages = [{"role": "user", "content": case.prompt}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    processor = GrammarLogitsProcessor(case.grammar, tokenizer)
    start = time.perf_counter()
    for _ in range(n):
        model.generate(**inputs, logits_processor=[processor], do_sample=True, top_k=0, max_new_tokens=8)
    return n / (time.perf_counter() - start)


def plot(path, truth, rows):
    from matplotlib.figure import Figure

    texts = sorted(truth, key=truth.get, reverse=True)
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    series = (
        ("mask", rows["mask"]["odds"], "#d55e00"),
        ("exact", rows["exact"]["odds"], "#0072b2"),
        ("true", truth, "#555555"),
    )
    for place, (label, odds, colour) in enumerate(series):
        heights = [odds.get(text, 0) for text in texts]
        axes.bar(
            [x + (place - 1) * 0.28 for x in range(len(texts))], heights, 0.28, label=label, color=colour
        )
    axes.set_xticks(range(len(texts)), texts, rotation=45)
    axes.set(ylabel="probability", title="1,000 samples from a grammar of 17 binary strings")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--grammars", type=Path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("-n", type=int, default=100, help="samples for each of the larger languages")
    parser.add_argument("--plot", help="draw the binary grammar's odds in this file")
    args = parser.parse_args()

    options = {"device": "cpu", "max_time": 3600}
    handler = EndpointHandler(args.model, **options)
    # The fallback path runs the same samplers one attempt at a time, and reuses no prefix.
    serial = EndpointHandler(args.model, engine="generate", **options)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(args.model).float(),
        AutoTokenizer.from_pretrained(args.model),
    )
    print(f"{args.model}, {torch.get_num_threads()} threads")
    print(
        "| Grammar | Method | Total variation | Attempts/sample | Passes/sample | Samples/s |"
        + "\n|---"
        + "|---" * 5
        + "|"
    )
    notes = []
    for case in cases(args.grammars, args.n):
        enumerable = case.name.startswith("binary")
        truth = (
            true_odds(model, tokenizer, case.prompt, BINARY_LANGUAGE)
            if enumerable
            else measure(handler, case, "exact", 2 * case.n, 1)["odds"]
        )
        rows = {method: measure(handler, case, method, case.n, 0) for method in METHODS}
        exact = rows["exact"]["rate"]
        if case.against_one_at_a_time:
            row = rows["exact, one at a time"] = measure(serial, case, "exact", case.n, 0)
            notes.append(f"{case.name}: exact is {exact / row['rate']:.1f}x one at a time")
        for method, row in rows.items():
            figures = f"{row['attempts']:.2f} | {row['passes']:.2f} | {row['rate']:.1f}"
            distance = total_variation(row["odds"], truth)
            print(f"| {case.name} | {method} | {distance:.3f} | {figures} |", flush=True)
        if enumerable:
            plain = masked_generate_rate(model, tokenizer, case)
            notes.append(f"{case.name}: exact is {exact / plain:.0f}x masked generate ({plain:.2f}/s)")
            if args.plot:
                plot(args.plot, truth, rows)
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()
