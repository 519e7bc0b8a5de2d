"""The experts of a mixture: stacked weights in any storage, a LoRA for each token, and a kernel for them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from endpoint.layers.linear import Linear
from endpoint.layers.router import RoutedLayer, Router, by_number, numbered

# By the name of a projection: `down` is [expert, rank, inputs], and `up` [expert, outputs, rank], scaled.
ExpertFactors = dict[str, tuple[Tensor, Tensor]]


def projection_sizes(module: Any) -> dict[str, tuple[int, int, int]]:
    """The experts, inputs and outputs of each stacked weight. Empty for any other kind of module."""
    if "has_gate" not in vars(module) or not type(module).__module__.startswith("transformers.models."):
        return {}
    sizes = {}
    for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
        weight: Any = getattr(module, name, None)
        states = quant_states(module, name)
        if not states and not (type(weight) is nn.Parameter and weight.ndim == 3 and weight.itemsize > 1):
            return {}
        count, first, second = states[0].stack if states else weight.shape
        sizes[name] = (count, first, second) if module.is_transposed else (count, second, first)
    return sizes


def quant_states(module: nn.Module, name: str) -> list[Any]:
    """bitsandbytes' state for each expert, if the weight is in 4 bits: then a row of bytes for each."""
    return vars(module).setdefault("quant_states", {}).setdefault(name, [])


class Routing:
    """Pairs of a token and one of its experts, sorted by expert."""

    def __init__(self, experts: Tensor, count: int) -> None:
        self._sorted, self.order = experts.sort(stable=True)
        self._count = count

    @cached_property
    def starts(self) -> Tensor:
        """Where each expert's pairs begin in `order`, and the last one's end. It stays on the device."""
        return torch.searchsorted(self._sorted, torch.arange(self._count + 1, device=self.order.device))

    @cached_property
    def _sizes(self) -> list[int]:
        return self.starts.diff().tolist()

    def each(self, x: Tensor, run: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Runs each expert on its own rows of `x`."""
        parts = enumerate(x[self.order].split(self._sizes))
        out = torch.cat([run(expert, rows) for expert, rows in parts if len(rows)])
        return torch.empty_like(out).index_copy_(0, self.order, out)


class Experts(RoutedLayer):
    """Takes the place of a module of transformers' experts interface. Its `parts` are `ExpertFactors`."""

    def __init__(self, base_layer: Any, router: Router) -> None:
        super().__init__(base_layer, router)
        self.sizes = projection_sizes(base_layer)
        for name in self.sizes:
            weight = getattr(base_layer, name)
            if base_layer.is_transposed and not quant_states(base_layer, name):
                # The kernels read rows of inputs.
                weight.data = weight.data.mT.contiguous().mT
        states = quant_states(base_layer, "down_proj")
        # The model's precision, in which the LoRAs are kept too, as every expert has its own.
        self._dtype = states[0].dtype if states else base_layer.down_proj.dtype
        # Views of the stacked weights, for the C kernels and for torch.
        self.linears = {name: self._linears(name) for name in self.sizes}
        # The Triton kernels' `multiply_experts`, if they read these weights.
        self.triton: Any = None
        self._number = numbered(self)

    def stacked(self, name: str) -> Tensor:
        """[expert, output, input], or a row of bytes for each expert."""
        weight = getattr(self.base_layer, name).data
        return weight.mT if weight.ndim == 3 and self.base_layer.is_transposed else weight

    def add(self, key: str, factors: ExpertFactors) -> None:
        device = self.stacked("down_proj").device
        self.parts[key] = {
            name: [each.to(device, self._dtype).contiguous() for each in pair]
            for name, pair in factors.items()
        }

    def pack(self) -> None:
        for name, linears in self.linears.items():
            for linear in linears:
                linear.pack()
            if all(linear.matrix for linear in linears):
                setattr(self.base_layer, name, nn.Parameter(torch.empty(0), requires_grad=False))
                quant_states(self.base_layer, name).clear()

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.grammar_endpoint.experts(hidden_states, top_k_index, top_k_weights, self._number)
        module: Any = self.base_layer
        tokens, chosen = top_k_index.shape
        experts = top_k_index.flatten()
        routing = Routing(experts, self.sizes["down_proj"][0])
        loras = []
        for key, start, stop in self.router.spans((tokens,)) if self.parts else ():
            if key in self.parts:
                pairs = slice(start * chosen, stop * chosen)
                own = (
                    routing if stop - start == tokens else Routing(experts[pairs], self.sizes["down_proj"][0])
                )
                loras.append((self.parts[key], pairs, own))
        batch = self.router.batch
        triton = self.triton if batch and batch.tiles else None

        def project(name: str, x: Tensor) -> Tensor:
            if triton:
                out = triton(x, self.stacked(name), routing, *quant_states(module, name)[:1])
            else:
                out = routing.each(x, lambda expert, rows: self.linears[name][expert](rows))
            for factors, pairs, own in loras:
                if name in factors:
                    out[pairs] += _low_rank(x[pairs], factors[name], own, triton)
            return out + getattr(module, f"{name}_bias")[experts] if module.has_bias else out

        first, last = self.sizes
        x = project(first, hidden_states.repeat_interleave(chosen, dim=0))
        x = project(last, module._apply_gate(x) if module.has_gate else module.act_fn(x))
        if getattr(module, "has_post_expert_norm", False):
            x = module._apply_post_expert_norm(x, experts)
        return (x.view(tokens, chosen, -1) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _linears(self, name: str) -> list[Linear]:
        _, inputs, outputs = self.sizes[name]
        states = quant_states(self.base_layer, name)
        layers = []
        for expert, weight in enumerate(self.stacked(name)):
            if states:
                from bitsandbytes.nn import Linear4bit, Params4bit

                layer: Any = Linear4bit(inputs, outputs, False, states[expert].dtype, device="meta")
                layer.weight = Params4bit(
                    weight[:, None], False, states[expert], quant_type="nf4", bnb_quantized=True
                )
                # As in model/bitsandbytes_fixes.py.
                layer.support_avx512bf16_for_cpu = False
            else:
                layer = nn.Linear(inputs, outputs, bias=False, device="meta")
                layer.weight = nn.Parameter(weight, requires_grad=False)
            layers.append(Linear(layer.eval(), self.router))
        return layers


def install_experts(model: nn.Module, router: Router) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            # peft, and accelerate for offloaded weights, swap the stacked tensors in each call.
            is_ours = projection_sizes(child) and not isinstance(parent, BaseTunerLayer)
            if is_ours and not any(weight.is_meta for weight in child.parameters()):
                parent._modules[name] = Experts(child, router)


def _low_rank(x: Tensor, factors: tuple[Tensor, Tensor], routing: Routing, triton: Any) -> Tensor:
    down, up = factors
    x = x.to(down.dtype)
    if triton:
        return triton(triton(x, down, routing), up, routing)
    return routing.each(x, lambda expert, rows: rows @ down[expert].T @ up[expert].T)


@torch.library.custom_op("grammar_endpoint::experts", mutates_args=())
def _experts(hidden: Tensor, experts: Tensor, weights: Tensor, number: Tensor) -> Tensor:
    return by_number(number).forward(hidden, experts, weights)


@_experts.register_fake
def _output_shape(hidden: Tensor, experts: Tensor, weights: Tensor, number: Tensor) -> Tensor:
    return hidden.new_empty(hidden.shape)
