"""The decoder blocks of Llama and its kin, fused. They call the same layers as the model's own would."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from endpoint.errors import UnavailableError
from endpoint.kernels.cpu import blocks as native
from endpoint.layers.attention import Attention
from endpoint.layers.batch import ForwardBatch
from endpoint.layers.copies import Copies
from endpoint.layers.linear import Linear
from endpoint.layers.pool import Pool
from endpoint.layers.router import Wrapper, routed_layers
from endpoint.model.loaded import LoadedModel
from endpoint.runners.forward import Forward

# Their blocks differ only in what is described here. Remote code with the same class name may differ in more.
_FAMILIES = {
    f"transformers.models.{name}.modeling_{name}"
    for name in ("llama", "mistral", "qwen2", "qwen3", "phi3", "smollm3", "granite", "granitemoehybrid")
}


@dataclass(frozen=True)
class DecoderBlock:
    """Attention with rotary positions, then a SiLU-gated MLP, each after an RMS norm."""

    attention_norm: Any
    # One layer each for the queries, the keys and the values, or one for them all.
    query_key_value: list[Linear]
    # Qwen3 normalises each head's queries and keys before it turns them.
    head_norms: list[Any]
    rotates: bool
    attention: Attention
    output: Linear
    mlp_norm: Any
    gate_up: list[Linear]
    down: Linear
    residual_scale: float


class FusedForward(Forward):
    """The embedding, the last norm and the output layer stay the model's own, so adapters may replace them.

    Raises `UnavailableError` for a model of another family.
    """

    def __init__(self, loaded: LoadedModel, pool: Pool) -> None:
        super().__init__(loaded, pool)
        model = loaded.model
        config = model.config
        if type(model).__module__ not in _FAMILIES:
            raise UnavailableError(f"there are none for {type(model).__name__}")
        if config.hidden_act != "silu" or getattr(config, "num_local_experts", 0):
            raise UnavailableError("it has experts or an unusual activation")
        self.decoder = model.model
        self.blocks = [_described(block) for block in self.decoder.layers[: config.num_hidden_layers]]
        self._embedding_scale = getattr(config, "embedding_multiplier", 1)
        self._logits_divisor = getattr(config, "logits_scaling", 1)
        self.stores = []
        for layer in (block.attention for block in self.blocks):
            like = torch.empty((0, layer.key_heads, layer.size), dtype=loaded.dtype, device=loaded.device)
            self.stores.append(pool.layer(layer.index, like, like))
        self._unserved: set[str] = set()

    def embed(self, batch: ForwardBatch) -> Tensor:
        hidden = self.decoder.embed_tokens(batch.ids[None])[0]
        return hidden if self._embedding_scale == 1 else hidden * self._embedding_scale

    def logits(self, batch: ForwardBatch, outputs: Tensor) -> Tensor:
        return self._head(batch, outputs.index_select(0, batch.wanted))

    def _head(self, batch: ForwardBatch, wanted: Tensor) -> Tensor:
        with self.router.running(batch.only_wanted()):
            logits = self.loaded.model.lm_head(self.decoder.norm(wanted[None]))[0].float()
        return logits if self._logits_divisor == 1 else logits.div_(self._logits_divisor)

    def serves(self, adapter: str) -> bool:
        return adapter not in self._unserved

    def adapters_changed(self) -> None:
        layers = routed_layers(self.decoder.layers).values()
        self._unserved = {key for layer in layers if isinstance(layer, Copies) for key in layer.parts}


class NativeForward(FusedForward):
    """All the blocks in one call of the C kernels."""

    def __init__(self, loaded: LoadedModel, pool: Pool) -> None:
        super().__init__(loaded, pool)
        self._native = native.NativeBlocks([_native_block(block) for block in self.blocks])
        self._native.attach(self.stores)
        self._tables: dict[str, native.AdapterTable] = {}

    def body(self, batch: ForwardBatch, inputs: Tensor) -> Tensor:
        cos, sin = self.decoder.rotary_emb(inputs, batch.positions[None])
        loras = [(self._tables[key], start, stop) for key, start, stop in batch.spans]
        angles = cos[0].contiguous(), sin[0].contiguous()
        return self._native.run(inputs, *angles, batch.token_table, loras, batch.wanted.tolist())

    def logits(self, batch: ForwardBatch, outputs: Tensor) -> Tensor:
        return self._head(batch, outputs)

    def adapters_changed(self) -> None:
        super().adapters_changed()
        layers = [each for each in self.decoder.layers.modules() if isinstance(each, Linear)]
        self._tables = {
            key: self._native.adapter_table(
                {each.matrix: each.parts[key] for each in layers if each.matrix and key in each.parts}
            )
            for key in self.loaded.adapters.keys
        }


def _described(block: Any) -> DecoderBlock:
    attention = _own(_own(block).self_attn)
    mlp = _own(getattr(block, "shared_mlp", None) or block.mlp)

    def linears(parent: Any, *names: str) -> list[Linear]:
        return [_own(getattr(parent, name), Linear) for name in names if hasattr(parent, name)]

    if not hasattr(attention, "pool_attention"):
        raise UnavailableError("it runs its own attention")
    return DecoderBlock(
        attention_norm=_own(block.input_layernorm),
        query_key_value=linears(attention, "q_proj", "k_proj", "v_proj", "qkv_proj"),
        head_norms=[
            _own(getattr(attention, name)) for name in ("q_norm", "k_norm") if hasattr(attention, name)
        ],
        rotates=bool(getattr(attention, "use_rope", True)),
        attention=attention.pool_attention,
        output=linears(attention, "o_proj")[0],
        mlp_norm=_own(block.post_attention_layernorm),
        gate_up=linears(mlp, "gate_proj", "up_proj", "gate_up_proj", "input_linear"),
        down=linears(mlp, "down_proj", "output_linear")[0],
        residual_scale=getattr(block, "residual_multiplier", 1.0),
    )


def _own(module: Any, kind: type[nn.Module] | None = None) -> Any:
    """The base's own module. One of peft's would hand out the base's weights as if they were its own."""
    while isinstance(module, Wrapper) and not isinstance(module, Linear):
        module = module.base_layer
    if not (isinstance(module, kind) if kind else type(module).__module__ in _FAMILIES):
        raise UnavailableError(f"its blocks hold a {type(module).__name__}")
    return module


def _native_block(block: DecoderBlock) -> native.Block:
    layers = {
        **dict(zip(("query", "key", "value"), block.query_key_value, strict=False)),
        **dict(zip(("gate", "up"), block.gate_up, strict=False)),
        "output": block.output,
        "down": block.down,
    }
    norms = {
        **dict(zip(("query_norm", "key_norm"), block.head_norms, strict=False)),
        "attention_norm": block.attention_norm,
        "mlp_norm": block.mlp_norm,
    }
    if unpacked := next((layer for layer in layers.values() if not layer.matrix), None):
        raise UnavailableError(f"the C kernels cannot read its {type(unpacked.base_layer).__name__}")
    parts: dict[str, Any] = {name: layer.matrix for name, layer in layers.items()}
    parts |= {name: native.Norm(norm.weight, norm.variance_epsilon) for name, norm in norms.items()}
    attention = block.attention
    return native.Block(
        **parts,
        heads=attention.heads,
        key_heads=attention.key_heads,
        head_size=attention.size,
        scale=attention.scale,
        window=attention.window or 0,
        rotates=block.rotates,
        residual_scale=block.residual_scale,
    )
