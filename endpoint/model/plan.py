"""Decides what would be loaded, without reading any weights."""

import logging
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import transformers

from endpoint.errors import SetupError
from endpoint.model import compat
from endpoint.model.adapters import BASE
from endpoint.model.adapters.named import read_named_adapter
from endpoint.model.adapters.saved import AdapterWeights, SavedAdapter, read_adapter
from endpoint.model.generation_config import stated_sampling
from endpoint.model.llava import OriginalLlavaConfig, OriginalLlavaProcessor, is_original_llava
from endpoint.model.precision import Precision, choose_precision
from endpoint.model.sources import (
    ADAPTER_CONFIG,
    MODEL_CONFIG,
    Source,
    explained,
    find_source,
    holds_no_model,
    is_hub_id,
    refuse_gguf,
)
from endpoint.model.tokenizer import (
    NoProcessorError,
    choose_template,
    closing_token,
    has_tokenizer,
    load_processor,
    load_tokenizer,
)
from endpoint.request import Sampling
from endpoint.settings import DEFAULT_MODEL, Settings

log = logging.getLogger(__name__)

# The name by which requests know the adapter that the deployment points at.
OWN_ADAPTER = "default"
_CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_UNSTATED_CONTEXT = 2048
# How an adapter's keys start if it was trained on the text half of an image-text model.
_TEXT_HALF = ("base_model.model.model.layers.", "base_model.model.model.embed_tokens.")


@dataclass(frozen=True)
class LoadPlan:
    name: str
    # What the deployment points at: a model, or an adapter over `base`.
    source: Source
    base: Source
    adapters: Mapping[str, SavedAdapter]
    # Reads one more, given its name and its location.
    read_named: Callable[[str, str], SavedAdapter]
    config: Any
    # The transformers auto class that builds it.
    auto_class: Any
    tokenizer: Any
    tokenizer_source: Source
    processor: Any | None
    # For a model that could take images and has no processor: the cause, and the remedy.
    images_need: str | None
    precision: Precision
    end_tokens: frozenset[int]
    context_length: int
    default_sampling: Sampling

    @property
    def has_vision(self) -> bool:
        return self.auto_class is transformers.AutoModelForImageTextToText

    def facts(self) -> dict[str, Any]:
        return {
            "model": self.source.location,
            "model_sha": self.source.sha,
            "base_model": self.base.location,
            "adapter_sources": {name: each.source.location for name, each in self.adapters.items()},
            "model_type": self.config.model_type,
            "tokenizer": self.tokenizer_source.location,
            "has_chat_template": bool(self.tokenizer.chat_template),
            "takes_images": self.processor is not None,
            "images_need": self.images_need,
            "quantization": self.precision.quantization,
            "dtype": self.precision.dtype_name,
            "device": self.precision.device,
        }


def plan_load(path: str, settings: Settings) -> LoadPlan:
    """Reads configs and the tokenizer. Raises `SetupError` for whatever they show to be wrong."""
    return explained("the model cannot be loaded", lambda: _plan(os.fspath(path or ""), settings))


def _plan(path: str, settings: Settings) -> LoadPlan:
    name, source = _choose_source(path, settings)
    own = {OWN_ADAPTER: read_adapter(source)} if source.is_adapter else {}
    base = find_base(source, settings) if own else source
    if settings.base_model not in (None, name) and not own:
        log.warning("base_model is unused, because %r is a full model", name)
    # An adapter's own files win over its base's.
    sources = [source, base] if source.is_adapter else [source]
    config = load_config(source, base, settings)
    auto_class = auto_class_for(config, base, settings)
    precision = choose_precision(config, base, settings, own.get(OWN_ADAPTER))

    tokenizer_source = next(filter(has_tokenizer, sources), None)
    if tokenizer_source is None:
        raise SetupError(f"{base.location!r} has no tokenizer files; save the tokenizer beside the model")
    tokenizer = load_tokenizer(tokenizer_source, config, settings)
    tokenizer.chat_template = choose_template(sources, tokenizer, settings)
    processor = None
    images_need = None
    if auto_class is transformers.AutoModelForImageTextToText:
        try:
            if isinstance(config, OriginalLlavaConfig):
                processor = OriginalLlavaProcessor.load(config, tokenizer)
            else:
                processor = load_processor(sources, tokenizer, settings)
        except NoProcessorError as error:
            images_need = str(error)
            log.warning("this model takes only text here, because %s", images_need)
        else:
            tokenizer.chat_template = tokenizer.chat_template or processor.chat_template
            processor.chat_template = tokenizer.chat_template

    generation = [each.json("generation_config.json") for each in sources]
    end_tokens = _end_tokens(tokenizer, config, generation)
    read_named = partial(read_named_adapter, base, config, tokenizer, end_tokens, settings)
    adapters = dict(own)
    for adapter_name, location in settings.adapters.items():
        if adapter_name == BASE or adapter_name in own:
            raise SetupError(
                f"adapters: the name {adapter_name!r} is taken by the deployment itself; choose another"
            )
        adapters[adapter_name] = read_named(adapter_name, location)

    return LoadPlan(
        name=settings.served_name or name,
        source=source,
        base=base,
        adapters=adapters,
        read_named=read_named,
        config=config,
        auto_class=auto_class,
        tokenizer=tokenizer,
        tokenizer_source=tokenizer_source,
        processor=processor,
        images_need=images_need,
        precision=precision,
        end_tokens=end_tokens,
        context_length=context_length(config, tokenizer),
        default_sampling=stated_sampling(next(filter(None, generation), {}), base.json("config.json")),
    )


def fit_to_adapters(plan: LoadPlan, adapters: Collection[AdapterWeights]) -> LoadPlan:
    """Leaves out the image encoder if peft has to run an adapter that was trained without it.

    `AutoModelForCausalLM` builds only the text half of a model such as Qwen3.5, whose layers then have other
    names. A plain LoRA is renamed to fit the whole model, which peft does not do for the other kinds.
    """
    if not plan.has_vision or all(each.saved.is_plain_lora for each in adapters):
        return plan
    text_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(plan.config), None)
    if text_class in (None, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(plan.config), None)):
        return plan
    if not any(key.startswith(_TEXT_HALF) for each in adapters for key in each.tensors):
        return plan
    cause = "its adapter is no plain LoRA, and was trained on the model without its image encoder"
    log.warning("this model takes only text here, because %s", cause)
    return replace(plan, auto_class=transformers.AutoModelForCausalLM, processor=None, images_need=cause)


def _choose_source(path: str, settings: Settings) -> tuple[str, Source]:
    name = path or settings.model or settings.base_model or DEFAULT_MODEL
    if path and settings.model and not (os.path.exists(os.path.expanduser(path)) or is_hub_id(path)):
        log.warning("there is no folder %r, so the model setting decides", path)
        name = settings.model
    source = find_source(name, settings.revision)
    if path and settings.model and not source.holds_model:
        name, source = settings.model, find_source(settings.model, settings.revision)
    if not source.holds_model:
        refuse_gguf(name, source.files)
        raise holds_no_model(
            name, "point at a model or an adapter, or name one with the model setting (ENDPOINT_MODEL)"
        )
    return name, source


def find_base(adapter: Source, settings: Settings) -> Source:
    saved = adapter.json(ADAPTER_CONFIG)
    name = settings.base_model or saved.get("base_model_name_or_path")
    remedy = "set base_model (ENDPOINT_BASE_MODEL) to the model that the adapter was trained on"
    if not name or not isinstance(name, str):
        raise SetupError(f"the adapter {adapter.location!r} records no base model; {remedy}")
    # Early versions of unsloth wrote their own name as the revision.
    revision = None if settings.base_model or saved.get("revision") == "unsloth" else saved.get("revision")
    try:
        base = find_source(name, revision)
    except SetupError as error:
        raise SetupError(
            f"the base of the adapter {adapter.location!r} is missing: {error}; {remedy}"
        ) from None
    refuse_gguf(name, base.files)
    if MODEL_CONFIG not in base.files or (base.is_adapter and not base.weight_files):
        raise SetupError(f"the base {name!r} of the adapter {adapter.location!r} is no full model; {remedy}")
    return base


def load_config(source: Source, base: Source, settings: Settings) -> Any:
    """`source` is `base`, or an adapter over it."""
    refuse_gguf(base.location, base.files)
    saved = base.json(MODEL_CONFIG)
    # A LoRA of the original LLaVA brings the config, since its base may be a text model.
    llava = next((each for each in (source, base) if is_original_llava(each.json(MODEL_CONFIG))), None)
    if not llava and saved.get("model_type") not in transformers.CONFIG_MAPPING:
        subject = f"{base.location!r} is of type {saved.get('model_type')!r}"
        if "AutoConfig" not in saved.get("auto_map", {}):
            raise SetupError(f"{subject}, which transformers {compat.VERSION} does not know")
        if not settings.trust_remote_code:
            raise SetupError(f"{subject}, which runs code of its own; set trust_remote_code to allow that")
    if not base.sha and not base.weight_files and "transformers_weights" not in saved:
        raise SetupError(f"{base.location!r} has no weights: neither model.safetensors nor pytorch_model.bin")
    if llava:
        config = OriginalLlavaConfig.read(llava, saved.get("quantization_config"))
    else:
        config = transformers.AutoConfig.from_pretrained(
            base.location, trust_remote_code=settings.trust_remote_code, **base.options
        )
    compat.adopt_newer_config(config)
    return config


def auto_class_for(config: Any, base: Source, settings: Settings) -> Any:
    remote = getattr(config, "auto_map", None) or {}
    choices = [
        (transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
        (transformers.AutoModelForSeq2SeqLM, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
        if getattr(config, "is_encoder_decoder", False)
        else (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
    ]
    for auto_class, known in choices:
        if type(config) in known or (settings.trust_remote_code and auto_class.__name__ in remote):
            return auto_class
    raise SetupError(f"{base.location!r} is of type {config.model_type!r}, which does not generate text")


def _end_tokens(tokenizer: Any, config: Any, generation: list[dict[str, Any]]) -> frozenset[int]:
    stated = [each.get("eos_token_id") for each in generation]
    if stated[-1] is None:
        stated += [getattr(each, "eos_token_id", None) for each in (config, config.get_text_config())]
    found: set[object] = set()
    for entry in (tokenizer.eos_token_id, closing_token(tokenizer), *stated):
        found.update(entry if isinstance(entry, list | tuple) else [entry])
    return frozenset(token for token in found if isinstance(token, int) and token >= 0)


def context_length(config: Any, tokenizer: Any) -> int:
    """The tokenizer, which may be None, is asked only if the config does not say."""
    text = config.get_text_config()
    rope = compat.rope_options(text)
    for name in _CONTEXT:
        if isinstance(length := getattr(text, name, None), int) and length > 0:
            if rope.get("rope_type", rope.get("type")) == "yarn" and rope.get("factor"):
                return max(length, int(rope["factor"] * rope.get("original_max_position_embeddings", 0)))
            return length
    # A tokenizer that states no limit has a huge number here.
    limit = getattr(tokenizer, "model_max_length", _UNSTATED_CONTEXT)
    return int(limit) if limit < 10**8 else _UNSTATED_CONTEXT
