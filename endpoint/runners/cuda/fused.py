"""The decoder blocks of Llama, Mistral, Qwen2 and Qwen3, as a few fused kernels each."""

from typing import NamedTuple

import torch
from torch import Tensor

from endpoint.errors import UnavailableError
from endpoint.model.adapters import BASE
from endpoint.model.adapters.routing import Wrapper
from endpoint.model.loaded import LoadedModel
from endpoint.runners import llama
from endpoint.runners.cuda.batch import Batch, UploadedPass
from endpoint.runners.cuda.forward import Stores
from endpoint.runners.cuda.layer_ops import add_norm, gated_silu, rotate_and_store
from endpoint.runners.cuda.lora_tables import site_name
from endpoint.runners.cuda.pool_attention import Heads, PoolAttention, Scoring
from endpoint.runners.cuda.products import Product


class _FusedBlock(NamedTuple):
    attention_norm: llama.RmsNorm
    query_key_value: Product
    # Qwen3's: the weights for the queries, and then for the keys.
    head_norms: llama.RmsNorm | None
    output: Product
    feed_norm: llama.RmsNorm
    gate_up: Product
    down: Product


class FusedForward:
    """Implements `FlatForward`. Raises `UnavailableError` for a model of another family.

    The embedding and the output layer stay the model's own modules and run outside the graphs. So an adapter
    may replace them or add tokens, and only the wanted rows of logits are computed.
    """

    description = "fused blocks"
    fixed_adapter = BASE

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        decoder = llama.describe(loaded.model)
        last_norm = loaded.model.model.norm
        if isinstance(last_norm, Wrapper) or hasattr(last_norm, "original_module"):
            raise UnavailableError("an adapter has its own last norm")
        self._last_norm = llama.RmsNorm(last_norm.weight, last_norm.variance_epsilon)
        self._width = decoder.width
        self.heads = Heads(decoder.heads, decoder.key_heads, decoder.head_size)
        self.scorings = {
            index: Scoring(block.scale, block.window or None) for index, block in enumerate(decoder.blocks)
        }
        self.products: list[Product] = []
        self.sites: dict[str, int] = {}
        names = {module: site_name(name) for name, module in loaded.model.named_modules()}

        def product(*projections: llama.Projection) -> Product:
            layers = [projection.base for projection in projections]
            self.products.append(Product(layers, len(self.sites), loaded.dtype))
            for layer in layers:
                self.sites[names[layer]] = len(self.sites)
            return self.products[-1]

        self._blocks = [
            _FusedBlock(
                block.attention_norm,
                product(block.query, block.key, block.value),
                _head_norms(block),
                product(block.output),
                block.feed_norm,
                product(block.gate, block.up),
                product(block.down),
            )
            for block in decoder.blocks
        ]

    def serves_adapters_at(self, name: str) -> bool:
        return name in ("model.embed_tokens", "lm_head")

    def prepare(self, attention: PoolAttention, largest: int, context: int) -> None:
        device = self._loaded.device
        self._attention = attention
        self._residual = torch.zeros((largest, self._width), dtype=self._loaded.dtype, device=device)
        self._normed = torch.zeros_like(self._residual)
        # The model's own angles, whatever its scaling. It takes only the precision from its first argument.
        positions = torch.arange(context, device=device)[None]
        cos, sin = self._loaded.model.model.rotary_emb(self._residual[:1].float(), positions)
        if cos.shape[-1] != self.heads.size:
            raise UnavailableError("its RoPE turns only a part of each head")
        half = self.heads.size // 2
        self._angles = (cos[0, :, :half].contiguous(), sin[0, :, :half].contiguous())

    def embed(self, batch: Batch, uploaded: UploadedPass) -> None:
        embedding = self._loaded.model.model.embed_tokens
        if type(embedding) is torch.nn.Embedding:
            self._residual[: len(batch.ids)] = embedding(batch.ids)
            return
        self._residual[: len(batch.ids)].zero_()
        for adapter, span in uploaded.spans.items():
            with self._loaded.adapters.applied([adapter]):
                self._residual[span] = embedding(batch.ids[None, span])[0]

    def body(self, batch: Batch, stores: Stores, adapters: Tensor | None) -> None:
        tokens = len(batch.ids)
        residual = self._residual[:tokens]
        normed = self._normed[:tokens]
        parts = None
        for index, block in enumerate(self._blocks):
            add_norm(residual, parts, block.attention_norm, normed)
            parts = block.query_key_value.parts(normed, adapters)
            queries = rotate_and_store(parts, block.head_norms, self._angles, batch, stores[index])
            mixed = self._attention(queries, stores[index], batch, self.scorings[index])
            parts = block.output.parts(mixed.view(tokens, -1), adapters)
            add_norm(residual, parts, block.feed_norm, normed)
            gated = gated_silu(block.gate_up.parts(normed, adapters), residual.dtype)
            parts = block.down.parts(gated, adapters)
        add_norm(residual, parts, self._last_norm, normed)

    def logits(self, batch: Batch, uploaded: UploadedPass) -> Tensor:
        head = self._loaded.model.lm_head
        wanted = batch.wanted[: uploaded.logit_rows]
        hidden = self._normed.index_select(0, wanted)
        if type(head) is torch.nn.Linear:
            return head(hidden).float()
        logits = hidden.new_empty((len(wanted), self._loaded.vocab_size), dtype=torch.float32)
        if not len(wanted):
            return logits
        # More rows cost little beside reading the layer, so each adapter computes all and keeps its own.
        for adapter, span in uploaded.spans.items():
            own = (wanted >= span.start) & (wanted < span.stop)
            with self._loaded.adapters.applied([adapter]):
                logits = torch.where(own[:, None], head(hidden[None])[0], logits)
        return logits


def _head_norms(block: llama.DecoderBlock) -> llama.RmsNorm | None:
    if block.query_norm is None or block.key_norm is None:
        return None
    weights = torch.cat([block.query_norm.weight, block.key_norm.weight]).float()
    return llama.RmsNorm(weights, block.query_norm.epsilon)
