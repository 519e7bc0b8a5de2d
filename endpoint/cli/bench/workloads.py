"""Traffic for the handler, sent through its public interface. Each workload gives the tokens generated."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

WORDS = [
    "the",
    "of",
    "and",
    "to",
    "in",
    "is",
    "that",
    "for",
    "it",
    "as",
    "with",
    "was",
    "on",
    "be",
    "by",
    "at",
    "this",
    "have",
    "from",
    "or",
    "one",
    "had",
    "not",
    "but",
    "what",
    "all",
]

_SAMPLED = {"temperature": 0.8, "top_p": 0.95}
_GREEDY = {"temperature": 0}
_TICKET = {
    "type": "object",
    "required": ["urgent", "summary", "steps"],
    "additionalProperties": False,
    "properties": {
        "urgent": {"type": "boolean"},
        "summary": {"type": "string"},
        "steps": {"type": "array", "items": {"type": "string"}},
    },
}
_UNDER_SCHEMA = _SAMPLED | {"grammar": {"type": "json", "value": _TICKET}}
_ALIGNED = {"n": 32, "grammar": "root ::= [a-z ]{600}", "alignment": "asap"}


class Traffic:
    """Prompts are new each time, so that none is in the cache."""

    def __init__(self, handler: Callable[[dict[str, Any]], Any], seconds_left: Callable[[], float]) -> None:
        self._handler = handler
        self._seconds_left = seconds_left
        self._rng = random.Random(0)

    def prompt(self, tokens: int) -> str:
        return "".join(f" {word}" for word in self._rng.choices(WORDS, k=tokens))

    def batch(self, streams: int, options: dict[str, Any], context: int = 16, tokens: int = 96) -> int:
        return self._generate([self.prompt(context) for _ in range(streams)], tokens, options)

    def mixed(self) -> int:
        """32 clients, each sending three requests of mixed sizes in a row, half of them under a schema."""

        def plan() -> list[tuple[str, int]]:
            return [(self.prompt(self._rng.randint(50, 600)), self._rng.randint(16, 96)) for _ in range(3)]

        def client(number: int) -> int:
            options = _UNDER_SCHEMA if number % 2 else _SAMPLED
            return sum(self._generate([text], tokens, options) for text, tokens in plans[number])

        plans = [plan() for _ in range(32)]
        with ThreadPoolExecutor(len(plans)) as pool:
            return sum(pool.map(client, range(len(plans))))

    def _generate(self, prompts: list[str], tokens: int, options: dict[str, Any]) -> int:
        parameters = {"max_new_tokens": tokens, "details": True, "template": "raw", **options}
        parameters["max_time"] = max(0.01, self._seconds_left())
        if "grammar" not in options:
            parameters["min_new_tokens"] = tokens
        replies = self._handler({"inputs": prompts, "parameters": parameters})
        return sum(sample["details"]["generated_tokens"] for reply in replies for sample in reply)


WORKLOADS: dict[str, Callable[[Traffic], int]] = {
    "1 greedy": lambda traffic: traffic.batch(1, _GREEDY),
    "1 sampled": lambda traffic: traffic.batch(1, _SAMPLED),
    "1 sampled, schema": lambda traffic: traffic.batch(1, _UNDER_SCHEMA),
    "32 greedy": lambda traffic: traffic.batch(32, _GREEDY),
    "32 sampled": lambda traffic: traffic.batch(32, _SAMPLED),
    "32 sampled, schema": lambda traffic: traffic.batch(32, _UNDER_SCHEMA),
    "32 asap, GBNF": lambda traffic: traffic.batch(1, _ALIGNED, tokens=48),
    "first token of 16": lambda traffic: traffic.batch(1, _GREEDY, tokens=1),
    "first token of 2,000": lambda traffic: traffic.batch(1, _GREEDY, context=2000, tokens=1),
    "mixed traffic": Traffic.mixed,
    "32 x 2,000, first token": lambda traffic: traffic.batch(32, _GREEDY, context=2000, tokens=1),
    "32 x 2,000, 96 tokens": lambda traffic: traffic.batch(32, _GREEDY, context=2000),
}
