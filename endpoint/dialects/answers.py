"""From the probabilities of a question's labels to its answer. Every protocol's numbers come from here."""

from collections.abc import Sequence

from endpoint.dialects.exchange import Json
from endpoint.dialects.results import token_usage, warnings_of
from endpoint.events import LabelOdds, Reply
from endpoint.request import Question


def answer(question: Question, odds: LabelOdds) -> Json:
    """In the shape of /v1/decisions."""
    shares = odds.probabilities
    result: Json = {"type": question.kind, "name": question.name}
    labelled = list(zip(question.labels, shares, strict=True))
    if question.kind == "predicate":
        result["probability"] = shares[0]
    elif question.kind == "choice":
        result["choice"] = question.labels[odds.likeliest]
        result["confidence"] = _above_chance(shares)
        result["probabilities"] = [{"value": label, "probability": share} for label, share in labelled]
    else:
        result["score"] = sum(level * share for level, share in enumerate(shares))
        result["confidence"] = _closeness(shares, odds.likeliest)
        result["probabilities"] = [
            {"label": label, "value": level, "probability": share}
            for level, (label, share) in enumerate(labelled)
        ]
    if odds.accepted is not None:
        result["accepted"] = odds.accepted
    return result


def _above_chance(shares: Sequence[float]) -> float:
    """0 if all labels are equally likely, and 1 if one is certain."""
    count = len(shares)
    return max(0.0, (count * max(shares) - 1) / (count - 1)) if count > 1 else 1.0


def _closeness(shares: Sequence[float], likeliest: int) -> float:
    """1 less the mean distance from the likeliest level, over the spread of equally likely levels."""
    count = len(shares)
    spread = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    distance = sum(abs(level - likeliest) * share for level, share in enumerate(shares))
    return max(0.0, 1 - distance / spread) if spread else 1.0


def decision(questions: Sequence[Question], reply: Reply) -> Json:
    """The `answers`, the `usage` and any `warnings`."""
    finished = reply.samples[0].finished
    result = {
        "answers": [answer(*pair) for pair in zip(questions, finished.answers, strict=True)],
        "usage": token_usage(reply.started, finished, reply.ended),
    }
    return result | ({"warnings": warnings} if (warnings := warnings_of(reply)) else {})
