"""The host's share of a decoding step: python -m benchmarks.host

A stand-in device costs nothing. 32 requests are sampled with top-p under a JSON Schema, over 128,256 tokens.
After each draw the token is replaced, so that every request writes a plausible JSON text of its own. What is
timed is the model thread's CPU time: scheduling, masks, preparing the sampler's launch, text and events.
A GPU is at work from the start of its pass until its tokens are read, and waits for the rest of the step.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from endpoint import EndpointHandler
from endpoint.engine import batching
from endpoint.engine.device import batches, fused, operations
from endpoint.engine.device.torch_sampler import TorchSampler
from endpoint.engine.loop import Engine

TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
# As many as the CUDA runner takes. Only a small batch drafts.
DRAFT_TOKENS = 15
# A length's figure is the mean of this many steps before it.
WINDOW = 100
# Replies go on for this long after the last length, which keeps their ending out of the window.
MARGIN = 100
TEXT = "the printer on the third floor stops after two pages and shows a paper jam that is not there"
TICKET = {
    "type": "object",
    "properties": {
        "urgent": {"type": "boolean"},
        "summary": {"type": "string"},
        "steps": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["urgent", "summary", "steps"],
    "additionalProperties": False,
}


def save_model(folder, context):
    """Its weights are never used."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.chat_template = None
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        max_position_embeddings=context,
        eos_token_id=tokenizer.eos_token_id,
        **shape,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    # Without its template and its tokens for thinking, this is Llama 3's vocabulary.
    for file in Path(folder).glob("tokenizer*.json"):
        file.write_bytes(file.read_bytes().replace(b"think>", b"unused>"))


def write_script(tokenizer, seed, length):
    rng = random.Random(seed)

    def sentence():
        return " ".join(rng.choices(TEXT.split(), k=rng.randint(4, 20)))

    tickets = [
        {"urgent": rng.random() < 0.5, "summary": sentence(), "steps": [sentence(), sentence()]}
        for _ in range(1 + length // 20)
    ]
    return tokenizer.encode(json.dumps(tickets), add_special_tokens=False)


def measure(folder, length, rows):
    """For each step: its milliseconds, and those in which a device would have had nothing to do."""
    steps, marks, scripts = [], {}, {}
    step, read, finish = Engine._step, TorchSampler._read, batches.DrawBatch.finish

    def run(segments):
        logits = torch.zeros(sum(segment.logit_rows for segment in segments), 8)
        marks["started"] = time.thread_time()
        return logits

    def marked_read(*arguments):
        marks["read"] = time.thread_time()
        return read(*arguments)

    def scripted(batch, arrays):
        tokens = [scripts[each.task.prompt[0]][len(each.path)] for each in batch._questions]
        # The model's favourite is the token that was drawn.
        finish(batch, {"drawn": np.array([(token, 0.0, 0.0, token, 0.0) for token in tokens])})

    def timed_step(*arguments):
        marks["started"] = marks["read"] = began = time.thread_time()
        step(*arguments)
        total = time.thread_time() - began
        steps.append((1000 * total, 1000 * (total - marks["read"] + marks["started"])))

    torch.set_num_threads(1)
    Engine._step, TorchSampler._read, batches.DrawBatch.finish = timed_step, marked_read, scripted
    # The kernel's arguments are prepared and copied whole, and it is not launched.
    operations.upload = lambda array, device: torch.from_numpy(array.copy())
    fused.draw_tokens = defaultdict(lambda: lambda *arguments, **options: None)
    batching.choose_sampler = lambda *_: (TorchSampler(fused.fused_draw), "device")
    pool = {"draft_tokens": DRAFT_TOKENS, "max_batch_size": rows, "cache_tokens": 2 * rows * length}
    with EndpointHandler(folder, device="cpu", native="off", max_time=600, **pool) as handler:
        tokenizer = handler.service.loaded.tokenizer
        prompts = [chr(ord("A") + row) for row in range(rows)]
        scripts |= {tokenizer.encode(each)[0]: write_script(tokenizer, each, length) for each in prompts}
        handler.service._engine.backend._runner.run = run
        options = {"temperature": 0.8, "top_p": 0.95, "max_new_tokens": length, "template": "raw"}
        grammar = {"type": "json", "value": {"type": "array", "items": TICKET}}
        replies = handler({"inputs": prompts, "grammar": grammar, "seed": 0, **options})
    for [item], script in zip(replies, scripts.values(), strict=True):
        expected = tokenizer.decode(script[: length - MARGIN], clean_up_tokenization_spaces=False)
        assert item["generated_text"].startswith(expected), item
    return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[200, 2000], help="generated tokens")
    parser.add_argument("--rows", type=int, default=32, help="requests at once, up to 32")
    args = parser.parse_args()
    longest = max(args.lengths) + MARGIN
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, longest + 8)
        steps = measure(folder, longest, args.rows)
    print("| Generated tokens | A step, ms | Of that, while a GPU would wait |")
    print("|---|---|---|")
    for length in args.lengths:
        total, exposed = map(
            statistics.mean, zip(*steps[max(length // 2, length - WINDOW) : length], strict=True)
        )
        print(f"| {length:,} | {total:.2f} | {exposed:.2f} |")


if __name__ == "__main__":
    main()
