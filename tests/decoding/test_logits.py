import itertools
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from endpoint.decoding.logits import draw, warp
from endpoint.decoding.task import Task
from endpoint.decoding.text import ReplyText
from endpoint.request import Sampling
from tests.toy import Toy, fit

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
}


WARPINGS = [
    {"temperature": 0.3},
    {"top_k": 7},
    {"top_p": 0.9},
    {"top_p": 0.0},
    {"min_p": 0.05},
    {"typical_p": 0.6},
    {"temperature": 1.7, "top_k": 200, "top_p": 0.8, "min_p": 0.01, "typical_p": 0.9},
]


def assert_warped_as_in_transformers(ours, logits, options):
    expected = logits[None]
    for name, value in options.items():
        expected = WARPERS[name](value)(None, expected)
    assert torch.equal(ours.isfinite(), expected[0].isfinite())
    torch.testing.assert_close(ours.softmax(0), expected[0].softmax(0))


@pytest.mark.parametrize("options", WARPINGS)
@pytest.mark.parametrize("seed", range(3))
def test_warping_equals_transformers(options, seed):
    logits = (3 * np.random.default_rng(seed).normal(size=2000)).astype(np.float32)
    ours = warp(logits, Sampling(**options))
    assert_warped_as_in_transformers(torch.tensor(ours), torch.tensor(logits), options)


def penalize(logits, options, prompt, output):
    vocabulary = Toy([f"<{number}>" for number in range(len(logits) - 1)]).vocabulary
    return Task(vocabulary, tuple(prompt), options, 9, 0).penalties.apply(logits, len(output), output)


def test_repetition_penalty_equals_transformers():
    logits = np.linspace(-2, 2, 10, dtype=np.float32)
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.5)(
        torch.tensor([[1, 8, 8, 2]]), torch.tensor(logits)[None]
    )
    np.testing.assert_allclose(
        penalize(logits, Sampling(repetition_penalty=1.5), np.array([1, 8]), np.array([8, 2])), expected[0]
    )


def test_frequency_and_presence_count_only_the_output():
    options = Sampling(frequency_penalty=0.5, presence_penalty=0.25, logit_bias=((3, 7.0),))
    assert penalize(np.zeros(4, np.float32), options, np.array([0]), np.array([1, 1, 2])).tolist() == [
        0,
        -1.25,
        -0.75,
        7,
    ]


def test_draw_follows_the_weights_across_blocks():
    truth, logs, rng = (
        {0: 1, 255: 2, 256: 3, 700: 4, 999: 5},
        np.full(1000, -np.inf),
        np.random.default_rng(0),
    )
    logs[list(truth)] = np.log(list(truth.values())) - 500
    assert fit([draw(logs, rng.random) for _ in range(3000)], Counter(truth)) > 0.001
    assert draw(np.full(3, -np.inf), rng.random) is None


def streamed(data, cuts, stop=()):
    reply, edges, pieces = (
        ReplyText(tuple(stop)),
        sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)}),
        [],
    )
    for start, end in itertools.pairwise(edges):
        if not reply.stopped:
            pieces.append(reply.add(data[start:end]))
    return "".join(pieces) + reply.flush(mark_partial=True)


WORDS, CUTS = st.text("abé🦜", min_size=1, max_size=4), st.lists(st.integers(0, 100))


@given(st.text("abé🦜", max_size=20), CUTS, st.lists(WORDS, max_size=3))
def test_stop_strings_cut_the_same_text_wherever_tokens_split(text, cuts, stop):
    expected = text
    for end in range(len(text) + 1):
        if matches := [word for word in stop if text[:end].endswith(word)]:
            expected = text[: end - max(map(len, matches))]
            break
    assert streamed(text.encode(), cuts, stop) == expected


@given(st.binary(max_size=30), CUTS)
def test_any_bytes_decode_as_they_would_at_once(data, cuts):
    assert streamed(data, cuts) == data.decode(errors="replace")


def test_held_text_is_released_when_the_stop_string_fails_to_match():
    reply = ReplyText(("een bl",))
    assert [reply.add(piece) for piece in (b"red", b" green", b" b", b"ean")] == [
        "red",
        " gr",
        "",
        "een bean",
    ]
