"""Differences in loading and configs between transformers 4, which the stock image has, and 5.

Code that can tell from a model or a tokenizer which way it works does so where it uses them.
"""

import inspect
from typing import Any

import transformers

VERSION: str = transformers.__version__
OLD_STACK = int(VERSION.split(".")[0]) < 5
QUANTIZES_ON_CPU = not OLD_STACK
_CACHE_LISTS_LAYERS = "layers" in inspect.signature(transformers.Cache.__init__).parameters


class CacheBase(transformers.Cache):  # type: ignore[misc]
    """A cache that keeps no layer objects, which later versions want listed and 4.51 does not know."""

    def __init__(self) -> None:
        if _CACHE_LISTS_LAYERS:
            super().__init__(layers=[])
        else:
            super().__init__()


def trims_sliding_masks(config: Any) -> bool:
    """Whether sliding layers cut their mask to the window, and so cannot be handed a full history."""
    return OLD_STACK and getattr(config, "cache_implementation", None) in ("hybrid", "hybrid_chunked")


def rope_options(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_scaling" if OLD_STACK else "rope_parameters", None) or {}


def dtype_option(dtype: Any) -> dict[str, Any]:
    return {"torch_dtype" if OLD_STACK else "dtype": dtype}


def stored_dtype(config: Any) -> Any:
    # 4.51 keeps the `dtype` that 5.x writes as a plain attribute.
    return getattr(config, "dtype", None) or (config.torch_dtype if OLD_STACK else None)


def adopt_newer_config(config: Any) -> None:
    """4.51 ignores the `rope_parameters` that 5.x saves, and would run with the wrong frequencies."""
    if not OLD_STACK:
        return
    for part in vars(config).values():
        if isinstance(part, transformers.PretrainedConfig):
            adopt_newer_config(part)
    # Its Qwen masks obey a window that the config has switched off.
    if getattr(config, "use_sliding_window", True) is False:
        config.sliding_window = None
    rope = dict(getattr(config, "rope_parameters", None) or {})
    if "full_attention" in rope:
        if "sliding_attention" in rope:
            config.rope_local_base_freq = rope["sliding_attention"]["rope_theta"]
        rope = dict(rope["full_attention"])
    for name in rope.keys() & {"rope_theta", "partial_rotary_factor"}:
        setattr(config, name, rope.pop(name))
    if rope.get("rope_type", "default") != "default":
        config.rope_scaling = rope


def load_tokenizer(location: str, saved: dict[str, Any], **options: Any) -> Any:
    """`saved` is the tokenizer_config.json, where 5.x writes a class and a list that 4.51 cannot read."""
    if OLD_STACK and isinstance(extra := saved.get("extra_special_tokens"), list):
        options |= {"extra_special_tokens": {}, "additional_special_tokens": extra}
    if OLD_STACK and saved.get("tokenizer_class") == "TokenizersBackend":
        options.pop("config", None)
        return transformers.PreTrainedTokenizerFast.from_pretrained(location, **options)
    return transformers.AutoTokenizer.from_pretrained(location, **options)
