"""The kernel that draws tokens, under Triton's interpreter where there is no GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from endpoint.decoding import reference
from endpoint.decoding.logits import take_uniforms
from endpoint.decoding.questions import Draw
from endpoint.decoding.task import Task
from endpoint.decoding.tokens import EMPTY_PATH, TokenMask
from endpoint.engine.device import choice, operations
from endpoint.engine.device.torch_sampler import TorchSampler
from endpoint.request import Sampling

pytest.importorskip("triton")

from endpoint.engine.device import fused
from tests.runners.cuda import interpreter

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
OPTIONS = [
    {"do_sample": False},
    {},
    {"temperature": 0.7, "top_p": 0.9},
    {"top_p": 0.0},
    {"temperature": 1e-4, "top_p": 0.5},
    {"temperature": 50.0, "top_k": 3},
    {"temperature": 2.0, "top_k": 40, "top_p": 0.6},
    {"temperature": 2.0, "min_p": 0.3},
    {"logit_bias": ((2, 12.0),), "min_new_tokens": 1},
]

COMPILE = """
import torch, triton
from triton.backends.compiler import GPUTarget
from types import SimpleNamespace
from endpoint.kernels.cuda.sampling import draw_tokens

for capability in (75, 90):
    card = SimpleNamespace(get_current_device=lambda: capability, get_current_stream=lambda device: 0)
    card.get_current_target = lambda: GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(card)
    single, double = torch.empty(64), torch.empty(64).double()
    sizes = dict(SIZE=50_257, STRIDE=50_432, BLOCK=256, BLOCKS=256, DEPTH=8, WIDTH=2048, num_warps=16)
    tensors = single, single, single.byte(), double, single, double
    print(draw_tokens.run(*tensors, grid=(1,), warmup=True, **sizes).name)
"""


@pytest.fixture(scope="module", autouse=True)
def _interpreter():
    if DEVICE.type == "cpu":
        interpreter.speed_up()


def numbers(questions):
    answers = [question.answer for question in questions]
    return [number for each in answers for number in (each.token, each.logprob, *(each.record or ()))]


def draws(size, logits, masks, seed):
    """Each option under each mask, by the kernel and by NumPy."""
    rng, vocabulary = np.random.default_rng(seed), choice.BareVocabulary(size)
    tasks = [
        Task(vocabulary, (), Sampling(**{"do_sample": True} | each), 9, 0, logprobs=0, records=True)
        for each in OPTIONS
    ]
    questions = [
        Draw(task=task, path=EMPTY_PATH, mask=mask, uniforms=take_uniforms(rng, size))
        for task in tasks
        for mask in masks
    ]
    row = torch.from_numpy(logits).to(DEVICE)
    TorchSampler(fused.fused_draw).answer([(question, row) for question in questions])
    found = numbers(questions)
    for question in questions:
        reference.answer(question, logits)
    return found, pytest.approx(numbers(questions), abs=1e-4)


@pytest.mark.parametrize(
    ("size", "spread", "decimals"),
    [(7, 3, 9), (1001, 1, 0), (20_003, 1.3, 9), pytest.param(128_256, 4, 9, marks=pytest.mark.gpu)],
    ids=["one block", "ties", "a wide nucleus", "Llama 3"],
)
def test_it_draws_what_numpy_does(size, spread, decimals):
    rng = np.random.default_rng(size)
    logits = (spread * rng.standard_normal(size)).round(decimals).astype(np.float32)
    found, expected = draws(size, logits, [None, TokenMask.of(rng.random(size) < 0.6)], size)
    assert found == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_grammar_outranks_the_model_and_min_new_tokens():
    logits = np.linspace(0, 3, 300, dtype=np.float32)
    logits[270:273] = -np.inf
    masks = [TokenMask.of(np.isin(np.arange(300), ids)) for ids in ([1], [270, 271, 272])]
    found, expected = draws(300, logits, masks, 0)
    assert found == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_gives_a_token_of_the_vocabulary(value):
    tasks = [
        Task(choice.BareVocabulary(300), (), Sampling(**each), 9, 0)
        for each in ({}, {"do_sample": True, "top_p": 0.5})
    ]
    questions = [Draw(task=task, path=EMPTY_PATH) for task in tasks]
    tokens = fused.fused_draw(questions, torch.full((2, 300), value, device=DEVICE))[:, 0].tolist()
    assert all(0 <= token < 300 for token in tokens)


def test_it_compiles_for_real_cards():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["draw_tokens"] * 2), done.stderr[-3000:]


def test_it_serves_only_if_it_passes_its_check(monkeypatch, caplog):
    assert choice.checked_kernel(DEVICE, 1000) is fused.fused_draw
    for broken in (lambda questions, logits: operations.chosen(questions, -logits), None):
        monkeypatch.setattr(fused, "fused_draw", broken)
        assert choice.checked_kernel(DEVICE, 1000) is None
    assert "draws other tokens" in caplog.text
    assert "raised TypeError" in caplog.text
