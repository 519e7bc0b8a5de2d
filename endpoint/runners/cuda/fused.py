"""The fused decoder blocks as a few Triton kernels each."""

from typing import Any

import torch
from torch import Tensor

from endpoint.errors import UnavailableError
from endpoint.kernels.cuda.elementwise import Norm, add_norm, gated_silu, rotate_and_store
from endpoint.kernels.cuda.linear import TritonLinear
from endpoint.layers.batch import ForwardBatch
from endpoint.layers.linear import Linear
from endpoint.layers.pool import Pool
from endpoint.model.loaded import LoadedModel
from endpoint.runners.cuda.install import TritonKernels
from endpoint.runners.fused import FusedForward


class TritonForward(FusedForward):
    def __init__(self, loaded: LoadedModel, pool: Pool, kernels: TritonKernels, context_length: int) -> None:
        super().__init__(loaded, pool)
        self._kernels = kernels
        self._linears = [
            [
                self._joined(layers)
                for layers in (block.query_key_value, [block.output], block.gate_up, [block.down])
            ]
            for block in self.blocks
        ]
        self._head_norms = [_norm(*block.head_norms) if block.head_norms else None for block in self.blocks]
        # The model's own angles, whatever its scaling. It takes only the precision from its first argument.
        positions = torch.arange(context_length, device=loaded.device)[None]
        cos, sin = self.decoder.rotary_emb(positions.float(), positions)
        if cos.shape[-1] != self.blocks[0].attention.size:
            raise UnavailableError("its RoPE turns only a part of each head")
        half = cos.shape[-1] // 2
        self._angles = (cos[0, :, :half].contiguous(), sin[0, :, :half].contiguous())

    def body(self, batch: ForwardBatch, inputs: Tensor) -> Tensor:
        """Each product's partial sums are added up by the kernel after it."""
        loras, parts, scale = batch.lora_tables, None, 1.0
        for block, stores, linears, head_norms in zip(
            self.blocks, self.stores, self._linears, self._head_norms, strict=True
        ):
            query_key_value, output, gate_up, down = linears
            layer, angles = block.attention, self._angles if block.rotates else None
            parts = query_key_value.parts(add_norm(inputs, parts, scale, _norm(block.attention_norm)), loras)
            queries = rotate_and_store(parts, head_norms, angles, batch.positions, batch.slots, stores)
            mixed = self._kernels.attention[layer](queries, stores, batch.tiles, layer.scale, layer.window)
            parts, scale = output.parts(mixed.flatten(1), loras), block.residual_scale
            parts = gate_up.parts(add_norm(inputs, parts, scale, _norm(block.mlp_norm)), loras)
            parts = down.parts(gated_silu(parts, inputs.dtype), loras)
        # This adds the last sums. The last norm is the model's own, so any other may stand in here.
        add_norm(inputs, parts, scale, _norm(self.blocks[-1].mlp_norm))
        return inputs

    def serves(self, adapter: str) -> bool:
        return not any(".layers." in name for name in self._kernels.beyond_tables.get(adapter, ()))

    def _joined(self, layers: list[Linear]) -> TritonLinear:
        own = [layer.triton for layer in layers]
        if not all(own) or own[-1].first_layer != own[0].first_layer + len(own) - 1:
            raise UnavailableError("the Triton kernels do not run all its linear layers")
        weights = [each.weights[0] for each in own]
        return TritonLinear(weights, own[0].first_layer, self.loaded.dtype, self._kernels.card)


def _norm(*norms: Any) -> Norm:
    """With the weights of several one after another."""
    weight = norms[0].weight if len(norms) == 1 else torch.cat([norm.weight for norm in norms]).float()
    return Norm(weight, float(norms[0].variance_epsilon))
