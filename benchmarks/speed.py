"""Decoding speed against plain float32 `model.generate`: python -m benchmarks.speed

Each round times every case once, so that a ratio compares neighbours in time. Medians are reported.
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from endpoint import EndpointHandler

PROMPT = "List the countries of Europe as JSON, with each one's capital and a sentence about it."
COUNTRY = {"name": {"type": "string"}, "capital": {"type": "string"}, "about": {"type": "string"}}
SCHEMA = {
    "type": "array",
    "minItems": 30,
    "items": {
        "type": "object",
        "properties": COUNTRY,
        "required": list(COUNTRY),
        "additionalProperties": False,
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", default="auto")
    args = parser.parse_args()

    # Without drafting, whose gain depends on how much the text repeats. benchmarks.extraction measures that.
    handler = EndpointHandler(
        args.model, compile=args.compile, dtype="float32", draft_tokens=0, max_time=3600
    )
    device = handler.service.loaded.device
    model = AutoModelForCausalLM.from_pretrained(args.model).float().to(device)
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def chat(text):
        messages = [{"role": "user", "content": text}]
        options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
        return tokenizer.apply_chat_template(messages, **options).to(device)

    def plain(tag, tokens):
        model.generate(
            **chat(f"{tag}. {PROMPT}"), min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False
        )
        return tokens

    def ours(streams, **options):
        def run(tag, tokens):
            # Every prompt is new from its first word on, so only the template's own opening is cached.
            prompts = [f"{tag}{stream}. {PROMPT}" for stream in range(streams)]
            limits = {"min_new_tokens": tokens, "max_new_tokens": tokens, "temperature": 0, "details": True}
            return sum(
                reply[0]["details"]["generated_tokens"]
                for reply in handler({"inputs": prompts} | limits | options)
            )

        return run

    cases = {
        "plain generate, 1 stream": plain,
        "1 stream": ours(1),
        "1 stream, JSON grammar": ours(1, grammar={"type": "json", "value": SCHEMA}),
        "16 streams": ours(16),
        "16 streams, JSON grammar": ours(16, grammar={"type": "json", "value": SCHEMA}),
        "16 streams, sampled with top-p": ours(16, temperature=0.8, top_p=0.95),
    }
    rates = {name: [] for name in cases}
    for number in range(args.rounds + 1):
        for letter, (name, run) in zip("ABCDEF", cases.items(), strict=True):
            start = time.perf_counter()
            tokens = run(f"{letter}{number}", args.tokens if number else 4)
            if number:
                rates[name].append(tokens / (time.perf_counter() - start))

    def ratio(top, bottom):
        return statistics.median(a / b for a, b in zip(rates[top], rates[bottom], strict=True))

    print(f"{args.model} on {device}, {torch.get_num_threads()} threads, compile {handler.info()['compile']}")
    print("| Case | Tokens/s | Against plain |\n|---|---|---|")
    for name in cases:
        speedup = ratio(name, "plain generate, 1 stream")
        print(f"| {name} | {statistics.median(rates[name]):.1f} | {speedup:.2f}x |")
    for name in ("1 stream", "16 streams"):
        print(f"{name}: time per token under the grammar {ratio(name, f'{name}, JSON grammar') - 1:+.1%}")

    inputs = chat(PROMPT)
    output = model.generate(
        **inputs, max_new_tokens=args.tokens, output_logits=True, return_dict_in_generate=True
    )
    tokens = handler({"inputs": PROMPT, "max_new_tokens": args.tokens, "details": True})[0]["details"][
        "tokens"
    ]
    same = [token["id"] for token in tokens] == output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    pairs = zip(tokens, output.logits, strict=False)
    error = max(
        abs(token["logprob"] - float(logits[0].log_softmax(-1)[token["id"]])) for token, logits in pairs
    )
    print(f"greedy tokens equal plain generate's: {same}; largest log-probability difference {error:.1e}")


if __name__ == "__main__":
    main()
