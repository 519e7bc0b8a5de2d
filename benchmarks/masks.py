"""The CPU time of a mask and its token, on texts that obey typical grammars. No model runs.

python -m benchmarks.masks [TOKENIZER]
"""

import json
import statistics
import sys
import time

from transformers import AutoTokenizer

from benchmarks.prompts import PASSAGES, PERSON_SCHEMA
from endpoint.grammar.grammar import GrammarCache
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request.constraint import schema_constraint
from endpoint.settings import Settings

TEXT = {"type": "string"}
PERSON = {"full_name": "Marta Kowalczyk", "home_city": "Gdansk", "occupation": "engineer", "age_in_years": 41}
WORDS = list(dict.fromkeys(word for word in " ".join(PASSAGES).split() if word.isalpha()))
WIDE = dict.fromkeys(WORDS[:30], "some text")


def set_of(items):
    return {"type": "array", "items": items, "uniqueItems": True}


CASES = {
    "Four required properties": (PERSON_SCHEMA, PERSON),
    "The same, open to other keys": (PERSON_SCHEMA | {"additionalProperties": True}, PERSON),
    "Thirty optional properties": ({"type": "object", "properties": dict.fromkeys(WIDE, TEXT)}, WIDE),
    "Any object, thirty keys": ({"type": "object"}, WIDE),
    "A set of thirty strings": (set_of(TEXT), WORDS[:30]),
    "A set of thirty out of 200": (set_of({"enum": WORDS[:30] + [f"w{n}" for n in range(170)]}), WORDS[:30]),
    "A set of ten objects": (set_of(PERSON_SCHEMA), [PERSON | {"full_name": word} for word in WORDS[:10]]),
}


def step_times(grammar, tokens):
    matcher = grammar.matcher()
    times = []
    for token in tokens:
        started = time.thread_time()
        matcher.allowed_bits()
        matcher.consume(token)
        times.append(1000 * (time.thread_time() - started))
    return times


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    tokenizer = AutoTokenizer.from_pretrained(name)
    grammars = GrammarCache(Vocabulary(tokenizer, len(tokenizer), [tokenizer.eos_token_id]), Settings())
    print("| Schema | Mean (ms) | Slowest (ms) |\n|---|---|---|")
    for label, (schema, value) in CASES.items():
        grammar = grammars.get(schema_constraint(schema, "grammar"))
        tokens = tokenizer.encode(json.dumps(value), add_special_tokens=False)
        # The first use builds the lexer's tables.
        step_times(grammar, tokens)
        times = step_times(grammar, tokens)
        print(f"| {label} | {statistics.mean(times):.3f} | {max(times):.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
