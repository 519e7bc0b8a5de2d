"""Further adapters, named in a setting or loaded later. They must suit the base and the tokenizer."""

import logging
import re
from dataclasses import replace
from typing import Any

from endpoint.model.adapters.saved import SavedAdapter, read_adapter
from endpoint.model.sources import ADAPTER_CONFIG, Source, explained, find_source
from endpoint.model.tokenizer import choose_template, has_tokenizer, load_tokenizer
from endpoint.settings import Settings

log = logging.getLogger(__name__)

_CHAT = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]


def read_named_adapter(
    base: Source,
    config: Any,
    tokenizer: Any,
    end_tokens: frozenset[int],
    settings: Settings,
    name: str,
    location: str,
) -> SavedAdapter:
    """Reads its config and its tokenizer, and no weights."""

    def read() -> SavedAdapter:
        adapter = read_adapter(find_source(location))
        if not settings.base_model:
            _check_base(adapter, base)
        _check_prompts(adapter, config, tokenizer, settings)
        return replace(adapter, stop_tokens=tuple(sorted(_end_tokens(adapter, tokenizer) - end_tokens)))

    return explained(f"the adapter {name!r} cannot be read", read)


def _check_base(adapter: SavedAdapter, base: Source) -> None:
    recorded = str(adapter.source.json(ADAPTER_CONFIG).get("base_model_name_or_path") or "")
    if _family(recorded) == _family(base.location):
        return
    # Only Hub ids can be told apart by name: a folder may be a copy of anything.
    if base.sha and re.fullmatch(r"\w[\w.-]*/[\w.-]+", recorded):
        raise adapter.fault(
            f"was trained on {recorded!r}, but the base is {base.location!r}; "
            f"if that is intended, set base_model to {base.location!r}"
        )
    log.warning("%s records the base %r and runs over %r", adapter.source.location, recorded, base.location)


def _family(name: str) -> str:
    """Mirrors and quantized copies of a model share this."""
    return re.sub(r"(-unsloth)?-bnb-[48]bit$", "", name.rstrip("/").rpartition("/")[2].lower())


def _check_prompts(adapter: SavedAdapter, config: Any, tokenizer: Any, settings: Settings) -> None:
    own = tokenizer
    if has_tokenizer(adapter.source):
        own = load_tokenizer(adapter.source, config, settings)
        shared = tokenizer.get_vocab()
        for token, index in own.get_vocab().items():
            if shared.get(token) != index and token != own.pad_token:
                raise adapter.fault(
                    f"has the token {token!r} (id {index}), which the deployment's tokenizer lacks; "
                    "adapters share one tokenizer, so deploy this one as the model"
                )
    template = choose_template([adapter.source], own, settings)
    if template and _rendered(tokenizer, template) != _rendered(tokenizer, tokenizer.chat_template):
        raise adapter.fault(
            "has another chat template than the deployment, and adapters share one; "
            "set chat_template to the one to use, or deploy this adapter as the model"
        )


def _end_tokens(adapter: SavedAdapter, tokenizer: Any) -> set[int]:
    stated = adapter.source.json("generation_config.json").get("eos_token_id")
    own = list(stated) if isinstance(stated, list) else [stated]
    name = adapter.source.json("tokenizer_config.json").get("eos_token")
    if isinstance(name, str):
        own.append(tokenizer.get_vocab().get(name))
    return {token for token in own if isinstance(token, int) and 0 <= token < len(tokenizer)}


def _rendered(tokenizer: Any, template: Any) -> object:
    if isinstance(template, dict):
        template = template.get("default")
    try:
        return tokenizer.apply_chat_template(
            _CHAT, chat_template=template, tokenize=False, add_generation_prompt=True
        )
    except Exception:  # Templates that refuse this conversation are compared as text.
        return template
