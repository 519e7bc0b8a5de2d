"""The log-probability of each label of a question.

The search in `probabilities` bounds the absolute error, and may give a rare label 0. Dividing out a prior, or
fitting a bias, needs the logarithm of every label. So each is scored here, in the tokenizer's own spelling.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from endpoint.decoding.protocol import Decoder, ask, ask_all
from endpoint.decoding.questions import Score
from endpoint.decoding.tokens import TokenMask, TokenPath
from endpoint.prompt.prompt import Prompt

Tokens = tuple[int, ...]

# A spelling is left out if its first token has less than this share of what its label is known to have.
_LOG_NEGLIGIBLE = math.log(0.01)
# Stands for minus infinity, so that differences stay defined.
_LOG_NEVER = -1e4


@dataclass(frozen=True)
class Spelling:
    label: int
    tokens: Tokens
    # Only if a longer label or number may begin in the same way: the tokens that would end this one.
    endings: TokenMask | None = None


@dataclass(frozen=True)
class Query:
    """A prompt that ends where the label is due."""

    prompt: Prompt
    spellings: Sequence[Spelling]

    @property
    def length(self) -> int:
        """How much of the context it needs."""
        return len(self.prompt.ids) + max(len(spelling.tokens) for spelling in self.spellings)


def score_labels(spellings: Sequence[Spelling], start: TokenPath, rows: int) -> Decoder[list[float]]:
    """Asks about at most `rows` paths at once. Labels of one token need nothing after the prompt's pass."""
    firsts = sorted({spelling.tokens[0] for spelling in spellings})
    scores = yield from ask(Score(path=start, tokens=firsts))
    first = dict(zip(firsts, scores.logprobs, strict=True))
    totals = np.full(1 + max(spelling.label for spelling in spellings), _LOG_NEVER)
    # Each label's most promising spelling comes first, and shows which of its others are negligible.
    best: dict[int, Spelling] = {}
    others = []
    for spelling in sorted(spellings, key=lambda spelling: -first[spelling.tokens[0]]):
        if best.setdefault(spelling.label, spelling) is not spelling:
            others.append(spelling)
    for due in (list(best.values()), others):
        due = [each for each in due if first[each.tokens[0]] > totals[each.label] + _LOG_NEGLIGIBLE]
        for spelling, rest in zip(due, (yield from _score_rests(due, start, rows)), strict=True):
            totals[spelling.label] = np.logaddexp(totals[spelling.label], first[spelling.tokens[0]] + rest)
    return totals.tolist()


def _score_rests(spellings: Sequence[Spelling], start: TokenPath, rows: int) -> Decoder[list[float]]:
    """The log-probability of each spelling, given its first token."""
    following: dict[Tokens, list[int]] = {}
    endings: dict[Tokens, TokenMask] = {}
    for spelling in spellings:
        for length, token in enumerate(spelling.tokens[1:], 1):
            following.setdefault(spelling.tokens[:length], []).append(token)
        if spelling.endings is not None:
            following.setdefault(spelling.tokens, [])
            endings[spelling.tokens] = spelling.endings
    steps: dict[Tokens, float] = {}
    ended: dict[Tokens, float] = {}
    # Sorted, so that paths which go on from one another share a row of the pass.
    paths = sorted(following)
    for place in range(0, len(paths), rows):
        batch = paths[place : place + rows]
        asked = [
            Score(path=start.then(*path), tokens=following[path], mask=endings.get(path)) for path in batch
        ]
        for path, scores in zip(batch, (yield from ask_all(asked)), strict=True):
            steps |= zip(((*path, token) for token in following[path]), scores.logprobs, strict=True)
            ended[path] = scores.mass
    return [
        sum(steps[each.tokens[:length]] for length in range(2, len(each.tokens) + 1))
        + ended.get(each.tokens, 0.0)
        for each in spellings
    ]
