"""Models that give an image's tokens positions on several axes."""

import dataclasses

import pytest
import torch
import transformers

from endpoint.errors import UnavailableError
from endpoint.layers.batch import Segment, consecutive_slots
from endpoint.model.weights import load_model
from endpoint.prompt.prompt import Prompt
from endpoint.runners import memory
from endpoint.runners.check import plain_logits
from endpoint.runners.positions import GridPositions
from endpoint.settings import Settings
from tests import tiny
from tests.runners.built import runner_for
from tests.runners.shapes import LINEAR_ATTENTION

pytestmark = pytest.mark.skipif(not hasattr(transformers, "Qwen3_5Config"), reason="needs transformers 5")
START, END, IMAGE = 380, 381, 382
MARKS = {"vision_start_token_id": START, "vision_end_token_id": END, "image_token_id": IMAGE}
TEXT = tiny.SHAPE | {"vocab_size": 384, "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2}
PATCHES = {"depth": 1, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 2, "spatial_merge_size": 2}


def qwen2_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = PATCHES | {"embed_dim": 32, "hidden_size": 64}
    text = TEXT | {"rope_parameters": rope}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **MARKS)
    return transformers.Qwen2VLForConditionalGeneration(config)


def qwen3_5():
    vision = PATCHES | {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(text_config=TEXT | LINEAR_ATTENTION, vision_config=vision, **MARKS)
    return transformers.Qwen3_5ForConditionalGeneration(config)


def with_image(height, width):
    ids = [10, 11, START, *[IMAGE] * (height * width // 4), END, 12, 13]
    media = {
        "pixel_values": torch.randn(height * width, 24),
        "image_grid_thw": torch.tensor([[1, height, width]]),
        "mm_token_type_ids": (torch.tensor([ids]) == IMAGE).int(),
    }
    return ids, media


@pytest.fixture(scope="module", params=[qwen2_vl, qwen3_5])
def loaded(request, tiny_folder):
    torch.manual_seed(0)
    return dataclasses.replace(load_model(tiny_folder, Settings(device="cpu")), model=request.param().eval())


@torch.inference_mode()
def test_rows_with_different_images_and_with_none_share_a_batch(loaded, monkeypatch):
    """The hybrid keeps so few states that it has to read the images again."""
    monkeypatch.setattr(memory, "_STATES_WANTED_PER_ROW", 2)
    runner = runner_for(loaded, max_batch_size=1)
    prompts = [with_image(4, 4), with_image(4, 10), ([20, 21, 22], None)]
    slots = [consecutive_slots(50, first=2 + 50 * row) for row in range(3)]
    for step in range(4):
        segments = []
        for (ids, media), own_slots in zip(prompts, slots, strict=True):
            tokens = ids + list(range(30, 30 + step))
            count = 1 if step else len(ids)
            segments.append(
                Segment(tokens, own_slots, len(tokens) - count, count, 1, "base", len(ids), media)
            )
        expected = [plain_logits(loaded, s.tokens, "base", s.media or {})[-1] for s in segments]
        torch.testing.assert_close(runner.run(segments), torch.stack(expected), atol=2e-4, rtol=1e-4)


@torch.inference_mode()
def test_the_load_check_notices_text_that_is_misplaced_after_an_image(loaded, monkeypatch):
    ids, media = with_image(4, 4)
    prompt = Prompt(ids=tuple(ids), text="", is_chat=False, media=media)
    assert runner_for(loaded, prompt).info()["attention"] == "c"
    monkeypatch.setattr(GridPositions, "shift", lambda self, segment: 0)
    with pytest.raises(UnavailableError, match="differ"):
        runner_for(loaded, prompt)
