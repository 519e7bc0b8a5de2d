"""The host's share of a decoding step, beside a release's: python -m benchmarks.host

A stand-in device costs nothing. 32 requests are sampled with top-p under a JSON Schema, over 128,256 tokens,
and each is made to write a JSON text of its own. What is timed is the model thread's CPU time: scheduling,
masks, sampling or issuing the sampler's operators, text and events. A GPU would hide the masks and the
operators behind its pass, and would add a few microseconds for each launch.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
ROWS = 32
# A length's figure is the mean of this many steps before it.
WINDOW = 100
# Replies go on for this long after the last length, which keeps their ending out of the window.
MARGIN = 200
WORDS = [
    "the",
    "printer",
    "on",
    "the",
    "third",
    "floor",
    "stops",
    "after",
    "two",
    "pages",
    "and",
    "shows",
    "a",
    "paper",
    "jam",
    "that",
    "is",
    "not",
    "there",
]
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
        return " ".join(rng.choices(WORDS, k=rng.randint(4, 20)))

    tickets = [
        {"urgent": rng.random() < 0.5, "summary": sentence(), "steps": [sentence(), sentence()]}
        for _ in range(1 + length // 20)
    ]
    return tokenizer.encode(json.dumps(tickets), add_special_tokens=False)


def stand_in_for_the_release(backend, next_token, size):
    """Whole logits, as if copied back, in which the script's token has nearly all of the probability."""
    noise = torch.randn(ROWS, 1, size)
    boosted = []

    def run(work, adapters, media=None, keep=1):
        while boosted:
            noise[boosted.pop()] = 0
        for row, (sequence, _) in enumerate(work):
            boosted.append((row, 0, next_token(sequence.tokens[0], len(sequence.tokens) - 1)))
            noise[boosted[-1]] = 20
        return noise[: len(work)]

    return run


def stand_in_for_today(backend, next_token, size):
    """Every operator of the sampler is issued, on eight logits a row. Masks are packed and copied whole."""
    from endpoint.engine.device import batches, operations
    from endpoint.engine.device.torch_sampler import TorchSampler

    finish = batches.DrawBatch.finish

    def upload(array, device):
        staged = array.copy()
        is_masks = array.dtype == np.uint8 and array.ndim == 3
        return torch.from_numpy(staged[:, :1] if is_masks else staged)

    def scripted(batch, arrays):
        tokens = [next_token(question.task.prompt[0], len(question.path)) for question in batch._questions]
        finish(batch, {**arrays, "token": np.array(tokens)})

    operations.BLOCK = 8
    operations.upload = batches.upload = upload
    batches.DrawBatch.finish = scripted
    backend._sampler = TorchSampler()
    logits = torch.zeros(1024, 8)
    return lambda segments: logits[: sum(segment.logit_rows for segment in segments)]


def measure(folder, length):
    """Milliseconds for each step, in whichever version of the package is on the path."""
    from endpoint import EndpointHandler
    from endpoint.engine.batching import Batching
    from endpoint.engine.loop import Engine

    torch.set_num_threads(1)
    # As on a GPU, masks are computed after the pass has been started.
    Batching.overlaps = property(lambda _: True, lambda *_: None)
    settings = {"device": "cpu", "native": "off", "packed_weights": False, "draft_tokens": 0, "max_time": 600}
    with EndpointHandler(folder, **settings) as handler:
        tokenizer, backend = handler.service.loaded.tokenizer, handler.service._engine.backend
        prompts = [chr(ord("A") + row) for row in range(ROWS)]
        scripts = {tokenizer.encode(prompt)[0]: write_script(tokenizer, prompt, length) for prompt in prompts}
        stand_in = stand_in_for_today if hasattr(backend, "_sampler") else stand_in_for_the_release
        run = stand_in(backend, lambda first, place: scripts[first][place], len(tokenizer))
        step, times = Engine._step, []

        def untimed_run(*arguments, **options):
            started = time.thread_time()
            logits = run(*arguments, **options)
            times[-1] -= time.thread_time() - started
            return logits

        def timed_step(*arguments):
            times.append(-time.thread_time())
            step(*arguments)
            times[-1] += time.thread_time()

        backend._runner.run = untimed_run
        Engine._step = timed_step
        options = {"temperature": 0.8, "top_p": 0.95, "max_new_tokens": length, "template": "raw"}
        grammar = {"type": "json", "value": {"type": "array", "items": TICKET}}
        replies = handler({"inputs": prompts, "grammar": grammar, "seed": 0, **options})
    for [item], script in zip(replies, scripts.values(), strict=True):
        assert item["generated_text"].startswith(tokenizer.decode(script[: max(0, length - MARGIN)], clean_up_tokenization_spaces=False)), item
    return [1000 * seconds for seconds in times]


def measure_in(tree, folder, length):
    command = [sys.executable, __file__, "--worker", folder, "--lengths", str(length)]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tree)})
    return json.loads(output.splitlines()[-1])


def main():
    # Not at the top, because a worker has another commit's package on its path and not this one.
    from benchmarks.release import ROOT, unpack

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", default="8a04faa", help="the commit to compare with")
    parser.add_argument("--lengths", type=int, nargs="+", default=[200, 2000], help="generated tokens")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(args.worker, args.lengths[0])))
        return
    longest = max(args.lengths) + MARGIN
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as release:
        save_model(folder, longest + 8)
        unpack(args.release, release)
        before = measure_in(release, folder, longest)
        after = measure_in(ROOT, folder, longest)
    print(f"| Generated tokens | {args.release}, ms a step | Today | Times less |\n|---|---|---|---|")
    for length in args.lengths:
        window = slice(max(length // 2, length - WINDOW), length)
        old, new = statistics.mean(before[window]), statistics.mean(after[window])
        print(f"| {length:,} | {old:.1f} | {new:.2f} | {old / new:.1f} |")


if __name__ == "__main__":
    main()
