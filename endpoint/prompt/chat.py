"""Chat messages to prompt text, through the model's own template."""

import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from endpoint.errors import RequestError
from endpoint.prompt.escaping import Encoder
from endpoint.request import Image, Message

_PROBE = "Qx7probe"
_CONTINUE_HERE = "\ufdd2\ufdee\ufdd3"


@dataclass(frozen=True)
class Markup:
    """A part of a message's content that we wrote ourselves, so its control tokens count."""

    text: str


Part = str | Markup | Image


def parts_of(message: Message) -> tuple[Part, ...]:
    content = message.get("content") or ()
    return (content,) if isinstance(content, str) else tuple(content)


def template_of(tokenizer: Any, processor: Any) -> str | Mapping[str, str] | None:
    """One template, or several by name."""
    return getattr(processor, "chat_template", None) or tokenizer.chat_template


class ChatTemplate:
    def __init__(self, templates: str | Mapping[str, str], encoder: Encoder, image_token: str | None) -> None:
        """`image_token` is None for a text model."""
        self._templates = {"default": templates} if isinstance(templates, str) else templates
        self._encoder = encoder
        self.image_text = image_token or ""
        self._takes_parts = image_token is not None and self._probe_parts()
        user, system = {"role": "user", "content": "Hi"}, {"role": "system", "content": _PROBE}
        self._keeps_system = _PROBE in self._try([self._shaped(system), self._shaped(user)])
        self._openings = self._find_openings()

    def opening_of(self, text: str) -> str | None:
        """The template's own opening marker, if `text` starts with it."""
        text = text.lstrip()
        return next((opening for opening in self._openings if text.startswith(opening)), None)

    def render(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] | None = None, **options: Any
    ) -> str:
        """Text for `Encoder.encode`, ending where the assistant writes."""
        last = messages[-1]
        continues = last["role"] == "assistant" and not last.get("tool_calls")
        if continues:
            messages = [*messages[:-1], {**last, "content": (*parts_of(last), Markup(_CONTINUE_HERE))}]
        try:
            options = self._encoder.escape_all({**options, "tools": tools or None})
            text = self._render_or_fold(messages, add_generation_prompt=not continues, **options)
        except Exception as error:  # A template is a program, and can raise anything.
            reason = f"the model's chat template refused them: {str(error)[:300]}"
            raise RequestError("messages", reason) from None
        if not continues:
            return text
        if _CONTINUE_HERE not in text:
            reason = "the model's chat template cannot continue an assistant message; end with a user message"
            raise RequestError("messages", reason)
        return text.rpartition(_CONTINUE_HERE)[0]

    def _render_or_fold(self, messages: Sequence[Message], **options: Any) -> str:
        if any(message["role"] == "system" for message in messages):
            if self._keeps_system:
                # It may still refuse a second one, or one that is not first.
                with suppress(Exception):
                    return self._apply([self._shaped(message) for message in messages], **options)
            messages = _fold_system(messages)
        return self._apply([self._shaped(message) for message in messages], **options)

    def _apply(self, messages: list[dict[str, Any]], **options: Any) -> str:
        name = "tool_use" if options.get("tools") and "tool_use" in self._templates else "default"
        template = self._templates[name]
        return self._encoder.tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, **options
        )

    def _try(self, messages: list[dict[str, Any]]) -> str:
        try:
            return self._apply(messages, add_generation_prompt=True)
        except Exception:
            return ""

    def _shaped(self, message: Message) -> dict[str, Any]:
        """The message as the template wants it, with the caller's text escaped."""
        shaped = self._encoder.escape_all({key: part for key, part in message.items() if key != "content"})
        pieces: list[str | None] = []
        # Neighbours are escaped together, or each could hold half of a control token.
        for kind, run in itertools.groupby(parts_of(message), type):
            parts: list[Any] = list(run)
            if issubclass(kind, Image):
                pieces += [None] * len(parts)
            elif kind is Markup:
                pieces += [part.text for part in parts]
            else:
                pieces.append(self._encoder.escape("".join(parts)))
        if not self._takes_parts:
            return shaped | {"content": "".join(self.image_text if p is None else p for p in pieces)}
        content: list[dict[str, str]] = []
        for piece in pieces or [""]:
            if piece is None:
                content.append({"type": "image"})
            elif content and "text" in content[-1]:
                content[-1]["text"] += piece
            else:
                content.append({"type": "text", "text": piece})
        return shaped | {"content": content}

    def _probe_parts(self) -> bool:
        """Whether content may be a list of parts. If so, learns how the template writes an image."""
        text = self._try([{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _PROBE}]}])
        if _PROBE not in text or f"'{_PROBE}'" in text:
            return False
        plain = self._try([{"role": "user", "content": [{"type": "text", "text": _PROBE}]}])
        if wrappers := [
            re.escape(token) for token in self._encoder.added if token in text and token not in plain
        ]:
            written = re.search(f"(?:{'|'.join(wrappers)})+", text)
            if written and self.image_text in written[0]:
                self.image_text = written[0]
        return True

    def _find_openings(self) -> tuple[str, ...]:
        bos = self._encoder.tokenizer.bos_token or ""
        found = set()
        for roles in (["user"], ["system", "user"]):
            text = self._try([self._shaped({"role": role, "content": _PROBE}) for role in roles])
            head = text.partition(_PROBE)[0].strip()
            if bos and head.startswith(bos):
                found.add(bos)
                head = head.removeprefix(bos).lstrip()
            if marker := re.match(r"<[^<>\s]+>|\[[^\[\]\s]+\]", head):
                found.add(marker[0])
            elif head and not found:
                found.add(head)
        return tuple(sorted(found))


def _fold_system(messages: Sequence[Message]) -> list[Message]:
    """Moves what the system messages say to the start of the first user turn."""
    said = [part for m in messages if m["role"] == "system" for part in (*parts_of(m), "\n\n")]
    rest = [message for message in messages if message["role"] != "system"]
    first = next((place for place, message in enumerate(rest) if message["role"] == "user"), None)
    if first is None:
        return [{"role": "user", "content": tuple(said[:-1])}, *rest]
    rest[first] = {**rest[first], "content": (*said, *parts_of(rest[first]))}
    return rest
