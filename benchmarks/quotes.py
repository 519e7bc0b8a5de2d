"""The CPU time that a long source adds to a request with quotes. No model runs.

python -m benchmarks.quotes [--characters N] [--tokenizer NAME]
"""

import argparse
import json
import random
import time
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.masks import step_times
from endpoint.decoding.quotes.nearest import nearest
from endpoint.grammar.grammar import GrammarCache
from endpoint.grammar.json_schema.source import Source
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request.constraint import schema_constraint
from endpoint.settings import Settings

QUOTE = {"type": "string", "format": "quote"}
FIELDS = {"plain": QUOTE, "bounded": QUOTE | {"minLength": 20, "maxLength": 200}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


def sources(length):
    manual = "".join(
        page.read_text() for page in sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
    )
    chance = random.Random(0)
    characters = [chr(0x4E00 + rank) for rank in range(5000)]
    return {
        "This manual": (manual * (1 + length // len(manual)))[:length],
        "Chinese characters, by Zipf's law": "".join(
            chance.choices(characters, [1 / rank for rank in range(1, 5001)], k=length)
        ),
        "One word, repeated": "a " * (length // 2),
    }


def timed(function, *arguments):
    started = time.thread_time()
    return function(*arguments), 1000 * (time.thread_time() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--characters", type=int, default=100_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    grammars = GrammarCache(Vocabulary(tokenizer, len(tokenizer), [tokenizer.eos_token_id]), Settings())
    constraint = schema_constraint(SCHEMA, "grammar")
    draft = grammars.get(constraint)
    print("| Source | Compiling (ms) | A reply's masks | Mending a misquote | In all |\n|" + "---|" * 5)
    for label, text in sources(args.characters).items():
        source, cutting = timed(Source, text)
        grammar, compiling = timed(grammars.quoting, constraint, source, draft)
        start = int(source.may_start[len(text) // 2 :].argmax()) + len(text) // 2
        quote = text[start : source.ends[source.ends >= start + 80][0]]
        reply = json.dumps(dict.fromkeys(FIELDS, quote), ensure_ascii=False)
        tokens = tokenizer.encode(reply, add_special_tokens=False, split_special_tokens=True)
        masks = sum(step_times(grammar, tokens))
        _, mending = timed(list, nearest(source, quote.upper()))
        figures = [cutting + compiling, masks, mending]
        print(f"| {label} | {' | '.join(f'{figure:.0f}' for figure in (*figures, sum(figures)))} |")


if __name__ == "__main__":
    main()
