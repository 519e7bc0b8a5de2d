"""The report's plots, as data URLs. They hold none of the user's text: the page names the adapters."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from endpoint.cli.calibrate.promises import Promise
from endpoint.cli.evaluation.risk import Rated
from endpoint.cli.evaluation.scores import ConfidenceBin

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = ("#e69f00", "#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000")


def colour(place: int) -> str:
    return _COLOURS[place % len(_COLOURS)]


def reliability_plot(series: Sequence[Sequence[ConfidenceBin]]) -> str:
    figure, axes = _frame("Confidence", "Accuracy")
    axes.plot([0, 1], [0, 1], color="#8a93a6", linestyle="--", linewidth=1)
    for place, bins in enumerate(series):
        total = sum(each.rows for each in bins)
        confidences = [each.confidence for each in bins]
        accuracies = [each.accuracy for each in bins]
        areas = [12 + 400 * each.rows / total for each in bins]
        axes.plot(confidences, accuracies, color=colour(place), linewidth=1, alpha=0.5)
        axes.scatter(confidences, accuracies, areas, color=colour(place), alpha=0.85, clip_on=False, zorder=3)
    return _data_url(figure)


def handover_plot(series: Sequence[Rated]) -> str:
    figure, axes = _frame("Rows handed to a person", "Accuracy of the others")
    for place, rows in enumerate(series):
        mistakes, kept = rows.counts(np.unique(rows.confidence))
        axes.plot(1 - kept / len(rows), 1 - mistakes / kept, color=colour(place), marker="o", markevery=[0])
    return _data_url(figure)


def coverage_plot(promise: Promise) -> str:
    figure, axes = _frame("Coverage: the share of answers that are accepted", "Error among them")
    rows, threshold = promise.fitted.tested, promise.question.threshold
    thresholds = np.unique(rows.confidence)
    mistakes, accepted = rows.counts(thresholds)
    bounds = rows.bound(thresholds, promise.fitted.significance)
    axes.fill_between(accepted / len(rows), mistakes / accepted, bounds, color=colour(1), alpha=0.15, lw=0)
    axes.plot(accepted / len(rows), bounds, color=colour(1), linewidth=0.8, label="Upper bound")
    axes.plot(
        accepted / len(rows), mistakes / accepted, color=colour(1), linewidth=2, label="On the test rows"
    )
    axes.axhline(promise.max_error, color=colour(5), linestyle="--", linewidth=1, label="--max-error")
    if threshold is not None:
        axes.axvline(int(rows.counts(threshold)[1]) / len(rows), color=colour(2), label="The threshold")
    top = min(1, max(2.5 * promise.max_error, 1.5 * bounds[0]))
    axes.set_ylim(-0.03 * top, 1.03 * top)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize="small", columnspacing=1)
    return _data_url(figure)


def _frame(across: str, up: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.2, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel=across, ylabel=up, xlim=(-0.02, 1.02), ylim=(-0.03, 1.03))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(color="#e6e9f0")
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _data_url(figure: Figure) -> str:
    drawing = io.BytesIO()
    figure.savefig(drawing, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(drawing.getvalue()).decode()
