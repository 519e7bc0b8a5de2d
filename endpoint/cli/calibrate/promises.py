"""From a model's answers on labelled rows to what can be promised of each question."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from endpoint.calibration import CalibratedQuestion
from endpoint.cli.batch.answers import names_of, probabilities_of
from endpoint.cli.batch.entries import Record
from endpoint.cli.batch.notes import Notes
from endpoint.cli.calibrate.fitting import SIGNIFICANCE, Fitted, fit, least_rows
from endpoint.cli.evaluation.judging import RowOutcome, pointer_of, spelt
from endpoint.cli.evaluation.labels import Example
from endpoint.errors import RequestError
from endpoint.values import shown

if TYPE_CHECKING:
    from endpoint.service import Service

_FEW_ROWS = 10
# One word may be the whole question. Punctuation at the start or the end of every row is only a habit.
_INSTRUCTIONS = re.compile(r"\w")


@dataclass(frozen=True)
class Promise:
    question: CalibratedQuestion
    fitted: Fitted
    max_error: float

    def figures(self) -> dict[str, float | None]:
        """The keys of `--json`. Shares are of the rows that tested the threshold."""
        tested, threshold = self.fitted.tested, self.question.threshold
        mistakes, accepted = (0, 0) if threshold is None else map(int, tested.counts(threshold))
        return {
            "rows": len(tested) + len(self.fitted.fitted),
            "tested_rows": len(tested),
            "error": float(tested.wrong.mean()),
            "threshold": threshold,
            "accepted": accepted / len(tested),
            "accepted_error": mistakes / accepted if accepted else None,
            "rows_needed": self.fitted.rows_needed(self.max_error) if threshold is None else None,
        }

    def __str__(self) -> str:
        found = self.figures()
        limit = f"{100 * self.max_error:g}%"
        lines = [f"{self.question.name}: {found['error']:.1%} of {found['tested_rows']} test rows are wrong."]
        if found["threshold"] is not None:
            lines += [
                f"From a probability of {found['threshold']:.3f}, {found['accepted']:.1%} are accepted, "
                f"and {found['accepted_error']:.1%} of those are wrong.",
                f"With {1 - SIGNIFICANCE:.0%} confidence, at most {limit} of accepted new rows will be.",
            ]
        elif needed := found["rows_needed"]:
            lines.append(f"To promise {limit}, about {needed:,} rows like these {found['rows']} are needed.")
        else:
            lines.append(f"Even its surest answers are too often wrong for {limit}. More rows will not help.")
            lines.append("Train the model, reword the question or raise --max-error.")
        return "\n".join(lines)


def as_json(promises: Sequence[Promise]) -> str:
    return json.dumps({each.question.name: each.figures() for each in promises}, indent=2)


def require_rows(subject: str, examples: Sequence[Example], max_error: float, questions: int = 0) -> None:
    labelled = {name for each in examples if isinstance(each.label, dict) for name in each.label}
    least = least_rows(max_error, SIGNIFICANCE / (questions or len(labelled) or 1))
    if (rows := len({each.input for each in examples})) < least:
        reason = (
            f"has {rows} distinct labelled rows, and a --max-error of {max_error:g} needs at least {least}"
        )
        raise RequestError(
            subject, f"{reason} even if every answer is right; label more, or allow more error"
        )


def find(
    service: "Service",
    outcomes: Sequence[RowOutcome],
    records: Sequence[Record],
    max_error: float,
    notes: Notes,
) -> list[Promise]:
    """One for each question that the rows label. They share the significance, so that all hold together."""
    # An answer that a limit cut short is never accepted.
    by_line = {each["line"]: each for each in records if "probability_bounds" not in each}
    outcomes = [each for each in outcomes if each.example.line in by_line]
    if not outcomes:
        raise RequestError("--input", "no row was answered in full, so there is nothing to fit")
    askings = [service.askings(each.example.entry.request) for each in outcomes]
    for outcome, asked in zip(outcomes, askings, strict=True):
        if [each.digest for each in asked] != [each.digest for each in askings[0]]:
            reason = (
                f"line {outcome.example.line} has other instructions, turns or options than the first row"
            )
            raise RequestError("--input", f"{reason}; rows may differ only in their last user message")
    request = outcomes[0].example.entry.request
    names = names_of([each.name for each in request.questions])
    pointers = [pointer_of((name,)) for name in names] or [""]
    labelled = [place for place, pointer in enumerate(pointers) if pointer in outcomes[0].fields]
    promises = []
    for place, (name, pointer) in enumerate(zip(names or ["choice"], pointers, strict=True)):
        if place not in labelled:
            notes.warn(None, f"--expected has no column for {shown(name)}, so it is not calibrated")
            continue
        rows = [each for each in outcomes if each.fields[pointer].expected]
        require_rows(name, [each.example for each in rows], max_error, len(labelled))
        odds = [_odds(by_line[each.example.line], place) for each in rows]
        labels = tuple(label for label, _ in odds[0])
        expected = [each.fields[pointer].expected for each in rows]
        _check_labels(name, labels, expected, notes)
        fitted = fit(
            np.array([[probability for _, probability in each] for each in odds]),
            np.array([labels.index(label) if label in labels else -1 for label in expected]),
            [each.example.input for each in rows],
            SIGNIFICANCE / len(labelled),
        )
        opening, closing = _shared_words([each[place].text for each in askings])
        question = CalibratedQuestion(
            name,
            askings[0][place].digest,
            opening,
            closing,
            labels,
            fitted.scaling,
            fitted.threshold(max_error),
        )
        promises.append(Promise(question, fitted, max_error))
    return promises


def _odds(record: Record, place: int) -> list[tuple[str, float]]:
    """In the order in which the service has them: a question's own, or that of sorted choices."""
    if "answers" in record:
        return [(spelt(label), share) for label, share in probabilities_of(record["answers"][place])]
    return [(spelt(choice), share) for choice, share in sorted(record["probabilities"].items())]


def _check_labels(name: str, labels: Sequence[str], expected: Sequence[str], notes: Notes) -> None:
    if len(set(labels)) < len(labels):
        raise RequestError(name, "has labels that a cell cannot tell apart; spell each differently")
    counts = Counter(expected)
    if 2 * sum(counts[label] for label in labels) < len(expected):
        other = next(label for label, _ in counts.most_common() if label not in labels)
        reason = f"most rows of {name} have none of its labels, but {shown(other)} or the like"
        raise RequestError("--expected", f"{reason}; spell them as it does, such as {shown(labels[0])}")
    if rare := [shown(label) for label in labels if counts[label] < _FEW_ROWS]:
        listed = ", ".join(rare[:8]) + " and more" * (len(rare) > 8)
        reason = "the promise is for all answers together, and says little about a rare label's own"
        notes.warn(None, f"{name} has fewer than {_FEW_ROWS} rows of {listed}; {reason}")


def _shared_words(texts: Sequence[str]) -> tuple[str, str]:
    """Instructions that were written into every row, before its input and after it."""
    words = [re.findall(r"\w+|\W", text) for text in texts]
    opening = "".join(_common_start(words))
    closing = "".join(_common_start([each[::-1] for each in words])[::-1])
    return opening if _INSTRUCTIONS.search(opening) else "", closing if _INSTRUCTIONS.search(closing) else ""


def _common_start(lists: Sequence[Sequence[str]]) -> list[str]:
    return [
        column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))
    ]
