"""The original LLaVA's and VCoder's checkpoints, against plain CLIP and Llama calls."""

import shutil
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from endpoint import EndpointHandler, RequestError, SetupError
from endpoint.cli import main
from endpoint.model import compat
from endpoint.request import Image, Request
from tests import lora, vcoder
from tests.vcoder import SYSTEM, Reference

IMAGE, SEG, DEPTH = vcoder.picture(0), vcoder.picture(1, (23, 40)), vcoder.picture(2)
ALL = {"images": [IMAGE], "segs": [SEG], "depths": [DEPTH]}
LEFT, RIGHT = f"{SYSTEM} USER: ", "\nWhat is this? ASSISTANT:"
SHOWN = (LEFT, ("mm", IMAGE), ("seg_mm", SEG), RIGHT)
NOT_VCODER = dict.fromkeys(("seg_mm_projector_type", "depth_mm_projector_type"))


@pytest.fixture(scope="module")
def tower(tmp_path_factory):
    return vcoder.save_tower(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tower):
    return vcoder.save(tmp_path_factory.mktemp("vcoder"), tower)


@pytest.fixture(scope="module", params=["batching", "generate"])
def handler(folder, request):
    with EndpointHandler(folder, engine="auto" if request.param == "batching" else "generate") as handler:
        assert handler.info()["engine"] == request.param
        yield handler


def assert_answers(handler, inputs, expected, **parameters):
    parameters |= {"temperature": 0, "max_new_tokens": 6, "details": True}
    tokens = handler({"inputs": inputs, "parameters": parameters})[0]["details"]["tokens"]
    assert [token["id"] for token in tokens] == expected[0]
    assert [token["logprob"] for token in tokens] == pytest.approx(expected[1], abs=1e-3)


@pytest.mark.parametrize(
    ("inputs", "parameters", "parts"),
    [
        (f"{LEFT}<depth>\n<seg>\n<image>{RIGHT}", ALL | {"template": "raw"}, SHOWN),
        (f"{LEFT}<seg>\n<image>{RIGHT}", {"images": [IMAGE], "segs": [SEG], "template": "raw"}, SHOWN),
        ("<depth>\n<seg>\n<image>\nWhat is this?", ALL, SHOWN),
        ("What is this?", ALL, SHOWN),
        ("What is this?", ALL | {"depths": [IMAGE]}, SHOWN),
        ("What is this?", {"images": [SEG], "segs": [IMAGE]}, (LEFT, ("mm", SEG), ("seg_mm", IMAGE), RIGHT)),
        ("What is this?", {"images": [IMAGE, SEG]}, (LEFT, ("mm", IMAGE), "\n", ("mm", SEG), RIGHT)),
        ("Is <image> red?", {"images": [IMAGE]}, (f"{LEFT}Is ", ("mm", IMAGE), " red? ASSISTANT:")),
        ("hello", {}, (f"{LEFT}hello ASSISTANT:",)),
    ],
)
def test_vcoder_gives_the_tokens_of_the_reference(handler, folder, inputs, parameters, parts):
    assert_answers(handler, inputs, Reference(folder).reply(*parts), **parameters)


def test_a_chat_is_written_as_vicuna_and_its_text_stays_text(handler, folder):
    reference = Reference(folder)
    seen = [{"type": "image", "image": IMAGE}, {"type": "text", "text": "Is <image> here?"}]
    turns = [("system", "Be brief."), ("user", seen), ("assistant", "No."), ("user", "Why?")]
    after_reply = reference.pieces.encode("\nUSER: Why? ASSISTANT:")[2:]
    parts = ("Be brief. USER: ", ("mm", IMAGE), "\nIs <image> here? ASSISTANT: No.", [2, *after_reply])
    assert_answers(
        handler, [{"role": role, "content": said} for role, said in turns], reference.reply(*parts)
    )


def test_truncating_moves_the_pictures_and_never_cuts_one(handler, folder):
    whole = handler.service.prompter.build(request := vcoder_request())
    cut = handler.service.prompter.build(vcoder_request(truncate=len(whole.ids) - 3))
    assert (cut.ids, cut.media_end) == (whole.ids[3:], whole.media_end - 3)
    assert cut.media["image_starts"].tolist() == (whole.media["image_starts"] - 3).tolist()
    with pytest.raises(RequestError, match="would cut into an image"):
        handler({"inputs": request.prompt, "parameters": ALL | {"truncate": 5}})
    with pytest.raises(RequestError, match="depth map alone"):
        handler({"inputs": request.prompt, "depths": [DEPTH]})


def vcoder_request(**options):
    return Request("What is this?", images=(Image(IMAGE), Image(SEG, "seg")), **options)


def test_llava_with_a_linear_projector_the_class_token_and_no_padding(tmp_path, tower):
    changes = {"mm_projector_type": "linear", "mm_vision_select_feature": "cls_patch"} | NOT_VCODER
    folder = vcoder.save(tmp_path, tower, model_type="llava", image_aspect_ratio=None, **changes)
    with EndpointHandler(folder) as handler:
        expected = Reference(folder).reply(LEFT, ("mm", IMAGE), RIGHT)
        assert_answers(handler, "What is this?", expected, images=[IMAGE])
        (reply,) = handler(
            {"inputs": "Colour?", "images": [IMAGE], "grammar": {"type": "regex", "value": "red|blue"}}
        )
        assert reply["generated_text"] in ("red", "blue")


@pytest.mark.parametrize("quantization", ["none", "4bit"])
def test_a_lora_with_its_own_projector_beside_the_base(tmp_path, folder, quantization):
    if quantization == "4bit" and not compat.QUANTIZES_ON_CPU:
        pytest.skip("needs transformers 5")
    plain, tuned = Reference(folder), Reference(folder)
    for name, weight in (*plain.llama.named_parameters(), *tuned.llama.named_parameters()):
        if quantization == "4bit" and name.endswith("proj.weight"):
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4"))
    train(tuned, tmp_path, ["model.seg_mm_projector.2.weight", "model.depth_mm_projector.0.bias"])
    # Without the native kernels, bitsandbytes rounds to bfloat16 on some processors.
    native = "on" if quantization == "4bit" else "auto"
    settings = {"adapters": {"tuned": str(tmp_path)}, "quantization": quantization, "native": native}
    with EndpointHandler(folder, **settings) as handler:
        for name, reference in (("tuned", tuned), ("base", plain)):
            assert_answers(handler, "What is this?", reference.reply(*SHOWN), adapter_id=name, **ALL)


def train(reference, folder, names):
    """Saves a LoRA as the original's trainer does, with the whole tensors that `names` lists."""
    reference.llama = lora.train(reference.llama, target_modules=["q_proj", "v_proj", "down_proj"])
    reference.llama.save_pretrained(folder, safe_serialization=False)
    for name in names:
        reference.weights[name] += 0.1 * torch.randn_like(reference.weights[name])
    whole = {f"base_model.model.{name}": reference.weights[name] for name in names}
    torch.save(whole, folder / "non_lora_trainables.bin")


def test_a_lora_over_a_text_model_brings_the_config_and_the_projectors(tmp_path, folder):
    reference, base, adapter = Reference(folder), tmp_path / "vicuna", tmp_path / "lora"
    reference.llama.save_pretrained(base)
    for file in Path(folder).glob("tokenizer*"):
        shutil.copy(file, base)
    train(
        reference,
        adapter,
        [name for name in reference.weights if name.startswith(("model.mm_", "model.seg_"))],
    )
    shutil.copy(Path(folder, "config.json"), adapter)
    with EndpointHandler(str(adapter), base_model=str(base)) as handler:
        assert_answers(handler, "What is this?", reference.reply(*SHOWN), **ALL)
    (adapter / "non_lora_trainables.bin").unlink()
    with pytest.raises(SetupError, match=r"lacks 8 weights .* model\.mm_projector"):
        EndpointHandler(str(adapter), base_model=str(base))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"image_aspect_ratio": "anyres"}, "image_aspect_ratio = 'anyres'.*llava-hf"),
        ({"mm_vision_tower": "/gone/clip"}, "image encoder is missing.*set mm_vision_tower"),
        ({"mm_vision_tower": "."}, "no CLIP"),
        ({"mm_projector_type": "resampler"}, "projector type 'resampler'"),
    ],
)
def test_what_cannot_be_served_is_named(tmp_path, tower, changes, cause):
    with pytest.raises(SetupError, match=cause):
        EndpointHandler(vcoder.save(tmp_path, tower, **changes))


def test_check_and_pack_know_it_and_where_its_tower_is(tmp_path, tower, capsys):
    folder = vcoder.save(tmp_path, tower)
    reference = Reference(folder)
    projectors = [
        each for name, each in reference.weights.items() if name.startswith(("model.mm_", "model.seg_"))
    ]
    count = sum(
        each.numel() for each in (*reference.llama.parameters(), *reference.clip.parameters(), *projectors)
    )
    for is_carried in (False, True):
        assert main(["check", "--model", folder]) == 0
        checked = capsys.readouterr().out
        assert "(vcoder_ds_llava, takes images)" in checked and f"{count:,} parameters" in checked
        assert main(["pack", folder]) == 0
        for printed in (checked, capsys.readouterr().out):
            assert "the stock container can load it" in printed
            assert ("will not have the image encoder" in printed) != is_carried
        shutil.copytree(tower, tmp_path / "clip", dirs_exist_ok=True)
        lora.edit_json(folder, "config.json", mm_vision_tower="clip")
