"""An adapter's outcomes, summed up. The fields of `AdapterScores` are the keys of `--json`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from endpoint.cli.evaluation.judging import FieldOutcome, RowOutcome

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


@dataclass(frozen=True)
class FieldScores:
    accuracy: float
    calibration_error: float | None


@dataclass(frozen=True)
class AdapterScores:
    rows: int
    valid: float | None
    cut_off: float
    accuracy: float
    accuracy_interval: tuple[float, float]
    exact_match: float
    calibration_error: float | None
    fields: dict[str, FieldScores]
    reliability: list[ConfidenceBin]
    # For each of `HANDOVER_SHARES`, the highest threshold that hands over no more than that.
    handover: list[Handover]


def score(outcomes: Sequence[RowOutcome]) -> AdapterScores:
    right = stats.binomtest(sum(outcome.right for outcome in outcomes), len(outcomes))
    interval = right.proportion_ci(confidence_level=0.95, method="wilson")
    verdicts = [outcome.valid for outcome in outcomes if outcome.valid is not None]
    fields = {}
    for pointer in filter(None, outcomes[0].fields):
        column = [outcome.fields[pointer] for outcome in outcomes]
        fields[pointer] = FieldScores(_share([each.right for each in column]), _calibration_error(column))
    curve = handover_curve(outcomes)
    return AdapterScores(
        rows=len(outcomes),
        valid=_share(verdicts) if verdicts else None,
        cut_off=_share([outcome.cut_off for outcome in outcomes]),
        accuracy=float(right.statistic),
        accuracy_interval=(float(interval.low), float(interval.high)),
        exact_match=_share([outcome.exact for outcome in outcomes]),
        calibration_error=_calibration_error(outcomes),
        fields=fields,
        reliability=_reliability(outcomes),
        handover=[_last_within(curve, share) for share in HANDOVER_SHARES] if curve else [],
    )


def handover_curve(outcomes: Sequence[RowOutcome]) -> list[Handover]:
    """One point for each confidence that occurs. A row with none is the first to be handed over."""
    if all(outcome.confidence is None for outcome in outcomes):
        return []
    confidences = np.array([outcome.confidence or 0.0 for outcome in outcomes])
    order = np.argsort(confidences)
    right = np.array([outcome.right for outcome in outcomes])[order]
    right_from = np.cumsum(right[::-1])[::-1]
    thresholds, rows_below = np.unique(confidences[order], return_index=True)
    curve = []
    for threshold, below in zip(thresholds.tolist(), rows_below.tolist(), strict=True):
        accuracy = float(right_from[below]) / (len(outcomes) - below)
        curve.append(Handover(threshold, below / len(outcomes), accuracy))
    return curve


def _last_within(curve: Sequence[Handover], share: float) -> Handover:
    return [point for point in curve if point.handed_over <= share][-1]


def _share(flags: Sequence[bool]) -> float:
    return sum(flags) / len(flags)


def _reliability(outcomes: Sequence[RowOutcome | FieldOutcome]) -> list[ConfidenceBin]:
    rated = [outcome for outcome in outcomes if outcome.confidence is not None]
    if not rated:
        return []
    confidences = np.clip(np.array([outcome.confidence for outcome in rated]), 0, 1)
    columns = [np.ones(len(rated)), confidences, [float(outcome.right) for outcome in rated]]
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
