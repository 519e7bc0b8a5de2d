"""Chat messages to prompt text, through the model's own template."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from endpoint.errors import RequestError
from endpoint.prompt.escaping import Encoder
from endpoint.prompt.turns import (
    CALL_MARKERS,
    Markup,
    has_text,
    one_system_message,
    parts_of,
    system_in_user_turn,
    without_empty_replies,
)
from endpoint.request import Image, Message

_PROBE = "Qx7probe"
_CONTINUE_HERE = "\ufdd2\ufdee\ufdd3"
# Templates know an earlier thought by any of these names.
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")

# How a prompt ends: with a new assistant turn, inside the last message, or after it.
Ending = Literal["new_turn", "continue", "closed"]
Arrangement = Callable[[Sequence[Message]], list[Message]]


@dataclass(frozen=True)
class Rendering:
    # Text for `Encoder.encode`.
    text: str
    # The roles of the messages whose text the template left out, however they were arranged.
    lost: tuple[str, ...] = ()


def ending_of(last: Message, continues: bool | None, adds_prompt: bool | None) -> Ending:
    """What `continue_final_message` and `add_generation_prompt` ask for."""
    if continues and adds_prompt:
        reason = "cannot go with add_generation_prompt, which starts a new message; set only one to true"
        raise RequestError("continue_final_message", reason)
    if continues and last.get("tool_calls"):
        raise RequestError("continue_final_message", "the last message has tool calls; send their results")
    if continues:
        return "continue"
    if adds_prompt is not None:
        return "new_turn" if adds_prompt else "closed"
    is_prefill = last["role"] == "assistant" and not last.get("tool_calls")
    return "continue" if is_prefill and continues is None else "new_turn"


class ChatTemplate:
    def __init__(self, templates: str | Mapping[str, str], encoder: Encoder, image_token: str | None) -> None:
        """`image_token` is None for a text model."""
        self._templates = {"default": templates} if isinstance(templates, str) else templates
        self._encoder = encoder
        self.image_text = image_token or ""
        # A vision model that is served for text alone may still have a template that wants a list of parts.
        takes_strings = _PROBE in self._try([{"role": "user", "content": _PROBE}])
        self._takes_parts = (image_token is not None or not takes_strings) and self._probe_parts()
        self._takes_thought_parts = self._probe_thought_parts()
        self._openings = self._find_openings()

    def opening_of(self, text: str) -> str | None:
        """The template's own opening marker, if `text` starts with it."""
        text = text.lstrip()
        return next((opening for opening in self._openings if text.startswith(opening)), None)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None,
        ending: Ending,
        variables: Mapping[str, Any],
    ) -> Rendering:
        if ending == "continue":
            last = messages[-1]
            messages = [*messages[:-1], {**last, "content": (*parts_of(last), Markup(_CONTINUE_HERE))}]
        try:
            options = self._encoder.escape_all({**variables, "tools": tools or None})
            options["add_generation_prompt"] = ending == "new_turn"
            rendering = self._render_with_or_without_gaps(messages, options)
        except Exception as error:  # A template is a program, and can raise anything.
            reason = f"the model's chat template refused them: {str(error)[:300]}"
            raise RequestError("messages", reason) from None
        if ending != "continue":
            return rendering
        if _CONTINUE_HERE not in rendering.text:
            reason = "the model's chat template cannot continue an assistant message; end with a user message"
            raise RequestError("messages", reason)
        return Rendering(rendering.text.rpartition(_CONTINUE_HERE)[0], rendering.lost)

    def _render_with_or_without_gaps(self, messages: Sequence[Message], options: dict[str, Any]) -> Rendering:
        try:
            return self._render_all(messages, options)
        except Exception:
            filled = without_empty_replies(messages)
            if len(filled) == len(messages):
                raise
            return self._render_all(filled, options)

    def _render_all(self, messages: Sequence[Message], options: dict[str, Any]) -> Rendering:
        """Moves the system messages if the template refuses them, or drops one, where they stand."""
        if all(message["role"] != "system" for message in messages):
            return self._render_as(list, messages, options)
        try:
            best = self._render_as(list, messages, options)
        except Exception:
            return self._render_as(system_in_user_turn, messages, options)
        for arrange in (one_system_message, system_in_user_turn):
            if "system" not in best.lost:
                break
            best = self._render_as(arrange, messages, options)
        return best

    def _render_as(
        self, arrange: Arrangement, messages: Sequence[Message], options: dict[str, Any]
    ) -> Rendering:
        def rendered(chat: Sequence[Message]) -> str:
            text = self._apply([self._shaped(message) for message in arrange(chat)], **options)
            return self._with_text_before_calls(text, chat)

        text = rendered(messages)
        if len(messages) == 1 and messages[0]["role"] == "user":
            return Rendering(text)
        # A message's own text would not show whether it is there: it may be short, repeated or trimmed.
        labels = {place: f"{_PROBE}{place}x" for place, message in enumerate(messages) if has_text(message)}
        labelled = list(messages)
        for place, label in labels.items():
            images = [part for part in parts_of(messages[place]) if isinstance(part, Image)]
            labelled[place] = {**messages[place], "content": (*images, label)}
        try:
            seen = set(re.findall(rf"{_PROBE}\d+x", rendered(labelled)))
        except Exception:  # A template that reads the text of its messages cannot be checked in this way.
            return Rendering(text)
        lost = [messages[place]["role"] for place, label in labels.items() if label not in seen]
        return Rendering(text, tuple(lost))

    def _with_text_before_calls(self, text: str, messages: Sequence[Message]) -> str:
        # From the end, because the template's instructions may show the marker too.
        end = len(text)
        for message in reversed(messages):
            for marker in message.get(CALL_MARKERS, ()):
                end = text.rfind(marker, 0, max(end, 0))
            if CALL_MARKERS in message and end >= 0:
                said = "".join(part for part in parts_of(message) if isinstance(part, str))
                text = text[:end] + self._encoder.escape(said) + text[end:]
        return text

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
        thought = shaped.get("reasoning_content")
        if thought:
            shaped |= dict.fromkeys(_THOUGHT_KEYS, thought)
        if CALL_MARKERS in message:
            message = {"content": tuple(part for part in parts_of(message) if isinstance(part, Image))}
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
        content: list[dict[str, str]] = []
        if thought and self._takes_thought_parts:
            content.append({"type": "thinking", "thinking": thought})
        elif not self._takes_parts:
            return shaped | {"content": "".join(self.image_text if p is None else p for p in pieces)}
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

    def _probe_thought_parts(self) -> bool:
        """Whether an earlier thought is a part of the content, as it is for Mistral."""
        parts = [{"type": "thinking", "thinking": _PROBE}, {"type": "text", "text": "Hi"}]
        user = {"role": "user", "content": "Hi"}
        text = self._try([user, {"role": "assistant", "content": parts}, user])
        # A template that does not know the part may print it, in quotes.
        return _PROBE in text and not re.search(f"['\"]{_PROBE}", text)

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
