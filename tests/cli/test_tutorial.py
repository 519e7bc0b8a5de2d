"""The tutorial and the page on batch jobs run as written.

A tiny model stands in for theirs. TUTORIAL_REAL_MODEL=1 runs the tutorial with its own, which takes minutes.
"""

import csv
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from endpoint.cli import main
from tests.conftest import REAL_MODEL

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Runs a page's blocks in order, in this process, and gives what each command printed."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")

    def run_command(command):
        # The shell splits the words, and expands them as it would for a reader.
        words = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {command}"], text=True)
        program, *arguments = words.split("\0")[:-1]
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
        else:
            assert (program, main(arguments)) == ("endpoint", 0)
        return capsys.readouterr().out

    def run(page, model):
        text = (ROOT / f"docs/{page}.md").read_text().replace(REAL_MODEL, model)
        printed = []
        for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
            if language == "sh":
                printed += map(run_command, block.replace("\\\n", "").splitlines())
            else:
                exec(block, {})
                printed.append(capsys.readouterr().out)
        return printed

    return run


def test_the_tutorial_goes_from_rows_to_routing(follow, tiny_folder):
    pytest.importorskip("matplotlib")
    is_real = bool(os.environ.get("TUTORIAL_REAL_MODEL"))
    trained, table, routed, _ = follow("tutorial", REAL_MODEL if is_real else tiny_folder)
    print(table, routed)
    losses = [float(loss) for loss in re.findall(r"'loss': '?([\d.e-]+)", trained)]
    assert losses[-1] < losses[0]
    assert re.search(r"valid +100.0% +100.0%", table)
    base, tuned = map(float, re.search(r"\naccuracy +([\d.]+)% +([\d.]+)%", table).groups())
    assert tuned > base or not is_real
    assert "Confusion matrix" in Path("report.html").read_text()
    assert re.fullmatch(r"((a person|account|billing|bug|feature) \([01]\.\d\d\): .+\n){2}", routed)
    with open("triaged.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 40
    for row in rows:
        assert row["/team"] == json.loads(row["generated_text"])["team"]
        assert 0 < float(row["probability /team"]) <= 1


def test_the_batch_pages_commands_run(follow, tiny_folder, monkeypatch):
    monkeypatch.setenv("ENDPOINT_MODEL", tiny_folder)
    sums, _ = follow("batch", tiny_folder)
    assert sums.count("\n") >= 3
    lines = [json.loads(line) for line in Path("labelled.jsonl").read_text().splitlines()]
    assert [line["id"] for line in lines] == [str(number) for number in range(73, 113)]
    for line in lines:
        assert line["probabilities"].keys() == {"bug", "billing"}
        assert line["probabilities"][line["generated_text"]] >= 0.5
