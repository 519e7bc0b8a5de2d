"""A record of the base model's modules, taken before anything wraps or packs them.

An adapter that arrives later is matched against this record, so it fits as it would have at the start.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from endpoint.layers.experts import projection_sizes
from endpoint.layers.linear import Linear, linear_sizes
from endpoint.layers.router import Wrapper


@dataclass(frozen=True)
class Site:
    """The place of one module. It does not hold the module, whose weights packing must be able to free."""

    parent: nn.Module
    attribute: str
    # What kind of LoRA the module can take.
    kind: Literal["linear", "embedding"] | None
    # The sizes of its input and output, if it has a kind or is the output layer.
    widths: tuple[int, int]
    # Whether it is the input embedding, one tied to that, or the output layer.
    role: Literal["embedding", "head"] | None
    has_parameters: bool
    # As `projection_sizes` gives them, if it is a mixture's experts.
    experts: dict[str, tuple[int, int, int]]
    # The shapes of the tensors that an adapter may replace.
    replaceable: dict[str, tuple[int, ...]]
    # For each parameter, every site and attribute that holds the same tensor.
    ties: dict[str, list[tuple[str, str]]]

    @property
    def module(self) -> Any:
        """What is there now."""
        return getattr(self.parent, self.attribute)

    @property
    def original(self) -> Any:
        """The base's own, without what adapters have put around it."""
        module = self.module
        while isinstance(module, Wrapper) and not isinstance(module, Linear):
            module = module.base_layer
        return module

    @property
    def innermost(self) -> Any:
        module = self.original
        return module.base_layer if isinstance(module, Linear) else module

    def put(self, module: nn.Module) -> None:
        setattr(self.parent, self.attribute, module.eval())


def find_sites(model: Any) -> dict[str, Site]:
    modules = dict(model.named_modules(remove_duplicate=False))
    holders = defaultdict(list)
    for name, module in modules.items():
        for attribute, parameter in module.named_parameters(recurse=False):
            holders[id(parameter)].append((name, attribute))
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    sites = {}
    for name, module in modules.items():
        if module is model:
            continue
        parent, _, attribute = name.rpartition(".")
        parameters = dict(module.named_parameters(recurse=False))
        sites[name] = Site(
            parent=modules[parent],
            attribute=attribute,
            kind=_kind(module),
            widths=_widths(module),
            role=_role(module, embedding, head),
            has_parameters=bool(parameters),
            experts={} if any(each.is_meta for each in parameters.values()) else projection_sizes(module),
            replaceable=_replaceable(module),
            ties={own: holders[id(parameter)] for own, parameter in parameters.items()},
        )
    return sites


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def embed_scale(module: nn.Module) -> float | None:
    """The number by which an embedding such as Gemma 3's multiplies what it looks up."""
    scale = getattr(module, "embed_scale", None)
    if not isinstance(module, nn.Embedding) or scale is None or torch.as_tensor(scale).numel() != 1:
        return None
    return float(scale)


def _kind(module: nn.Module) -> Literal["linear", "embedding"] | None:
    # Other subclasses may return anything.
    if type(module) is nn.Embedding or embed_scale(module) is not None:
        return "embedding"
    return "linear" if linear_sizes(module) else None


def _widths(module: Any) -> tuple[int, int]:
    """Quantized weights do not have these as their shape."""
    if isinstance(module, nn.Embedding):
        return module.num_embeddings, module.embedding_dim
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    return linear_sizes(module) or (0, 0)


def _role(module: nn.Module, embedding: Any, head: Any) -> Literal["embedding", "head"] | None:
    if module is head:
        return "head"
    if isinstance(module, nn.Embedding) and module.weight is getattr(embedding, "weight", None):
        return "embedding"
    return None


def _replaceable(module: nn.Module) -> dict[str, tuple[int, ...]]:
    if any(True for _ in module.children()):
        return {}
    # An offloaded tensor is on the meta device, and a quantized one is no float.
    return {
        name: tuple(tensor.shape)
        for name, tensor in own_tensors(module).items()
        if tensor.is_floating_point() and not tensor.is_meta
    }
