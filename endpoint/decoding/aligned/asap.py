"""ASAp (Grammar-Aligned Decoding, arXiv 2405.21047): mask, and weigh each token by its bound."""

import numpy as np

from endpoint.decoding.aligned.trie import Cursor, Trie
from endpoint.decoding.logits import take_uniforms
from endpoint.decoding.mask import never_rejecting, stream_sample
from endpoint.decoding.outbox import Outbox
from endpoint.decoding.protocol import Decoder, ask
from endpoint.decoding.questions import Draw, Outcome, Steering
from endpoint.decoding.sample import SampleState
from endpoint.decoding.task import Task
from endpoint.decoding.tokens import TokenMask

_STREAM = 1


def sample_asap(task: Task, outbox: Outbox, trie: Trie) -> Decoder[None]:
    run = trie.runs

    def walk(number: int) -> Decoder[None]:
        sample = SampleState(task)
        cursor = Cursor(trie)
        rng = task.rng(_STREAM, run, number)
        try:
            yield from stream_sample(
                sample, lambda: _advance(task, outbox, sample, cursor, rng), outbox, "asap"
            )
        finally:
            if sample.reason in (None, "time"):
                cursor.settle()

    return never_rejecting(task, outbox, walk)


def _advance(
    task: Task, outbox: Outbox, sample: SampleState, cursor: Cursor, rng: np.random.Generator
) -> Decoder[bool]:
    # Alternatives to report, and texts to avoid, both need the whole distribution.
    node = None if task.logprobs or task.distinct else cursor.node
    if node is not None and (known := node.draw(rng)):
        cursor.take(known[0])
        sample.push(*known)
    else:
        # The node's own draw chose none of the tokens that it lists, so the survey must leave them out.
        passed_over = 0 if node is None else len(node.tokens)

        def steer(mask: TokenMask | None) -> Steering:
            return cursor.weighted(outbox.remaining(sample, mask), passed_over)

        survey = sample.survey(rng, steer)
        findings = yield from ask(survey)
        cursor.observe(findings)
        if (token := findings.draw()) is not None:
            outcome = Outcome(token, findings.logprob(token), findings.top)
        else:
            allowed = outbox.remaining(sample, survey.mask)
            if allowed is None or allowed.empty:
                return False
            # Truncation or the token limit left no valid ending. The bounds now steer later samples away.
            uniforms = take_uniforms(rng, allowed.size)
            draw = Draw(task=task, path=survey.path, mask=allowed, output=survey.output, uniforms=uniforms)
            outcome = yield from ask(draw)
        cursor.take(outcome.token, findings)
        sample.push(*outcome)
    if sample.reason:
        cursor.end(valid=sample.accepted)
        cursor.settle()
    return True
