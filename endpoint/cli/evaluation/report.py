"""One HTML file that needs no network and runs no script."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from endpoint.cli.calibrate.promises import Promise
from endpoint.cli.evaluation import plots, table
from endpoint.cli.evaluation.judging import RowOutcome
from endpoint.cli.evaluation.scores import rated, score
from endpoint.request import Request

_MOST_CLASSES = 20
_MOST_MISTAKES = 20


def as_html(
    data: str, model: str, outcomes: Mapping[str, Sequence[RowOutcome]], promises: Sequence[Promise]
) -> str:
    scores = {name: score(each) for name, each in outcomes.items()}
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(prompt=_prompt, probability=table.probability, colour=plots.colour)
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    handovers = table.handovers(scores)
    pictures = {}
    if handovers:
        pictures["reliability"] = plots.reliability_plot([each.reliability for each in scores.values()])
        pictures["handover"] = plots.handover_plot([rated(each) for each in outcomes.values()])
    return template.render(
        data=data,
        model=model,
        names=list(scores),
        summary=table.summary(scores),
        handovers=handovers,
        handover_title=table.HANDOVER_TITLE,
        pictures=pictures,
        promises=[(str(each), plots.coverage_plot(each)) for each in promises],
        confusions={name: _confusions(each) for name, each in outcomes.items()},
        mistakes={name: _mistakes(each) for name, each in outcomes.items()},
        most_mistakes=_MOST_MISTAKES,
    )


def _mistakes(outcomes: Sequence[RowOutcome]) -> list[RowOutcome]:
    """The worst are those that the model was surest of, as no threshold would catch them."""
    wrong = [outcome for outcome in outcomes if not outcome.right]
    return sorted(wrong, key=lambda outcome: outcome.confidence or 0.0, reverse=True)


def _confusions(outcomes: Sequence[RowOutcome]) -> dict[str, Counter[tuple[str, str]]]:
    """For each field, how often each label got each answer. The rarest of many values count as one."""
    found = {}
    for pointer in outcomes[0].fields:
        fields = [outcome.fields[pointer] for outcome in outcomes]
        labels = Counter(field.expected for field in fields)
        # A field whose labels hardly repeat, such as a name, has no classes to confuse.
        if len(labels) <= _MOST_CLASSES or 2 * len(labels) <= len(fields):
            answers = Counter(field.found for field in fields if field.found is not None)
            commonest = list(dict([*labels.most_common(), *answers.most_common()]))[:_MOST_CLASSES]
            names = {None: "(no answer)"} | {name: name for name in commonest}
            found[pointer] = Counter(
                (names.get(field.expected, "(others)"), names.get(field.found, "(others)"))
                for field in fields
            )
    return found


def _prompt(request: Request) -> str:
    """The last thing that the user said."""
    if isinstance(request.prompt, str):
        return request.prompt
    turns = [turn for turn in request.prompt if isinstance(turn, Mapping) and turn["role"] == "user"]
    content = turns[-1]["content"] if turns else ""
    if isinstance(content, str):
        return content
    return " ".join(part if isinstance(part, str) else "(image)" for part in content)
