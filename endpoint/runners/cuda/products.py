"""Linear layers that share an input, run as one product with a LoRA for each token.

The weights are read where the model holds them, so they are held once and the model stays whole.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from triton import cdiv

from endpoint.kernels.cuda import elementwise, lora, matmul
from endpoint.runners.cuda.pool_attention import INTERPRETED

# The highest rank of a LoRA that the kernels serve.
RANK_ROOM = 512
# A method is chosen for each of these numbers of tokens. Above the last, cuBLAS does every product.
TOKEN_CLASSES = (1, 16, 32, 64, 128, 256)


class ProductTiling(NamedTuple):
    """Settings of the fused kernel."""

    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1


# "cublas" decodes 4-bit weights into a scratch matrix first, and "module" calls the model's own layers.
Method = ProductTiling | Literal["cublas", "module"]


class ProductShape(NamedTuple):
    """All that the choice of a method depends on."""

    inputs: int
    outputs: tuple[int, ...]
    # "plain", "nf4" or "fp4"; or "other" where the fused kernel cannot read the layers as one.
    storage: str
    scale_block: int
    biased: bool
    # These two only tell how fast bitsandbytes' own code would be.
    nested: bool = False
    computes_in_other_dtype: bool = False


class _Weights(NamedTuple):
    data: Tensor
    storage: str = "plain"
    scales: Tensor | None = None
    code: Tensor | None = None
    scale_block: int = 0


def layer_sizes(layer: Any) -> tuple[int, int]:
    """Inputs and outputs, also of GPT-2's Conv1D."""
    if hasattr(layer, "in_features"):
        return layer.in_features, layer.out_features
    return layer.weight.shape[0], layer.nf


def lora_table(factors: Mapping[int, Sequence[Tensor]], layers: int, device: torch.device) -> Tensor:
    """What kernels/lora.py calls a table. The factors are contiguous float32, and must outlive it."""
    rows = [(0, 0, 0)] * layers
    for layer, (down, up) in factors.items():
        rows[layer] = (down.data_ptr(), up.data_ptr(), len(down))
    return torch.tensor(rows, dtype=torch.int64, device=device)


class Product:
    def __init__(self, layers: Sequence[Any], first_layer: int, dtype: torch.dtype) -> None:
        """`layers` are up to three, without wrappers. `first_layer` is their place in an adapter's table."""
        self.layers = list(layers)
        self.first_layer = first_layer
        # By token class.
        self.methods: Mapping[int, Method] = {}
        self._weights = [_read_weights(layer, dtype) for layer in layers]
        self._biases = [_read_bias(layer, dtype) for layer in layers]
        outputs = tuple(layer_sizes(layer)[1] for layer in layers)
        self._outputs = (*outputs, 0, 0)[:3]
        self._bias = _joined_biases(self._biases, outputs)
        kinds = {(each.storage, each.scale_block) if each else ("other", 0) for each in self._weights}
        storage, scale_block = kinds.pop() if len(kinds) == 1 else ("other", 0)
        self.shape = ProductShape(
            inputs=layer_sizes(layers[0])[0],
            outputs=outputs,
            storage=storage,
            scale_block=scale_block,
            biased=self._bias is not None,
            nested=bool(scale_block and layers[0].weight.quant_state.nested),
            computes_in_other_dtype=getattr(layers[0], "compute_dtype", dtype) != dtype,
        )
        self._table = None
        first = self._weights[0]
        if first and first.code is not None and dtype.itemsize == 2 and not INTERPRETED:
            self._table = matmul.lookup_table(first.code.to(dtype))

    def method_for(self, tokens: int) -> Method:
        token_class = next((size for size in TOKEN_CLASSES if size >= tokens), 0)
        return self.methods.get(token_class, "cublas")

    def whole(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        """[token, output], in the precision of `x`."""
        parts = self.parts(x, adapters)
        if len(parts) == 1 and parts.dtype == x.dtype:
            return parts[0]
        out = x.new_empty(parts.shape[1:])
        block = 2**15 if INTERPRETED else 1024
        elementwise.add_parts[(cdiv(out.numel(), block),)](parts, out, out.numel(), block, len(parts))
        return out

    def parts(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        """Partial sums as [split, token, output]. `x` is contiguous, and `adapters` is a `Batch`'s."""
        method = self.method_for(len(x))
        if isinstance(method, ProductTiling):
            return self._fused(x, adapters, method)
        out = self._by_library(x, method)
        if adapters is not None:
            shrunk = self._shrink(x, adapters, None)
            block = token_block(len(x))
            columns = 256 if INTERPRETED else 128
            lora.expand[(cdiv(len(x), block), self.column_blocks(columns))](
                out,
                adapters,
                shrunk,
                len(x),
                *self._outputs,
                self.first_layer,
                len(self.layers),
                TOKENS=block,
                COLUMNS=columns,
                RANK_ROOM=RANK_ROOM,
                SHRUNK_SPLITS=len(shrunk),
            )
        return out[None]

    def column_blocks(self, columns: int) -> int:
        return sum(cdiv(outputs, columns) for outputs in self.shape.outputs)

    def _fused(self, x: Tensor, adapters: Tensor | None, tiling: ProductTiling) -> Tensor:
        weights = [each for each in self._weights if each]
        # The kernel always takes three layers, and never reads one that has no outputs.
        weights += weights[:1] * (3 - len(weights))
        planes = None if weights[0].code is None else torch.empty_like(x)
        shrunk = self._shrink(x, adapters, planes)
        tokens = len(x)
        block = token_block(tokens)
        parts = x.new_empty((tiling.splits, tokens, sum(self._outputs)), dtype=torch.float32)
        matmul.multiply[(cdiv(tokens, block), self.column_blocks(tiling.columns), tiling.splits)](
            x if planes is None else planes,
            *(each.data for each in weights),
            *(each.scales for each in weights),
            weights[0].code,
            self._table,
            self._bias,
            adapters,
            None if adapters is None else shrunk,
            parts,
            tokens,
            self.shape.inputs,
            *self._outputs,
            self.first_layer,
            len(self.layers),
            TOKENS=block,
            COLUMNS=tiling.columns,
            DEPTH=tiling.depth,
            STAGES=tiling.stages,
            SCALE_BLOCK=self.shape.scale_block,
            RANK_ROOM=RANK_ROOM,
            SHRUNK_SPLITS=len(shrunk),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return parts

    def _shrink(self, x: Tensor, adapters: Tensor | None, planes: Tensor | None) -> Tensor:
        tokens = len(x)
        layers = len(self.layers)
        splits = 2 if INTERPRETED or tokens > TOKEN_CLASSES[-1] else 8
        lanes = 1 if INTERPRETED else 4
        room = 0 if adapters is None else RANK_ROOM
        shrunk = x.new_empty((splits, tokens, layers, room), dtype=torch.float32)
        if adapters is not None or planes is not None:
            block = token_block(tokens)
            lora.shrink[(cdiv(tokens, block), splits, layers * lanes * lanes)](
                x,
                planes,
                adapters,
                None if adapters is None else shrunk,
                tokens,
                self.shape.inputs,
                self.first_layer,
                layers,
                TOKENS=block,
                DEPTH=256 // x.element_size(),
                RANK_ROOM=RANK_ROOM,
                LANES=lanes,
                num_stages=3,
            )
        return shrunk

    def _by_library(self, x: Tensor, method: Method) -> Tensor:
        if len(self.layers) == 1 and (method == "module" or not self._weights[0]):
            return self.layers[0](x).to(x.dtype).contiguous()
        out = x.new_empty((len(x), sum(self._outputs)))
        targets = out.split(self.shape.outputs, dim=1)
        for layer, weights, bias, target in zip(
            self.layers, self._weights, self._biases, targets, strict=True
        ):
            if method == "module" or not weights:
                target.copy_(layer(x))
            elif bias is None:
                torch.mm(x, _dense(weights, x).T, out=target)
            else:
                torch.addmm(bias, x, _dense(weights, x).T, out=target)
        return out


def token_block(tokens: int) -> int:
    if INTERPRETED:
        return 128 if tokens > 16 else 16
    return next((block for block in (16, 32) if tokens <= block), 64)


def _dense(weights: _Weights, x: Tensor) -> Tensor:
    if weights.code is None:
        return weights.data
    out = x.new_empty(4 * weights.data.numel())
    blocks = out.numel() // 64
    step = 1024 if INTERPRETED else 64
    matmul.dequantize[(cdiv(blocks, step),)](
        weights.data, weights.scales, weights.code, out, blocks, weights.scale_block, step
    )
    return out.view(-1, x.shape[1])


def _read_weights(layer: Any, dtype: torch.dtype) -> _Weights | None:
    """None for a layer that only its own code can run."""
    inputs, outputs = layer_sizes(layer)
    if inputs * outputs >= 2**31:
        return None
    if type(layer) is nn.Linear:
        usable = type(layer.weight) is nn.Parameter and layer.weight.dtype == dtype
        return _Weights(layer.weight.data) if usable and layer.weight.is_contiguous() else None
    if type(layer).__name__ != "Linear4bit":
        return None
    state = layer.weight.quant_state
    if inputs % 64 or state.blocksize % 64 or getattr(state, "packing_format_for_cpu", False):
        return None
    scales = state.absmax
    if state.nested:
        from bitsandbytes.functional import dequantize_blockwise

        # Decoded once, they take what the scales of a singly quantized layer do.
        scales = dequantize_blockwise(state.absmax, state.state2) + state.offset
    packed = layer.weight.data.flatten().view(torch.int16)
    code = state.code.to(packed.device, torch.float32)
    return _Weights(packed, state.quant_type, scales.float().contiguous(), code, state.blocksize)


def _read_bias(layer: Any, dtype: torch.dtype) -> Tensor | None:
    bias = getattr(layer, "bias", None)
    return bias.data.to(dtype) if isinstance(bias, Tensor) else None


def _joined_biases(biases: list[Tensor | None], outputs: tuple[int, ...]) -> Tensor | None:
    present = [bias for bias in biases if bias is not None]
    if not present:
        return None
    pairs = zip(biases, outputs, strict=True)
    return torch.cat([present[0].new_zeros(size) if bias is None else bias for bias, size in pairs])
