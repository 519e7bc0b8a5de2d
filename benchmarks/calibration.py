"""Whether `endpoint calibrate` keeps its promise on real rows: python -m benchmarks.calibration FOLDER

FOLDER has the log-probabilities that `python -m benchmarks.decisions --only accuracy --save FOLDER` wrote.
Each split calibrates on a random half of the rows, and the other half are the new rows.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.pairing import print_table
from endpoint.cli.calibrate.fitting import fit


def one_split(probabilities, labels, limits, random):
    """For each limit: how many new rows are accepted, how many of those are wrong, and the error on all."""
    known, new = np.array_split(random.permutation(len(labels)), 2)
    fitted = fit(probabilities[known], labels[known], known)
    scaled = fitted.scaling.apply(probabilities)
    wrong = scaled.argmax(axis=1) != labels
    for limit in limits:
        threshold = fitted.threshold(limit)
        accepted = scaled.max(axis=1) >= (np.inf if threshold is None else threshold)
        yield accepted[new].sum(), (accepted & wrong)[new].sum(), wrong[new].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=200)
    parser.add_argument("--max-errors", type=float, nargs="+", default=[0.05, 0.1, 0.2, 0.3])
    args = parser.parse_args()
    table = []
    for file in sorted(args.folder.glob("*.json")):
        saved = json.loads(file.read_text())
        probabilities = np.exp(saved["logprobs"])
        labels = np.array([saved["labels"].index(label) for label in saved["truth"]])
        random = np.random.default_rng(0)
        splits = [list(one_split(probabilities, labels, args.max_errors, random)) for _ in range(args.splits)]
        before = (probabilities.argmax(axis=1) != labels).mean()
        for limit, (accepted, mistakes, error) in zip(
            args.max_errors, np.transpose(splits, (1, 2, 0)), strict=True
        ):
            above = mistakes > limit * accepted
            # The new rows are a sample too, so their error may be above a limit that the true error keeps.
            beyond_noise = stats.binom.sf(mistakes - 1, accepted, limit) < 0.05
            shares = [
                (accepted > 0).mean(),
                accepted.mean() / (len(labels) // 2),
                above.mean(),
                beyond_noise.mean(),
            ]
            errors = f"{before:.0%}, {error.mean():.0%}"
            table.append(
                [file.stem, str(len(labels)), errors, f"{limit:.0%}", *(f"{each:.1%}" for each in shares)]
            )
    titles = ["Model and set", "Rows", "Error, raw and fitted", "Limit", "Found a threshold", "Mean coverage"]
    print_table([*titles, "Above the limit", "Beyond noise"], table)


if __name__ == "__main__":
    main()
