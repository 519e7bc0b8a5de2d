"""Summing the probabilities of outcomes over every tokenization, likeliest prefixes first.

The search keeps the probability that has reached each outcome, and a frontier of token prefixes that it has
not followed yet. A prefix can add at most its own probability to the outcomes in its reach. That bounds each
outcome's share from both sides, and the search ends when the bounds are close.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from endpoint.decoding.protocol import Decoder
from endpoint.decoding.questions import Score

Shares = NDArray[np.float64]

# The manual promises 0.005. The rest is left for the rounding of the model's arithmetic.
TOLERANCE = 0.004
# Among a thousand outcomes, nearly all are within the tolerance of zero. This keeps their sum honest too.
_MOST_UNEXPLORED = 0.05
# A pass costs about as much as this many rows, so a round may take them even if it might do without.
_CHEAP_ROWS = 6
# These are constants, and not the batch's size, so that the result does not depend on the deployment.
_MOST_ROWS = 64
_LONGEST_LOOKAHEAD = 32
MOST_PREFIXES = 50_000


class Ending(NamedTuple):
    outcome: int
    # The log-probability of getting there from the prefix before it.
    logprob: float


class Extension(NamedTuple):
    token: int
    logprob: float
    # The outcomes that may still follow.
    reach: range


class Prefix(ABC):
    """A node in the tree of tokenizations."""

    def __init__(self, question: Score | None) -> None:
        # What `split` must know first. None if it needs nothing from the model.
        self.question = question
        # A token limit forbids following it, so its probability stays unassigned.
        self.is_cut_off = False
        # The longer prefixes that have been built so far.
        self.children: dict[int, Self] = {}

    @property
    def is_ready(self) -> bool:
        return self.question is None or self.question.answer is not None

    def then(self, token: int) -> Self:
        if token not in self.children:
            self.children[token] = self._extended(token)
        return self.children[token]

    def along(self, tokens: Iterable[int]) -> list[Self]:
        """The prefixes that `tokens` lead through, as far as the search would ask about them."""
        found = []
        prefix = self
        for token in itertools.islice(tokens, _LONGEST_LOOKAHEAD):
            if prefix.question is None or token not in prefix.question.tokens:
                break
            prefix = prefix.then(token)
            found.append(prefix)
        return found

    @abstractmethod
    def split(self, logprob: float) -> Iterable[Ending | Extension]:
        """Where its probability goes. It is called once, with the prefix's own log-probability."""

    @abstractmethod
    def lookahead(self, logprob: float) -> Iterable[int]:
        """Tokens that are likely to follow. Asking about them in the same pass saves further passes."""

    @abstractmethod
    def _extended(self, token: int) -> Self: ...


# One row for each prefix of the frontier. `parent` is a place in the list of the prefixes that were split.
_ROW = np.dtype([("logprob", float), ("first", int), ("stop", int), ("parent", int), ("token", int)])
_ROOT = -1


class Search:
    def __init__(self, root: Prefix, outcomes: int) -> None:
        self._root = root
        self._reached = np.full(outcomes, -np.inf)
        self._frontier = np.array([(0.0, 0, outcomes, _ROOT, 0)], _ROW)
        self._cut_off = np.zeros(0, _ROW)
        self._parents: list[Prefix] = []

    @property
    def total(self) -> float:
        """The probability that has reached any outcome."""
        return min(1.0, math.exp(np.logaddexp.reduce(self._reached)))

    @property
    def found_any(self) -> bool:
        return bool(np.isfinite(self._reached).any())

    @property
    def is_settled(self) -> bool:
        """Whether every share is within the tolerance of the truth."""
        return self._is_close(self._unassigned)

    @property
    def is_too_large(self) -> bool:
        return len(self._parents) >= MOST_PREFIXES

    def run(self) -> Decoder[None]:
        """If time runs out, the shares and their bounds still hold."""
        while len(self._frontier) and not self.is_too_large and not self._is_close(self._frontier):
            places = self._likeliest()
            rows = self._frontier[places]
            prefixes = []
            for row in rows:
                prefix = self._prefix_of(row)
                prefixes += [prefix, *prefix.along(prefix.lookahead(row["logprob"]))]
            yield [prefix.question for prefix in prefixes if prefix.question]
            self._frontier = np.delete(self._frontier, places)
            self._split(rows)

    def shares(self) -> Shares:
        """Each outcome's probability, given that there is one."""
        reached, possible, _, _ = self._weights(self._unassigned)
        weights = reached if reached.any() else possible
        return weights / (weights.sum() or 1.0)

    def bounds(self) -> tuple[Shares, Shares]:
        return self._bounds(self._unassigned)

    @property
    def _unassigned(self) -> NDArray[np.void]:
        return np.concatenate([self._frontier, self._cut_off])

    def _prefix_of(self, row: np.void) -> Prefix:
        return self._root if row["parent"] == _ROOT else self._parents[row["parent"]].then(int(row["token"]))

    def _split(self, rows: NDArray[np.void]) -> None:
        """Follows these prefixes, and then the longer ones whose answers were asked for ahead."""
        waiting = []
        cut_off = []
        ready = [(self._prefix_of(row), row.item()) for row in rows]
        for prefix, row in ready:
            if prefix.is_cut_off:
                cut_off.append(row)
                continue
            branches = list(prefix.split(row[0]))
            # A question holds a mask, which is large.
            prefix.question = None
            self._parents.append(prefix)
            for branch in branches:
                logprob = row[0] + branch.logprob
                if isinstance(branch, Ending):
                    self._reached[branch.outcome] = np.logaddexp(self._reached[branch.outcome], logprob)
                elif logprob > -math.inf:
                    parent = len(self._parents) - 1
                    longer = (logprob, branch.reach.start, branch.reach.stop, parent, branch.token)
                    child = prefix.children.get(branch.token)
                    if child and child.is_ready:
                        ready.append((child, longer))
                    else:
                        waiting.append(longer)
        self._frontier = np.concatenate([self._frontier, np.array(waiting, _ROW)])
        self._cut_off = np.concatenate([self._cut_off, np.array(cut_off, _ROW)])

    def _likeliest(self) -> NDArray[np.intp]:
        """The places in the frontier of the prefixes to follow next."""
        logprobs = self._frontier["logprob"]
        count = min(_MOST_ROWS, len(logprobs))
        places = np.argpartition(-logprobs, count - 1)[:count]
        places = places[np.argsort(-logprobs[places], kind="stable")]
        scale = max(logprobs.max(), self._reached.max())
        reached = np.exp(self._reached - scale).sum()
        unexplored = np.exp(logprobs - scale).sum()
        weights = np.exp(logprobs[places] - scale)
        # What the frontier would still weigh if the round stopped short of each of these.
        left = unexplored - (weights.cumsum() - weights)
        surely_needed = np.count_nonzero(left > TOLERANCE * (reached + unexplored))
        maybe_needed = np.count_nonzero(left > TOLERANCE * reached)
        return places[: max(1, surely_needed, min(maybe_needed, _CHEAP_ROWS))]

    def _weights(self, rows: NDArray[np.void]) -> tuple[Shares, Shares, Shares, float]:
        """On one scale: what each outcome has, may gain, and alone may gain; and all that is unassigned."""
        scale = max(rows["logprob"].max(initial=-np.inf), self._reached.max())
        if scale == -np.inf:
            scale = 0.0
        weights = np.exp(rows["logprob"] - scale)
        size = len(self._reached) + 1
        changes = np.bincount(rows["first"], weights, size) - np.bincount(rows["stop"], weights, size)
        possible = np.maximum(changes.cumsum()[:-1], 0)
        has_one_outcome = rows["stop"] - rows["first"] == 1
        own = np.bincount(rows["first"], weights * has_one_outcome, size)[:-1].astype(np.float64)
        return np.exp(self._reached - scale), possible, own, float(weights.sum())

    def _bounds(self, rows: NDArray[np.void]) -> tuple[Shares, Shares]:
        reached, possible, own, unassigned = self._weights(rows)
        total = reached.sum()
        if not total:
            return np.zeros_like(reached), np.ones_like(reached)
        # A share is least if all that can go to other outcomes does, and most if it gains all that it can.
        least = reached / (total + np.maximum(unassigned - own, 0))
        most = (reached + possible) / (total + possible)
        return least, most

    def _is_close(self, rows: NDArray[np.void]) -> bool:
        reached, _, _, unassigned = self._weights(rows)
        if not reached.any() or unassigned > _MOST_UNEXPLORED * reached.sum():
            return False
        shares = reached / reached.sum()
        least, most = self._bounds(rows)
        error_of_total = np.exp(rows["logprob"]).sum()
        return bool(max((shares - least).max(), (most - shares).max(), error_of_total) <= TOLERANCE)
