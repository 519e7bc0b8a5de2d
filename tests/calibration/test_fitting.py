"""The promise, on made-up odds whose true error is known."""

import numpy as np
import pytest

pytest.importorskip("scipy")
from scipy import special, stats

from endpoint.cli.calibrate.fitting import SIGNIFICANCE, fit, least_rows

TRIALS = 100


def draw(random, rows, shares=(0.5, 0.3, 0.19, 0.01), skill=2.2):
    """The model is not sure enough, and leans to the last label, which is rare."""
    labels = random.choice(len(shares), rows, p=shares)
    evidence = skill * np.eye(len(shares))[labels] + random.normal(size=(rows, len(shares)))
    return special.softmax(evidence + 2 * np.eye(len(shares))[-1], axis=1), labels


def on_new_rows(fitted, max_error, probabilities, labels):
    """The coverage, and the error among the accepted."""
    threshold = fitted.threshold(max_error)
    scaled = fitted.scaling.apply(probabilities)
    accepted = scaled.max(axis=1) >= (2 if threshold is None else threshold)
    return accepted.mean(), (scaled.argmax(axis=1) != labels)[accepted].sum() / max(accepted.sum(), 1)


@pytest.mark.parametrize(("rows", "copies", "least_coverage"), [(500, 1, 0.65), (150, 5, 0.15)])
def test_the_promise_is_kept_and_useful_also_if_rows_are_copies(rows, copies, least_coverage):
    random = np.random.default_rng(0)
    new = draw(random, 10_000)
    results = []
    for _ in range(TRIALS):
        probabilities, labels = draw(random, rows)
        # Sorted by label, as many files are.
        order = np.tile(np.argsort(labels), copies)
        results.append(on_new_rows(fit(probabilities[order], labels[order], order), 0.08, *new))
    coverage, errors = np.transpose(results)
    assert (errors > 0.08).sum() <= stats.binom.isf(0.05, TRIALS, SIGNIFICANCE)
    assert coverage.mean() > least_coverage


def test_a_common_input_that_is_answered_wrongly_counts_each_time():
    labels = np.arange(400) % 2
    probabilities = np.where(np.eye(2)[labels], 0.99, 0.01)
    inputs = np.arange(400)
    assert fit(probabilities, labels, inputs).threshold(0.05) == 0
    probabilities[:80], labels[:80], inputs[:80] = (0.99, 0.01), 1, 0
    fitted = fit(probabilities, labels, inputs)
    assert on_new_rows(fitted, 0.05, probabilities, labels)[1] <= 0.05


def test_the_temperature_and_the_biases_are_found():
    random = np.random.default_rng(0)
    logits = random.normal(size=(20_000, 3))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    scaling = fit(special.softmax(2 * (logits + np.array([1, 0, -1])), axis=1), labels, range(20_000)).scaling
    assert scaling.temperature == pytest.approx(2, rel=0.08)
    assert scaling.biases == pytest.approx((-1, 0, 1), abs=0.1)


@pytest.mark.parametrize("max_error", [0.01, 0.05, 0.1, 0.3])
def test_the_least_rows_are_enough_if_all_are_right_and_one_fewer_is_not(max_error):
    least = least_rows(max_error, SIGNIFICANCE)
    sure = np.random.default_rng(0).uniform(0.9, 1, least)[:, None]
    labels = np.arange(least) % 2
    probabilities = np.where(np.eye(2)[labels], sure, 1 - sure)
    assert fit(probabilities, labels, range(least)).threshold(max_error) == 0
    assert fit(probabilities[1:], labels[1:], range(least - 1)).threshold(max_error) is None


def test_the_rows_that_are_said_to_be_needed_are_mostly_enough():
    random = np.random.default_rng(0)
    enough = []
    for _ in range(30):
        fitted = fit(*draw(random, 110), range(110))
        if fitted.threshold(0.04) is None and (needed := fitted.rows_needed(0.04)):
            assert needed > 110
            enough.append(fit(*draw(random, needed), range(needed)).threshold(0.04) is not None)
    assert len(enough) > 15 and np.mean(enough) > 0.5


def test_no_number_of_rows_is_enough_for_a_model_that_guesses():
    fitted = fit(*draw(np.random.default_rng(0), 400, skill=0), range(400))
    assert (fitted.threshold(0.05), fitted.rows_needed(0.05)) == (None, None)
