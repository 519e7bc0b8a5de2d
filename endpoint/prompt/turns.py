"""The parts of a message, and other arrangements of a chat for templates that cannot take it as it is."""

from collections.abc import Sequence
from dataclasses import dataclass

from endpoint.request import Image, Message


@dataclass(frozen=True)
class Markup:
    """A part of a message's content that we wrote ourselves, so its control tokens count."""

    text: str


Part = str | Markup | Image
# Where a template drops or misplaces the text of a message with calls, this key lists the markers that it
# opens those calls with. The text is then kept from the template, and put before the first.
CALL_MARKERS = "call_markers"


def parts_of(message: Message) -> tuple[Part, ...]:
    content = message.get("content") or ()
    return (content,) if isinstance(content, str) else tuple(content)


def has_text(message: Message) -> bool:
    return any(isinstance(part, str) and part.strip() for part in parts_of(message))


def one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Joins the system messages into one at the start."""
    said = _said_by_system(messages)
    rest = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": tuple(said[:-1])}, *rest]


def system_in_user_turn(messages: Sequence[Message]) -> list[Message]:
    """Moves what the system messages say to the start of the first user turn."""
    said = _said_by_system(messages)
    rest = [message for message in messages if message["role"] != "system"]
    first = next((place for place, message in enumerate(rest) if message["role"] == "user"), None)
    if first is None:
        return [{"role": "user", "content": tuple(said[:-1])}, *rest]
    rest[first] = {**rest[first], "content": (*said, *parts_of(rest[first]))}
    return rest


def without_empty_replies(messages: Sequence[Message]) -> list[Message]:
    """Leaves out assistant turns that hold nothing, and joins the user turns on their two sides."""
    kept: list[Message] = []
    after_gap = False
    for message in messages:
        if message["role"] == "assistant" and not parts_of(message) and not message.get("tool_calls"):
            after_gap = True
            continue
        if after_gap and kept and kept[-1]["role"] == message["role"] == "user":
            kept[-1] = {**message, "content": (*parts_of(kept[-1]), "\n\n", *parts_of(message))}
        else:
            kept.append(message)
        after_gap = False
    return kept


def _said_by_system(messages: Sequence[Message]) -> list[Part]:
    """The parts of each system message, followed by a blank line."""
    said: list[Part] = []
    for message in messages:
        if message["role"] == "system":
            said += [*parts_of(message), "\n\n"]
    return said
