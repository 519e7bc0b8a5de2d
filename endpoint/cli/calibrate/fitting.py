"""Learn then Test (Angelopoulos et al. 2021) for the error among accepted answers.

A quarter of the rows fits the odds and lists the thresholds to try, from strict to lax. The other rows test
them in that order, up to the first that fails. In a fixed sequence each test may use the whole significance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from endpoint.calibration import Scaling, floored_log
from endpoint.cli.evaluation.risk import Flags, Floats, Rated, error_bound, first_copies

SIGNIFICANCE = 0.05
# One distinct row in this many is fitted on.
_FITTED_ONE_IN = 4
_MOST_THRESHOLDS = 50
# The standard deviation of the prior on each bias and on the inverse temperature. Without one, a label with
# few rows or none would get an infinite bias.
_PRIOR = 2.0


@dataclass(frozen=True)
class Fitted:
    scaling: Scaling
    # The two parts of the rows, under that scaling.
    tested: Rated
    fitted: Rated
    significance: float

    def threshold(self, max_error: float) -> float | None:
        """The lowest that passes, or None."""
        thresholds = self._sequence(max_error)
        passes = self.tested.bound(thresholds, self.significance) <= max_error
        passed = int(np.cumprod(passes).sum())
        return float(thresholds[passed - 1]) if passed else None

    def _sequence(self, max_error: float) -> Floats:
        """Starts where the fitted odds expect the surest pass. A stricter start has too few rows to pass."""
        confidence = self.fitted.confidence
        steps = np.linspace(0, 1, _MOST_THRESHOLDS, endpoint=False)[1:]
        thresholds = np.unique([0.0, *np.quantile(confidence, steps)])[::-1]
        accepted = confidence >= thresholds[:, None]
        rows = accepted.mean(axis=1) * self.tested.distinct.sum()
        mistakes = rows * (accepted @ (1 - confidence)) / accepted.sum(axis=1)
        p_values = special.betainc(rows - mistakes, mistakes + 1, 1 - max_error)
        # With a margin, since the share that a threshold accepts is itself an estimate.
        p_values[:-1][rows[:-1] < 1.25 * _flawless_rows(max_error, self.significance)] = np.inf
        return thresholds[np.argmin(p_values) :]

    def rows_needed(self, max_error: float) -> int | None:
        """An estimate, if more rows are like these. None if no threshold's error is below `max_error`."""
        rows = self.tested[self.tested.distinct]
        mistakes, accepted = rows.counts(np.unique(rows.confidence))
        # The error of a handful of rows is luck.
        telling = accepted >= max(len(rows) / 10, min(len(rows), 20))
        for factor in 1.25 ** np.arange(1, 32):
            # Half a mistake more, as the best of many thresholds looks better than it is.
            bounds = error_bound(factor * (mistakes + 0.5), factor * (accepted + 0.5), self.significance)
            if (bounds[telling] <= max_error).any():
                return int(float(f"{factor * (len(rows) + len(self.fitted)):.2g}"))
        return None


def least_rows(max_error: float, significance: float) -> int:
    """How many distinct rows it takes if every answer is right."""
    tested = _flawless_rows(max_error, significance)
    return tested + math.ceil(tested / (_FITTED_ONE_IN - 1))


def _flawless_rows(max_error: float, significance: float) -> int:
    return math.ceil(math.log(significance) / math.log1p(-max_error))


def fit(
    probabilities: Floats, labels: NDArray[np.intp], inputs: Sequence[str], significance: float = SIGNIFICANCE
) -> Fitted:
    """`probabilities` is [rows, labels], and `labels` has each row's right column, or -1 if it has none."""
    distinct = first_copies(inputs)
    # Seeded, so that running it again is not a second try at the same test. Never in the file's own order,
    # which may be that of the labels.
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(distinct))
    is_fitted: Flags = np.isin(np.arange(len(labels)), shuffled[::_FITTED_ONE_IN])
    usable = is_fitted & (labels >= 0)
    scaling = _scaling(floored_log(probabilities[usable]), labels[usable])
    scaled = scaling.apply(probabilities)
    rows = Rated(scaled.max(axis=1), scaled.argmax(axis=1) != labels, distinct)
    return Fitted(scaling, rows[~is_fitted], rows[is_fitted], significance)


def _scaling(logits: Floats, labels: NDArray[np.intp]) -> Scaling:
    """The likeliest temperature and biases. The loss is convex in the biases and the inverse temperature."""
    count = logits.shape[1]
    truth = np.eye(count)[labels]
    # Standardized, so that the prior suits any model. It draws the biases towards cancelling the model's mean
    # leaning to each label.
    leaning = logits.mean(axis=0) if len(logits) else np.zeros(count)
    spread = max(float((logits - leaning).std(axis=1).mean()), 1e-3) if len(logits) else 1.0
    centred = (logits - leaning) / spread
    start = np.append(1.0, np.zeros(count))

    def loss(weights: Floats) -> tuple[float, Floats]:
        predicted = special.log_softmax(weights[0] * centred + weights[1:], axis=1)
        excess = np.exp(predicted) - truth
        pull = (weights - start) / _PRIOR**2
        gradient = np.append((excess * centred).sum(), excess.sum(axis=0)) + pull
        return -(predicted * truth).sum() + pull @ (weights - start) / 2, gradient

    bounds = [(0.01, 100), *[(None, None)] * count]
    slope, *biases = optimize.minimize(loss, start, jac=True, bounds=bounds).x.tolist()
    shifted = np.array(biases) - slope / spread * leaning
    return Scaling(spread / slope, tuple((shifted - shifted.mean()).tolist()))
