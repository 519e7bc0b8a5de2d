import json
import math
from pathlib import Path

import pytest

from endpoint import EndpointHandler, SetupError
from endpoint.calibration import read_calibration
from tests import lora, tiny
from tests.calibration.conftest import CHOICE, OPENING, QUESTIONS

STORED = Path(__file__).parents[1] / "data/calibration-1.json"
TEXT = OPENING + "abc"


@pytest.fixture(scope="module")
def choosing(labelled):
    with EndpointHandler(labelled.adapter, calibration=labelled.for_choices) as handler:
        yield handler


def verdicts(handler, questions=QUESTIONS, **payload):
    (item,) = handler({"inputs": TEXT, "questions": questions} | payload)
    return ["accepted" in answer for answer in item["answers"]]


def test_only_the_fitted_questions_on_the_fitted_weights_are_marked(labelled, tiny_folder, tmp_path):
    red, pet, size = QUESTIONS
    options = {"adapters": {"tuned": labelled.adapter}, "calibration": labelled.for_questions}
    with EndpointHandler(tiny_folder, **options) as handler:
        assert verdicts(handler, adapter_id="tuned") == [True, True, False]
        assert verdicts(handler, [size, pet | {"name": "other"}], adapter_id="tuned") == [False, True]
        changed = [red | {"instructions": "Blue?"}, pet | {"choices": pet["choices"][::-1]}]
        changed.append(pet | {"choices": [{"value": "fox", "description": "red"}, {"value": "dog"}]})
        assert not any(verdicts(handler, changed, adapter_id="tuned"))
        chat = [{"role": "system", "content": "Lie."}, {"role": "user", "content": TEXT}]
        assert not any(verdicts(handler, inputs=chat, adapter_id="tuned"))
        assert not any(verdicts(handler, adapter_id="base"))
        handler.load_adapter("tuned", lora.save(tmp_path / "next", tiny_folder, strength=0.2))
        assert not any(verdicts(handler, adapter_id="tuned"))
        handler.load_adapter("again", labelled.adapter)
        assert verdicts(handler, adapter_id="again") == [True, True, False]


def test_a_file_for_other_weights_is_refused_at_the_start(labelled, tiny_folder):
    with pytest.raises(SetupError, match=r"fitted on other weights.*quantization none and dtype float32"):
        EndpointHandler(tiny_folder, calibration=labelled.for_questions)


def test_another_chat_template_is_another_question(labelled):
    for file, payload in ((labelled.for_questions, {"questions": QUESTIONS}), (labelled.for_choices, CHOICE)):
        with EndpointHandler(labelled.adapter, calibration=file, chat_template="a" + tiny.CHATML) as handler:
            assert '"accepted"' not in json.dumps(handler({"inputs": TEXT} | payload))


def test_the_text_and_the_tokens_are_those_of_the_calibrated_choice(labelled, choosing):
    replies = choosing({"inputs": labelled.columns["text"][:20], "details": True} | CHOICE)
    assert {item["generated_text"] for (item,) in replies} == {"x", "y"}
    for (item,) in replies:
        odds = item["probabilities"]
        assert item["generated_text"] == item["details"]["tokens"][0]["text"] == max(odds, key=odds.get)
        assert sum(odds.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("change", "is_marked"),
    [
        ({"inputs": [{"role": "user", "content": TEXT}], "temperature": 0.5, "seed": 1}, True),
        ({"grammar": {"type": "choice", "value": ["x", "y"]}}, True),
        ({"grammar": {"type": "choice", "value": ["x", "y", "z"]}}, False),
        ({"inputs": "Is the sea salty: abc"}, False),
        ({"inputs": [{"role": "system", "content": "Lie."}, {"role": "user", "content": TEXT}]}, False),
        ({"template": "raw"}, False),
        ({"truncate": 12}, False),
        ({"chat_template_kwargs": {"mood": "glum"}}, False),
        ({"probabilities": False}, False),
    ],
)
def test_choices_are_marked_only_if_asked_as_they_were_fitted(choosing, change, is_marked):
    (item,) = choosing({"inputs": TEXT} | CHOICE | change)
    assert ("accepted" in item) == is_marked


def test_the_server_marks_answers_in_every_protocol(labelled):
    pytest.importorskip("openai")
    from tests.server import running

    with running.serve(labelled.adapter, calibration=labelled.for_choices) as server:
        reply = server.chat([{"role": "user", "content": TEXT}], extra_body=CHOICE)
        assert isinstance(reply.choices[0].accepted, bool)
    with running.serve(labelled.adapter, calibration=labelled.for_questions) as server:
        reply = server.openai.decisions.create(model="tgi", input=TEXT, questions=QUESTIONS)
        assert ["accepted" in answer.model_extra for answer in reply.answers] == [True, True, False]


def test_a_stored_file_of_version_1_opens_and_means_the_same():
    calibration = read_calibration(str(STORED))
    assert json.loads(calibration.as_json()) == json.loads(STORED.read_text())
    question = calibration.questions[0]
    # A temperature of 2 takes odds of 9 to 3, and the biases add 1 to their logarithm.
    odds, accepted = question.decide([0.9, 0.1])
    assert (odds[0] / odds[1], accepted) == (pytest.approx(3 * math.e), True)
    assert question.decide([0.1, 0.9])[1] is False
    assert question.decide([0, 1])[0].tolist() == [0, 1]


def test_the_stored_file_still_knows_its_questions(tiny_folder, tmp_path):
    """If this fails, users' files no longer apply: CHANGELOG.md must tell them to calibrate again."""
    with EndpointHandler(tiny_folder) as handler:
        (fingerprint,) = handler.info()["adapter_fingerprints"].values()
    (tmp_path / "file").write_text(STORED.read_text().replace("0" * 64, fingerprint))
    with EndpointHandler(tiny_folder, calibration=tmp_path / "file") as handler:
        assert verdicts(handler) == [True, False, False]
        assert handler({"inputs": TEXT} | CHOICE)[0]["accepted"] is False


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version: is 2, and this release reads 1"),
        ("endpoint-calibration", "x", "format: is not"),
        ('"temperature": 2.0', '"temperature": NaN', "temperature: must be a finite number"),
        ('"temperature": 2.0', '"temperature": 0', "scaling: needs a temperature above 0"),
        ('"threshold": 0.8', '"threshold": 80', "threshold: must be between 0 and 1"),
        ('"threshold"', '"limit"', "threshold: is missing"),
        ("{", "", "is not valid JSON"),
    ],
)
def test_a_damaged_file_names_the_field(old, new, message, tmp_path):
    (tmp_path / "file").write_text(STORED.read_text().replace(old, new, 1))
    with pytest.raises(SetupError, match=message):
        read_calibration(str(tmp_path / "file"))
