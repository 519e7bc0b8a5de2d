"""The queries of a model with a decision.json or a decision_template.jinja, as transformers makes them."""

import json
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from endpoint.decisions.content import text_of, with_images
from endpoint.decisions.scoring import Query, Spelling
from endpoint.errors import RequestError
from endpoint.model.decision_config import CONFIG, TEMPLATE, DecisionConfig
from endpoint.prompt.marked import MarkedTemplate
from endpoint.prompt.prompt import Prompter
from endpoint.request import Image, Question, Request, State

_TYPES = {"predicate": "noul", "choice": "choice", "score": "score"}


class TrainedQueries:
    """Thread-safe."""

    def __init__(self, prompter: Prompter, config: DecisionConfig) -> None:
        self._prompter = prompter
        self.config = config
        self._template = None
        if config.chat_template is not None:
            self._template = MarkedTemplate(prompter, config.chat_template, config.sanitize_control_tokens)
        # One prompt holds all the questions, so each answer depends on the others.
        self.asks_together = self._template is not None and "questions" in self._template.variables

    def temperature(self, question: Question) -> float:
        return self.config.temperature.get(_TYPES[question.kind], 1.0)

    def queries(self, state: State, questions: Sequence[Question]) -> Iterator[Query]:
        described = [self.described(question, place) for place, question in enumerate(questions)]
        spellings = [self._spellings(*pair) for pair in zip(questions, described, strict=True)]
        places = range(len(questions))
        for group in [list(places)] if self.asks_together else [[place] for place in places]:
            images = {**state.images, **{k: v for place in group for k, v in questions[place].images.items()}}
            first = described[group[0]]
            if self._template is None:
                turn = {"role": "user", "content": with_images(_lettered(state.value, first), images)}
                prompts = [self._prompter.build(Request((turn,), enable_thinking=False))]
            else:
                variables = {
                    "state": state.value,
                    "question": first,
                    "questions": [described[i] for i in group],
                }
                prompts = self._template.prompts(variables, _splitter(images))
            if len(prompts) != len(group):
                reason = f"the model's {TEMPLATE} marks {len(prompts)} places for {len(group)} question(s)"
                raise RequestError("questions", f"{reason}; a model with a decision head cannot be served")
            yield from (Query(prompt, spellings[place]) for prompt, place in zip(prompts, group, strict=True))

    def described(self, question: Question, place: int) -> dict[str, Any]:
        """The question as a template reads it."""
        kind = _TYPES[question.kind]
        options = [text_of(label) for label in question.labels]
        descriptions = list(question.descriptions)
        if kind == "noul" and options != list(self.config.noul_options):
            options.reverse()
            descriptions.reverse()
        elif kind == "score":
            descriptions = [
                f"{label}: {about}" if label and about else label or about
                for label, about in zip(options, descriptions, strict=True)
            ]
            options = [str(level) for level in range(len(options))]
        labels = self.config.labels_of(kind)
        if len(labels) < len(options):
            reason = f"has {len(options)} options, and this model's {CONFIG} has labels for {len(labels)}"
            raise RequestError(f"questions[{place}]", reason)
        return {
            "name": question.kind if question.name is None else question.name,
            "type": kind,
            "instructions": question.instructions,
            "options": options,
            "labels": list(labels[: len(options)]),
            "descriptions": descriptions,
        }

    def _spellings(self, question: Question, described: Mapping[str, Any]) -> list[Spelling]:
        labels = described["labels"]
        if question.kind == "predicate" and described["options"][0] == "false":
            labels = labels[::-1]
        tokens = [tuple(self._prompter.encoder.encode(label)) for label in labels]
        if len({each for each in tokens if len(each) == 1}) != len(labels):
            reason = f"the labels {json.dumps(labels)[:200]} of the model's {CONFIG} are not distinct tokens"
            raise RequestError("questions", reason)
        return [Spelling(label, each) for label, each in enumerate(tokens)]


def _splitter(images: Mapping[str, Image]) -> Callable[[str], Sequence[str | Image]]:
    return lambda text: with_images(text, images)


def _lettered(state: Any, question: Mapping[str, Any]) -> str:
    """The prompt that a decision.json with no template is tuned for, character for character."""
    kind, labels = question["type"], question["labels"]
    lines = [text_of(question["instructions"])]
    for option, label, description in zip(question["options"], labels, question["descriptions"], strict=True):
        about = text_of(description)
        if kind == "noul":
            about = about or ("" if labels == ["Yes", "No"] else option)
            lines.append(about and f"{label}: {about}")
        elif kind == "choice":
            lines.append(f"{label}. {option}: {about}" if about else f"{label}. {option}")
        else:
            lines.append(f"{label}. {about}")
    if kind == "noul":
        request = f"Answer {labels[0]} or {labels[1]} only."
    else:
        sign = "letter" if labels == list(string.ascii_uppercase[: len(labels)]) else "label"
        thing = "option" if kind == "choice" else "level"
        request = f"Answer with the {sign} of the {thing} that fits best ({labels[0]} to {labels[-1]}) only."
    return "\n".join([text_of(state), "", *(list(filter(None, lines)) or [""]), request])
