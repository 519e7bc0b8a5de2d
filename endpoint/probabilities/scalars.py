"""Where each scalar, and each token, stands in a JSON sample."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from endpoint.decoding.sample import SampleState
from endpoint.decoding.task import Task

# A string may lack its closing quote, as the text may have been cut off.
_LEXEME = re.compile(rb'"(?:[^"\\]|\\.)*+"?|[{}\[\],:]|[^\s{}\[\],:"]+', re.DOTALL)


class Scalar(NamedTuple):
    pointer: str
    # Offsets in bytes.
    start: int
    end: int


def scalars_of(text: bytes) -> Iterator[Scalar]:
    """The strings, numbers, booleans and nulls of a JSON text or of its beginning, but not its keys."""
    # For each open container: the array's index, the object's key, or None while a key is due.
    places: list[int | bytes | None] = []
    for found in _LEXEME.finditer(text):
        lexeme = found[0]
        if lexeme in (b"{", b"["):
            places.append(None if lexeme == b"{" else 0)
        elif lexeme in (b"}", b"]"):
            places.pop()
        elif lexeme == b",":
            places[-1] = places[-1] + 1 if isinstance(places[-1], int) else None
        elif places and places[-1] is None:
            places[-1] = lexeme
        elif lexeme != b":":
            yield Scalar("".join(map(_step, places)), found.start(), found.end())


def token_offsets(task: Task, sample: SampleState) -> list[int]:
    """Where in the text's bytes each of the sample's tokens starts."""
    pieces = [task.vocabulary.pieces[step.token] for step in sample.steps]
    matcher = SampleState(task).matcher
    if pieces and matcher:
        # The first token may lose its leading space.
        pieces[0] = matcher.text_of(sample.steps[0].token)
    return list(itertools.accumulate(map(len, pieces), initial=0))[:-1]


def _step(place: int | bytes | None) -> str:
    name = json.loads(place) if isinstance(place, bytes) else str(place)
    return "/" + name.replace("~", "~0").replace("/", "~1")
