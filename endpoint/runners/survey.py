"""One short pass that finds a model's attention, and installs ours in its place."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from endpoint.errors import UnavailableError, first_line
from endpoint.layers.attention import Attention
from endpoint.layers.linear import Linear
from endpoint.layers.router import bare_name
from endpoint.model import compat
from endpoint.model.adapters import BASE
from endpoint.model.loaded import LoadedModel

# A prime, so that the axis of the tokens can be told in any layer's input.
_TOKENS = 7
# An attention function that is handed any other tensor may need it for more than our kernels do.
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}


@dataclass
class Survey:
    # In the order in which they run. Empty if the model keeps its own attention, for the `reason` given.
    attention: list[Attention] = field(default_factory=list)
    reason: str = ""
    # The linear layers whose input is the batch's tokens, in order and in the model's precision.
    token_layers: list[Linear] = field(default_factory=list)
    # The names of the modules that run on text.
    ran: set[str] = field(default_factory=set)


@contextmanager
def attention_named(configs: list[Any], name: str) -> Iterator[None]:
    before = [config._attn_implementation_internal for config in configs]
    try:
        for config in configs:
            vars(config)["_attn_implementation_internal"] = name
        yield
    finally:
        for config, own in zip(configs, before, strict=True):
            vars(config)["_attn_implementation_internal"] = own


def attention_configs(model: nn.Module) -> list[Any]:
    """The configs from which the model's parts read the name of their attention function."""
    configs = {id(module.config): module.config for module in model.modules() if "config" in vars(module)}
    return [config for config in configs.values() if hasattr(config, "_attn_implementation_internal")]


def survey_model(loaded: LoadedModel) -> Survey:
    model, survey = loaded.model, Survey()
    names = {module: bare_name(name) for name, module in model.named_modules()}
    inputs_seen: dict[nn.Module, list[Any]] = defaultdict(list)
    ids = torch.arange(5, 5 + _TOKENS, device=loaded.device)[None]

    def run() -> None:
        adapters = loaded.adapters
        with adapters.applied([BASE if BASE in adapters.keys else adapters.default]):
            model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)

    def note(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        inputs_seen[module].append(inputs[0] if inputs else None)

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(note))
        run()
    survey.ran = {names[module] for module in inputs_seen}
    for module, name in names.items():
        if isinstance(module, Linear) and not module.is_head and "experts" not in name.split("."):
            shapes = [(tuple(x.shape[:-1]), x.dtype) for x in inputs_seen[module] if x is not None]
            if shapes in ([((_TOKENS,), loaded.dtype)], [((1, _TOKENS), loaded.dtype)]):
                survey.token_layers.append(module)
    try:
        survey.attention = _install_attention(loaded, run)
    except UnavailableError as error:
        survey.reason = str(error)
    except Exception as error:
        survey.reason = f"with another attention function it raised {first_line(error)}"
    return survey


def _install_attention(loaded: LoadedModel, run: Any) -> list[Attention]:
    model = loaded.model
    found: dict[tuple[type, int], Attention] = {}
    # The keys that each layer of the pool was made for.
    owners: dict[int, Tensor] = {}

    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Any:
        place = (type(module), module.layer_idx)
        if place in found or key.shape != value.shape or key.shape[2] != _TOKENS:
            raise UnavailableError(
                "its attention does not have one key and one value of a size for each token"
            )
        others = {name for name, each in options.items() if isinstance(each, Tensor)} - _KNOWN_TENSORS
        # transformers 4 builds a mask for any attention function, and 5 only for its own.
        if others or (attention_mask is not None and not compat.OLD_STACK):
            raise UnavailableError(f"its attention takes a {min(others, default='mask')} of its own")
        # The last layers of Gemma 3n and 4 read the keys and values of earlier ones.
        shared = next((index for index, own in owners.items() if own is key), None)
        owners.setdefault(module.layer_idx if shared is None else shared, key)
        found[place] = Attention(
            loaded.adapters.router,
            index=module.layer_idx if shared is None else shared,
            shares=shared is not None,
            heads=query.shape[1],
            key_heads=key.shape[1],
            size=key.shape[3],
            scale=options.get("scaling") or query.shape[-1] ** -0.5,
            window=options.get("sliding_window"),
            cap=options.get("softcap"),
        )
        return torch.zeros_like(query, dtype=value.dtype).transpose(1, 2).contiguous(), None

    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise UnavailableError("its forward pass takes no positions")
    if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):
        raise UnavailableError("it scales its queries by their place in the cache")
    # The registry is shared by every model in the process.
    name = f"survey_{id(found)}"
    ALL_ATTENTION_FUNCTIONS[name] = attend
    try:
        with attention_named(attention_configs(model), name):
            run()
    finally:
        del ALL_ATTENTION_FUNCTIONS[name]
    layers = list(found.values())
    if not layers:
        raise UnavailableError("it takes no attention function from transformers' registry")
    config = model.config.get_text_config()
    if any(layer.cap for layer in layers):
        # torch's fused attention, which transformers chooses, leaves the soft cap out.
        config._attn_implementation_internal = "eager"
    if _slides(config, loaded.context_length) and not any(layer.window for layer in layers):
        # It would differ only on long texts.
        raise UnavailableError("it does not tell an attention function of its sliding window")
    # By class and index, since peft may hold a copy of a module for each adapter.
    for module in model.modules():
        if layer := found.get((type(module), vars(module).get("layer_idx", -1))):
            module.pool_attention = layer
    return layers


def _slides(config: Any, context_length: int) -> bool:
    window = getattr(config, "sliding_window", None) or context_length
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    is_used = getattr(config, "use_sliding_window", True) and "sliding_attention" in layer_types
    return is_used and window < context_length
