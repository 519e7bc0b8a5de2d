"""What the mistakes among some rows prove about the error on new ones."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


def error_bound(mistakes: ArrayLike, rows: ArrayLike, significance: float) -> Floats:
    """The one-sided Clopper-Pearson upper bound, which is 1 where no row was right."""
    wrong, right = np.asarray(mistakes), np.subtract(rows, mistakes)
    return np.where(right > 0, stats.beta.isf(significance, wrong + 1, np.maximum(right, 1e-9)), 1.0)


def first_copies(inputs: Sequence[Hashable]) -> Flags:
    places = {each: place for place, each in reversed(list(enumerate(inputs)))}
    return np.isin(np.arange(len(inputs)), list(places.values()))


@dataclass(frozen=True)
class Rated:
    """For each row: the confidence in its answer, whether that is wrong, and whether its input is new."""

    confidence: Floats
    wrong: Flags
    distinct: Flags

    def __getitem__(self, rows: Flags) -> "Rated":
        return Rated(self.confidence[rows], self.wrong[rows], self.distinct[rows])

    def __len__(self) -> int:
        return len(self.confidence)

    def counts(self, thresholds: ArrayLike) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The mistakes and the rows that each threshold accepts."""
        mistakes, rows = (
            len(values) - np.searchsorted(np.sort(values), thresholds)
            for values in (self.confidence[self.wrong], self.confidence)
        )
        return mistakes, rows

    def bound(self, thresholds: ArrayLike, significance: float) -> Floats:
        """Holds whether a repeated input is a common one, which counts each time, or a mere copy."""
        each_time = error_bound(*self.counts(thresholds), significance)
        return np.maximum(each_time, error_bound(*self[self.distinct].counts(thresholds), significance))
