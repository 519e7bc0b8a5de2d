"""The decoder blocks of Llama and its kin, described once for the CPU's kernels and the GPU's."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from endpoint.errors import UnavailableError
from endpoint.model.adapters.routing import RoutedLora

# Their blocks differ only in what is described here. Remote code with the same class name may differ in more.
_FAMILIES = {f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2", "qwen3")}


@dataclass(frozen=True)
class Projection:
    # The linear layer with its bias, however it stores its weights. A runner refuses a kind it cannot read.
    base: nn.Module
    # The layer around `base` that holds its LoRAs, if it has any.
    routed: RoutedLora | None
    inputs: int
    outputs: int


@dataclass(frozen=True)
class RmsNorm:
    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class DecoderBlock:
    """Attention with rotary positions, then a SiLU-gated feed-forward layer, each after a norm."""

    query: Projection
    key: Projection
    value: Projection
    output: Projection
    gate: Projection
    up: Projection
    down: Projection
    attention_norm: RmsNorm
    feed_norm: RmsNorm
    # Qwen3 normalises each head's queries and keys before it turns them.
    query_norm: RmsNorm | None
    key_norm: RmsNorm | None
    # How many tokens a token attends to, itself included. Zero means all.
    window: int
    # What the attention scores are multiplied by.
    scale: float


@dataclass(frozen=True)
class DecoderShape:
    width: int
    heads: int
    key_heads: int
    head_size: int
    feed_width: int


@dataclass(frozen=True)
class DecoderStack(DecoderShape):
    blocks: tuple[DecoderBlock, ...]


def describe(model: Any) -> DecoderStack:
    """Raises `UnavailableError` for any other kind of model. Loading an adapter outdates the result."""
    config = model.config
    if type(model).__module__ not in _FAMILIES:
        raise UnavailableError(f"{type(model).__name__} is not a Llama, Mistral, Qwen2 or Qwen3")
    if config.hidden_act != "silu" or getattr(config, "use_sliding_window", False):
        raise UnavailableError("its activation or its mix of sliding and full layers is unusual")
    if config.num_attention_heads % config.num_key_value_heads:
        raise UnavailableError("its query heads do not divide evenly among its key heads")
    layers = model.model.layers[: config.num_hidden_layers]
    shape = DecoderShape(
        width=config.hidden_size,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_size=layers[0].self_attn.head_dim,
        feed_width=config.intermediate_size,
    )
    window = config.sliding_window if config.model_type == "mistral" else None
    return DecoderStack(**vars(shape), blocks=tuple(_block(layer, shape, window or 0) for layer in layers))


def _block(layer: Any, shape: DecoderShape, window: int) -> DecoderBlock:
    attention = layer.self_attn
    feed = layer.mlp
    for module in (layer, attention, feed):
        _require_own(module)
    queries = shape.heads * shape.head_size
    keys = shape.key_heads * shape.head_size
    has_head_norms = hasattr(attention, "q_norm")
    return DecoderBlock(
        query=_projection(attention.q_proj, shape.width, queries),
        key=_projection(attention.k_proj, shape.width, keys),
        value=_projection(attention.v_proj, shape.width, keys),
        output=_projection(attention.o_proj, queries, shape.width),
        gate=_projection(feed.gate_proj, shape.width, shape.feed_width),
        up=_projection(feed.up_proj, shape.width, shape.feed_width),
        down=_projection(feed.down_proj, shape.feed_width, shape.width),
        attention_norm=_norm(layer.input_layernorm, shape.width),
        feed_norm=_norm(layer.post_attention_layernorm, shape.width),
        query_norm=_norm(attention.q_norm, shape.head_size) if has_head_norms else None,
        key_norm=_norm(attention.k_norm, shape.head_size) if has_head_norms else None,
        window=window,
        scale=attention.scaling,
    )


def _projection(layer: Any, inputs: int, outputs: int) -> Projection:
    routed = layer if type(layer) is RoutedLora else None
    base = layer.base_layer if routed else layer
    # peft's layers and an adapter's own copies would pass for the layer that they wrap.
    if hasattr(base, "base_layer") or hasattr(base, "original_module"):
        raise UnavailableError(f"its blocks hold a {type(base).__name__}")
    if (base.in_features, base.out_features) != (inputs, outputs):
        raise UnavailableError("a layer's size differs from the model's config")
    return Projection(base, routed, inputs, outputs)


def _norm(norm: Any, size: int) -> RmsNorm:
    _require_own(norm)
    if norm.weight.shape != (size,):
        raise UnavailableError("a norm's size differs from the model's config")
    return RmsNorm(norm.weight, norm.variance_epsilon)


def _require_own(module: nn.Module) -> None:
    """An adapter's wrapper would hand out the base's weights as if they were its own."""
    if type(module).__module__ not in _FAMILIES:
        raise UnavailableError(f"its blocks hold a {type(module).__name__}")
