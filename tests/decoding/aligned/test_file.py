"""A state file of format version 1 must open in every later release."""

from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from endpoint.decoding.aligned.file import load_trie, save_trie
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


@pytest.mark.parametrize("masks", ["1", "2"])
def test_a_file_with_a_revision_of_its_masks_opens_whole(tmp_path, masks):
    toy, learned, path = Toy(["0", "1"]), Trie(), tmp_path / "state"
    toy.sample(GRAMMAR, "exact", 10, learned)
    save_trie(path, learned, {"prompt": "a"}, runs=3)
    with safe_open(path, "numpy") as file:
        header = file.metadata() | {"masks": masks}
    save_file(load_file(path), tmp_path / "stored", header)
    load_trie(tmp_path / "stored", trie := Trie(), {"prompt": "a"})
    assert (trie.runs, trie.bounds()) == (3, learned.bounds())
    assert trie.bounds() != (0, 1)
