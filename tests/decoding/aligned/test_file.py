"""A state file of format version 1 must open in every later release."""

from pathlib import Path

import pytest

from endpoint.decoding.aligned.file import load_trie, save_trie
from endpoint.decoding.aligned.store import MASKS, describe_setup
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


def test_bounds_that_were_summed_over_other_masks_are_dropped(tmp_path, caplog):
    toy, learned = Toy(["0", "1"]), Trie()
    toy.sample(GRAMMAR, "exact", 10, learned)
    setups = [{"prompt": "a"}, {"prompt": "a", MASKS: "2"}]
    for saved in setups:
        save_trie(tmp_path / "state", learned, saved, runs=3)
        for now in setups:
            load_trie(tmp_path / "state", trie := Trie(), now)
            assert (trie.runs, trie.bounds()) == (3, learned.bounds() if now is saved else (0, 1))
    assert caplog.text.count("starts afresh") == 2
