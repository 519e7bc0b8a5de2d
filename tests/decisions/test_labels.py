"""Labels that start alike, on a model that writes what it is told to."""

import numpy as np
import pytest

from endpoint.decisions.general import GeneralQueries
from endpoint.decisions.scoring import score_labels
from endpoint.decoding.tokens import EMPTY_PATH
from endpoint.prompt.prompt import Prompter
from endpoint.request import Request, State
from endpoint.request.questions import parse_questions
from endpoint.settings import Settings
from tests import tiny
from tests.decisions.asking import choice
from tests.probabilities.test_labels import Speaker, stored


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ({" New York.": 0.7, " New.": 0.2, " new": 0.1}, {"New": 0.3, "New York": 0.7}),
        ({" cart": 0.6, " Car, I think": 0.1, " carp": 0.3}, {"car": 0.1, "cart": 0.6}),
        ({" 10": 0.5, " 1.": 0.1, " 2": 0.1, " 25": 0.3}, {"1": 0.1, "10": 0.5, "2": 0.1}),
        ({" us": 0.25, " US": 0.75}, {"us": 0.25, "US": 0.75}),
        ({" yes": 0.5, " True": 0.25, " false": 0.25}, {True: 0.75, False: 0.25}),
    ],
)
def test_each_reply_counts_for_the_label_that_it_means(replies, expected):
    speaker = Speaker({tuple(stored(reply)): odds for reply, odds in replies.items()})
    speaker.tokenizer.backend_tokenizer.pre_tokenizer = tiny.pre_tokenizers.ByteLevel(add_prefix_space=False)
    config = tiny.AutoConfig.for_model("llama")
    queries = GeneralQueries(Prompter(speaker.tokenizer, None, config, Settings()), speaker.vocabulary, False)
    [query] = queries.queries(Request(""), (), State("a"), parse_questions([choice(*expected)]))
    found = speaker.drive(score_labels(query.spellings, EMPTY_PATH, rows=3))
    assert np.exp(found) == pytest.approx(list(expected.values()), abs=1e-3)
