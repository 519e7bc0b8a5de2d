"""The scores as a table with a column for each adapter, for the terminal and for the report."""

import math
from collections.abc import Callable, Mapping

from endpoint.cli.evaluation.scores import HANDOVER_SHARES, AdapterScores, Handover

Table = list[list[str]]
HANDOVER_TITLE = "Accuracy of the other rows, if those below a confidence go to a person"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def probability(value: float | None) -> str:
    """Rounded down, so that a threshold keeps the rows that it was measured with."""
    if value is None:
        return "-"
    digits = 3 if 0.001 <= value <= 0.99 else 6
    return f"{math.floor(value * 10**digits) / 10**digits:.{digits}f}"


def summary(scores: Mapping[str, AdapterScores]) -> Table:
    table = [["", *scores]]

    def add(title: str, cell: Callable[[AdapterScores], str]) -> None:
        table.append([title, *map(cell, scores.values())])

    add("rows", lambda each: str(each.rows))
    add("valid", lambda each: percent(each.valid))
    if any(each.cut_off for each in scores.values()):
        add("cut off", lambda each: percent(each.cut_off))
    add("exact match", lambda each: percent(each.exact_match))
    add("accuracy", lambda each: percent(each.accuracy))
    add("  95% interval", lambda each: " to ".join(f"{end:.0%}" for end in each.accuracy_interval))
    for pointer in next(iter(scores.values())).fields:
        table.append([f"  {pointer}", *(percent(each.fields[pointer].accuracy) for each in scores.values())])
    add("calibration error", lambda each: percent(each.calibration_error))
    if any(each.accepted is not None for each in scores.values()):
        add("accepted", lambda each: percent(each.accepted))
        add("  error among those", lambda each: percent(each.accepted_error))
    return table


def handovers(scores: Mapping[str, AdapterScores]) -> Table:
    """Empty if no answer has a confidence."""
    rated = {name: each.handover for name, each in scores.items() if each.handover}
    if not rated:
        return []
    table = [["handed over", *rated]]
    for place, share in enumerate(HANDOVER_SHARES):
        table.append([f"up to {share:.0%}", *(_handover(points[place]) for points in rated.values())])
    return table


def _handover(point: Handover) -> str:
    at_least = math.floor(100 * point.accuracy_at_least)
    return f"{percent(point.accuracy)}, at least {at_least}% (below {probability(point.threshold)})"


def as_text(scores: Mapping[str, AdapterScores]) -> str:
    text = _aligned(summary(scores))
    if routing := handovers(scores):
        text += f"\n\n{HANDOVER_TITLE}\n{_aligned(routing)}"
    return text


def _aligned(table: Table) -> str:
    first_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = []
    for title, *cells in table:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("   ".join([title.ljust(first_width), *padded]))
    return "\n".join(lines)
