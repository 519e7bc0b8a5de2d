"""`endpoint bench`, on a CPU with the smallest shape."""

import argparse

import pytest
from transformers import AutoTokenizer

from endpoint import SetupError
from endpoint.cli.bench import command
from endpoint.cli.bench.workloads import WORKLOADS, Traffic


def bench(capsys, *flags):
    """What it printed, and the cells of each row by its name."""
    parser = argparse.ArgumentParser()
    command.configure(parser)
    assert command.run(parser.parse_args(["--device", "cpu", *map(str, flags)])) == 0
    output = capsys.readouterr().out
    rows = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| ")]
    return output, {name: cells for name, *cells in rows[1:]}


def test_random_weights_run_the_workloads_beside_plain_generate(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command, "_REPEAT_UNDER_SECONDS", 0)
    # The two with 64,000 prompt tokens differ from the others only in their numbers.
    names = [name for name in WORKLOADS if not name.startswith("32 x 2,000")]
    only = [f"--only={name}" for name in names]
    output, rows = bench(capsys, "--shape", "tiny", "--lora", "--folder", tmp_path, *only)
    assert "triton: off: it is for a CUDA device" in output
    assert "max_batch_size: 32" in output
    assert "GB/s" in output
    assert list(rows) == ["plain generate, 1 greedy", "plain generate, 32 greedy", *names]
    tokens = {name: int(cells[1]) for name, cells in rows.items()}
    assert tokens["plain generate, 32 greedy"] == 32 * 32
    assert tokens["32 sampled"] == 32 * 96
    assert tokens["32 asap, GBNF"] == 32 * 48
    assert tokens["first token of 2,000"] == 1
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tiny" / "base")
    assert len(tokenizer.encode(Traffic(None, None).prompt(2000))) == 2000


def test_a_workload_that_the_model_or_the_time_does_not_allow_says_so(tiny_folder, capsys):
    _, rows = bench(capsys, "--model", tiny_folder, "--only", "first token of")
    assert rows["first token of 16"][1] == "1"
    assert rows["first token of 2,000"][0].startswith("not run: ")
    _, rows = bench(capsys, "--model", tiny_folder, "--seconds", 0)
    assert {cells[0] for cells in rows.values()} == {"not run: no time was left"}


def test_it_may_be_given_more_time_than_a_request_usually_can(tiny_folder, capsys):
    _, rows = bench(capsys, "--model", tiny_folder, "--only", "first token of 16", "--seconds", 7200)
    assert rows["first token of 16"][1] == "1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shape", "tiny", "--model", "other"], "not both"),
        (["--lora"], "are for --shape"),
        (["--only", "nothing"], "mixed traffic"),
        (["--shape", "tiny", "--folder", __file__], "cannot be written"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message, capsys):
    with pytest.raises(SetupError, match=message):
        bench(capsys, *flags)
