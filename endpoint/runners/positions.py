"""Positions for models that place an image's tokens on a grid, such as Qwen-VL and Qwen3.5."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from endpoint.layers.batch import Segment


class GridPositions:
    """An image takes fewer positions than tokens, so the text after it is shifted back.

    The model would remember one shift, that of the last prompt it saw. A batch needs one for each row.
    """

    def __init__(self, rope_index: Any) -> None:
        self._rope_index = rope_index
        self._accepted = inspect.signature(rope_index).parameters
        # By one of the prompt's image tensors, so that an entry goes with its request.
        self._shifts = WeakIdKeyDictionary()

    @classmethod
    def of(cls, model: Any) -> "GridPositions | None":
        for module in model.modules():
            if hasattr(type(module), "get_rope_index"):
                return cls(module.get_rope_index)
        return None

    def shift(self, segment: Segment) -> int:
        """What to add to the positions of a segment that comes after its sequence's images."""
        if not segment.media:
            return 0
        key = next(iter(segment.media.values()))
        if key not in self._shifts:
            self._shifts[key] = self._measure(segment)
        return int(self._shifts[key])

    def _measure(self, segment: Segment) -> int:
        length = min(segment.prompt_length, segment.end)
        media = fitted_media(segment.media or {}, length)
        inputs = {name: tensor for name, tensor in media.items() if name in self._accepted}
        _, shifts = self._rope_index(input_ids=torch.tensor([segment.tokens[:length]]), **inputs)
        return int(shifts)


def fitted_media(media: Mapping[str, Tensor], length: int) -> dict[str, Tensor]:
    """The inputs with an entry for each token are cut to `length`, or lengthened with the entry for text."""
    fitted = dict(media)
    for name, tensor in media.items():
        if name.endswith("type_ids"):
            fitted[name] = torch.nn.functional.pad(tensor, (0, length - tensor.shape[1]))
    return fitted
