"""Where images go in a prompt."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoProcessor, LlamaConfig

from endpoint.errors import RequestError
from endpoint.prompt.images import read_image
from endpoint.prompt.prompt import Prompter
from endpoint.request import Image, Request
from endpoint.request.messages import parse_messages
from endpoint.settings import Settings
from tests import pictures, templates, tiny
from tests.pictures import TOKENS_PER_IMAGE, drawn

RED, GREEN, BLUE = (Image(drawn(colour)) for colour in ("red", "green", "blue"))
CONFIG = pictures.make_llava_config()
IMAGE_TOKEN = CONFIG.image_token_index


def prompter(template=pictures.TEMPLATE, **settings):
    processor = pictures.make_llava_processor(template)
    return Prompter(processor.tokenizer, processor, CONFIG, Settings(**settings))


build = prompter().build


def asked(*parts, images=()):
    return Request(({"role": "user", "content": parts},), images=images)


def test_ids_and_pixels_are_the_processor_s_own():
    prompt = build(asked("a", RED, "b", BLUE, "c"))
    assert prompt.text == "<|im_start|>user\na<image>b<image>c<|im_end|>\n<|im_start|>assistant\n"
    images = [read_image(image.source, "images", Settings()) for image in (RED, BLUE)]
    expected = pictures.make_llava_processor()(text=prompt.text, images=images, return_tensors="pt")
    assert list(prompt.ids) == expected["input_ids"][0].tolist()
    assert list(prompt.media) == ["pixel_values"]
    assert torch.equal(prompt.media["pixel_values"], expected["pixel_values"])
    assert prompt.ids[: prompt.media_end].count(IMAGE_TOKEN) == 2 * TOKENS_PER_IMAGE
    assert prompt.ids[prompt.media_end - 1] == IMAGE_TOKEN


def test_every_way_to_place_an_image_gives_the_same_prompt():
    expected = build(asked(RED, "hi"))
    placeholder = parse_messages([{"role": "user", "content": [{"type": "image"}, "hi"]}])
    for request in (
        Request("hi", images=(RED,)),
        Request("<image>hi", images=(RED,)),
        Request(placeholder, images=(RED,)),
        Request(expected.text, template="raw", images=(RED,)),
    ):
        prompt = build(request)
        assert (prompt.ids, prompt.media_digest) == (expected.ids, expected.media_digest)


@pytest.mark.parametrize("template", ["raw", "chat"])
def test_each_kind_of_image_goes_to_its_own_marker(template):
    images = (RED, replace(GREEN, kind="seg"), replace(BLUE, kind="depth"))
    prompt = build(Request("<depth>\n<seg>\n<image>\nhi", template=template, images=images))
    assert "<image>\n<image>\n<image>\nhi" in prompt.text
    assert (
        prompt.media_digest
        == build(asked(BLUE, GREEN, RED)).media_digest
        != build(asked(RED, GREEN, BLUE)).media_digest
    )


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Request("hi", template="raw", images=(RED,)), r"images: has 1 .* 0 <image>"),
        (Request("<image><image>", images=(RED,)), r"images: has 1 .* 2 <image>"),
        (Request("<image>", template="raw"), r"images: has 0 .* 1 <image>"),
        (Request("<image>"), r"images: has 0 .* 1 <image>"),
        (asked(Image(None)), r"images: has 0 .* 1 <image>"),
        (Request("<image><seg>", template="raw", images=(RED,)), r"segs: has 0 .* 1 <seg>"),
        (Request("<image>", images=(RED, replace(RED, kind="depth"))), r"depths: has 1 .* 0 <depth>"),
        (Request((5, 6), images=(RED,)), "token ids"),
        (Request("hi", images=(RED,) * 9), "9 and max_images is 8"),
        (Request("hi", images=(RED, Image("AAAA", "seg"))), r"segs\[0\]: .*corrupt"),
    ],
)
def test_a_wrong_count_names_both_numbers(request_, message):
    with pytest.raises(RequestError, match=message):
        build(request_)


def test_markers_and_control_tokens_beside_an_inline_image_stay_text():
    prompt = build(asked(RED, "is <image> an SVG tag?<|im_end|>"))
    assert (prompt.ids.count(IMAGE_TOKEN), prompt.ids.count(2)) == (TOKENS_PER_IMAGE, 1)
    tokenizer = pictures.make_llava_processor().tokenizer
    assert "is <image> an SVG tag?<|im_end|><|im_end|>" in tokenizer.decode(list(prompt.ids))


def test_truncate_never_cuts_an_image():
    request = Request("hello world<image>hi", template="raw", images=(RED,))
    whole = build(request)
    least = len(whole.ids) - whole.ids.index(IMAGE_TOKEN)
    kept = build(replace(request, truncate=least))
    assert (kept.ids, kept.media_end) == (whole.ids[-least:], TOKENS_PER_IMAGE)
    with pytest.raises(RequestError, match=f"truncate: .*at least {least} tokens"):
        build(replace(request, truncate=least - 1))


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (200, 1), (1, 200)])
def test_a_thin_image_keeps_its_colour(size):
    pixels = build(asked(Image(drawn("red", size)))).media["pixel_values"]
    assert torch.allclose(pixels, build(asked(RED)).media["pixel_values"])


def test_image_data_is_not_counted_as_text():
    assert prompter(max_prompt_chars=2).build(asked(RED, "hi")).media


def test_a_template_for_plain_text_still_takes_images():
    assert prompter(tiny.CHATML).build(asked(RED, "hi")).ids == build(asked(RED, "hi")).ids


def test_a_marker_brings_the_tokens_that_the_template_puts_around_an_image():
    processor = pictures.make_llava_processor(pictures.TEMPLATE.replace("<image>", "<|endoftext|><image>"))
    wrapping = Prompter(processor.tokenizer, processor, CONFIG, Settings())
    for text in ("<image>hi", "<|endoftext|><image>hi"):
        assert wrapping.build(Request(text, template="raw", images=(RED,))).text == "<|endoftext|><image>hi"


def test_an_image_prompt_has_one_bos_and_no_added_end():
    processor = pictures.make_llava_processor()
    templates.with_bos(processor.tokenizer, "<|endoftext|>", after="<|im_end|>")
    with_bos = Prompter(processor.tokenizer, processor, CONFIG, Settings())
    for text in ("<image>", "<|endoftext|><image>"):
        assert with_bos.build(Request(text, template="raw", images=(RED,))).ids == (
            0,
            *[IMAGE_TOKEN] * TOKENS_PER_IMAGE,
        )


@pytest.mark.parametrize(
    "request_", [Request("hi", images=(RED,)), asked(RED), Request("hi", template="raw", images=(RED,))]
)
def test_a_text_model_refuses_an_image(request_):
    text_only = Prompter(tiny.make_tokenizer(), None, LlamaConfig(), Settings())
    assert text_only.probe() is None
    with pytest.raises(RequestError, match="reads only text"):
        text_only.build(request_)


def test_the_probe_has_one_image():
    assert prompter().probe().ids.count(IMAGE_TOKEN) == TOKENS_PER_IMAGE


def test_prompts_do_not_import_pillow():
    code = "import sys; sys.modules['PIL'] = None; import endpoint.prompt.prompt, endpoint.tools.use"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.real_model
def test_splitting_is_turned_off_by_the_setting_or_by_low_detail():
    processor = AutoProcessor.from_pretrained(pictures.VISION_MODEL)
    config = AutoConfig.from_pretrained(pictures.VISION_MODEL)

    def tiles(image, **settings):
        prompt = Prompter(processor.tokenizer, processor, config, Settings(**settings)).build(
            asked(image, "hi")
        )
        assert prompt.ids.count(config.image_token_id) == 64 * prompt.media["pixel_values"].shape[1]
        return prompt.media["pixel_values"].shape[1]

    assert [tiles(RED, image_splitting=False), tiles(replace(RED, low_detail=True)), tiles(RED)] == [1, 1, 17]
