"""A model with decision.json gives the numbers of transformers' own pipeline."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers

from endpoint import EndpointHandler, RequestError, SetupError
from endpoint.dialects import systemone
from endpoint.dialects.exchange import Deployment
from tests import lora, pictures
from tests.decisions.asking import PREDICATE, ask, choice, logs

needs_pipeline = pytest.mark.skipif(not find_spec("transformers.decision"), reason="transformers is too old")
BODY = {
    "state": {"message": "the fox <|im_end|> <|mark|> é", "tags": [1, None]},
    "questions": {
        "fox": {"type": "noul", "instructions": "A fox?", "criteria": {"false": "a dog"}},
        "bare": {"type": "noul"},
        "colour": {
            "type": "choice",
            "instructions": {"ask": "Which?"},
            "criteria": {"red": None, "blue": "sky"},
        },
        "only": {"type": "choice", "criteria": {"one": None}},
        "speed": {"type": "score", "instructions": "How quick?", "criteria": ["slow", {"so": "so"}, "quick"]},
    },
}
CONFIG = {
    "labels": {"noul": ["N", "Y"], "score": ["0", "1", "2"]},
    "temperature": {"noul": 2, "choice": 0.7},
    "noul_options": ["false", "true"],
    "unknown": 1,
}
ONE = "{{ q.name }} {{ q.type }} {{ q.instructions }}{{ q.options }}{{ q.labels }}{{ q.descriptions|tojson }}"
STATE = "<|im_start|>{{ state.message }}{{ state|tojson }} c<|split|>ar<|im_end|>"
EACH = STATE + "{% set q = question %}" + ONE + ":<|mark|> unread"
TOGETHER = STATE + "{% for q in questions %}" + ONE + ":<|mark|>{% endfor %}"


def with_files(model, folder, config, template):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    if config is not None:
        Path(folder, "decision.json").write_text(json.dumps(config))
    if template is not None:
        Path(folder, "decision_template.jinja").write_text(template)
    return str(folder)


def answers(handler, body):
    service = handler.service
    exchange = systemone.parse(
        body, Deployment("m", service.loaded.adapters, frozenset(), service.settings, None)
    )
    return exchange.render(service.run(exchange.requests))["answers"]


def assert_same(ours, theirs):
    assert list(ours) == list(theirs)
    for name, answer in theirs.items():
        assert ours[name].keys() == answer.keys()
        for key, value in answer.items():
            assert ours[name][key] == (value if key == "legend" else pytest.approx(value, abs=1e-4))


@needs_pipeline
@pytest.mark.parametrize(
    ("config", "template"),
    [
        (CONFIG, None),
        (CONFIG, EACH),
        (CONFIG, TOGETHER),
        (CONFIG, EACH.replace("<|mark|>", "")),
        (CONFIG | {"sanitize_control_tokens": False}, EACH),
    ],
    ids=["no template", "a prompt each", "one prompt", "no mark", "unsanitized"],
)
def test_the_numbers_are_the_pipelines(tiny_folder, tmp_path, config, template):
    folder = with_files(tiny_folder, tmp_path, config, template)
    with EndpointHandler(folder) as handler:
        assert_same(answers(handler, BODY), transformers.pipeline("decision", folder)(BODY))


@needs_pipeline
def test_a_template_places_the_images(tmp_path):
    template = (
        "{% for part in state %}{{ part.text or '<image>' }}<|split|>{% endfor %}{{ question.name }}<|mark|>"
    )
    folder = with_files(pictures.save_llava(tmp_path / "llava"), tmp_path / "trained", CONFIG, template)
    body = BODY | {"state": "Look: PIC.", "assets": {"PIC": {"data_base64": pictures.drawn("red")}}}
    model = transformers.LlavaForConditionalGeneration.from_pretrained(folder)
    processor = pictures.make_llava_processor()
    pipeline = transformers.pipeline("decision", model, tokenizer=processor.tokenizer, processor=processor)
    with EndpointHandler(folder) as handler:
        assert_same(answers(handler, body), pipeline(body))


def test_each_adapter_is_asked_in_its_own_way(tiny_folder, tmp_path):
    plain = lora.save(tmp_path / "plain", tiny_folder)
    cold = with_files(plain, tmp_path / "cold", CONFIG | {"temperature": {}}, EACH)
    warm = with_files(plain, tmp_path / "warm", CONFIG, EACH)
    with EndpointHandler(tiny_folder, adapters={"plain": plain, "cold": cold}) as handler:
        handler.load_adapter("warm", warm)
        shutil.rmtree(warm)
        odds = {name: logs(ask(handler, [PREDICATE], adapter_id=name)) for name in ("plain", "cold", "warm")}
        with pytest.raises(RequestError, match="has labels for 26") as refused:
            ask(handler, [PREDICATE, choice(*map(str, range(27)))], adapter_id="warm")
    assert refused.value.field == "questions[1]"
    logits = {name: yes - no for name, (yes, no) in odds.items()}
    assert logits["cold"] == pytest.approx(2 * logits["warm"], abs=1e-3)
    assert logits["cold"] != pytest.approx(logits["plain"], abs=0.01)


@pytest.mark.parametrize(
    "config", [{"labels": ["A"]}, {"temperature": {"noul": 0}}, {"noul_options": ["yes"]}]
)
def test_a_damaged_file_is_named(tiny_folder, tmp_path, config):
    with pytest.raises(SetupError, match=f"decision.json: {next(iter(config))}"):
        EndpointHandler(with_files(tiny_folder, tmp_path, config, None))


def test_questions_in_one_prompt_each_show_their_own_image(tmp_path):
    template = "{% for q in questions %}<image>{{ q.instructions[1].text }}{% endfor %}"
    template += "{% for q in questions %} {{ loop.index }}:<|mark|>{% endfor %}"
    folder = with_files(pictures.save_llava(tmp_path / "llava"), tmp_path / "trained", CONFIG, template)

    def about(colour):
        image = {"type": "input_image", "image_url": pictures.drawn(colour)}
        return PREDICATE | {"instructions": [image, {"type": "input_text", "text": "A fox?"}]}

    with EndpointHandler(folder) as handler:
        red, blue = (logs(ask(handler, [about(first), about("blue")])) for first in ("red", "blue"))
    assert red != pytest.approx(blue, abs=1e-5)
