import csv
import json
import shutil
import subprocess
import sys

import pytest

from endpoint import EndpointHandler
from endpoint.cli import main
from tests import pictures
from tests.calibration.conftest import CHOICE, OPENING, QUESTIONS
from tests.cli.commands import records


def test_the_report_plots_each_question_and_nothing_else_is_left_behind(labelled):
    assert (labelled.folder / "report.html").read_text().count("<h2>Error against coverage") == 2
    assert not list(labelled.folder.glob(".*"))


def test_eval_scores_questions_and_what_a_calibration_accepts(labelled, capsys):
    command = ["eval", *labelled.asking, "--expected", "red,pet,noise=question 3", "--json"]
    assert main([*command, "--calibration", labelled.for_questions]) == 0
    (scores,) = json.loads(capsys.readouterr().out).values()
    red, pet, size = (field["accuracy"] for field in scores["fields"].values())
    assert min(red, pet) > 0.8 > 0.65 > size
    assert scores["accepted"] > 0.7 and scores["accepted_error"] < 0.25


def test_a_batch_job_marks_its_answers_in_lines_and_in_a_table(labelled, tmp_path, capsys):
    assert main(["generate", *labelled.choosing, "--calibration", labelled.for_choices]) == 0
    lines = records(capsys.readouterr().out)
    pairs = zip(lines, labelled.columns["letter"], strict=True)
    right = [line["generated_text"] == label for line, label in pairs if line["accepted"]]
    assert len(right) > 80 and sum(right) > 0.8 * len(right)

    job = ["generate", *labelled.asking, "--keep", "pet", "--output", str(tmp_path / "out.csv")]
    assert main([*job, "--calibration", labelled.for_questions]) == 0
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert sum(row["pet"] == row["input_pet"].lower() for row in rows) > 0.8 * len(rows)
    assert {row["accepted red"] for row in rows} <= {"true", "false"}
    assert "score question 3" in rows[0] and "accepted question 3" not in rows[0]


def test_a_question_that_the_model_cannot_answer_gets_no_file(labelled, tmp_path, capsys):
    command = ["calibrate", *labelled.asking, "--expected", "noise=question 3", "--max-error", "0.1"]
    assert main([*command, "--output", str(tmp_path / "out.json")]) == 1
    assert "too often wrong for 10%" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--max-error", "0.01"],
            "has 120 distinct labelled rows, and a --max-error of 0.01 needs at least 399",
        ),
        (["--max-error", "5"], "--max-error: must be above 0 and below 1"),
        (["--compare", "base,default"], "--compare: a calibration holds for one adapter"),
        (["--no-probabilities"], "only the odds of labels can be calibrated"),
        (["--output", "taken.json"], "pass --overwrite"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(labelled, flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken.json").write_text("precious")
    command = ["calibrate", *labelled.choosing, "--expected=letter", "--max-error=0.2", "--output=new.json"]
    assert main([*command, "--model=no/model-is-loaded", *flags]) == 1
    assert message in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


def test_rows_that_ask_different_things_are_refused(labelled, tmp_path, capsys):
    def row(number):
        chat = [
            {"role": "system", "content": "a" if number < 20 else "b"},
            {"role": "user", "content": f"{number}"},
        ]
        return json.dumps({"text": chat, "y": "x"})

    (tmp_path / "rows.jsonl").write_text("\n".join(map(row, range(21))))
    command = ["calibrate", *labelled.choosing, f"--input={tmp_path / 'rows.jsonl'}", "--expected=y"]
    assert main([*command, "--max-error=0.3", f"--output={tmp_path / 'out.json'}"]) == 1
    assert "line 21 has other instructions" in capsys.readouterr().err


def test_pack_carries_the_file_with_its_precision_and_check_sees_it(labelled, tmp_path, capsys):
    folder = str(shutil.copytree(labelled.adapter, tmp_path / "packed"))
    outside = shutil.copy(labelled.for_questions, tmp_path / "mine.json")
    assert main(["pack", folder, "--calibration", str(outside), "--quantization", "4bit"]) == 1
    assert "pack with --quantization none" in capsys.readouterr().err
    assert main(["pack", folder, "--calibration", str(outside)]) == 0
    outside.unlink()
    moved = shutil.move(folder, tmp_path / "on-the-host")
    assert 'quantization = "none"\ndtype = "float32"' in (moved / "endpoint.toml").read_text()
    with EndpointHandler(moved) as handler:
        assert "accepted" in handler({"inputs": "hi", "questions": QUESTIONS})[0]["answers"][0]
    assert main(["check", "--model", str(moved)]) == 0
    assert "at most 25% error on red, pet" in capsys.readouterr().out
    assert main(["check", "--model", str(moved), "--dtype", "bfloat16"]) == 1
    assert "was fitted on other weights" in capsys.readouterr().out


def test_applying_a_file_needs_neither_scipy_nor_a_web_framework(labelled):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["scipy", "fastapi", "pydantic", "torch"]))
from endpoint.calibration import read_calibration
assert read_calibration({labelled.for_choices!r}).questions[0].decide([0.5, 0.5])
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_file_knows_the_question_as_the_compared_adapter_asks_it(labelled, tiny_folder, tmp_path):
    adapter = shutil.copytree(labelled.adapter, tmp_path / "trained")
    (adapter / "decision.json").write_text('{"labels": {"noul": ["A", "B"]}}')
    file = tmp_path / "out.json"
    command = ["calibrate", *labelled.asking, f"--model={tiny_folder}", f"--adapters=tuned={adapter}"]
    assert main([*command, "--compare=tuned", "--expected=red", "--max-error=0.9", f"--output={file}"]) == 0
    with EndpointHandler(tiny_folder, adapters={"tuned": adapter}, calibration=file) as handler:
        (item,) = handler({"inputs": "hi", "questions": QUESTIONS, "adapter_id": "tuned"})
    assert "accepted" in item["answers"][0]


def test_messages_with_the_same_text_and_other_images_are_distinct_rows(labelled, tmp_path, capsys):
    def row(colour):
        content = [{"type": "image", "image": pictures.drawn(colour)}, {"type": "text", "text": "Which?"}]
        return json.dumps({"text": [{"role": "user", "content": content}], "y": "x"})

    (tmp_path / "rows.jsonl").write_text("\n".join(map(row, ["red", "green", "blue", "red"])))
    command = ["calibrate", *labelled.choosing, f"--input={tmp_path / 'rows.jsonl'}", "--expected=y"]
    assert main([*command, "--max-error=0.1", f"--output={tmp_path / 'out.json'}"]) == 1
    assert "has 3 distinct labelled rows" in capsys.readouterr().err


def test_instructions_of_one_word_are_part_of_the_question(labelled, tmp_path):
    texts = [text.replace(OPENING, "Spam? ") + "." for text in labelled.columns["text"][:12]]
    (tmp_path / "rows.csv").write_text("text,y\n" + "".join(f"{text},x\n" for text in texts))
    file = tmp_path / "out.json"
    command = ["calibrate", *labelled.choosing, f"--input={tmp_path / 'rows.csv'}", "--expected=y"]
    assert main([*command, "--max-error=0.9", f"--output={file}"]) == 0
    with EndpointHandler(labelled.adapter, calibration=file) as handler:
        replies = handler({"inputs": ["Spam? abc", "Urgent? abc."]} | CHOICE)
    assert ["accepted" in item for (item,) in replies] == [True, False]


def test_rows_of_a_label_named_null_count_though_it_is_never_answered(labelled, tmp_path, capsys):
    labels = ["a", "null"]
    question = {"type": "choice", "instructions": "?", "choices": [{"value": each} for each in labels]}
    (tmp_path / "questions.json").write_text(json.dumps([question]))
    (tmp_path / "rows.csv").write_text("text,y\n" + "".join(f"{n},{labels[n % 2]}\n" for n in range(20)))
    # So hot that both labels have the same odds, and the first is always the answer.
    adapter = shutil.copytree(labelled.adapter, tmp_path / "trained")
    (adapter / "decision.json").write_text('{"temperature": {"choice": 1e300}}')
    command = ["calibrate", *labelled.rows, f"--model={adapter}", f"--input={tmp_path / 'rows.csv'}"]
    command += [f"--questions={tmp_path / 'questions.json'}", "--expected=y", "--max-error=0.4", "--json"]
    assert main([*command, f"--output={tmp_path / 'out.json'}"]) == 1
    assert json.loads(capsys.readouterr().out)["question 1"]["rows"] == 20


def test_labels_in_another_spelling_are_not_blamed_on_the_model(labelled, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("text,pet\n" + "".join(f"row {n},{n % 2}\n" for n in range(20)))
    command = ["calibrate", *labelled.asking, f"--input={tmp_path / 'rows.csv'}", "--expected=pet"]
    assert main([*command, "--max-error=0.3", f"--output={tmp_path / 'out.json'}"]) == 1
    printed = capsys.readouterr()
    assert "most rows of pet have none of its labels, but '0'" in printed.err and not printed.out
    # The tiny model would write no label on any row, which is said a few times and then counted.
    assert printed.err.count("may be a guess") == 4


def test_an_answer_about_a_blank_input_is_never_accepted(labelled, tmp_path):
    file = json.loads((labelled.folder / "for-questions.json").read_text())
    file["questions"] = [each | {"threshold": 0} for each in file["questions"]]
    (tmp_path / "lax.json").write_text(json.dumps(file))
    with EndpointHandler(labelled.adapter, calibration=tmp_path / "lax.json") as handler:
        replies = handler({"inputs": ["hi", "", " \n"], "questions": QUESTIONS[1:2]})
    assert [item["answers"][0]["accepted"] for (item,) in replies] == [True, False, False]


def test_labels_are_not_faulted_when_no_row_was_answered(labelled, tmp_path, capsys):
    command = ["calibrate", *labelled.asking, "--expected=red", "--max-error=0.3", "--max-total-tokens=8"]
    assert main([*command, f"--output={tmp_path / 'out.json'}"]) == 1
    errors = capsys.readouterr().err
    assert "no row was answered" in errors and "the label of" not in errors
