"""ASAp (Grammar-Aligned Decoding, arXiv 2405.21047): mask, and weigh each token by its bound."""

import numpy as np

from endpoint.decoding.aligned.trie import UPPER, Cursor, Node, Trie
from endpoint.decoding.logits import NEVER, Floats, draw, only
from endpoint.decoding.mask import Advance, masked_token, never_rejecting, remaining, stream_draft
from endpoint.decoding.outbox import Outbox
from endpoint.decoding.protocol import Steps, Walk
from endpoint.decoding.sample import Draft
from endpoint.decoding.task import Task

_STREAM = 1


def sample_asap(task: Task, outbox: Outbox, trie: Trie) -> Steps:
    run = trie.runs

    def walk(number: int) -> Walk:
        draft, cursor, rng = Draft(task), Cursor(trie), task.rng(_STREAM, run, number)
        try:
            yield from stream_draft(draft, lambda: _advance(task, outbox, draft, cursor, rng), outbox, "asap")
        finally:
            if draft.reason in (None, "time"):
                cursor.settle()

    return never_rejecting(task, outbox, walk)


def weighed(legal: Floats, node: Node | None) -> Floats:
    """P * theta for every token."""
    weights = legal.copy()
    if node is not None:
        weights[node.tokens] += node.table[UPPER]
    return weights


def _advance(task: Task, outbox: Outbox, draft: Draft, cursor: Cursor, rng: np.random.Generator) -> Advance:
    # Alternatives to report, and texts to avoid, both need the whole distribution.
    node = None if task.logprobs or task.distinct else cursor.node
    if node is not None and (known := node.draw(rng)):
        cursor.take(known[0])
        draft.push(*known)
    else:
        listed = None if node is None else node.tokens
        odds = draft.odds((yield draft.path))
        cursor.observe(odds.legal, odds.logprob)
        allowed = remaining(draft, outbox, odds.allowed)
        assert allowed is not None
        if not allowed.any():
            return False
        weights = only(weighed(odds.legal, cursor.node), allowed)
        if listed is not None:
            weights[listed] = NEVER
        token = draw(weights, rng)
        if token is None:
            # Truncation or the token limit left no valid ending. The bounds now steer later samples away.
            token = masked_token(task, odds, allowed, rng)
        cursor.take(token, odds.legal, odds.logprob)
        draft.push(token, odds.logprob(token), odds.top())
    if draft.reason:
        cursor.end(valid=draft.accepted)
        cursor.settle()
    return True
