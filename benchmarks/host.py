"""The host's share of a decoding step, beside a release's: python -m benchmarks.host

A stand-in device costs nothing. 32 requests are sampled with top-p under a JSON Schema, over 128,256 tokens.
After each draw the token is replaced, so that every request writes a plausible JSON text of its own. What is
timed is the model thread's CPU time: scheduling, masks, sampling or issuing the sampler's operators, text and
events. A GPU adds a few microseconds for each launch, and hides the masks and the launches behind its pass.
The last column leaves those two out.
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
MARGIN = 100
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


def stand_in_for_the_release(backend, next_token, logits):
    """Whole logits, as if they had been copied back."""
    from endpoint.decoding import masked

    draw = masked.masked_token

    def scripted(task, odds, allowed, rng):
        draw(task, odds, allowed, rng)
        return next_token(task, odds._path)

    masked.masked_token = scripted
    return lambda work, adapters, media=None, keep=1: logits[: len(work), None]


def stand_in_for_today(backend, next_token, logits):
    """Every operator of the sampler is issued, on eight logits a row. Masks are packed and copied whole."""
    from endpoint.engine.device import batches, operations
    from endpoint.engine.device.torch_sampler import TorchSampler

    finish = batches.DrawBatch.finish

    def upload(array, device):
        staged = array.copy()
        is_masks = array.dtype == np.uint8 and array.ndim == 3
        return torch.from_numpy(staged[:, :1] if is_masks else staged)

    def scripted(batch, arrays):
        tokens = [next_token(question.task, question.path) for question in batch._questions]
        finish(batch, {**arrays, "token": np.array(tokens)})

    operations.BLOCK = 8
    operations.upload = batches.upload = upload
    batches.DrawBatch.finish = scripted
    backend._sampler = TorchSampler()
    narrow = logits[:, :8].contiguous()
    return lambda segments: narrow[: len(segments)]


def timed(function, totals):
    """`function`, which now adds its CPU time to the last of `totals`."""

    def run(*arguments, **options):
        started = time.thread_time()
        result = function(*arguments, **options)
        totals[-1] += 1000 * (time.thread_time() - started)
        return result

    return run


def measure(folder, length, spread):
    """Each step's milliseconds, and those that a pass would hide, for the package that is on the path."""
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
        logits = spread * torch.randn(ROWS, len(tokenizer), generator=torch.Generator().manual_seed(0))
        is_release = not hasattr(backend, "_sampler")
        stand_in = stand_in_for_the_release if is_release else stand_in_for_today
        backend._runner.run = stand_in(backend, lambda task, path: scripts[task.prompt[0]][len(path)], logits)
        totals, hidden = [], []
        if not is_release:
            from endpoint.engine.device.batches import DrawBatch

            DrawBatch.__init__ = timed(DrawBatch.__init__, hidden)
            backend._run = timed(backend._run, hidden)
        step = timed(Engine._step, totals)

        def counted_step(*arguments):
            totals.append(0)
            hidden.append(0)
            step(*arguments)

        Engine._step = counted_step
        options = {"temperature": 0.8, "top_p": 0.95, "max_new_tokens": length, "template": "raw"}
        grammar = {"type": "json", "value": {"type": "array", "items": TICKET}}
        replies = handler({"inputs": prompts, "grammar": grammar, "seed": 0, **options})
    for [item], script in zip(replies, scripts.values(), strict=True):
        assert item["generated_text"].startswith(
            tokenizer.decode(script[: max(0, length - MARGIN)], clean_up_tokenization_spaces=False)
        ), item
    return totals, hidden


def measure_in(tree, folder, length, spread):
    command = [
        sys.executable,
        __file__,
        "--worker",
        folder,
        "--lengths",
        str(length),
        "--spread",
        str(spread),
    ]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tree)})
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", default="8a04faa", help="the commit to compare with")
    parser.add_argument("--lengths", type=int, nargs="+", default=[200, 2000], help="generated tokens")
    parser.add_argument(
        "--spread",
        type=float,
        default=1.3,
        help="the logits' standard deviation: 1.3 is the random 8B model's, and 4 gives a narrow nucleus",
    )
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(args.worker, args.lengths[0], args.spread)))
        return
    # Not at the top, because a worker has another commit's package on its path and not this one.
    from benchmarks.release import ROOT, unpack

    longest = max(args.lengths) + MARGIN
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as release:
        save_model(folder, longest + 8)
        unpack(args.release, release)
        before, _ = measure_in(release, folder, longest, args.spread)
        after, hidden = measure_in(ROOT, folder, longest, args.spread)
    print(f"| Generated tokens | {args.release}, ms a step | Today | Times less | Today, between passes |")
    print("|---|---|---|---|---|")
    for length in args.lengths:
        window = slice(max(length // 2, length - WINDOW), length)
        old, new, overlapped = (statistics.mean(times[window]) for times in (before, after, hidden))
        print(f"| {length:,} | {old:.1f} | {new:.2f} | {old / new:.1f} | {new - overlapped:.2f} |")


if __name__ == "__main__":
    main()
