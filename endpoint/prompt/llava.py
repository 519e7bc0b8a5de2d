"""Prompts as the original LLaVA and VCoder build them."""

from collections.abc import Sequence
from typing import Any

import torch

from endpoint.errors import RequestError
from endpoint.prompt.vision import Encoded, Vision, truncated_start
from endpoint.request import Image

# Pictures take the place of these tokens' embeddings, so any id that the model has will do.
_FILLER = 0


class OriginalLlavaVision(Vision):
    @property
    def kinds(self) -> tuple[Any, ...]:
        return ("image", "seg") if self._config.is_vcoder else ("image",)

    def encode(self, text: str, images: Sequence[Image], add_opening: bool, truncate: int | None) -> Encoded:
        pictures = self._read(images)
        texts = text.split(self.token)
        if len(texts) != len(images) + 1:
            raise RequestError(
                "images", "the model's chat template left them out; put images in a user message"
            )
        kinds = [image.kind if self._config.is_vcoder else "image" for image in images]
        ids = list(self._encoder.opening) if add_opening else []
        shown: list[int] = []
        starts = []
        for before, run in _runs(texts, kinds):
            ids += self._tokenized_apart(before)
            # VCoder reads the image before its segmentation map, and was trained without ever seeing depth.
            for index in [each for kind in ("image", "seg") for each in run if kinds[each] == kind]:
                shown.append(index)
                starts.append(len(ids))
                ids += [_FILLER] * self._processor.tokens_per_image
        if not shown:
            raise RequestError("depths", "VCoder does not read a depth map alone; send its image too")
        ids += self._tokenized_apart(texts[-1])
        start = truncated_start(len(ids), starts[0], truncate)
        pixels = self._processor.image_processor([pictures[index] for index in shown], return_tensors="pt")
        media: dict[str, Any] = {
            "pixel_values": pixels["pixel_values"],
            "image_starts": torch.tensor(starts) - start,
            "is_seg": torch.tensor([kinds[index] == "seg" for index in shown]),
        }
        end = starts[-1] + self._processor.tokens_per_image - start
        return ids[start:], media, end

    def _tokenized_apart(self, text: str) -> list[int]:
        # SentencePiece puts a space before any text, and its port only before one that has none.
        if text.startswith(" ") and self._encoder.encode(" a") == self._encoder.encode("a"):
            text = " " + text
        return self._encoder.encode(text)


def _runs(texts: Sequence[str], kinds: Sequence[str]) -> list[tuple[str, list[int]]]:
    """The text before each run of markers, and the run's pictures. A run is an image and its maps."""
    runs: list[tuple[str, list[int]]] = []
    for index, kind in enumerate(kinds):
        if runs and texts[index] in ("", "\n") and all(kinds[each] != kind for each in runs[-1][1]):
            runs[-1][1].append(index)
        else:
            runs.append((texts[index], [index]))
    return runs
