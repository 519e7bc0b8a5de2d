"""Gives the model's layers their Triton kernels, and keeps each adapter's LoRAs where those find them."""

from collections import Counter, defaultdict
from functools import cache, partial

import torch
from torch import Tensor
from triton import JITFunction

from endpoint.errors import UnavailableError
from endpoint.kernels.cuda import elementwise
from endpoint.kernels.cuda.attention import PagedAttention
from endpoint.kernels.cuda.card import Card
from endpoint.kernels.cuda.experts import multiply_experts
from endpoint.kernels.cuda.linear import TritonLinear, Weights, lora_table
from endpoint.kernels.cuda.matmul import lookup_table
from endpoint.layers.attention import Attention, AttentionKernel
from endpoint.layers.batch import ForwardBatch, sent
from endpoint.layers.experts import Experts, quant_states
from endpoint.layers.linear import Linear
from endpoint.layers.pool import Pool, write
from endpoint.layers.router import bare_name, routed_layers
from endpoint.model.adapters import BASE
from endpoint.model.loaded import LoadedModel
from endpoint.runners.cuda.graphs import GraphedForward
from endpoint.runners.cuda.upload import Layout
from endpoint.runners.forward import Forward
from endpoint.runners.survey import Survey


class TritonKernels:
    def __init__(self, loaded: LoadedModel, survey: Survey) -> None:
        _require_device(loaded)
        self._loaded = loaded
        self._ran = survey.ran
        self.card = Card.of(loaded.device, loaded.dtype)
        self._layers = survey.token_layers
        for number, layer in enumerate(self._layers):
            weights = Weights.of(layer.base_layer, layer.in_features, layer.out_features, loaded.dtype)
            layer.triton = TritonLinear([weights], number, loaded.dtype, self.card)
        for experts in routed_layers(loaded.model).values():
            if isinstance(experts, Experts):
                self._install_experts(experts)
        launcher = cache(partial(PagedAttention, card=self.card))
        self.attention = {each: launcher(each.heads, each.key_heads, each.size) for each in survey.attention}
        # All layers read the same tiles.
        tokens = [each.tile_tokens for each in self.attention.values()] or [(16, 64)]
        self.tile_tokens = (min(narrow for narrow, _ in tokens), min(wide for _, wide in tokens))
        self.adapters_changed()

    def run(self, forward: Forward, batch: ForwardBatch, counts: Counter[str]) -> Tensor:
        """`batch` is on the host."""
        with_lora = any(span.adapter in self.addresses for span in batch.spans)
        device = self._loaded.device
        with torch.cuda.device(device if device.type == "cuda" else -1):
            if isinstance(forward, GraphedForward) and (graph := forward.graph_for(batch, with_lora)):
                counts["graph"] += 1
                return forward.replay(graph, batch)
            layout = Layout(len(batch.ids), max(len(batch.segments), len(batch.wanted)), self.tile_tokens)
            buffer = sent(layout.staged(batch, self.addresses, pinned=False), device)
            return forward(layout.view(batch, buffer, with_lora))

    def make_attention(self, pool: Pool, batch: ForwardBatch) -> AttentionKernel:
        def attend(
            layer: Attention, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
        ) -> Tensor:
            stores = pool.layer(layer.index, keys, values)
            if not layer.shares:
                write(stores[0], batch.slots, keys)
                write(stores[1], batch.slots, values)
            scoring = (layer.scale, layer.window, layer.cap, sinks)
            return self.attention[layer](queries.contiguous(), stores, batch.tiles, *scoring)

        return attend

    def _install_experts(self, layer: Experts) -> None:
        for name, (_, inputs, _) in layer.sizes.items():
            if states := quant_states(layer.base_layer, name):
                if inputs % 64:
                    return
                states[0].table = lookup_table(states[0].code, self._loaded.dtype)
        layer.triton = partial(multiply_experts, self.card)

    def adapters_changed(self) -> None:
        factors: dict[str, dict[int, list[Tensor]]] = defaultdict(dict)
        # By key, the modules in which Python applies the adapter, and no table does.
        self.beyond_tables: dict[str, list[str]] = defaultdict(list)
        for path, layer in routed_layers(self._loaded.model).items():
            name = bare_name(path)
            for key, part in layer.parts.items():
                if isinstance(layer, Linear) and layer.triton and layer.triton.takes(part):
                    factors[key][layer.triton.first_layer] = part
                # An image encoder does not run on text. An expert may, even if it did not in the survey.
                elif name in self._ran or "experts" in name or self._loaded.processor is None:
                    self.beyond_tables[key].append(name)
        if not self._loaded.adapters.routed:
            self.beyond_tables |= {key: ["peft"] for key in self._loaded.adapters.keys if key != BASE}
        # The old tables may still be in use on the device, but torch reuses memory in the stream's order.
        device = self._loaded.device
        self._tables = {key: lora_table(own, len(self._layers), device) for key, own in factors.items()}
        self.addresses = {key: table.data_ptr() for key, table in self._tables.items()}


def _require_device(loaded: LoadedModel) -> None:
    is_interpreted = not isinstance(elementwise.add_parts, JITFunction)
    if torch.version.hip:
        raise UnavailableError("its kernels are for NVIDIA's GPUs")
    if any(weight.device != loaded.device for weight in loaded.model.parameters()):
        raise UnavailableError("the model is not on one device")
    if loaded.device.type != ("cpu" if is_interpreted else "cuda"):
        raise UnavailableError(
            "it needs a CUDA device, or a CPU with TRITON_INTERPRET=1 from the process's start"
        )
    if is_interpreted and loaded.dtype == torch.bfloat16:
        raise UnavailableError("Triton's interpreter computes wrongly in bfloat16")
