"""The report's two plots, as data URLs. They hold none of the user's text: the page has their legend."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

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
