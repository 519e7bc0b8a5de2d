"""A state file of format version 1 must open in every later release."""

from pathlib import Path

import pytest

from endpoint.decoding.aligned.file import load_trie
from endpoint.decoding.aligned.store import describe_setup
from endpoint.decoding.aligned.trie import Trie
from endpoint.request import Sampling
from tests.toy import Toy

GRAMMAR = 'root ::= "0" | "1" [01]'
SAMPLING = Sampling(do_sample=True, temperature=0.5)


def test_version_1_opens_whole():
    toy, trie = Toy(["0", "1"]), Trie()
    setup = describe_setup(toy.task(GRAMMAR, "exact", 1, sampling=SAMPLING), grammar=("ebnf", GRAMMAR, 20))
    load_trie(Path(__file__).parents[2] / "data" / "state-v1.safetensors", trie, setup)
    valid = sum(toy.truth({"0", "10", "11"}, 8, temperature=0.5).values())
    assert trie.bounds() == pytest.approx((valid, valid), rel=1e-5)
    assert len(toy.sample(GRAMMAR, "exact", 100, trie, sampling=SAMPLING).samples) == 100
    assert toy.calls == 0
