import csv
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest

from endpoint import EndpointHandler
from endpoint.cli import main
from tests import lora

QUESTIONS = [
    {"type": "predicate", "name": "red", "instructions": "Red?"},
    {
        "type": "choice",
        "name": "pet",
        "instructions": "Pet?",
        "choices": [{"value": "fox"}, {"value": "dog"}],
    },
    {"type": "score", "instructions": "Size?", "levels": [{"label": "small"}, {"label": "big"}]},
]
CHOICE = {"grammar": {"type": "choice", "value": ["y", "x"]}, "probabilities": True}
OPENING = "Is it x or y: "


def above_median(values):
    return np.greater(values, np.median(values))


@pytest.fixture(scope="session")
def labelled(tiny_folder, tmp_path_factory):
    """Rows whose labels follow the adapter's odds but for a bias, and the files that are fitted on them."""
    pytest.importorskip("matplotlib")
    folder = tmp_path_factory.mktemp("calibration")
    adapter = lora.save(folder / "lora", tiny_folder, strength=0.3)
    draw = random.Random(0)
    texts = [OPENING + "".join(draw.choices("abcdefghijk", k=6)) for _ in range(120)]
    with EndpointHandler(adapter, max_time=600) as handler:
        answers = [item["answers"] for (item,) in handler({"inputs": texts, "questions": QUESTIONS})]
        odds = [item["probabilities"]["x"] for (item,) in handler({"inputs": texts} | CHOICE)]
    columns = {
        "text": texts,
        "red": np.where(above_median([each[0]["probability"] for each in answers]), "YES", "no"),
        "pet": np.where(
            above_median([each[1]["probabilities"][0]["probability"] for each in answers]), "fox", "Dog"
        ),
        "letter": np.where(above_median(odds), "x", "y"),
        "noise": draw.choices(["small", "big"], k=len(texts)),
    }
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    (folder / "questions.json").write_text(json.dumps(QUESTIONS))
    rows = ["--model", str(adapter), "--input", str(folder / "rows.csv"), "--prompt-column", "text"]
    found = SimpleNamespace(folder=folder, adapter=adapter, columns=columns, rows=rows)
    found.asking = [*rows, "--questions", str(folder / "questions.json")]
    found.choosing = [*rows, "--choice=x", "--choice=y"]
    found.for_questions, found.for_choices = (
        str(folder / "for-questions.json"),
        str(folder / "for-choices.json"),
    )
    limit = ["calibrate", "--max-error", "25%"]
    report = f"--report={folder / 'report.html'}"
    assert main([*limit, *found.asking, "--expected=red,pet", "--output", found.for_questions, report]) == 0
    assert main([*limit, *found.choosing, "--expected=letter", "--output", found.for_choices]) == 0
    return found
