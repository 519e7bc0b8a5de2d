"""The decoder of a request's answer, with whatever is to be computed about it."""

from collections.abc import Callable
from dataclasses import replace

from endpoint.calibration import CalibratedQuestion
from endpoint.decoding.aligned.trie import Trie
from endpoint.decoding.decode import decode
from endpoint.decoding.protocol import Decoder
from endpoint.decoding.sample import SampleState
from endpoint.decoding.task import Task
from endpoint.errors import RequestError
from endpoint.events import Event
from endpoint.probabilities.choices import score_choices
from endpoint.probabilities.conflict import ConflictReview
from endpoint.probabilities.fields import score_fields
from endpoint.request import Request


def check_probabilities(request: Request) -> None:
    if not request.probabilities:
        return
    if request.tools is not None:
        raise RequestError("probabilities", "cannot be computed for tool calls; send a JSON Schema instead")
    if request.constraint is None or request.constraint.kind not in ("choice", "json"):
        reason = 'needs a grammar of type "choice" or "json"; send one, or leave probabilities out'
        raise RequestError("probabilities", reason)
    if scores_choices(request) and request.n > 1:
        raise RequestError("n", "the probabilities of choices are computed, not drawn; leave out n")


def scores_choices(request: Request) -> bool:
    """Whether the answer is computed, with nothing drawn."""
    return request.probabilities and request.constraint is not None and request.constraint.kind == "choice"


def answer(
    request: Request,
    task: Task,
    trie: Trie | None,
    emit: Callable[[Event], None],
    calibrated: CalibratedQuestion | None = None,
) -> Decoder[None]:
    """Emits the samples and then `Ended`."""
    if request.constraint is None or task.token_grammar:
        return decode(task, trie, emit)
    if scores_choices(request):
        return score_choices(task, request.constraint.source, emit, calibrated)
    look_for_conflict = ConflictReview(task)

    def review(sample: SampleState) -> Decoder[None]:
        if request.probabilities:
            yield from score_fields(task, sample)
        yield from look_for_conflict(sample)

    return decode(replace(task, records=True), trie, emit, review)
