"""Images through the handler."""

import json

import pytest
import torch
from transformers import LlavaForConditionalGeneration

from endpoint import EndpointHandler, RequestError, SetupError
from endpoint.prompt.images import read_image
from tests import lora, pictures
from tests.pictures import drawn


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return pictures.save_llava(tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module", params=["auto", "generate"])
def handler(folder, request):
    with EndpointHandler(folder, engine=request.param, max_image_pixels=10_000) as handler:
        yield handler


def tokens(handler, inputs, **parameters):
    parameters = {"template": "raw", "temperature": 0, "max_new_tokens": 3, "details": True} | parameters
    details = handler({"inputs": inputs, "parameters": parameters})[0]["details"]
    return [(token["id"], token["logprob"]) for token in details["tokens"]]


def test_the_same_text_with_another_image_never_reuses_its_prefix(handler, folder):
    model, processor = LlavaForConditionalGeneration.from_pretrained(folder), pictures.make_llava_processor()
    text, seen = "hello world " * 20 + "<image>" + " red green blue" * 20, set()
    for colour in ("red", "blue", "red"):
        image = read_image(drawn(colour), "images", handler.service.settings)
        with torch.no_grad():
            logits = model(**processor(text=text, images=[image], return_tensors="pt")).logits[0, -1]
        token, logprob = tokens(handler, text, images=[drawn(colour)])[0]
        assert token == logits.argmax()
        assert logprob == pytest.approx(float(logits.log_softmax(-1).max()), abs=1e-4)
        seen.add(round(logprob, 3))
    assert len(seen) == 2


@pytest.mark.parametrize("kind", ["segs", "depths"])
def test_changing_only_a_seg_or_depth_image_changes_the_logits(handler, kind):
    images = {name: [drawn("red")] for name in ("images", "segs", "depths")}
    text = "<depth>\n<seg>\n<image>\nhello"
    before, after = (
        tokens(handler, text, **given)[0][1] for given in (images, images | {kind: [drawn("blue")]})
    )
    assert abs(before - after) > 1e-3


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ([drawn("red")] * 2, "has 2 image.* 1 <image>"),
        ([drawn("red")[:70]], "corrupt"),
        ([drawn("red", (101, 100))], "too large"),
    ],
    ids=["count", "corrupt", "oversized"],
)
def test_a_bad_image_names_the_cause_and_the_next_request_works(handler, images, cause):
    with pytest.raises(RequestError, match=cause):
        tokens(handler, "<image>hi", images=images)
    assert tokens(handler, "<image>hi", images=[drawn("red")])


def test_image_tokens_count_against_the_context(folder):
    with EndpointHandler(folder, max_total_tokens=16) as short:
        assert tokens(short, "<image>" * 3, images=[drawn("red")] * 3)
        with pytest.raises(RequestError, match=r"20.*16"):
            tokens(short, "<image>" * 5, images=[drawn("red")] * 5)


def test_a_lora_on_the_image_encoder_alone_is_checked_for_an_effect(folder, tmp_path, caplog):
    # LLaVA reads the encoder's last layer but one, so nothing depends on the last.
    for name, layer in (("used", 0), ("unused", 1)):
        model = lora.load_base(folder, auto_class=LlavaForConditionalGeneration)
        lora.train(model, target_modules=rf".*\.layers\.{layer}\.mlp\.fc1").save_pretrained(tmp_path / name)
    with pytest.raises(SetupError, match=r"has no effect.*layers\.1\.mlp\.fc1"):
        EndpointHandler(str(tmp_path / "unused"))
    with EndpointHandler(str(tmp_path / "used")) as handler:
        handler.load_adapter("again", str(tmp_path / "used"))
        with pytest.raises(SetupError, match="has no effect"):
            handler.load_adapter("unused", str(tmp_path / "unused"))
        base, tuned, again = (
            tokens(handler, "<image>hi", images=[drawn("red")], adapter_id=name)
            for name in ("base", "default", "again")
        )
    assert base != tuned == again
    assert "changes nothing" not in caplog.text


@pytest.mark.real_model
def test_smolvlm_names_a_colour_freely_and_under_a_schema():
    colours = {"enum": ["red", "green", "blue", "yellow"]}
    schema = {
        "properties": {"color": colours},
        "required": ["color"],
        "additionalProperties": False,
        "type": "object",
    }
    ask = {"inputs": "What color is this image?", "temperature": 0, "max_new_tokens": 16, "max_time": 300}
    with EndpointHandler(pictures.VISION_MODEL, image_splitting=False) as handler:
        assert "red" in handler(ask | {"images": [drawn("red")]})[0]["generated_text"].lower()
        (reply,) = handler(ask | {"images": [drawn("blue")], "grammar": {"type": "json", "value": schema}})
        assert json.loads(reply["generated_text"]) == {"color": "blue"}
