"""The warning that replies which go on after a choice would move its odds."""

import numpy as np
import pytest

from tests.probabilities.test_choices import score
from tests.toy import Toy


class Speaker(Toy):
    """Writes each of `replies`, which are tokens set apart by spaces, with the probability given."""

    def __init__(self, replies):
        self.replies = {(*reply.split(), "<end>"): probability for reply, probability in replies.items()}
        super().__init__(["Yes", "Y", "es", "No", ",", "Hm"])

    def _logits(self, path):
        written = tuple(self.pieces[token] for token in path)
        weights = np.full(len(self.pieces), 1e-12)
        for reply, probability in self.replies.items():
            if reply[: len(written)] == written:
                weights[self.pieces.index(reply[len(written)])] += probability
        return np.log(weights).astype(np.float32)


def warnings_of(replies, labels=("Yes", "No"), **options):
    return score(Speaker(replies), list(labels), **options).ended.warnings


@pytest.mark.parametrize(
    ("replies", "figures"),
    [
        ({"Yes ,": 0.9, "Yes": 0.01, "No": 0.09}, '"Yes" would have 0.91 and not 0.10'),
        ({"Yes ,": 0.5, "Y es ,": 0.4, "Yes": 0.01, "No": 0.09}, '"Yes" would have 0.91 and not 0.10'),
        # The same choice wins either way, but the odds are far too sure of it.
        ({"No ,": 0.4, "No": 0.03, "Yes": 0.57}, '"No" would have 0.43 and not 0.05'),
        # Replies that begin with no choice have no part in the figures.
        ({"Hm": 0.9, "Yes ,": 0.09, "Yes": 0.001, "No": 0.009}, '"Yes" would have 0.91 and not 0.10'),
    ],
)
def test_the_warning_gives_the_odds_with_those_replies_counted(replies, figures):
    [warning] = warnings_of(replies)
    assert figures in warning


@pytest.mark.parametrize(
    "replies",
    [
        {"Yes": 0.8, "No": 0.2},
        {"Yes ,": 0.72, "Yes": 0.08, "No ,": 0.18, "No": 0.02},
        {"Yes ,": 0.1, "Yes": 0.44, "No": 0.46},
        {"Hm": 0.96, "Yes ,": 0.02, "Yes": 0.002, "No": 0.018},
    ],
    ids=["ends", "goes on after both alike", "a close race", "seldom goes on"],
)
def test_odds_that_hardly_depend_on_going_on_have_no_warning(replies):
    assert not warnings_of(replies)


def test_what_the_request_counts_is_not_going_on():
    replies = {"Yes ,": 0.9, "Yes": 0.01, "No": 0.09}
    assert not warnings_of(replies, stop=(",",))
    assert not warnings_of(replies, ["Yes", "Yes,", "No"])


def test_other_text_does_not_go_on_from_the_empty_choice():
    assert not warnings_of({"Hm": 0.5, "Yes": 0.45, "": 0.05}, ["", "Yes"])
