"""An adapter's outcomes, summed up. The fields of `AdapterScores` are the keys of `--json`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from endpoint.cli.evaluation.judging import FieldOutcome, RowOutcome
from endpoint.cli.evaluation.risk import Rated, first_copies

HANDOVER_SHARES = (0.05, 0.1, 0.2, 0.3, 0.5)
_BINS = 10


@dataclass(frozen=True)
class ConfidenceBin:
    rows: int
    confidence: float
    accuracy: float


@dataclass(frozen=True)
class Handover:
    """Rows with a confidence below `threshold` go to a person. `accuracy` is that of the others."""

    threshold: float
    handed_over: float
    accuracy: float
    # On new rows. It holds for all thresholds at once, so any of them may be picked.
    accuracy_at_least: float


@dataclass(frozen=True)
class FieldScores:
    accuracy: float | None
    calibration_error: float | None


@dataclass(frozen=True)
class AdapterScores:
    rows: int
    valid: float | None
    cut_off: float | None
    accuracy: float
    accuracy_interval: tuple[float, float]
    exact_match: float | None
    calibration_error: float | None
    # Under a calibration: the share of its answers that are accepted, and the error among those.
    accepted: float | None
    accepted_error: float | None
    fields: dict[str, FieldScores]
    reliability: list[ConfidenceBin]
    # One for each of `HANDOVER_SHARES`.
    handover: list[Handover]


def score(outcomes: Sequence[RowOutcome]) -> AdapterScores:
    right = stats.binomtest(sum(outcome.right for outcome in outcomes), len(outcomes))
    interval = right.proportion_ci(confidence_level=0.95, method="wilson")
    fields = {}
    for pointer in filter(None, outcomes[0].fields):
        column = [outcome.fields[pointer] for outcome in outcomes]
        fields[pointer] = FieldScores(_share([each.right for each in column]), _calibration_error(column))
    has_confidence = any(outcome.confidence is not None for outcome in outcomes)
    rows = rated(outcomes)
    answers = [field for outcome in outcomes for field in outcome.fields.values()]
    return AdapterScores(
        rows=len(outcomes),
        valid=_share([outcome.valid for outcome in outcomes if outcome.valid is not None]),
        cut_off=_share([outcome.cut_off for outcome in outcomes]),
        accuracy=float(right.statistic),
        accuracy_interval=(float(interval.low), float(interval.high)),
        exact_match=_share([outcome.exact for outcome in outcomes]),
        calibration_error=_calibration_error(outcomes),
        accepted=_share([each.accepted for each in answers if each.accepted is not None]),
        accepted_error=_share([not each.right for each in answers if each.accepted]),
        fields=fields,
        reliability=_reliability(outcomes),
        handover=[handover(rows, share) for share in HANDOVER_SHARES] if has_confidence else [],
    )


def rated(outcomes: Sequence[RowOutcome]) -> Rated:
    """A row with no confidence is the first to be handed over."""
    return Rated(
        np.array([outcome.confidence or 0.0 for outcome in outcomes]),
        np.array([not outcome.right for outcome in outcomes]),
        first_copies([outcome.example.input for outcome in outcomes]),
    )


def handover(rows: Rated, share: float) -> Handover:
    """The threshold is one row's confidence, picked by its rank alone, and the other rows score it.

    A new row falls below the k-th lowest of n confidences with a probability of at most k / (n + 1).
    """
    threshold = 0.0
    if len(rows) > 1 and (rank := int(share * (len(rows) + 1))):
        chosen = np.argsort(rows.confidence, kind="stable")[rank - 1]
        threshold = float(rows.confidence[chosen])
        rows = rows[np.arange(len(rows)) != chosen]
    mistakes, kept = map(int, rows.counts(threshold))
    error_at_most = float(rows.bound(threshold, 0.05 / len(HANDOVER_SHARES)))
    return Handover(threshold, 1 - kept / len(rows), 1 - mistakes / kept, 1 - error_at_most)


def _share(flags: Sequence[bool]) -> float | None:
    return sum(flags) / len(flags) if flags else None


def _reliability(outcomes: Sequence[RowOutcome | FieldOutcome]) -> list[ConfidenceBin]:
    sure_of = [outcome for outcome in outcomes if outcome.confidence is not None]
    if not sure_of:
        return []
    confidences = np.clip(np.array([outcome.confidence for outcome in sure_of]), 0, 1)
    columns = [np.ones(len(sure_of)), confidences, [float(outcome.right) for outcome in sure_of]]
    sums = stats.binned_statistic(confidences, columns, "sum", bins=_BINS, range=(0, 1)).statistic
    return [
        ConfidenceBin(int(rows), sure / rows, right / rows) for rows, sure, right in sums.T.tolist() if rows
    ]


def _calibration_error(outcomes: Sequence[RowOutcome | FieldOutcome]) -> float | None:
    """The expected calibration error: the mean gap between confidence and accuracy, over equal bins."""
    bins = _reliability(outcomes)
    if not bins:
        return None
    gaps = [abs(each.confidence - each.accuracy) for each in bins]
    return float(np.average(gaps, weights=[each.rows for each in bins]))
