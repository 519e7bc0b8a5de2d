import csv
import json
import re

import numpy as np
import pytest

from endpoint import EndpointHandler
from endpoint.cli import main
from endpoint.cli.batch.entries import JobOptions
from endpoint.cli.batch.notes import Notes
from endpoint.cli.batch.rows import InputRow
from endpoint.cli.evaluation.judging import judge
from endpoint.cli.evaluation.labels import examples_from, label_columns
from endpoint.errors import RequestError
from endpoint.settings import Settings
from tests import lora
from tests.cli.commands import records

pytest.importorskip("scipy")

MARKUP = "<script>alert(1)</script>"
CHOICES = ["red", "car", MARKUP]
PROPERTIES = {"team": {"enum": ["bug", "café"]}, "urgent": {"type": "boolean"}, "count": {"type": "number"}}
SCHEMA = {"type": "json", "value": {"type": "object", "properties": PROPERTIES}}


def scores_of(grammar, expected, cells, replies):
    """The scores of these replies, one for each row of cells. None is a request that failed."""
    from endpoint.cli.evaluation.scores import score

    notes = Notes()
    rows = [InputRow(line, {"prompt": "hi", **row}) for line, row in enumerate(cells, 1)]
    entries = JobOptions(Settings(), {"grammar": grammar}, prompt_column="prompt").entries_for_rows(
        rows, notes
    )
    examples = examples_from(entries, rows, label_columns(expected), notes)
    written = [{"line": line, "adapter": "a"} | reply for line, reply in enumerate(replies, 1) if reply]
    return score(judge(examples, ["a"], written, notes)["a"])


def chose(text, probability):
    return {"generated_text": text, "valid": True, "probabilities": {text: probability}}


def wrote(value, **probabilities):
    fields = {f"/{key}": {"probability": probabilities.get(key, 1.0)} for key in value}
    if "team" in value:
        fields["/team"]["probabilities"] = dict.fromkeys(PROPERTIES["team"]["enum"], 0.5)
    return {"generated_text": json.dumps(value), "valid": True, "fields": fields}


def test_the_scores_are_those_worked_out_on_paper():
    replies = [chose("a", 0.95)] * 5 + [
        chose("b", 0.95),
        chose("a", 0.65),
        chose("b", 0.55),
        chose("b", 0.55),
        None,
    ]
    scores = scores_of({"type": "choice", "value": ["a", "b"]}, ["y"], [{"y": "a"}] * 10, replies)
    assert (scores.rows, scores.valid, scores.accuracy, scores.exact_match) == (10, 0.9, 0.6, 0.6)
    assert scores.accuracy_interval == pytest.approx((0.3127, 0.8318), abs=1e-4)
    assert scores.calibration_error == pytest.approx((6 * (0.95 - 5 / 6) + 1 * 0.35 + 2 * 0.55) / 9)
    # The row that gives a threshold does not score it, and rows of equal confidence go together.
    points = [(point.threshold, point.handed_over, point.accuracy) for point in scores.handover]
    expected = [(0, 0, 0.6), (0, 0, 6 / 9), (0.55, 1 / 9, 6 / 8), (0.55, 1 / 9, 6 / 8), (0.95, 4 / 9, 4 / 5)]
    assert points == [pytest.approx(point) for point in expected]


@pytest.mark.parametrize("copies", [1, 4])
def test_the_threshold_that_looks_best_keeps_its_word_on_new_rows(copies):
    from endpoint.cli.evaluation.risk import Rated, first_copies
    from endpoint.cli.evaluation.scores import HANDOVER_SHARES, handover

    # Confidence is uniform and says nothing: at any threshold, 80% of new rows are right.
    random = np.random.default_rng(0)
    best, halves = [], []
    for _ in range(200):
        inputs = np.tile(np.arange(40), copies)
        rows = Rated(random.random(40)[inputs], (random.random(40) > 0.8)[inputs], first_copies(inputs))
        table = [handover(rows, share) for share in HANDOVER_SHARES]
        best.append(max(table, key=lambda point: point.accuracy))
        halves.append(table[-1])
    assert np.mean([point.accuracy > 0.8 for point in best]) > 0.55
    assert np.mean([point.accuracy_at_least > 0.8 for point in best]) <= 0.05
    assert np.mean([point.accuracy_at_least for point in best]) > 0.55
    assert np.mean([point.threshold for point in halves]) <= 0.5


@pytest.mark.parametrize(
    ("expected", "cells"),
    [
        (["Team", "urgent", "n=count"], {"Team": " CAFE\u0301 ", "urgent": "TRUE", "n": "1.2E+01"}),
        (["team", "urgent", "count"], {"team": "café", "urgent": True, "count": 12.0}),
        (["y"], {"y": '{"count": 12.0, "urgent": true, "team": "caf\\u00e9"}'}),
        (["y"], {"y": {"count": "12", "urgent": True, "team": "café"}}),
    ],
)
def test_labels_as_spreadsheets_and_programs_spell_them(expected, cells, capsys):
    right = {"team": "café", "urgent": True, "count": 12}
    replies = [wrote(right), wrote(right | {"urgent": False}), wrote(right | {"count": 13, "urgent": False})]
    scores = scores_of(SCHEMA, expected, [cells] * 3, replies)
    found = {pointer: field.accuracy for pointer, field in scores.fields.items()}
    assert (found, scores.accuracy) == ({"/team": 1, "/urgent": 1 / 3, "/count": 2 / 3}, 1 / 3)
    assert capsys.readouterr().err == ""


def test_only_labelled_fields_count_towards_accuracy_and_confidence():
    reply = wrote({"team": "bug", "urgent": True, "count": 3}, team=0.9, urgent=0.5, count=0.01)
    scores = scores_of(SCHEMA, ["team", "urgent"], [{"team": "bug", "urgent": "yes"}], [reply])
    assert (scores.accuracy, scores.exact_match, scores.reliability[0].confidence) == (1, 0, 0.45)
    assert scores.fields["/team"].calibration_error == pytest.approx(0.1)


def test_nested_fields_lists_and_a_field_that_should_be_absent():
    labels = [{"a": {"b/c": 1}, "tags": ["x", "y"]}, {"a": {"b/c": 1}}]
    replies = [{"generated_text": json.dumps({"a": {"b/c": 1.0}, "tags": ["y", "x"]})}] * 2
    scores = scores_of(None, ["y"], [{"y": label} for label in labels], replies)
    assert {pointer: field.accuracy for pointer, field in scores.fields.items()} == {"/a/b~1c": 1, "/tags": 0}
    assert (scores.valid, scores.calibration_error, scores.handover) == (None, None, [])


def test_a_label_that_cannot_be_right_is_pointed_out(capsys):
    cells = [{"team": "bugs", "count": "1"}, {"team": "bug", "count": "1,200"}, {"team": " "}]
    scores = scores_of(SCHEMA, ["team", "count"], cells, [wrote({"team": "bug", "count": 1})] * 3)
    errors = capsys.readouterr().err
    assert (scores.rows, scores.accuracy) == (2, 0)
    assert "line 1: warning: the label of /team, 'bugs', is not in the grammar" in errors
    assert "line 2: warning: the label of /count, '1,200', is not a number" in errors
    assert "line 3: team: is empty" in errors
    with pytest.raises(RequestError, match=r"write label=FIELD with one of team, urgent, count"):
        scores_of(SCHEMA, ["label"], [{"label": "bug"}], [None])


@pytest.mark.parametrize(("choice", "label"), [("1", "1.0"), ("1.0", 1.0), ("0.50", 0.5), ("10", "1E+01")])
def test_a_numeric_choice_matches_its_label_in_any_spelling(choice, label, capsys):
    scores = scores_of({"type": "choice", "value": [choice, "2"]}, ["y"], [{"y": label}], [chose(choice, 1)])
    assert (scores.accuracy, capsys.readouterr().err) == (1, "")


def test_the_word_null_labels_an_enum_that_may_be_null():
    replies = [wrote({"team": "bug"}), wrote({"team": None})]
    for reply in replies:
        reply["fields"]["/team"]["probabilities"]["null"] = 0
    assert scores_of(SCHEMA, ["team"], [{"team": "bug"}, {"team": "NULL"}], replies).accuracy == 1


def test_an_empty_cell_for_a_field_that_is_always_answered_is_pointed_out(capsys):
    reply = wrote({"team": "bug", "urgent": True})
    assert scores_of(SCHEMA, ["team", "urgent"], [{"team": "", "urgent": "true"}], [reply]).accuracy == 0
    assert "line 1: warning: the label of /team is empty" in capsys.readouterr().err


def test_adapters_are_scored_as_each_answers_alone(tiny_folder, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    adapter = lora.save(tmp_path / "lora", tiny_folder, strength=0.3)
    prompts = [f"{MARKUP} {word} {number}" for number in range(4) for word in ("fox", "dog", "hello")]
    payload = {"inputs": prompts, "grammar": {"type": "choice", "value": CHOICES}, "probabilities": True}
    with EndpointHandler(tiny_folder, adapters={"tuned": adapter}) as handler:
        answers = {
            name: [reply[0]["generated_text"] for reply in handler(payload | {"adapter_id": name})]
            for name in ("base", "tuned")
        }
    labels = [MARKUP, *answers["tuned"][1:]]
    with (file := tmp_path / "rows.csv").open("w", newline="") as table:
        csv.writer(table, delimiter=";").writerows([("text", "label"), *zip(prompts, labels, strict=True)])
    command = ["eval", "--model", tiny_folder, "--adapters", f"tuned={adapter}", "--input", str(file)]
    command += ["--prompt-column", "text", "--expected", "label", *(f"--choice={text}" for text in CHOICES)]
    report, output = tmp_path / "report.html", tmp_path / "answers.jsonl"

    assert (
        main([*command, "--compare", "base,tuned", "--json", f"--report={report}", f"--output={output}"]) == 0
    )
    scores = json.loads(capsys.readouterr().out)
    for name, texts in answers.items():
        right = sum(text == label for text, label in zip(texts, labels, strict=True))
        assert (scores[name]["accuracy"], scores[name]["valid"]) == (right / 12, 1)
        assert [r["generated_text"] for r in records(output.read_text()) if r["adapter"] == name] == texts
    assert scores["base"]["accuracy"] < scores["tuned"]["accuracy"]

    page = report.read_text()
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 2
    matrices = re.findall(r'<table class="confusion.*?</table>', page, re.DOTALL)
    assert [sum(map(int, re.findall(r">(\d+)</td>", matrix))) for matrix in matrices] == [12, 12]

    assert main([*command, "--compare", "base,v2"]) == 1
    assert "'v2' is not being served; use one of" in capsys.readouterr().err


TICKET = {"type": "object", "properties": {"team": {"$ref": "#/$defs/Team"}, "note": {"type": "string"}}}
DEFINITIONS = {"Team": {"anyOf": [{"enum": ["bug", "café"]}, {"type": "null"}]}, "Ticket": TICKET}


@pytest.mark.parametrize(
    "root",
    [
        TICKET,
        {"$ref": "#/$defs/Ticket"},
        {"allOf": [{"$ref": "#/$defs/Ticket"}]},
        {"anyOf": [TICKET, {"type": "null"}]},
    ],
)
def test_the_schema_names_the_fields_and_their_values_with_no_probabilities(root, capsys):
    grammar = {"type": "json", "value": root | {"$defs": DEFINITIONS}}
    replies = [{"generated_text": json.dumps({"team": team}), "valid": True} for team in ("bug", None, "bug")]
    cells = [{"Team": "BUG"}, {"Team": "NULL"}, {"Team": "bugs"}]
    assert scores_of(grammar, ["Team"], cells, replies).fields["/team"].accuracy == 2 / 3
    [warning] = capsys.readouterr().err.splitlines()
    assert warning.startswith("line 3: warning: the label of /team, 'bugs', is not in the grammar")


def test_letter_case_matters_in_a_field_that_may_be_free_text(capsys):
    free = {"anyOf": [{"const": "bug"}, {"type": "string"}]}
    grammar = {"type": "json", "value": {"properties": {"team": free}}}
    replies = [{"generated_text": '{"team": "bug"}', "valid": True}]
    assert scores_of(grammar, ["team"], [{"team": "Bug"}], replies).accuracy == 0
    assert capsys.readouterr().err == ""


def test_a_label_with_a_key_that_the_schema_lacks_is_pointed_out(capsys):
    cells = [{"y": {"team": "bug", "labelled_by": "x"}}]
    assert scores_of(SCHEMA, ["y"], cells, [wrote({"team": "bug"})]).accuracy == 0
    assert "line 1: warning: the label of /labelled_by is for no field" in capsys.readouterr().err


def test_one_label_that_is_no_object_is_a_bad_line_and_the_others_are_scored(capsys):
    cells = [{"y": "n/a"}, {"y": '{"team": "bug"}'}]
    scores = scores_of(SCHEMA, ["y"], cells, [wrote({"team": "bug"})] * 2)
    assert (scores.rows, scores.accuracy) == (1, 1)
    assert capsys.readouterr().err.startswith("line 1: ")


def test_two_columns_for_one_field_are_refused():
    with pytest.raises(RequestError, match="several columns for the field 'team'"):
        scores_of(SCHEMA, ["team", "other=team"], [{"team": "bug", "other": "café"}], [None])
