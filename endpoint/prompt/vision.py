"""Prompt text and its images, through the model's processor."""

import copy
import hashlib
import threading
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from endpoint.errors import RequestError
from endpoint.prompt.escaping import Encoder, is_escaped
from endpoint.request import Image
from endpoint.settings import Settings

# What the image processors call cutting a picture into tiles.
_SPLITTING_OPTIONS = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
# Tensors with an entry for each token.
PER_TOKEN = ("token_type_ids", "mm_token_type_ids", "cross_attention_mask")


# A prompt's ids, its image inputs, and where its last image token ends.
Encoded = tuple[list[int], dict[str, torch.Tensor], int]


class Vision:
    """Thread-safe."""

    def __init__(self, processor: Any, config: Any, encoder: Encoder, settings: Settings) -> None:
        self._original, self._config, self._encoder, self._settings = processor, config, encoder, settings
        self._processor = self._with_tokenizer(encoder.tokenizer)
        # Processors change their tokenizer's options as they run.
        self._lock = threading.Lock()
        self.token = str(getattr(processor, "image_token", None) or "")
        known = (getattr(config, name, None) for name in ("image_token_id", "image_token_index"))
        self.token_ids = {token for token in known if isinstance(token, int)}

    @property
    def kinds(self) -> tuple[Any, ...]:
        """The kinds of picture that the model reads in different ways."""
        return ("image",)

    def encode(self, text: str, images: Sequence[Image], add_opening: bool, truncate: int | None) -> Encoded:
        batch = self._process(text, images, add_opening)
        ids = batch.pop("input_ids")[0].tolist()
        batch.pop("attention_mask", None)
        if "token_type_ids" in batch and not batch["token_type_ids"].any():
            del batch["token_type_ids"]  # The tokenizer's own, which the model does not take.
        closing = self._encoder.closing
        stop = len(ids) - (len(closing) if add_opening and closing and ids[-len(closing) :] == closing else 0)
        places = [place for place, token in enumerate(ids) if token in self.token_ids]
        if self.token_ids and not places:
            reason = "the model's chat template left them out; put images in a user message"
            raise RequestError("images", reason)
        first, last = (places[0], places[-1]) if places else (0, stop - 1)
        start = truncated_start(stop, first, truncate)
        media = {name: part[:, start:stop] if name in PER_TOKEN else part for name, part in batch.items()}
        return ids[start:stop], media, last + 1 - start

    def _read(self, images: Sequence[Image]) -> list[Any]:
        from endpoint.prompt.images import read_image  # Text models run without Pillow.

        pictures, seen = [], Counter[str]()
        for image in images:
            pictures.append(read_image(image.source, f"{image.kind}s[{seen[image.kind]}]", self._settings))
            seen[image.kind] += 1
        return [_unambiguous(picture) for picture in pictures]

    def _process(self, text: str, images: Sequence[Image], add_opening: bool) -> dict[str, Any]:
        processor = self._escaping_processor if is_escaped(text) else self._processor
        if not self._settings.image_splitting or all(image.low_detail for image in images):
            processor = _without_splitting(processor)
        batch = {"text": [text], "images": [self._read(images)]}
        try:
            with self._lock:
                return dict(processor(**batch, add_special_tokens=add_opening, return_tensors="pt"))
        except Exception as error:  # Each processor has its own rules, and its own exceptions.
            raise RequestError("images", f"the model's processor refused them: {str(error)[:300]}") from None

    @cached_property
    def _escaping_processor(self) -> Any:
        return self._with_tokenizer(self._encoder.twin)

    def _with_tokenizer(self, tokenizer: Any) -> Any:
        processor = copy.copy(self._original)
        processor.tokenizer = copy.deepcopy(tokenizer)
        return processor


def truncated_start(length: int, first_image: int, truncate: int | None) -> int:
    start = max(length - (truncate or length), 0)
    if start > first_image:
        reason = f"would cut into an image; keep at least {length - first_image} tokens, or send fewer images"
        raise RequestError("truncate", reason)
    return start


def _without_splitting(processor: Any) -> Any:
    """Set on a copy, because some processors ignore these options in a call."""
    processor = copy.copy(processor)
    processor.image_processor = tiler = copy.copy(processor.image_processor)
    for name in _SPLITTING_OPTIONS:
        if hasattr(tiler, name):
            setattr(tiler, name, False)
    return processor


def _unambiguous(picture: Any) -> Any:
    """Image processors take a height of 1 or 3 for the colour axis."""
    return picture.resize((picture.width * 2, picture.height * 2)) if picture.height in (1, 3) else picture


def media_digest(media: dict[str, torch.Tensor]) -> str:
    """Covers the images alone, so that prompts with the same images can share a cached prefix."""
    digest = hashlib.sha256()
    for name in sorted(media.keys() - set(PER_TOKEN)):
        for part in media[name] if isinstance(media[name], list) else [media[name]]:
            tensor = torch.as_tensor(part)
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
