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

from endpoint import EndpointHandler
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
        for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
            printed += map(run_command, block.replace("\\\n", "").splitlines())
        return printed

    return run


def test_the_tutorial_goes_from_rows_to_a_deployed_decision(follow, tiny_folder):
    pytest.importorskip("matplotlib")
    is_real = bool(os.environ.get("TUTORIAL_REAL_MODEL"))
    if not is_real:
        # A random model cannot learn to read in seconds, so its tickets name their team.
        for file in Path("examples/triage").glob("*.csv"):
            with file.open(newline="") as table:
                header, *rows = csv.reader(table)
            with file.open("w", newline="") as table:
                csv.writer(table).writerows(
                    [header, *([id, team * 8 + id, team, ""] for id, _, team, _ in rows)]
                )
    trained, table, promise, _, packed, checked = follow("tutorial", REAL_MODEL if is_real else tiny_folder)
    print(table, promise)
    losses = [float(loss) for loss in re.findall(r"'loss': '?([\d.e-]+)", trained)]
    assert losses[-1] < losses[0]
    base, tuned = map(float, re.search(r"\naccuracy +([\d.]+)% +([\d.]+)%", table).groups())
    assert tuned > base or not is_real
    assert "Confusion matrix" in Path("scores.html").read_text()
    assert "Error against coverage" in Path("calibration.html").read_text()
    assert "at most 10% of accepted new rows" in promise
    assert "hf upload" in packed and "at most 10% error on team" in checked

    with (
        open("triaged.csv", encoding="utf-8-sig", newline="") as file,
        open("examples/triage/test.csv") as test,
    ):
        rows, labelled = list(csv.DictReader(file)), list(csv.DictReader(test))
    pairs = zip(rows, labelled, strict=True)
    right = [row["team"] == truth["team"] for row, truth in pairs if row["accepted team"] == "true"]
    print(f"{sum(right)} of {len(right)} accepted test rows are right")
    assert len(right) >= 10 and sum(right) >= 0.75 * len(right)
    questions = json.loads(Path("examples/triage/questions.json").read_text())
    with EndpointHandler("triage-lora") as handler:
        (item,) = handler({"inputs": rows[0]["ticket"], "parameters": {"questions": questions}})
    assert item["answers"][0]["choice"] == rows[0]["team"]
    assert json.dumps(item["answers"][0]["accepted"]) == rows[0]["accepted team"]


def test_the_batch_pages_commands_run(follow, tiny_folder, monkeypatch):
    monkeypatch.setenv("ENDPOINT_MODEL", tiny_folder)
    sums, _ = follow("batch", tiny_folder)
    assert sums.count("\n") >= 3
    lines = [json.loads(line) for line in Path("labelled.jsonl").read_text().splitlines()]
    assert [line["id"] for line in lines] == [str(number) for number in range(73, 113)]
    for line in lines:
        assert line["probabilities"].keys() == {"bug", "billing"}
        assert line["probabilities"][line["generated_text"]] >= 0.5
