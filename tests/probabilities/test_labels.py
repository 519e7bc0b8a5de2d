"""Which choice a reply counts for, on a model that writes just that reply."""

import numpy as np
import pytest
from tokenizers.pre_tokenizers import ByteLevel

from endpoint.events import collect
from tests.probabilities.test_choices import score, start
from tests.toy import END, Toy

LETTERS = ByteLevel(add_prefix_space=False, use_regex=False)


def stored(text):
    """As a byte-level vocabulary writes it, with one letter for each byte."""
    return "".join(part for part, _ in LETTERS.pre_tokenize_str(text))


class Speaker(Toy):
    """Writes each of `replies`, which are tuples of tokens, with the probability given."""

    def __init__(self, replies):
        super().__init__(sorted({*ByteLevel.alphabet(), *(piece for reply in replies for piece in reply)}))
        self.replies = {(*map(self.pieces.index, reply), END): odds for reply, odds in replies.items()}

    def _logits(self, path):
        weights = np.full(len(self.pieces), 1e-12)
        for reply, probability in self.replies.items():
            if reply[: len(path)] == path:
                weights[reply[len(path)]] += probability
        return np.log(weights).astype(np.float32)


CASES = [
    (["Yes", "No"], "Yes, the sea is salty.", "Yes"),
    (["Yes", "No"], "No\n\nIt is not.", "No"),
    (["Yes", "No"], " Yes it is", "Yes"),
    (["Yes", "No"], "Yes\u2014it is", "Yes"),
    (["Yes", "No"], "Yes\U0001f44d", "Yes"),
    (["Yes", "No"], "Yesterday", None),
    (["Yes", "No"], "Not at all", None),
    (["Yes", "No"], "Noël", None),
    (["Yes", "No"], "I say Yes", None),
    (["Yes", " Yes"], " Yes.", " Yes"),
    (["car", "cart"], "cart.", "cart"),
    (["car", "cart"], "car tyre", "car"),
    (["car", "cart"], "carts", None),
    (["car", "cart"], "car_park", None),
    (["New", "New York"], "New York, I think", "New York"),
    (["New", "New York"], "New Year", "New"),
    (["New", "New York"], "New Yorkers", "New"),
    (["can", "cannot"], "can't", None),
    (["can", "cannot"], "can' is my answer", "can"),
    (["cafe", "tea"], "cafe\u0301", None),
    (["C", "C++"], "C++17", "C++"),
    (["1", "10"], "10 of them", "10"),
    (["1", "10"], "1. Because", "1"),
    (["1", "10"], "1.", "1"),
    (["1", "10"], "100", None),
    (["1", "10"], "1.5", None),
    (["1", "10"], "1,000", None),
    (["1", "1.5"], "1.5, roughly", "1.5"),
    (["1", "1.5"], "1.55", None),
    (["1", "10"], "1个", "1"),
    (["是", "不", "不是"], "是的。", "是"),
    (["是", "不", "不是"], "不是这样", "不是"),
    (["是", "不", "不是"], "不对", "不"),
    (["はい", "いいえ"], "はいそうです", "はい"),
    (["긍정", "부정"], "긍정입니다", "긍정"),
    (["ใช่", "ไม่"], "ใช่ครับ", "ใช่"),
    (["Да", "Нет"], "Даже", None),
    (["Да", "Нет"], "Да, конечно", "Да"),
    (["", "No"], "Hm", None),
    (["", "No"], "", ""),
]
CUTS = {"whole": lambda text: [text] * bool(text), "characters": list}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize(("labels", "reply", "meant"), CASES)
def test_a_reply_counts_for_the_longest_choice_that_it_starts_with(labels, reply, meant, cut):
    speaker = Speaker({tuple(map(stored, CUTS[cut](reply))): 1.0})
    [sample] = score(speaker, labels, max_new_tokens=20).samples
    odds = sample.finished.choices
    assert odds.valid_probability == pytest.approx(float(meant is not None), abs=0.005)
    if meant is not None:
        assert odds.probabilities[meant] == pytest.approx(1, abs=0.005)
        assert sample.finished.generated_text == "".join(token.text for token in sample.tokens) == meant


@pytest.mark.parametrize(("reply", "counts"), [("Да…", True), ("Даже", False), ("Да\U0001f44d", True)])
def test_a_character_in_several_tokens_is_judged_by_its_first_byte(reply, counts):
    odds = score(Speaker({tuple(stored(reply)): 1.0}), ["Да", "Нет"]).samples[0].finished.choices
    assert odds.valid_probability == pytest.approx(float(counts), abs=0.005)


def test_going_on_outweighs_stopping_and_takes_no_further_pass():
    speaker = Speaker({("Yes", ",", "Ġit", "Ġis"): 0.9, ("Yes",): 0.01, ("No",): 0.09})
    decoder, events = start(speaker, ["Yes", "No"])
    speaker.drive(decoder, steps=2)
    [reply] = collect(events)
    assert reply.samples[0].finished.choices.probabilities == pytest.approx(
        {"Yes": 0.91, "No": 0.09}, abs=0.005
    )
    assert not reply.ended.warnings
