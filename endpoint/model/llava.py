"""Checkpoints of the original LLaVA and of VCoder: a Llama, its projectors, and a CLIP that is stored apart.

The modules keep the original's names, so its checkpoints and LoRAs fit as they are.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from endpoint.errors import SetupError
from endpoint.model import compat
from endpoint.model.sources import MODEL_CONFIG, Source, find_source

PROJECTORS = ("model.mm_projector", "model.seg_mm_projector")
# The original saves these too, and none of them changes its output.
UNUSED = ("vision_tower", "depth_mm_projector", "mm2_projector", "vcoder_lm_emb", "rotary_emb")
_TYPES = ("llava", "llava_llama", "vcoder_llava", "vcoder_ds_llava", "vcoder_it_llava")
# For each picture: its pixels, the place of its first token, and whether it is a segmentation map.
_MEDIA = ("pixel_values", "image_starts", "is_seg")
# The values that can be served. The others cut a picture into tiles, or wrap it in more tokens.
_OPTIONS = {
    "image_aspect_ratio": (None, "square", "pad"),
    "mm_use_im_start_end": (None, False),
    "mm_vision_select_feature": (None, "patch", "cls_patch"),
}
# Vicuna v1. A picture gets a line of its own, unless the text already sets it apart.
_TEMPLATE = """\
{% if messages[0].role != 'system' %}A chat between a curious user and an artificial intelligence assistant. \
The assistant gives helpful, detailed, and polite answers to the user's questions. {% endif %}
{% for message in messages %}
{{ {'system': '', 'assistant': 'ASSISTANT: '}.get(message.role, 'USER: ') -}}
{% for part in ([{'text': message.content}] if message.content is string else message.content) %}
{% set text = part.get('text', '<image>') %}
{% if not loop.first and text[:1].strip() and loop.previtem.get('text', '<image>')[-1:].strip() %}

{% endif %}{{ text }}{% endfor %}{{ eos_token if message.role == 'assistant' else ' ' }}{% endfor %}
{% if add_generation_prompt %}ASSISTANT:{% endif %}"""


def is_original_llava(saved: Mapping[str, Any]) -> bool:
    """`saved` is a config.json. transformers' own LLaVA has the same type, and no tower key."""
    return saved.get("model_type") in _TYPES and "mm_vision_tower" in saved


class OriginalLlavaConfig(transformers.LlamaConfig):  # type: ignore[misc]
    model_type = "original_llava"

    @classmethod
    def read(cls, source: Source, quantization: Any) -> "OriginalLlavaConfig":
        """`quantization` is that of the base's files. A QLoRA's config.json has the one it was trained in."""
        saved = source.json(MODEL_CONFIG)
        saved.pop("quantization_config", None)
        if quantization:
            saved["quantization_config"] = quantization
        for name, served in _OPTIONS.items():
            if saved.get(name) not in served:
                raise SetupError(
                    f"{source.location!r} has {name} = {saved[name]!r}, which is not served in the original "
                    "LLaVA's format; use the checkpoint in transformers' format, as llava-hf publishes them"
                )
        name = str(saved["mm_vision_tower"])
        if not source.sha and Path(source.location, name).is_dir():
            name = str(Path(source.location, name))
        config = cls.from_dict(saved | {"tower_location": name})
        config.model_type = saved["model_type"]
        tower = config.tower().json(MODEL_CONFIG)
        if tower.get("model_type") not in ("clip", "clip_vision_model"):
            raise SetupError(f"mm_vision_tower is {name!r}, which is no CLIP; only CLIP towers are served")
        config.tower_options = tower.get("vision_config", tower)
        return config

    def tower(self) -> Source:
        try:
            return find_source(self.tower_location)
        except SetupError as error:
            remedy = f"set mm_vision_tower in {MODEL_CONFIG} to the CLIP that the model was trained with"
            raise SetupError(f"the image encoder is missing: {error}; {remedy}") from None

    def tower_config(self) -> Any:
        return transformers.CLIPVisionConfig.from_dict(dict(self.tower_options))

    @property
    def first_feature(self) -> int:
        """Feature 0 is that of CLIP's class token."""
        return 0 if getattr(self, "mm_vision_select_feature", None) == "cls_patch" else 1

    @property
    def is_vcoder(self) -> bool:
        return hasattr(self, "seg_mm_projector_type")


@dataclass
class OriginalLlavaProcessor:
    image_processor: Any
    tokenizer: Any
    tokens_per_image: int
    chat_template: Any = _TEMPLATE
    image_token: str = "<image>"

    @classmethod
    def load(cls, config: OriginalLlavaConfig, tokenizer: Any) -> "OriginalLlavaProcessor":
        tower, shape = config.tower(), config.tower_config()
        pads = getattr(config, "image_aspect_ratio", None) == "pad"
        images = transformers.LlavaImageProcessor.from_pretrained(
            tower.location, do_pad=pads, **tower.options
        )
        # It never reaches the model. As a control token, it stays text where a message spells it.
        tokenizer.add_tokens([cls.image_token], special_tokens=True)
        return cls(images, tokenizer, (shape.image_size // shape.patch_size) ** 2 + 1 - config.first_feature)


class OriginalLlava(transformers.LlamaForCausalLM):  # type: ignore[misc]
    config_class = OriginalLlavaConfig
    _keys_to_ignore_on_load_unexpected = UNUSED

    def __init__(self, config: OriginalLlavaConfig) -> None:
        super().__init__(config)
        self.model.mm_projector = _projector(config, getattr(config, "mm_projector_type", "linear"))
        if config.is_vcoder:
            self.model.seg_mm_projector = _projector(config, config.seg_mm_projector_type)

    def load_tower(self, dtype: torch.dtype) -> None:
        """As in the original, it is never quantized."""
        source = self.config.tower()
        options = source.options | compat.dtype_option(dtype) | {"output_loading_info": True}
        # transformers would list every weight of CLIP's text half as unexpected.
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            tower, report = transformers.CLIPVisionModel.from_pretrained(source.location, **options)
        finally:
            transformers.logging.set_verbosity(verbosity)
        if missing := report["missing_keys"]:
            raise SetupError(f"the image encoder {source.location!r} lacks weights, such as {min(missing)}")
        # The original has it two levels down, and LoRAs go by those names.
        self.model.vision_tower = nn.ModuleDict({"vision_tower": tower.to(self.device)})

    def fill_projectors(self, missing: list[str], lora: Mapping[str, Tensor]) -> list[str]:
        """A LoRA over a text model brings the projectors. Returns the weights that are still missing."""
        saved = {name.removeprefix("base_model.model."): tensor for name, tensor in lora.items()}
        found = {name: saved[name] for name in missing if name.startswith(PROJECTORS) and name in saved}
        self.load_state_dict(found, strict=False)
        return [name for name in missing if name not in found]

    # Callers read the signature to learn which inputs this version of transformers takes.
    @wraps(transformers.LlamaForCausalLM.forward)
    def forward(self, input_ids: Any = None, **inputs: Any) -> Any:
        pixel_values, image_starts, is_seg = (inputs.pop(name, None) for name in _MEDIA)
        # `generate` hands the pictures to every step, also to those of one token after the prompt.
        if pixel_values is not None and input_ids.shape[1] > 1:
            embeddings = self.get_input_embeddings()(input_ids)
            states = self.model.vision_tower.vision_tower(
                pixel_values, output_hidden_states=True
            ).hidden_states
            features = states[self.config.mm_vision_select_layer][:, self.config.first_feature :]
            for picture, start, seg in zip(features.split(1), image_starts, is_seg, strict=True):
                projector = self.model.seg_mm_projector if seg else self.model.mm_projector
                embeddings[:, start : start + picture.shape[1]] = projector(picture).to(embeddings)
            input_ids, inputs["inputs_embeds"] = None, embeddings
        return super().forward(input_ids=input_ids, **inputs)

    def _validate_model_kwargs(self, inputs: dict[str, Any]) -> None:
        super()._validate_model_kwargs({name: inputs[name] for name in inputs.keys() - _MEDIA})


def _projector(config: OriginalLlavaConfig, kind: str) -> nn.Module:
    if kind == "identity":
        return nn.Identity()
    layers: list[nn.Module] = [nn.Linear(config.tower_config().hidden_size, config.hidden_size)]
    if kind == "linear":
        return layers[0]
    depth = re.fullmatch(r"mlp(\d+)x_gelu", kind)
    if depth is None:
        raise SetupError(f"the projector type {kind!r} is none of linear, mlp2x_gelu and identity")
    for _ in range(1, int(depth[1])):
        layers += [nn.GELU(), nn.Linear(config.hidden_size, config.hidden_size)]
    return nn.Sequential(*layers)


transformers.AutoModelForImageTextToText.register(OriginalLlavaConfig, OriginalLlava)
