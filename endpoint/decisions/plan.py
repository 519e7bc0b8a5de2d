"""From a request with `questions` to the queries that answer it."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from endpoint.decisions import wording
from endpoint.decisions.content import input_of, text_of
from endpoint.decisions.decision import PRIOR_SMOOTHING, Asked, Decision, Priors
from endpoint.decisions.general import GeneralQueries
from endpoint.decisions.scoring import Query
from endpoint.decisions.trained import TrainedQueries
from endpoint.errors import RequestError
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.model.adapters.registry import Lease
from endpoint.model.decision_config import CONFIG, DecisionConfig
from endpoint.model.loaded import LoadedModel
from endpoint.prompt.prompt import Prompter
from endpoint.prompt.variables import asks_to_think
from endpoint.prompt.vision import PER_TOKEN
from endpoint.request import Question, Request, State
from endpoint.settings import Settings


class Decider:
    """Thread-safe."""

    def __init__(
        self,
        loaded: LoadedModel,
        settings: Settings,
        vocabulary: Vocabulary,
        prompter: Prompter,
        context: int,
    ) -> None:
        self._config = loaded.decision_config
        self._settings = settings
        self._prompter = prompter
        self._context = context
        # An encoder reads its whole prompt at once, so no part of that can be shared.
        self._shares = not loaded.model.config.is_encoder_decoder
        self._general = GeneralQueries(prompter, vocabulary, not self._shares)
        self._priors = Priors()

    def plan(self, request: Request, lease: Lease) -> Decision:
        _check_options(request)
        self._check_size(request)
        config = lease.decision_config or self._config
        if config is not None and config.adapter and not lease.is_adapter:
            reason = f"need the LoRA in the model's folder {config.adapter!r}, as its {CONFIG} says"
            raise RequestError("questions", f"{reason}; add that to adapters, and ask it by name")
        asked = self._of_any_model(request, lease) if config is None else self._of_trained(request, config)
        return Decision(list(asked), self._priors, self._shares)

    def _of_trained(self, request: Request, config: DecisionConfig) -> Iterator[Asked]:
        trained = TrainedQueries(self._prompter, config)
        _, state = input_of(request, keeps_system=False)
        questions = request.questions
        described = [trained.described(question, place) for place, question in enumerate(questions)]
        setup = _digest(asdict(config), self._prompter.template_source, described * trained.asks_together)
        for question, about, query in zip(
            questions, described, self._fitting(trained.queries(state, questions)), strict=True
        ):
            digest = _digest(setup, about, question.labels, _images_of(question, about))
            yield Asked(query, digest, trained.temperature(question))

    def _of_any_model(self, request: Request, lease: Lease) -> Iterable[Asked]:
        system, state = input_of(request, keeps_system=True)

        def queries(state: State, questions: Sequence[Question]) -> list[Query]:
            return list(self._fitting(self._general.queries(request, system, state, questions)))

        setup = _digest(
            self._general.is_chat(request) and self._prompter.template_source,
            request.chat_template_kwargs,
            system,
            (wording.user_turn("", ""), wording.OPENING, wording.EMPTY_INPUTS, PRIOR_SMOOTHING),
        )
        has_input = bool(text_of(state.value).strip())
        found = []
        unknown = []
        for question, query in zip(request.questions, queries(state, request.questions), strict=True):
            worded = wording.worded(question)
            digest = _digest(setup, question.kind, question.labels, worded, _images_of(question, worded))
            found.append(asked := Asked(query, digest, has_input=has_input))
            # No is the right answer to most predicates about an empty input, so it shows no bias. And with
            # no input, the question is all there is to go by.
            if question.kind != "predicate" and has_input:
                asked.prior_key = lease.fingerprint, request.cache_salt, digest
                asked.prior = self._priors.get(asked.prior_key)
                if asked.prior is None:
                    unknown.append((question, asked))
        for text in wording.EMPTY_INPUTS if unknown else ():
            empty = queries(State(text), [question for question, _ in unknown])
            for (_, asked), query in zip(unknown, empty, strict=True):
                asked.empty = (*asked.empty, query)
        return found

    def _fitting(self, queries: Iterable[Query]) -> Iterator[Query]:
        """Refuses at the first that is too much, before the others are made."""
        pixels: dict[str, dict[str, Any]] = {}
        for query in queries:
            prompt = query.prompt
            if query.length > self._context:
                reason = f"has {query.length} tokens with a question and its longest label"
                reason += f", too many for a context of {self._context}; shorten them"
                raise RequestError("inputs", reason, "context_length_exceeded")
            # Prompts with the same images keep one copy of them.
            own = {name: part for name, part in prompt.media.items() if name not in PER_TOKEN}
            media = {**prompt.media, **pixels.setdefault(prompt.media_digest, own)}
            if len(pixels) > (most := self._settings.max_images) + 1:
                reason = f"show more sets of images than max_images, which is {most}; ask fewer at once"
                raise RequestError("questions", reason)
            yield replace(query, prompt=replace(prompt, media=media))

    def _check_size(self, request: Request) -> None:
        limit = self._settings.max_prompt_chars
        questions = [(each.instructions, each.labels, each.descriptions) for each in request.questions]
        state = request.state.value if request.state else ""
        for field, value in (("questions", questions), ("inputs", state)):
            if (size := len(json.dumps(value, ensure_ascii=False))) > limit:
                reason = f"take {size} characters and max_prompt_chars is {limit}; send less"
                raise RequestError(field, reason, "context_length_exceeded")
        images = {id(image) for each in request.questions for image in each.images.values()}
        if len(images) > (limit := self._settings.max_images):
            raise RequestError(
                "questions", f"have {len(images)} images and max_images is {limit}; send fewer"
            )


def _check_options(request: Request) -> None:
    for field, is_given in (
        ("grammar", request.constraint is not None),
        ("tools", request.tools is not None),
        ("n", request.n > 1),
        ("truncate", request.truncate is not None),
        ("enable_thinking", bool(asks_to_think(request))),
    ):
        if is_given:
            raise RequestError(
                field, "cannot go with questions, whose answers are read from the whole prompt"
            )


def _images_of(question: Question, text: object) -> list[object]:
    written = json.dumps(text, ensure_ascii=False)
    return [(image.source, image.low_detail) for name, image in question.images.items() if name in written]


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
