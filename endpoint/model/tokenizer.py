"""The tokenizer, the processor and the chat template of a deployment, and the tokens that end a reply."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from typing import Any

import jinja2
from transformers import AutoProcessor

from endpoint.errors import RequestError, SetupError
from endpoint.files import read_text
from endpoint.model import compat
from endpoint.model.sources import Source, explained, is_jinja
from endpoint.settings import Settings

_VOCABULARY_FILES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model"}
_PROCESSOR_FILES = {"preprocessor_config.json", "processor_config.json"}
_REPLY = "Zq7reply"


class NoProcessorError(SetupError):
    """Images cannot be read, which need not keep a model from reading text."""


def has_tokenizer(source: Source) -> bool:
    if source.files & _VOCABULARY_FILES:
        return True
    # Remote code and byte-level tokenizers name their files as they like, or need none.
    return "tokenizer_config.json" in source.files and not source.is_adapter


def load_tokenizer(source: Source, config: Any, settings: Settings) -> Any:
    options = source.options | {"config": config, "trust_remote_code": settings.trust_remote_code}
    return explained(
        f"the tokenizer of {source.location!r} does not load",
        lambda: compat.load_tokenizer(source.location, source.json("tokenizer_config.json"), **options),
    )


def load_processor(sources: Sequence[Source], tokenizer: Any, settings: Settings) -> Any:
    """From the first of `sources` that has one, sharing `tokenizer`."""
    source = next((each for each in sources if each.files & _PROCESSOR_FILES and has_tokenizer(each)), None)
    if source is None:
        raise NoProcessorError(
            f"{sources[-1].location!r} has no preprocessor_config.json; save the processor beside the model"
        )
    options = source.options | {"trust_remote_code": settings.trust_remote_code}
    try:
        processor = explained(
            f"the processor of {source.location!r} does not load",
            lambda: AutoProcessor.from_pretrained(source.location, **options),
        )
    except SetupError as error:
        if missing_package := _missing_package(str(error)):
            raise NoProcessorError(
                f"its processor needs {missing_package}; install that and restart"
            ) from None
        raise
    if not hasattr(processor, "image_processor"):
        raise NoProcessorError(
            f"{source.location!r} names no processor class; save the processor beside the model"
        )
    # Some processors add their image tokens to the tokenizer that they are built with.
    added = sorted(processor.tokenizer.added_tokens_decoder.items())
    if missing := [token for index, token in added if index >= len(tokenizer)]:
        tokenizer.add_tokens(missing)
    processor.tokenizer = tokenizer
    return processor


def _missing_package(message: str) -> str | None:
    """transformers reports one under several types of error."""
    if "torchvision" in message.lower():
        return "torchvision"
    found = re.search(r"requires the (\S+) library|No module named '([\w.]+)'", message)
    if found is None:
        return None
    name = found[1] or found[2]
    return "pillow" if name == "PIL" else name


def saved_template(source: Source) -> str | None:
    """The template in a file of its own, which may come without a tokenizer."""
    if "chat_template.jinja" in source.files:
        return read_text(source.path("chat_template.jinja"))
    return source.json("chat_template.json").get("chat_template")


def choose_template(sources: Sequence[Source], tokenizer: Any, settings: Settings) -> Any:
    """The setting's, or else that of the first of `sources` that has one."""
    if settings.chat_template:
        return _template_setting(settings.chat_template)
    for position, source in enumerate(sources):
        # A tokenizer may hold several named templates, such as one for tools.
        if position == 0 and has_tokenizer(source) and isinstance(tokenizer.chat_template, dict):
            return tokenizer.chat_template
        found = saved_template(source) or source.json("tokenizer_config.json").get("chat_template")
        if isinstance(found, list):
            return {entry["name"]: entry["template"] for entry in found}
        if found:
            return found
    return tokenizer.chat_template


def _template_setting(value: str) -> str:
    if not is_jinja(value):
        try:
            return read_text(os.path.expanduser(value))
        except RequestError as error:
            raise SetupError(f"chat_template must be Jinja text or a file of it, but {error}") from None
    return value


def closing_token(tokenizer: Any) -> int | None:
    """The special token that the chat template puts straight after the assistant's words."""
    if not tokenizer.chat_template:
        return None
    special = {
        token.content: index for index, token in tokenizer.added_tokens_decoder.items() if token.special
    }
    # Templates for images may show only content that is a list of parts.
    for content in (_REPLY, [{"type": "text", "text": _REPLY}]):
        chat = [{"role": role, "content": content} for role in ("user", "assistant")]
        try:
            text = tokenizer.apply_chat_template(chat, tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"the chat template is not valid Jinja (line {error.lineno}: {error.message}); "
                "correct it, or give another as chat_template"
            ) from None
        except Exception:  # A template may refuse any conversation, and requests will be told why.
            continue
        if text.count(_REPLY) == 2:
            after = text.rpartition(_REPLY)[2].lstrip()
            return special.get(max(filter(after.startswith, special), key=len, default=None))
    return None


def tokenizer_digest(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()
