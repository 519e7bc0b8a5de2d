"""Holding the device's sampler to NumPy's."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from endpoint.decoding.logits import IMPOSSIBLE, Floats, take_uniforms
from endpoint.decoding.questions import Draw, Question, Score, Steering, Survey
from endpoint.decoding.task import Task
from endpoint.decoding.tokens import EMPTY_PATH, TokenMask
from endpoint.engine.device.choice import BareVocabulary
from endpoint.engine.device.torch_sampler import TorchSampler
from endpoint.engine.sampler import HostSampler
from endpoint.request import Sampling

_OPTIONS: list[dict[str, Any]] = [
    {"do_sample": False},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 2.0, "top_k": 5},
    {"temperature": 2.0, "min_p": 0.3},
    {"typical_p": 0.5},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.3},
    {"logit_bias": ((1, 20.0), (2, 12.0)), "min_new_tokens": 1},
]
_DRAWS_EACH = 3
_TOLERANCE = 1e-3


def disagreement(device: torch.device, size: int, seed: int = 0) -> str | None:
    logits = torch.from_numpy(4 * np.random.default_rng(seed).standard_normal((2, size), np.float32))
    found = []
    for sampler, place in ((HostSampler(), torch.device("cpu")), (TorchSampler(), device)):
        rows = sampler.rows(logits.to(place))
        questions = _questions(logits[0].numpy(), seed)
        sampler.answer([(question, rows[0]) for question in questions], rows)
        found.append([_numbers(question) for question in questions])
    wrong = [
        question
        for question, ours, theirs in zip(questions, *found, strict=True)
        if len(ours) != len(theirs) or not np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE)
    ]
    # Rounding may move one random number across the edge between two tokens.
    if len(wrong) <= 1:
        return None
    return f"differs from NumPy's in {len(wrong)} of {len(questions)} answers"


def _questions(logits: Floats, seed: int) -> list[Question[Any]]:
    """Every kind of question under every option. The same seed gives the same ones."""
    size, rng = len(logits), np.random.default_rng(seed)
    vocabulary = BareVocabulary(size)
    likely = np.argsort(-logits)[:6]
    flags = rng.random(size) < 0.5
    flags[likely] = np.arange(len(likely)) % 3 > 0
    mask = TokenMask.of(flags)
    questions: list[Question[Any]] = [
        Score(path=EMPTY_PATH, tokens=likely.tolist(), mask=within, top=3) for within in (mask, None)
    ]
    for options in _OPTIONS:
        sampling = replace(Sampling(do_sample=True), **options)
        task = Task(vocabulary, tuple(likely[:2].tolist()), sampling, 8, 0, logprobs=2, records=True)
        common: dict[str, Any] = {"task": task, "path": EMPTY_PATH}
        common["output"] = np.repeat(likely[2:5], 2) if task.penalties.needs_output else None
        for within in (None, *[mask] * _DRAWS_EACH):
            questions.append(Draw(mask=within, uniforms=take_uniforms(rng, size), **common))
        if not sampling.do_sample:
            continue
        for steering in (Steering(None), Steering(mask, likely[1:3], np.array([IMPOSSIBLE, -1.0]))):
            common["steer"] = lambda _, steering=steering: steering
            own_rng = np.random.default_rng(rng.integers(2**32))
            questions.append(Survey(mask=mask, rng=own_rng, draws=_DRAWS_EACH, **common))
    return questions


def _numbers(question: Question[Any]) -> list[float]:
    answer = question.answer
    assert answer is not None
    if isinstance(question, Score):
        return [*answer.logprobs, answer.mass, *np.ravel(answer.top)]
    if isinstance(question, Draw):
        return [answer.token, answer.logprob, *np.ravel(answer.top), *(answer.record or ())]
    assert isinstance(question, Survey)
    draws = [answer.draw() for _ in range(question.draws)]
    tokens = [*answer.likeliest.tolist(), *(token for token in draws if token is not None)]
    listed = np.array([*tokens, *question.steer(question.mask).tokens], np.intp)
    odds = [*map(answer.legal, tokens), *map(answer.logprob, tokens), *np.ravel(answer.top)]
    return [*tokens, *odds, answer.mass, answer.unlisted(listed)]
