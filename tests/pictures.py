"""Drawn images, and a tiny random LLaVA to show them to."""

import base64
import io

import PIL.Image
import torch
import transformers

from tests import tiny

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS_PER_IMAGE = 4
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def file_of(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def drawn(colour, size=(32, 32)):
    """Bare base64 of a PNG."""
    return base64.b64encode(file_of(PIL.Image.new("RGB", size, colour))).decode()


def make_llava_processor(template=TEMPLATE):
    tokenizer = tiny.make_tokenizer(None)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    images = transformers.CLIPImageProcessor(
        size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}
    )
    return transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    )


def make_llava_config():
    size = len(tiny.make_tokenizer()) + 1
    text = transformers.LlamaConfig(vocab_size=size, eos_token_id=2, initializer_range=0.2, **tiny.SHAPE)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=16, patch_size=8, **shape)
    return transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=size - 1, image_seq_length=TOKENS_PER_IMAGE
    )


def save_llava(folder):
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(make_llava_config()).save_pretrained(folder)
    make_llava_processor().save_pretrained(folder)
    return str(folder)
