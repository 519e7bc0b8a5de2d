"""The odds of each string of a `choice` grammar, with nothing drawn."""

import json
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from endpoint.calibration import CalibratedQuestion
from endpoint.decoding.outbox import Outbox
from endpoint.decoding.protocol import Decoder, TimeUp, ask_all
from endpoint.decoding.questions import Score
from endpoint.decoding.sample import SampleState
from endpoint.decoding.task import Task
from endpoint.events import ChoiceOdds, Ended, Event, Finished, FinishReason
from endpoint.grammar.spelling import fewest_tokens
from endpoint.probabilities.conflict import LITTLE, ConflictReview
from endpoint.probabilities.labels import Labels
from endpoint.probabilities.search import MOST_PREFIXES, Search

_CUT_SHORT = "the probabilities are not settled, and probability_bounds says how far off each may be"


def score_choices(
    task: Task, source: str, emit: Callable[[Event], None], calibrated: CalibratedQuestion | None = None
) -> Decoder[None]:
    """Emits the likeliest choice as the one sample, with the odds of all, and then `Ended`.

    `source` is the JSON list of the choices.
    """
    names: list[str] = sorted(set(json.loads(source)))
    labels = Labels(task, [[name] for name in names])
    search = labels.search()
    reason: FinishReason = "length"
    try:
        yield from search.run()
        odds = _odds(names, search, calibrated)
        sample = _winner(labels, names, search, odds)
        yield from _add_logprobs(task, sample)
        if search.total < LITTLE:
            yield from ConflictReview(task).examine(sample, 0)
    except TimeUp:
        odds = _odds(names, search, calibrated)
        sample = _winner(labels, names, search, odds)
        reason = "time"
    warnings = list(sample.warnings)
    if sample.reason is None:
        sample.close(reason)
    if not search.is_settled:
        sample.reason = reason
        warnings.append(f"{_limit(search, reason)}; {_CUT_SHORT}")

    def emit_with_odds(event: Event) -> None:
        if isinstance(event, Finished):
            event = replace(event, choices=odds, valid=search.found_any)
        emit(event)

    Outbox(replace(task, distinct=False), emit_with_odds, None).finish(sample, task.alignment)
    emit(Ended(warnings=tuple(warnings)))


def _winner(labels: Labels, names: list[str], search: Search, odds: ChoiceOdds) -> SampleState:
    """The likeliest choice and the end token, or an empty sample if none was reached."""
    task = labels.task
    if not search.found_any:
        return SampleState(task)
    choice = names.index(next(iter(odds.probabilities)))
    pieces = task.vocabulary.pieces
    tokens = labels.likeliest[choice][1].after(len(task.start))
    text = names[choice].encode()
    is_spaced = labels.label_of.get(b" " + text) == choice and b"".join(
        pieces[token] for token in tokens
    ).startswith(b" ")
    text = b" " * is_spaced + text
    # The likeliest tokenization may have gone on past the choice, even inside a token.
    while not text.startswith(written := b"".join(pieces[token] for token in tokens)):
        tokens.pop()
    tokens += fewest_tokens(task.vocabulary, text[len(written) :]) or ()
    plain = replace(task, grammar=None, stop=(), skip_special_tokens=False, strip_leading_space=is_spaced)
    sample = SampleState(plain)
    for token in [*tokens, *sorted(task.vocabulary.end_tokens)[:1]]:
        sample.push(token)
    sample.reason = "eos_token"
    return sample


def _add_logprobs(task: Task, sample: SampleState) -> Decoder[None]:
    if task.logprobs is None:
        return
    questions = []
    path = task.start
    for step in sample.steps:
        questions.append(Score(path=path, tokens=[step.token], mask=task.drawable, top=task.logprobs))
        path = path.then(step.token)
    for place, scores in enumerate((yield from ask_all(questions))):
        sample.steps[place] = sample.steps[place]._replace(logprob=scores.logprobs[0], top=scores.top)


def _limit(search: Search, reason: FinishReason) -> str:
    if reason == "time":
        return "max_time: the deadline ended the search"
    if search.is_too_large:
        return f"probabilities: the search ended at its limit of {MOST_PREFIXES:,} prefixes"
    return "max_new_tokens: some ways to write the choices need more tokens"


def _odds(names: list[str], search: Search, calibrated: CalibratedQuestion | None) -> ChoiceOdds:
    shares = search.shares()
    # Odds that a limit left unsettled are not what was calibrated.
    accepted = False if calibrated else None
    if calibrated and search.is_settled and search.found_any:
        shares, accepted = calibrated.decide(shares)
    order = np.argsort(-shares, kind="stable").tolist()
    bounds = None
    if not search.is_settled:
        least, most = search.bounds()
        bounds = {names[choice]: (float(least[choice]), float(most[choice])) for choice in order}
    return ChoiceOdds(
        {names[choice]: float(shares[choice]) for choice in order}, search.total, bounds, accepted
    )
