"""A Llama-style model's decoder blocks, described to the native kernels."""

from collections.abc import Sequence
from ctypes import addressof, c_void_p
from typing import Any

import torch
from torch import Tensor

from endpoint.model.adapters.routing import RoutedLora, Router
from endpoint.runners.cpu import structures
from endpoint.runners.cpu.library import UnavailableError, kernels
from endpoint.runners.cpu.linear import PackedLinear
from endpoint.runners.cpu.matrix import Format, Matrix

# Their blocks differ only in what `_block` reads. Remote code with the same class name may differ in more.
_FAMILIES = {f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2", "qwen3")}


class NativeBlocks:
    """Shares the model's packed weights. Raises `UnavailableError` for a model that it cannot run."""

    def __init__(self, model: Any) -> None:
        config, self._library = model.config, kernels()
        if type(model).__module__ not in _FAMILIES:
            raise UnavailableError(f"{type(model).__name__} is not a Llama, Mistral, Qwen2 or Qwen3")
        if config.hidden_act != "silu" or getattr(config, "use_sliding_window", False):
            raise UnavailableError("its activation or its mix of sliding and full layers is unusual")
        layers = model.model.layers[: config.num_hidden_layers]
        self.key_heads, self.head_size = config.num_key_value_heads, layers[0].self_attn.head_dim
        self._width, self._feed_width = config.hidden_size, config.intermediate_size
        self._heads = config.num_attention_heads
        lanes = self._library.lanes()
        if self._heads % self.key_heads or any(
            n % lanes for n in (self._width, self._feed_width, self.head_size)
        ):
            raise UnavailableError(f"its sizes are not multiples of {lanes}")
        self._router: Router | None = None
        # What the structures point to.
        self._kept: list[object] = []
        self._most_rank = 0
        window = (config.sliding_window or 0) if config.model_type == "mistral" else 0
        self._blocks = (structures.Block * len(layers))(*(self._block(layer, window) for layer in layers))
        sizes = self._width, self._heads, self.key_heads, self.head_size, self._feed_width, self._most_rank
        self._model = structures.Model(self._blocks, len(layers), *sizes)

    def __len__(self) -> int:
        return len(self._blocks)

    def attach(self, stores: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each block's keys and values, as float32 [slot, head, dimension]."""
        self._stores = stores
        for block, (keys, values) in zip(self._blocks, stores, strict=True):
            block.keys, block.values = keys.data_ptr(), values.data_ptr()

    def run(self, hidden: Tensor, cos: Tensor, sin: Tensor, tokens: Tensor) -> None:
        """Changes `hidden` in place. All have one row for each token; `tokens` holds kernels.c's `token`."""
        for tensor, size in ((hidden, self._width), (cos, self.head_size), (sin, self.head_size)):
            if (tensor.shape, tensor.dtype, tensor.is_contiguous()) != (
                (len(tokens), size),
                torch.float32,
                True,
            ):
                raise ValueError(f"expected float32 rows of {size}, not {tensor.dtype} {tensor.shape}")
        work = structures.Pass(
            tokens.data_ptr(), len(tokens), hidden.data_ptr(), cos.data_ptr(), sin.data_ptr()
        )
        if self._router:
            chosen = self._router.selection
            pairs = zip(chosen.masks, chosen.spans, strict=True)
            work.masks = (c_void_p * len(chosen.masks))(*(span and mask.data_ptr() for mask, span in pairs))
            work.mask_rows = len(chosen.rows)
        if self._library.run_blocks(addressof(self._model), addressof(work), torch.get_num_threads()):
            raise MemoryError(f"no memory for a pass of {len(tokens)} tokens")

    def _block(self, layer: Any, window: int) -> structures.Block:
        attention, feed, width = layer.self_attn, layer.mlp, self._width
        for module in (layer, attention, feed):
            _require_own(module)
        queries, keys = self._heads * self.head_size, self.key_heads * self.head_size
        return structures.Block(
            query=self._projection(attention.q_proj, width, queries),
            key=self._projection(attention.k_proj, width, keys),
            value=self._projection(attention.v_proj, width, keys),
            output=self._projection(attention.o_proj, queries, width),
            gate=self._projection(feed.gate_proj, width, self._feed_width),
            up=self._projection(feed.up_proj, width, self._feed_width),
            down=self._projection(feed.down_proj, self._feed_width, width),
            attention_norm=self._norm(layer.input_layernorm, width),
            feed_norm=self._norm(layer.post_attention_layernorm, width),
            query_norm=self._norm(getattr(attention, "q_norm", None), self.head_size),
            key_norm=self._norm(getattr(attention, "k_norm", None), self.head_size),
            window=window,
            scale=attention.scaling,
        )

    def _projection(self, layer: Any, inputs: int, outputs: int) -> structures.Projection:
        loras = []
        if type(layer) is RoutedLora:
            self._router = layer.router
            block: Any
            for block in layer.blocks:
                rank = len(block.down)
                down, up = (Matrix(Format.FLOAT32, factor.float()) for factor in (block.down, block.up.T))
                factors = self._address(down, inputs, rank), self._address(up, rank, outputs)
                loras.append(structures.Lora(*factors, block.layout))
                self._most_rank = max(self._most_rank, rank)
            layer = layer.base_layer
        if type(layer) is not PackedLinear or not isinstance(layer.matrix, Matrix):
            raise UnavailableError(f"its blocks hold a {type(layer).__name__}")
        base = self._address(layer.matrix, inputs, outputs)
        return structures.Projection(base, (structures.Lora * len(loras))(*loras), len(loras))

    def _address(self, matrix: Matrix, inputs: int, outputs: int) -> int:
        if (matrix.inputs, matrix.outputs) != (inputs, outputs):
            raise UnavailableError("a layer's size differs from the model's config")
        self._kept.append(matrix)
        return matrix.address

    def _norm(self, norm: Any, size: int) -> structures.Norm:
        if norm is None:
            return structures.Norm()
        _require_own(norm)
        if norm.weight.shape != (size,) or not norm.weight.is_cpu:
            raise UnavailableError("a norm's size or device differs from the model's")
        self._kept.append(weights := norm.weight.float().contiguous())
        return structures.Norm(weights.data_ptr(), norm.variance_epsilon)


def _require_own(module: Any) -> None:
    """An adapter's wrapper would hand out the base's weights as if they were its own."""
    if type(module).__module__ not in _FAMILIES:
        raise UnavailableError(f"its blocks hold a {type(module).__name__}")
