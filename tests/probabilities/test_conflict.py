"""Which steps under a JSON Schema count as a conflict, on a toy that is sure of one reply."""

import numpy as np
import pytest

from endpoint.events import Started, collect
from endpoint.probabilities.answer import answer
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
    toy = Stubborn([*REPLY, '"}', "{", '"', ":", ","])
    schema = {"type": "object", "properties": {"k": value}, "required": ["k"], "additionalProperties": False}
    grammar = {"type": "json", "value": schema}
    task = toy.task(grammar, "mask", 1, json=True, sampling=Sampling(do_sample=False), max_new_tokens=30)
    events = [Started(prompt_tokens=1, seed=0)]
    toy.drive(answer(Request("", constraint=parse_constraint(grammar)), task, None, events.append))
    [reply] = collect(events)
    assert reply.samples[0].finished.generated_text == text
    assert bool(reply.ended.warnings) == warns
