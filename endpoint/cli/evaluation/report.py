"""One HTML file that needs no network and runs no script."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from scipy.stats.contingency import crosstab

from endpoint.cli.evaluation import plots, table
from endpoint.cli.evaluation.judging import RowOutcome
from endpoint.cli.evaluation.scores import AdapterScores, handover_curve
from endpoint.request import Request

_MOST_CLASSES = 20
_MOST_MISTAKES = 20


@dataclass(frozen=True)
class _Confusion:
    """A row for each label and a column for each answer. Rare ones, and no answer, come after `classes`."""

    pointer: str
    classes: list[str]
    columns: list[str]
    counts: list[list[int]]


def as_html(
    data: str, model: str, outcomes: Mapping[str, Sequence[RowOutcome]], scores: Mapping[str, AdapterScores]
) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(prompt=_prompt, probability=table.probability, colour=plots.colour)
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    handovers = table.handovers(scores)
    pictures = {}
    if handovers:
        pictures["reliability"] = plots.reliability_plot([each.reliability for each in scores.values()])
        pictures["handover"] = plots.handover_plot([handover_curve(each) for each in outcomes.values()])
    return template.render(
        data=data,
        model=model,
        names=list(scores),
        summary=table.summary(scores),
        handovers=handovers,
        handover_title=table.HANDOVER_TITLE,
        pictures=pictures,
        confusions={name: _confusions(each) for name, each in outcomes.items()},
        mistakes={name: _mistakes(each) for name, each in outcomes.items()},
        most_mistakes=_MOST_MISTAKES,
    )


def _mistakes(outcomes: Sequence[RowOutcome]) -> list[RowOutcome]:
    """The worst are those that the model was surest of, as no threshold would catch them."""
    wrong = [outcome for outcome in outcomes if not outcome.right]
    return sorted(wrong, key=lambda outcome: outcome.confidence or 0.0, reverse=True)


def _confusions(outcomes: Sequence[RowOutcome]) -> list[_Confusion]:
    found = []
    for pointer in outcomes[0].fields:
        pairs = [(outcome.fields[pointer].expected, outcome.fields[pointer].found) for outcome in outcomes]
        labels = len({label for label, _ in pairs})
        # A field whose labels hardly repeat, such as a name, has no classes to confuse.
        if labels <= _MOST_CLASSES or 2 * labels <= len(pairs):
            found.append(_confusion(pointer, pairs))
    return found


def _confusion(pointer: str, pairs: Sequence[tuple[str, str | None]]) -> _Confusion:
    labels = Counter(label for label, _ in pairs)
    answers = Counter(answer for _, answer in pairs if answer is not None)
    by_frequency = [name for name, _ in [*labels.most_common(), *answers.most_common()]]
    classes = sorted(list(dict.fromkeys(by_frequency))[:_MOST_CLASSES])
    places = {name: place for place, name in enumerate(classes)}
    other = len(classes)
    unanswered = other + 1
    rows = [places.get(label, other) for label, _ in pairs]
    columns = [unanswered if answer is None else places.get(answer, other) for _, answer in pairs]
    used = sorted({*places.values(), *columns})
    counts = crosstab(rows, columns, levels=(range(other + 1), used)).count
    titles = [*classes, "(others)", "(no answer)"]
    return _Confusion(pointer, classes, [titles[column] for column in used], counts.tolist())


def _prompt(request: Request) -> str:
    """The last thing that the user said."""
    if isinstance(request.prompt, str):
        return request.prompt
    turns = [turn for turn in request.prompt if isinstance(turn, Mapping) and turn["role"] == "user"]
    content = turns[-1]["content"] if turns else ""
    if isinstance(content, str):
        return content
    return " ".join(part if isinstance(part, str) else "(image)" for part in content)
