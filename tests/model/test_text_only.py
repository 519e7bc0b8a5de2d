"""A model for images whose processor cannot be had still reads text."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from endpoint import EndpointHandler
from endpoint.model import compat
from tests import lora, tiny
from tests.calls import greedy_ids, plain_greedy
from tests.model.adapters.test_single import assert_close, load, logits, served
from tests.runners.shapes import LINEAR_ATTENTION

pytestmark = pytest.mark.skipif(compat.OLD_STACK, reason="transformers 4 has no Qwen3.5")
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


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_qwen3_5(tmp_path_factory.mktemp("qwen3_5"))


@pytest.mark.parametrize("lacking", ["torchvision", "preprocessor_config.json"])
def test_a_text_lora_on_a_vision_model_starts_and_says_what_images_need(base, tmp_path, caplog, lacking):
    base = str(shutil.copytree(base, tmp_path / "base"))
    if lacking == "torchvision":
        if importlib.util.find_spec("torchvision"):
            pytest.skip("torchvision is installed")
        processor = {
            "processor_class": "Qwen3VLProcessor",
            "image_processor_type": "Qwen2VLImageProcessorFast",
        }
        Path(base, "preprocessor_config.json").write_text(json.dumps(processor))
    trained = lora.train(lora.load_base(base), modules_to_save=["norm"])
    trained.save_pretrained(str(tmp_path / "adapter"))
    with EndpointHandler(tmp_path / "adapter", device="cpu", cache_tokens=256) as handler:
        assert greedy_ids(handler, ["hello world"], 6) == [plain_greedy(trained, "hello world", 6)]
        info = handler.info()
    assert info["engine"] == "batching"
    assert not info["takes_images"]
    assert lacking in info["images_need"]
    assert info["images_need"] in caplog.text


@pytest.mark.parametrize("options", [{"use_dora": True}, {"trainable_token_indices": [40, 77]}], ids=str)
def test_an_adapter_that_peft_runs_gets_the_text_half_that_it_was_trained_on(base, tmp_path, options):
    trained = lora.train(lora.load_base(base), **options)
    trained.save_pretrained(str(tmp_path))
    loaded = load(tmp_path)
    assert_close(served(loaded), logits(trained))
    assert "without its image encoder" in loaded.facts["images_need"]


def test_an_adapter_of_the_whole_model_keeps_the_image_encoder(base, tmp_path):
    whole = lora.load_base(base, auto_class=transformers.AutoModelForImageTextToText)
    trained = lora.train(whole, use_dora=True)
    trained.save_pretrained(str(tmp_path))
    assert_close(served(load(tmp_path)), logits(trained))


def test_a_copy_that_the_model_reads_and_never_calls_does_not_share_a_pass(base, tmp_path):
    lora.save(tmp_path, base, target_modules=["q_proj"], modules_to_save=["conv1d"])
    loaded = load(tmp_path)
    assert not loaded.adapters.mixable
    assert_close(served(loaded), logits(lora.reference(base, tmp_path)))
