"""A model for images whose processor cannot be had still reads text."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch
import transformers

from endpoint import EndpointHandler
from endpoint.model import compat
from tests import lora, tiny
from tests.calls import greedy_ids, plain_greedy
from tests.runners.shapes import LINEAR_ATTENTION

MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


def save_qwen3_5(folder):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(list(MARKS.values()), special_tokens=True)
    text = (
        tiny.SHAPE
        | LINEAR_ATTENTION
        | {
            "vocab_size": len(tokenizer),
            "eos_token_id": tokenizer.eos_token_id,
            "initializer_range": 0.2,
        }
    )
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    ids = {name: tokenizer.convert_tokens_to_ids(mark) for name, mark in MARKS.items()}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, **ids)
    torch.manual_seed(0)
    return tiny.save(folder, transformers.Qwen3_5ForConditionalGeneration(config), tokenizer)


@pytest.mark.skipif(compat.OLD_STACK, reason="transformers 4 has no Qwen3.5")
@pytest.mark.parametrize("lacking", ["torchvision", "preprocessor_config.json"])
def test_a_text_lora_on_a_vision_model_starts_and_says_what_images_need(tmp_path, caplog, lacking):
    base = save_qwen3_5(tmp_path / "base")
    if lacking == "torchvision":
        if importlib.util.find_spec("torchvision"):
            pytest.skip("torchvision is installed")
        processor = {
            "processor_class": "Qwen3VLProcessor",
            "image_processor_type": "Qwen2VLImageProcessorFast",
        }
        Path(base, "preprocessor_config.json").write_text(json.dumps(processor))
    trained = lora.train(lora.load_base(base))
    trained.save_pretrained(str(tmp_path / "adapter"))
    with EndpointHandler(tmp_path / "adapter", device="cpu", cache_tokens=256) as handler:
        assert greedy_ids(handler, ["hello world"], 6) == [plain_greedy(trained, "hello world", 6)]
        info = handler.info()
    assert not info["takes_images"]
    assert lacking in info["images_need"]
    assert info["images_need"] in caplog.text
