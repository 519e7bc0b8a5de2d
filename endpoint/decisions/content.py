"""The input of a decision as one value, in whose strings a placeholder stands for each image."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from endpoint.prompt.markers import place_in_chat
from endpoint.prompt.turns import parts_of
from endpoint.request import Image, Message, Request, State, placeholder


def text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return json.dumps(content, ensure_ascii=False)


def with_images(text: str, images: Mapping[str, Image]) -> tuple[str | Image, ...]:
    if not images:
        return (text,)
    names = "|".join(map(re.escape, sorted(images, key=len, reverse=True)))
    return tuple(images.get(part, part) for part in re.split(f"({names})", text) if part)


def input_of(request: Request, keeps_system: bool) -> tuple[tuple[Message, ...], State]:
    """The opening system messages if they are kept apart, and the rest.

    A conversation is what the questions are about, and not one that the model takes part in. So it becomes a
    transcript, which any chat template takes, whatever its roles and their order.
    """
    if request.state is not None:
        return (), request.state
    prompt: Any = request.prompt
    given = ({"role": "user", "content": prompt},) if isinstance(prompt, str) else prompt
    messages = place_in_chat(given, request.images, from_text=False)
    system = []
    while keeps_system and len(messages) > 1 and _is_plain_system(messages[0]):
        system.append({"role": "system", "content": "\n".join(_texts(messages.pop(0), {}))})
    images: dict[str, Image] = {}
    if len(messages) == 1 and messages[0]["role"] == "user":
        return tuple(system), State("\n".join(_texts(messages[0], images)), images)
    turns = [f"{each['role'].capitalize()}: " + "\n".join(_texts(each, images)) for each in messages]
    return tuple(system), State("\n".join(turns), images)


def _is_plain_system(message: Message) -> bool:
    return message["role"] == "system" and all(isinstance(part, str) for part in parts_of(message))


def _texts(message: Message, images: dict[str, Image]) -> Iterator[str]:
    """Adds the message's images to `images`."""
    for part in parts_of(message):
        if isinstance(part, Image):
            name = placeholder(f"input {len(images)}")
            images[name] = part
            yield name
        elif isinstance(part, str):
            yield part
    for call in message.get("tool_calls", ()):
        yield f"{call['function']['name']}({text_of(call['function']['arguments'])})"
