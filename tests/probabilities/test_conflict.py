"""Which steps under a JSON Schema count as a conflict, on toys that want another reply."""

import numpy as np
import pytest

from endpoint.answer import answer
from endpoint.events import Started, collect
from endpoint.request import Request, Sampling
from endpoint.request.constraint import parse_constraint
from tests.toy import Toy

REPLY = ['{"', "k", '":"', "a", '","', "b", '":', "1", "}"]


class Stubborn(Toy):
    def _logits(self, path):
        logits = np.zeros(len(self.pieces), np.float32)
        logits[self.pieces.index('"}')] = 5
        if len(path) < len(REPLY):
            logits[self.pieces.index(REPLY[len(path)])] = 20
        return logits


@pytest.mark.parametrize(
    ("value", "text", "warns"),
    [({"type": "string"}, '{"k":"a"}', False), ({"enum": ["ab"]}, '{"k":"ab"}', True)],
)
def test_a_wish_for_more_keys_is_no_conflict_but_another_value_is(value, text, warns):
    reply = reply_of(Stubborn([*REPLY, '"}', "{", '"', ":", ","]), value)
    assert reply.samples[0].finished.generated_text == text
    assert bool(reply.ended.warnings) == warns


@pytest.mark.parametrize(("lead", "warns"), [(7, False), (14, True)])
def test_a_model_that_is_torn_between_forbidden_words_is_overruled_only_below_chance(lead, warns):
    class Torn(Toy):
        def _logits(self, path):
            logits = np.zeros(len(self.pieces), np.float32)
            favourites = [REPLY[len(path)]] if len(path) < 4 else ["x", "y", "z"]
            logits[[self.pieces.index(piece) for piece in favourites]] = lead
            return logits

    reply = reply_of(Torn([*REPLY, '"}', "{", '"', ":", ",", "x", "y", "z"]), {"enum": ["ab"]})
    assert bool(reply.ended.warnings) == warns


def reply_of(toy, value):
    schema = {"type": "object", "properties": {"k": value}, "required": ["k"], "additionalProperties": False}
    grammar = {"type": "json", "value": schema}
    task = toy.task(grammar, "mask", 1, json=True, sampling=Sampling(do_sample=False), max_new_tokens=30)
    events = [Started(prompt_tokens=1, seed=0)]
    toy.drive(answer(Request("", constraint=parse_constraint(grammar)), task, None, events.append))
    [reply] = collect(events)
    return reply
