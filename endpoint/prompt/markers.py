"""Where a request's `images`, `segs` and `depths` go in its prompt."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from endpoint.errors import RequestError
from endpoint.prompt.turns import Part, parts_of
from endpoint.request import Image, Message

# In the order that VCoder's prompts have them.
_SLOTS = {f"<{slot.kind}>": slot for slot in (Image(None, "depth"), Image(None, "seg"), Image(None))}


def place_in_text(text: str, images: Sequence[Image], own_markers: Sequence[str]) -> list[Part]:
    """`own_markers` are the model's other ways of writing `<image>`, longest first."""
    slots = dict.fromkeys(filter(None, own_markers), Image(None)) | _SLOTS
    return _fill([_split(text, slots if images else _only_images(slots))], images)[0]


def place_in_chat(messages: Sequence[Message], images: Sequence[Image], from_text: bool) -> list[Message]:
    """Markers count in user turns, if the request has `images` or its prompt was one string."""
    slots = _SLOTS if images else _only_images(_SLOTS) if from_text else {}
    turns = [
        [
            piece
            for part in parts_of(message)
            for piece in _split(part, slots if message["role"] == "user" else {})
        ]
        for message in messages
    ]
    users = [turn for turn, message in zip(turns, messages, strict=True) if message["role"] == "user"]
    if users and not any(_is_slot(part) for turn in turns for part in turn):
        users[-1][:0] = [slot for slot in _SLOTS.values() for image in images if image.kind == slot.kind]
    filled = _fill(turns, images)
    return [{**message, "content": tuple(turn)} for message, turn in zip(messages, filled, strict=True)]


def _only_images(slots: dict[str, Image]) -> dict[str, Image]:
    return {marker: slot for marker, slot in slots.items() if slot.kind == "image"}


def _is_slot(part: Part) -> bool:
    return isinstance(part, Image) and part.source is None


def _split(part: Part, slots: dict[str, Image]) -> list[Part]:
    if not isinstance(part, str) or not slots:
        return [part]
    pieces = re.split(f"({'|'.join(map(re.escape, slots))})", part)
    return [slots.get(piece, piece) for piece in pieces if piece]


def _fill(turns: list[list[Part]], images: Sequence[Image]) -> list[list[Part]]:
    wanted = Counter(p.kind for turn in turns for p in turn if isinstance(p, Image) and p.source is None)
    given = {slot.kind: [image for image in images if image.kind == slot.kind] for slot in _SLOTS.values()}
    for kind, waiting in reversed(given.items()):
        if wanted[kind] != len(waiting):
            counts = f"has {len(waiting)} image(s), but the prompt has {wanted[kind]} <{kind}> marker(s)"
            raise RequestError(f"{kind}s", f"{counts}; send one marker for each image")

    def filled(part: Part) -> Part:
        if not isinstance(part, Image) or part.source is not None:
            return part
        image = given[part.kind].pop(0)
        return replace(image, low_detail=image.low_detail or part.low_detail)

    return [[filled(part) for part in turn] for turn in turns]
