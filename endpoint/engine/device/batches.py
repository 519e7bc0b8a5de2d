"""One batch for each kind of question. Making it starts the device's work, and `finish` reads the results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endpoint.decoding.logits import IMPOSSIBLE, Ids, log_sum, take_uniforms
from endpoint.decoding.questions import (
    LISTED_AT_FIRST,
    Draw,
    Outcome,
    Ranking,
    Score,
    Scores,
    StepRecord,
    Survey,
)
from endpoint.decoding.tokens import TokenPath
from endpoint.engine.device import operations
from endpoint.engine.device.operations import flat_ids, forbidden, upload, without

# The tensors of a batch's `results`, on the host and in float64.
Arrays = Mapping[str, NDArray[np.float64]]


class DrawBatch:
    def __init__(self, questions: Sequence[Draw], logits: Tensor, choose: operations.Choose) -> None:
        self._questions = questions
        self.results = {"drawn": choose(questions, logits)}
        if any(question.task.logprobs for question in questions):
            self.results |= _alternatives(logits.log_softmax(1), questions)

    def finish(self, arrays: Arrays) -> None:
        for row, (question, numbers) in enumerate(
            zip(self._questions, arrays["drawn"].tolist(), strict=True)
        ):
            task, mask, token = question.task, question.mask, int(numbers[0])
            record = None
            if task.records and mask is not None and (favourite := int(numbers[3])) not in mask:
                record = StepRecord(min(0.0, numbers[2]), favourite, numbers[4])
            if task.scored or record:
                question.answer = Outcome(token, numbers[1], _ranking(arrays, row, task.logprobs), record)
            else:
                question.answer = Outcome(token)


class ScoreBatch:
    def __init__(self, questions: Sequence[Score], logits: Tensor) -> None:
        self._questions = questions
        own = logits.log_softmax(1)
        listed = [np.array(question.tokens, np.intp) for question in questions]
        if any(((ids < 0) | (ids >= own.shape[1])).any() for ids in listed):
            raise IndexError("a token to score is outside the vocabulary")
        legal = without(own, forbidden([question.mask for question in questions], own))
        self.results = {"logprob": own.view(-1)[flat_ids(listed, own)], "mass": legal.logsumexp(1)}
        self.results |= _top(legal, max(question.top for question in questions))

    def finish(self, arrays: Arrays) -> None:
        logprobs = iter(arrays["logprob"].tolist())
        for row, question in enumerate(self._questions):
            mass = 0.0 if question.mask is None else min(0.0, float(arrays["mass"][row]))
            listed = [next(logprobs) for _ in question.tokens]
            question.answer = Scores(listed, mass, _ranking(arrays, row, question.top))


class SurveyBatch:
    def __init__(self, questions: Sequence[Survey], logits: Tensor) -> None:
        self._questions = questions
        steerings = [question.steer(question.mask) for question in questions]
        self._listed = [steering.tokens for steering in steerings]
        scores = operations.penalized(logits, questions)
        free = operations.normalized(operations.warped(scores, [each.task.sampling for each in questions]))
        legal = without(free, forbidden([question.mask for question in questions], free)).clone()
        weights = without(free, forbidden([steering.within for steering in steerings], free))
        listed = flat_ids(self._listed, weights)
        bias = np.concatenate([steering.bias for steering in steerings], dtype=np.float32)
        weights.view(-1).index_add_(0, listed, upload(bias, logits.device))

        self._row_of_draw = np.repeat(np.arange(len(questions)), [question.draws for question in questions])
        rows = upload(self._row_of_draw, logits.device)
        tokens = operations.drawn(operations.less_peak(weights), self._uniforms(logits.shape[1]), rows)
        own = logits.log_softmax(1)
        likeliest_legal, likeliest = legal.topk(min(LISTED_AT_FIRST, legal.shape[1]))
        self.results = {
            "mass": weights.logsumexp(1),
            "drawn": torch.stack(
                [tokens.double(), legal[rows, tokens].double(), own[rows, tokens].double()], 1
            ),
            "likeliest": likeliest,
            "likeliest_legal": likeliest_legal,
            "likeliest_own": own.gather(1, likeliest),
            **_alternatives(own, questions),
        }

        # What is left after every token that a node could come to list: the draws of all on its path too.
        self._peers = self._draws_on_the_same_path()
        peers = upload(np.concatenate(self._peers), logits.device)
        row_starts = flat_ids([np.zeros_like(draws) for draws in self._peers], legal)
        legal.scatter_(1, likeliest, IMPOSSIBLE)
        legal.view(-1).index_fill_(0, torch.cat([listed, row_starts + tokens[peers]]), IMPOSSIBLE)
        self.results["rest"] = legal.logsumexp(1)

    def _uniforms(self, size: int) -> NDArray[np.float64]:
        pairs = [take_uniforms(each.rng, size) for each in self._questions for _ in range(each.draws)]
        return np.array(pairs, np.float64).reshape(-1, 2)

    def _draws_on_the_same_path(self) -> list[Ids]:
        places = [(id(question.task), question.path) for question in self._questions]
        draws: dict[tuple[int, TokenPath], list[int]] = {place: [] for place in places}
        for draw, row in enumerate(self._row_of_draw.tolist()):
            draws[places[row]].append(draw)
        return [np.array(draws[place], np.intp) for place in places]

    def finish(self, arrays: Arrays) -> None:
        drawn = arrays["drawn"].tolist()
        first_draw = 0
        for row, question in enumerate(self._questions):
            likeliest = arrays["likeliest"][row].astype(np.intp)
            legal = arrays["likeliest_legal"][row]
            odds = zip(legal.tolist(), arrays["likeliest_own"][row].tolist(), strict=True)
            known = dict(zip(likeliest.tolist(), odds, strict=True))
            for draw in self._peers[row].tolist():
                token, legal_logprob, own_logprob = drawn[draw]
                known[int(token)] = legal_logprob, own_logprob
            question.answer = Summary(
                draws=(int(token) for token, _, _ in drawn[first_draw : first_draw + question.draws]),
                mass=float(arrays["mass"][row]),
                likeliest=likeliest[legal > IMPOSSIBLE],
                known=known,
                listed=self._listed[row],
                rest=float(arrays["rest"][row]),
                top=_ranking(arrays, row, question.task.logprobs),
            )
            first_draw += question.draws


@dataclass
class Summary:
    """The findings of a survey, from the few numbers that left the device."""

    draws: Iterator[int]
    mass: float
    likeliest: Ids
    # Some tokens' `legal` and `logprob`.
    known: Mapping[int, tuple[float, float]]
    listed: Ids
    # Of the legal tokens that are neither known nor listed.
    rest: float
    top: Ranking

    def draw(self) -> int | None:
        token = next(self.draws)
        return token if self.mass > IMPOSSIBLE else None

    def legal(self, token: int) -> float:
        return self.known[token][0] if token in self.known else IMPOSSIBLE

    def logprob(self, token: int) -> float:
        return self.known[token][1]

    def unlisted(self, listed: Ids) -> float | None:
        now, before = set(listed.tolist()), set(self.listed.tolist())
        if not before <= now or not now - before <= self.known.keys():
            return None  # Another request has changed the node since the survey.
        left = [legal for token, (legal, _) in self.known.items() if token not in now]
        return log_sum(np.array([self.rest, *left]))


def _alternatives(own: Tensor, questions: Sequence[Draw | Survey]) -> dict[str, Tensor]:
    count = max(question.task.logprobs or 0 for question in questions)
    if not count:
        return {}
    return _top(without(own, forbidden([question.task.drawable for question in questions], own)), count)


def _top(logprobs: Tensor, count: int) -> dict[str, Tensor]:
    if not count:
        return {}
    values, ids = logprobs.topk(min(count, logprobs.shape[1]))
    return {"top_ids": ids, "top_logprobs": values}


def _ranking(arrays: Arrays, row: int, count: int | None) -> Ranking:
    if not count:
        return ()
    entries = zip(arrays["top_ids"][row, :count].tolist(), arrays["top_logprobs"][row].tolist(), strict=False)
    return tuple((int(token), logprob) for token, logprob in entries if logprob > IMPOSSIBLE)
