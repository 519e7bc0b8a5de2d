"""Speed and memory over HTTP beside llama.cpp's server: python -m benchmarks.llama_server

For a model ORG/NAME, the folder --files holds NAME-f16.gguf, and for 4 bits NAME-q4_k_m.gguf, a peft LoRA in
NAME-lora/ and the same as NAME-lora.gguf. The report is Markdown on standard output.
"""

import argparse
import itertools
import random
import shlex
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import prompts
from benchmarks.jobs import CHAT, GREEDY
from benchmarks.pairing import median, megabytes, print_table, progress, ratio
from benchmarks.servers import LlamaServer, OurServer
from benchmarks.speed import positive, processor, usable_cores
from benchmarks.workers import SETTLE_SECONDS
from benchmarks.workloads import STREAMS, STRUCTURED_TOKENS, is_person

MODELS = (
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "ibm-granite/granite-4.0-350m",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
)
WEIGHTS = {"16bit": "16 bits", "4bit": "4 bits and a LoRA"}
LLAMA_FLAGS = f"--parallel {STREAMS} --kv-unified --ctx-size 4096 --flash-attn on --no-mmap"
LONG_PROMPT = 1000
OBJECTS = 2
MOST_REPEATED, DRAWS = 0.15, 10


class Workloads:
    """Each gives a round's request bodies. No prompt shares more than its system prompt with another."""

    def __init__(self, model, tokens):
        self._tokenizer, self._tokens = AutoTokenizer.from_pretrained(model), tokens
        self._random = random.Random(0)
        self._numbers = itertools.count(1)

    def one(self):
        # Sampled prose, which gives a draft little to copy.
        question = " ".join(map(self._random.choice, prompts.ESSAY_PARTS))
        return [self._body(question, self._tokens, CHAT | {"min_p": 0})]

    def sixteen(self):
        return [body for _ in range(STREAMS) for body in self.one()]

    def extraction(self):
        form = {"type": "json_schema", "json_schema": {"name": "person", "schema": prompts.PERSON_SCHEMA}}
        options = GREEDY | {"response_format": form}
        return [
            self._body(self._passage(), STRUCTURED_TOKENS, options, prompts.EXTRACT_PERSON)
            for _ in range(OBJECTS)
        ]

    def first_token(self):
        passages = " ".join(self._passage() for _ in range(LONG_PROMPT // 10))
        ids = self._tokenizer.encode(passages, add_special_tokens=False, verbose=False)
        return [self._body(self._tokenizer.decode(ids[:LONG_PROMPT]), 1, GREEDY)]

    def _passage(self):
        facts = {name: self._random.choice(values) for name, values in prompts.PERSON_FACTS.items()}
        return self._random.choice(prompts.PERSON_SENTENCES).format(**facts)

    def _body(self, text, tokens, options, system="You are a helpful assistant."):
        number = next(self._numbers)
        messages = [{"role": "system", "content": system}, {"role": "user", "content": f"{number}. {text}"}]
        return {"messages": messages, "max_tokens": tokens, "seed": number} | options


LABELS = {
    "one": "One stream, tokens/s",
    "sixteen": "Sixteen streams, tokens/s",
    "extraction": "JSON extraction, objects/s",
    "first_token": "First token, prompt tokens/s",
}


@dataclass(frozen=True)
class Round:
    rate: float
    prompt_tokens: int
    reply_tokens: int
    # The share of the replies' pairs of words that the same reply had before.
    repeated: float


def repeated_share(texts):
    pairs = [list(itertools.pairwise(text.split())) for text in texts]
    return sum(len(own) - len(set(own)) for own in pairs) / max(1, sum(map(len, pairs)))


def run_round(server, work, bodies):
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    with ThreadPoolExecutor(STREAMS if work == "sixteen" else 1) as clients:
        replies = list(clients.map(lambda body: server.chat(body, work != "extraction"), bodies))
    seconds = time.perf_counter() - start
    read, written = (
        sum(reply["usage"][f"{kind}_tokens"] for reply in replies) for kind in ("prompt", "completion")
    )
    texts = [reply["choices"][0]["message"]["content"] or "" for reply in replies]
    if work == "extraction":
        done = sum(map(is_person, texts))
    elif written != sum(body["max_tokens"] for body in bodies):
        raise RuntimeError(f"{work}: the replies came to {written} tokens, not to their limits")
    else:
        done = read if work == "first_token" else written
    return Round(done / seconds, read, written, repeated_share(texts))


def fair_round(servers, work, workloads):
    """A small model sometimes falls into a loop, which a draft races through. Such a round is drawn again."""
    for _ in range(DRAWS):
        bodies = getattr(workloads, work)()
        found = {server: run_round(server, work, bodies) for server in servers}
        if len({each.prompt_tokens for each in found.values()}) > 1:
            raise RuntimeError("the two servers made different prompts of the same messages")
        if all(each.repeated <= MOST_REPEATED for each in found.values()):
            return found
    raise RuntimeError(f"{work}: this model's replies repeat themselves, which would flatter drafting")


def flags_for(model, weights, files):
    """Ours, and llama-server's."""
    stem = files / model.rpartition("/")[2]
    if weights == "16bit":
        return ["--model", model], ["--model", f"{stem}-f16.gguf"]
    ours = ["--model", f"{stem}-lora", "--base-model", model, "--quantization", "4bit"]
    return ours, ["--model", f"{stem}-q4_k_m.gguf", "--lora", f"{stem}-lora.gguf"]


def compare(args, model, weights):
    """Yields a row for each workload, and two for memory."""
    ours, theirs = flags_for(model, weights, args.files)
    workloads = Workloads(model, args.tokens)
    with ExitStack() as stack:
        servers = [
            stack.enter_context(closing(OurServer([*ours, *args.our_flags], args.threads))),
            stack.enter_context(
                closing(LlamaServer(args.llama_server, [*theirs, *args.llama_flags], args.threads))
            ),
        ]
        warm_up = [body | {"max_tokens": 4} for body in (*workloads.one(), workloads.extraction()[0])]
        for server in servers:
            server.wait()
        for server, body in itertools.product(servers, warm_up):
            server.chat(body, whole_length=False)
        loaded = [server.peak_bytes() for server in servers]
        for work in args.only:
            rounds = []
            for number in range(args.rounds):
                found = fair_round(servers[::-1] if number % 2 else servers, work, workloads)
                rounds.append([found[server] for server in servers])
                progress(f"{model}, {weights}, {work}: ours and llama-server's {rounds[-1]}")
            rates = [[each.rate for each in own] for own in zip(*rounds, strict=True)]
            yield (
                LABELS[work],
                *(median(own, ".2f" if work == "extraction" else ".1f") for own in rates),
                ratio(*rates),
            )
        for label, peaks in (
            ("after loading", loaded),
            ("at the end", [each.peak_bytes() for each in servers]),
        ):
            yield f"Peak MB {label}", *map(megabytes, peaks), f"{peaks[0] / peaks[1]:.2f}x"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", default="llama-server", metavar="PROGRAM")
    parser.add_argument("--files", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=list(WEIGHTS))
    parser.add_argument(
        "--only", nargs="+", choices=LABELS, default=list(LABELS), help="the workloads to run"
    )
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--tokens", type=positive, default=48, help="the length of a chat reply")
    parser.add_argument("--threads", type=positive, default=usable_cores(), help="for both servers")
    parser.add_argument("--llama-flags", type=shlex.split, default=LLAMA_FLAGS, help="default: %(default)s")
    parser.add_argument("--our-flags", type=shlex.split, default="", help="for `endpoint serve`")
    args = parser.parse_args()
    for model, weights in itertools.product(args.models, args.weights):
        for file in flags_for(model, weights, args.files)[1][1::2]:
            if not Path(file).is_file():
                parser.error(f"--files: {file} is missing")
    return args


def main():
    args, start = parse_arguments(), time.perf_counter()
    said = subprocess.check_output([args.llama_server, "--version"], stderr=subprocess.STDOUT, text=True)
    print(f"{processor()}, {args.threads} threads, {args.rounds} rounds.")
    print(f"llama-server {' '.join(said.split())}, with `{shlex.join(args.llama_flags)}`.\n")
    for model, weights in itertools.product(args.models, args.weights):
        header = [f"{model.rpartition('/')[2]}, {WEIGHTS[weights]}", "Ours", "llama-server", "Ratio"]
        print_table(header, list(compare(args, model, weights)))
    progress(f"done in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
