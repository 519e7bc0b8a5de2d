"""What aligned sampling has learned about one setup.

For a prefix u, theta(u) bounds from above the probability that the model, left alone from u, ends in a
valid text. It is 1 where nothing is known, and otherwise the sum of P(t|u) * theta(ut) over the legal
tokens t. Everything is float64 in log space. Only the model thread touches a trie.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from endpoint.decoding.logits import IMPOSSIBLE, Ids, draw
from endpoint.decoding.questions import Findings, Steering
from endpoint.decoding.reference import LegalOdds
from endpoint.decoding.tokens import TokenMask

# The rows of a node's table, which has a column for each listed token: its probability under the
# request's options, the model's own, and the bounds on what follows it.
TOKEN, LOGP, RAW, UPPER, LOWER = range(5)
ROWS = 5
# Python's objects for a node and its place in its parent, rounded up.
NODE_BYTES = 640
EDGE_BYTES = 8 * ROWS


class TrieNode:
    __slots__ = ("children", "rest", "settled", "table")

    def __init__(self, table: NDArray[np.float64], rest: float, settled: bool = False) -> None:
        self.table = table
        # The probability of all the legal tokens that are not listed.
        self.rest = rest
        self.children: dict[int, TrieNode] = {}
        # Until its parent's bound accounts for it, a node must be treated as unknown.
        self.settled = settled

    @property
    def tokens(self) -> Ids:
        return self.table[TOKEN].astype(np.intp)

    def upper(self) -> float:
        return float(np.logaddexp.reduce(self.table[LOGP] + self.table[UPPER], initial=self.rest))

    def lower(self) -> float:
        return float(np.logaddexp.reduce(self.table[LOGP] + self.table[LOWER], initial=IMPOSSIBLE))

    def draw(self, rng: np.random.Generator) -> tuple[int, float] | None:
        """A token by P * theta, with the model's log-probability. None stands for the unlisted ones."""
        edge = draw(np.append(self.table[LOGP] + self.table[UPPER], self.rest), rng.random)
        if edge is None or edge == self.table.shape[1]:
            return None
        return int(self.table[TOKEN, edge]), float(self.table[RAW, edge])


class Trie:
    def __init__(self, claim: Callable[[int], bool] = lambda size: True) -> None:
        """`claim` grants bytes. When it refuses, the trie stops growing and its bounds stay true."""
        self.root: TrieNode | None = None
        self.size = 0
        # How many requests have drawn from it. Resumed runs mix this into their seed.
        self.runs = 0
        # Probability that `distinct` took out of the bounds although it may be valid.
        self.withheld = 0.0
        self._claim = claim

    def grow(self, size: int) -> bool:
        if granted := self._claim(size):
            self.size += size
        return granted

    def bounds(self) -> tuple[float, float]:
        if self.root is None:
            return 0.0, 1.0
        upper = min(1.0, math.exp(self.root.upper()) + self.withheld)
        return min(upper, math.exp(self.root.lower())), upper


class Cursor:
    """One walk's place in a trie. What it learns reaches other walks when it settles."""

    def __init__(self, trie: Trie) -> None:
        self._trie = trie
        self._trail: list[tuple[TrieNode, int]] = []
        # Past the memory ceiling, or a token that cannot be listed, a walk goes on without the trie.
        self._lost = False

    def fork(self) -> "Cursor":
        twin = Cursor(self._trie)
        twin._trail = list(self._trail)
        twin._lost = self._lost
        return twin

    @property
    def node(self) -> TrieNode | None:
        if self._lost:
            return None
        if not self._trail:
            return self._trie.root
        parent, edge = self._trail[-1]
        return parent.children.get(edge)

    def weighted(self, within: TokenMask | None, passed_over: int = 0) -> Steering:
        """Weighs each token by its bound, and rules out the first `passed_over` that the node lists."""
        steering = self.unweighted(within, passed_over)
        if (node := self.node) is not None:
            steering.bias[passed_over:] = node.table[UPPER, passed_over:]
        return steering

    def unweighted(self, within: TokenMask | None, passed_over: int = 0) -> Steering:
        """Leaves out the bounds. It still names the listed tokens, which the findings have to speak for."""
        if (node := self.node) is None:
            return Steering(within)
        bias = np.zeros(node.table.shape[1])
        bias[:passed_over] = IMPOSSIBLE
        return Steering(within, node.tokens, bias)

    def observe(self, findings: Findings | LegalOdds) -> None:
        """Records the legal tokens' log-probabilities here, if this prefix is new."""
        if self._lost or self.node is not None:
            return
        tokens = findings.likeliest
        rest = findings.unlisted(tokens)
        if rest is None or not self._trie.grow(NODE_BYTES + EDGE_BYTES * len(tokens)):
            self._lost = True
            return
        node = TrieNode(_columns(tokens, findings), rest)
        if self._trail:
            parent, edge = self._trail[-1]
            parent.children[edge] = node
        else:
            self._trie.root = node

    def take(self, token: int, findings: Findings | LegalOdds | None = None) -> None:
        """Moves past `token`. `findings` are needed unless the node lists it."""
        if (node := self.node) is not None:
            if len(found := np.flatnonzero(node.table[TOKEN] == token)):
                self._trail.append((node, int(found[0])))
                return
            if findings is not None and findings.legal(token) > IMPOSSIBLE:
                rest = findings.unlisted(np.append(node.tokens, token))
                if rest is not None and self._trie.grow(EDGE_BYTES):
                    node.table = np.hstack([node.table, _columns(np.array([token]), findings)])
                    node.rest = rest
                    self._trail.append((node, node.table.shape[1] - 1))
                    return
        self._lost = True

    def end(self, *, valid: bool) -> None:
        """The last token ended the sample."""
        if not self._lost:
            node, edge = self._trail[-1]
            if valid:
                node.table[LOWER, edge] = 0.0
            else:
                node.table[UPPER, edge] = IMPOSSIBLE

    def withhold(self) -> None:
        """Nothing after the last token is wanted any more, valid or not."""
        if not self._lost:
            node, edge = self._trail[-1]
            reach = sum(parent.table[LOGP, taken] for parent, taken in self._trail)
            self._trie.withheld += math.exp(reach + node.table[UPPER, edge])
            node.table[UPPER, edge] = IMPOSSIBLE

    def settle(self) -> None:
        """Brings the bounds up to date, from this walk's end to the root."""
        for parent, edge in reversed(self._trail):
            if (child := parent.children.get(edge)) is not None:
                child.settled = True
                parent.table[UPPER, edge] = min(parent.table[UPPER, edge], child.upper())
                parent.table[LOWER, edge] = child.lower()
        if self._trie.root is not None:
            self._trie.root.settled = True


def _columns(tokens: Ids, findings: Findings | LegalOdds) -> NDArray[np.float64]:
    ids = tokens.tolist()
    table = np.zeros((ROWS, len(ids)))
    table[TOKEN] = tokens
    table[LOGP] = [findings.legal(token) for token in ids]
    table[RAW] = [findings.logprob(token) for token in ids]
    table[LOWER] = IMPOSSIBLE
    return table
