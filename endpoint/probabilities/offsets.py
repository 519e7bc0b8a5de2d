"""Where each token stands in a sample."""

import itertools

from endpoint.decoding.sample import SampleState
from endpoint.decoding.task import Task


def token_offsets(task: Task, sample: SampleState) -> list[int]:
    """Where in the text's bytes each of the sample's tokens starts."""
    pieces = [task.vocabulary.pieces[step.token] for step in sample.steps]
    matcher = SampleState(task).matcher
    if pieces and matcher:
        # The first token may lose its leading space.
        pieces[0] = matcher.text_of(sample.steps[0].token)
    return list(itertools.accumulate(map(len, pieces), initial=0))[:-1]
