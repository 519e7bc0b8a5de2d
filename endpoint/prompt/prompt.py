"""A request's text, chat or token ids as the ids and image tensors that the model reads."""

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch

from endpoint.errors import RequestError
from endpoint.model.llava import OriginalLlavaProcessor
from endpoint.prompt.chat import ChatTemplate, Ending, ending_of
from endpoint.prompt.escaping import Encoder, unescape
from endpoint.prompt.llava import OriginalLlavaVision
from endpoint.prompt.markers import place_in_chat, place_in_text
from endpoint.prompt.turns import parts_of
from endpoint.prompt.variables import template_variables
from endpoint.prompt.vision import PER_TOKEN, Vision, media_digest
from endpoint.request import Image, Message, Request
from endpoint.settings import Settings
from endpoint.values import as_text, shown


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...] = field(repr=False)
    # The whole prompt as written, before `truncate` and with one marker for each image.
    text: str = field(repr=False)
    is_chat: bool
    # Extra arguments for the model's forward over the whole prompt: a batch of one, on the CPU.
    media: Mapping[str, torch.Tensor] = field(default_factory=dict, repr=False)
    media_digest: str = ""
    # `ids[:media_end]` covers every image token.
    media_end: int = 0
    # The text of the last message, if the model is to continue it.
    prefill: str | None = field(default=None, repr=False)
    warnings: tuple[str, ...] = ()

    def only(self, places: Sequence[int]) -> "Prompt":
        """With just these of its tokens, which include the images'. Any that were appended count as text."""
        media = {
            name: part[:, [min(place, part.shape[1] - 1) for place in places]] if name in PER_TOKEN else part
            for name, part in self.media.items()
        }
        ids = tuple(self.ids[place] for place in places)
        return replace(self, ids=ids, media=media, media_end=bisect_left(places, self.media_end))


class Prompter:
    """Thread-safe."""

    def __init__(
        self, tokenizer: Any, processor: Any, config: Any, settings: Settings, images_need: str | None = None
    ) -> None:
        """`images_need` says why a vision model has no processor."""
        self._settings = settings
        self._images_need = images_need
        # One template, or several by name.
        templates = getattr(processor, "chat_template", None) or tokenizer.chat_template
        # The text of every chat template that the model has; empty if it has none.
        self.template_source = (
            "\n".join(templates.values()) if isinstance(templates, Mapping) else templates or ""
        )
        self.encoder = Encoder(tokenizer, self.template_source)
        vision = OriginalLlavaVision if isinstance(processor, OriginalLlavaProcessor) else Vision
        self._vision = None if processor is None else vision(processor, config, self.encoder, settings)
        image_token = self._vision.token if self._vision else None
        self._chat = ChatTemplate(templates, self.encoder, image_token) if templates else None
        self._embeddings = getattr(config.get_text_config(), "vocab_size", None) or len(tokenizer)

    def build(
        self, request: Request, tools: Sequence[Mapping[str, Any]] | None = None, **template_options: Any
    ) -> Prompt:
        """`tools` and `template_options` go to the chat template. The caller checks the context length."""
        if (messages := self.messages(request)) is not None:
            return self._from_chat(request, messages, tools, template_options)
        if isinstance(request.prompt, str):
            return self._from_text(request, request.prompt)
        return self._from_ids(request, cast(Sequence[int], request.prompt))

    def messages(self, request: Request) -> tuple[Message, ...] | None:
        """The request's chat, or None if its prompt is raw text or token ids."""
        prompt = request.prompt
        if not isinstance(prompt, str):
            return prompt if prompt and isinstance(prompt[0], Mapping) else None
        template = request.template or self._settings.template
        if template is None and self._chat and (opening := self._chat.opening_of(prompt)):
            raise RequestError(
                "template",
                f"the input starts with the chat template's own marker {shown(opening)}, which is ambiguous; "
                'set template to "raw" if it is a whole prompt, or to "chat" if it is one user turn',
            )
        if template == "raw" or (template is None and self._chat is None):
            return None
        return ({"role": "user", "content": prompt},)

    def continues(self, request: Request) -> bool:
        """Whether the model is to go on with the last message of a chat."""
        messages = self.messages(request)
        return messages is not None and _ending(request, messages) == "continue"

    def trial(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] | None = None, **variables: Any
    ) -> str:
        """What the chat template makes of `messages`. Empty if it refuses them, or if there is none."""
        if self._chat is None:
            return ""
        try:
            ending = ending_of(messages[-1], None, None)
            return unescape(self._chat.render(messages, tools, ending, variables).text)
        except RequestError:
            return ""

    def spell(self, markup: str) -> tuple[int, ...]:
        """The ids of text of our own, as it is tokenized behind a control token."""
        anchor = self.encoder.tokenizer.eos_token or ""
        return tuple(self.encoder.encode(anchor + markup)[len(self.encoder.encode(anchor)) :])

    def encode(self, text: str, images: Sequence[Image]) -> Prompt:
        """For what a template other than the chat's has written."""
        self._check_images(images)
        return self._encode(text, images, None, is_chat=True)

    def probe(self) -> Prompt | None:
        """A smallest prompt with one drawn image, or None for a model that is given no images."""
        if self._vision is None or not self._settings.max_images:
            return None
        import PIL.Image

        side = max(min(64, int(self._settings.max_image_pixels**0.5)), 1)
        drawn = PIL.Image.linear_gradient("L").resize((side, side))
        images = [Image(drawn, kind, low_detail=True) for kind in self._vision.kinds]
        return self._encode(
            f"{self._image_text * len(images)}Describe this picture.", images, None, is_chat=False
        )

    @property
    def _image_text(self) -> str:
        return self._chat.image_text if self._chat else self._vision.token if self._vision else ""

    def _from_chat(
        self,
        request: Request,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None,
        options: Mapping[str, Any],
    ) -> Prompt:
        if self._chat is None:
            raise RequestError(
                "template" if isinstance(request.prompt, str) else "messages",
                "this model has no chat template; send the whole prompt as a string with template "
                '"raw", or supply a template with the chat_template setting',
            )
        self._check_chars(_size_of(messages, tools))
        self._check_images([*request.images, *(i for i in _images_in(messages) if i.source is not None)])
        from_text = isinstance(request.prompt, str) and self._vision is not None
        messages = place_in_chat(messages, request.images, from_text)
        ending = _ending(request, messages)
        variables = template_variables(request, self.template_source) | dict(options)
        rendering = self._chat.render(messages, tools, ending, variables)
        prompt = self._encode(rendering.text, _images_in(messages), request.truncate, is_chat=True)
        if ending == "continue":
            prefill = "".join(part for part in parts_of(messages[-1]) if isinstance(part, str))
            prompt = replace(prompt, prefill=prefill)
        if rendering.lost:
            roles = " and ".join(dict.fromkeys(rendering.lost))
            count = len(rendering.lost)
            reason = f"the model's chat template leaves out the text of {count} {roles} message(s)"
            # Templates drop the model's own earlier words on purpose. It cannot do without anyone else's.
            if roles != "assistant":
                raise RequestError("messages", f"{reason}; send it as one message, or set chat_template")
            prompt = replace(prompt, warnings=(f"messages: {reason}",))
        return prompt

    def _from_text(self, request: Request, text: str) -> Prompt:
        self._check_chars(len(text))
        self._check_images(request.images)
        images = []
        if self._vision is not None:
            parts = place_in_text(text, request.images, (self._image_text, self._vision.token))
            images = [part for part in parts if isinstance(part, Image)]
            text = "".join(part if isinstance(part, str) else self._image_text for part in parts)
        return self._encode(text, images, request.truncate, is_chat=False)

    def _from_ids(self, request: Request, ids: Sequence[int]) -> Prompt:
        if request.images:
            raise RequestError("images", "cannot go with a prompt of token ids; send the prompt as text")
        if not ids:
            raise RequestError("inputs", "is an empty list; send text, messages or token ids")
        self._check_chars(len(ids))
        for token in ids:
            if isinstance(token, bool) or not isinstance(token, int) or not 0 <= token < self._embeddings:
                reason = f"has the token id {shown(token)}; this model's ids are 0 to {self._embeddings - 1}"
                raise RequestError("inputs", reason)
        known = len(self.encoder.tokenizer)
        text = self.encoder.tokenizer.decode([token for token in ids if token < known])
        return Prompt(tuple(ids[-(request.truncate or len(ids)) :]), text, is_chat=False)

    def _encode(self, text: str, images: Sequence[Image], truncate: int | None, is_chat: bool) -> Prompt:
        as_text("inputs", text)
        tokenizer = self.encoder.tokenizer
        # A text model's template writes its own BOS if it wants one. Processors leave that to the tokenizer.
        add_opening = not is_chat or self._vision is not None or self._images_need is not None
        if tokenizer.bos_token and text.startswith(tokenizer.bos_token):
            add_opening = False
        if self._vision is not None and images:
            ids, media, end = self._vision.encode(text, images, add_opening, truncate)
            self._check_embedded(set(ids) - self._vision.token_ids)
            return Prompt(tuple(ids), unescape(text), is_chat, media, media_digest(media), end)
        ids, opening = self.encoder.encode(text), self.encoder.opening
        if add_opening and ids[: len(opening)] != opening:
            ids = opening + ids
        if not ids:
            # Models are trained to start a document after either of these.
            ids = [t for t in (tokenizer.bos_token_id, tokenizer.eos_token_id) if t is not None][:1]
        if not ids:
            raise RequestError("inputs", "is empty, and this model has no start token; send some text")
        ids = ids[-(truncate or len(ids)) :]
        self._check_embedded(set(ids))
        return Prompt(tuple(ids), unescape(text), is_chat)

    def _check_chars(self, size: int) -> None:
        if size > (limit := self._settings.max_prompt_chars):
            reason = f"has {size} characters and max_prompt_chars is {limit}; shorten it"
            raise RequestError("inputs", reason, "context_length_exceeded")

    def _check_images(self, images: Sequence[Image]) -> None:
        if images and self._vision is None:
            reason = "this model reads only text; remove the images, or deploy a vision-language model"
            if self._images_need:
                reason = f"this model takes only text here, because {self._images_need}"
            raise RequestError(f"{images[0].kind}s", reason)
        if len(images) > (limit := self._settings.max_images):
            raise RequestError("images", f"there are {len(images)} and max_images is {limit}; send fewer")

    def _check_embedded(self, ids: set[int]) -> None:
        if (token := max(ids, default=0)) >= self._embeddings:
            name = shown(self.encoder.tokenizer.convert_ids_to_tokens(token))
            raise RequestError(
                "inputs", f"has the token {name}, for which the model has no embedding; remove it"
            )


def _ending(request: Request, messages: Sequence[Message]) -> Ending:
    return ending_of(messages[-1], request.continue_final_message, request.add_generation_prompt)


def _images_in(messages: Sequence[Message]) -> list[Image]:
    return [part for message in messages for part in parts_of(message) if isinstance(part, Image)]


def _size_of(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] | None) -> int:
    """Characters of text, tools and earlier calls. Image data is not text."""
    size = sum(len(part) for message in messages for part in parts_of(message) if isinstance(part, str))
    extras = [part for message in messages for key, part in message.items() if key not in ("role", "content")]
    try:
        return size + sum(len(json.dumps(part, ensure_ascii=False)) for part in [*extras, *(tools or ())])
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError("messages", f"tool calls must hold only JSON values: {error}") from None
