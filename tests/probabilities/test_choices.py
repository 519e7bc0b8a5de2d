"""The odds of choices, against toy models whose every tokenization is enumerated."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest

from benchmarks.truth import opening_odds
from endpoint.decoding.protocol import TimeUp
from endpoint.events import Started, collect
from endpoint.probabilities.choices import score_choices
from tests.toy import END, Toy

PIECES = ["a", "b", "c", "ab", "bc", "abc", "ca", "aa", "-", "b-", "-a", "1", ".", ".1"]
# Most have several tokenizations, and several are prefixes of others.
LABELS = ["a", "ab", "abc", "abca", "b", "cab", "aaaa", "a-b", "1", "1.1", "11", ""]


def start(toy, labels, **options):
    task = toy.task({"type": "choice", "value": labels}, "exact", 1, **options)
    events = [Started(prompt_tokens=1, seed=None)]
    return score_choices(task, json.dumps(labels), events.append), events


def score(toy, labels, **options):
    decoder, events = start(toy, labels, **options)
    toy.drive(decoder)
    return collect(events)[0]


def enumerated(toy, labels):
    return opening_odds(lambda paths: map(toy.odds, paths), [None, *toy.pieces[1:]], labels)


def normalised(truth):
    return {text: probability / truth.total() for text, probability in truth.items()}


@pytest.mark.parametrize("spread", [0.1, 1, 2, 4, 12])
@pytest.mark.parametrize("labels", [LABELS, LABELS[2:-1], ["abcabc", "abcabca"], ["c"], ["b", "a", "b"]])
def test_every_probability_is_the_enumerated_one(spread, labels):
    toy = Toy(PIECES, spread)
    reply = score(toy, labels, max_new_tokens=20)
    finished, truth = reply.samples[0].finished, enumerated(toy, labels)
    assert finished.choices.probabilities == pytest.approx(normalised(truth), abs=0.005)
    assert finished.choices.valid_probability == pytest.approx(truth.total(), abs=0.005, rel=0.05)
    assert finished.choices.bounds is None
    assert finished.generated_text == next(iter(finished.choices.probabilities)) == truth.most_common(1)[0][0]
    assert (finished.finish_reason, finished.valid) == ("eos_token", True)
    assert "".join(token.text for token in reply.samples[0].tokens) == finished.generated_text


def test_a_stop_string_ends_a_choice_too():
    toy, labels = Toy(["a", "b", "ab", "X", "bX", "Xa"]), ["a", "ab", "b"]
    truth = Counter()

    def visit(path, text, probability):
        if "X" in text:
            truth[text.partition("X")[0]] += probability
        elif any(label.startswith(text) for label in labels):
            truth[text] += probability * toy.odds(path)[END]
            for token, piece in list(enumerate(toy.pieces))[1:]:
                visit((*path, token), text + piece, probability * toy.odds(path)[token])

    visit((), "", 1.0)
    truth = Counter({label: truth[label] for label in labels})
    odds = score(toy, labels, stop=("X",)).samples[0].finished.choices
    assert odds.probabilities == pytest.approx(normalised(truth), abs=0.005)
    assert odds.valid_probability == pytest.approx(truth.total(), abs=0.005)
    assert truth.total() > 1.5 * enumerated(toy, labels).total()


def test_a_choice_with_a_stop_string_inside_leaves_its_odds_to_a_shorter_one():
    toy = Toy(PIECES)
    odds = score(toy, ["a", "a-b", "b"], stop=("-",)).samples[0].finished.choices.probabilities
    assert odds == pytest.approx(normalised(enumerated(toy, ["a", "b"])) | {"a-b": 0}, abs=0.005)


def test_a_thousand_labels():
    toy = Toy([*"0123456789", "00", "12", "77", "123"], spread=2)
    labels = ["".join(digits) for digits in itertools.product("0123456789", repeat=3)]
    found = score(toy, labels).samples[0].finished.choices.probabilities
    truth = normalised(enumerated(toy, labels))
    assert found == pytest.approx(truth, abs=0.005)
    assert sum(abs(found[label] - truth[label]) for label in labels) / 2 < 0.05


def test_choices_too_unlikely_for_a_float_still_have_odds():
    toy, labels = Toy(["a", "b", "c"], spread=20), ["ab" * 40 + "a", "ab" * 40 + "b"]
    assert toy.truth(labels, 100).total() == 0
    path = (1, 2) * 40
    ends = [toy.odds(path)[token] * toy.odds((*path, token))[END] for token in (1, 2)]
    odds = score(toy, labels, max_new_tokens=100).samples[0].finished.choices
    assert odds.probabilities[labels[0]] == pytest.approx(ends[0] / sum(ends), abs=0.005)


def assert_bounded(reply, truth, reason, limit):
    finished = reply.samples[0].finished
    assert finished.finish_reason == reason
    assert reply.ended.warnings[-1].startswith(limit) and "probability_bounds" in reply.ended.warnings[-1]
    for label, probability in normalised(truth).items():
        least, most = finished.choices.bounds[label]
        assert least - 1e-6 <= probability <= most + 1e-6
        assert least - 1e-6 <= finished.choices.probabilities[label] <= most + 1e-6
    return finished


@pytest.mark.parametrize("tokens", [1, 2, 3])
def test_a_token_limit_gives_true_bounds(tokens):
    toy = Toy(PIECES, spread=0.3)
    reply = score(toy, LABELS[1:-1], max_new_tokens=tokens)
    assert_bounded(reply, enumerated(toy, LABELS[1:-1]), "length", "max_new_tokens")


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_deadline_gives_true_bounds(steps):
    toy = Toy(PIECES, spread=0.3)
    decoder, events = start(toy, LABELS, max_new_tokens=20)
    toy.drive(decoder, steps)
    with pytest.raises(StopIteration):
        decoder.throw(TimeUp())
    assert_bounded(collect(events)[0], enumerated(toy, LABELS), "time", "max_time")


def test_two_likely_spellings_of_a_choice_share_one_pass():
    class Torn(Toy):
        def _logits(self, path):
            wanted = {(): {"a": 20, "ab": 19.8}, (1,): {"bc": 20}, (2,): {"c": 20}}.get(path, {"<end>": 20})
            return np.array([wanted.get(piece, 0) for piece in self.pieces], np.float32)

    toy = Torn(["a", "ab", "bc", "c"])
    decoder, events = start(toy, ["abc"])
    toy.drive(decoder, steps=2)
    assert collect(events)[0].samples[0].finished.choices.valid_probability == pytest.approx(1, abs=0.005)


def test_neither_the_seed_nor_the_batch_size_matters():
    toy = Toy(PIECES)
    first, second = score(toy, LABELS, seed=1, width=1), score(toy, LABELS, seed=2, width=64)
    assert first.samples == second.samples
