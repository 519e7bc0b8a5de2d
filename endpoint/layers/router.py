"""How a model's layers learn of the pass that is running, since its own modules hand them only a tensor."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from endpoint.layers.batch import ForwardBatch, Span, spans_of

# By number, the layers that a compiled graph calls without looking inside.
_numbered: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Router:
    """Each model has its own."""

    def __init__(self) -> None:
        # None in a plain call of the model, such as `generate` makes.
        self.batch: ForwardBatch | None = None
        # The batch's `AttentionKernel`, unless the model runs its own attention.
        self.attend: Any = None
        self._rows = [Span("", 0, 1)]

    def select(self, rows: Sequence[str]) -> None:
        """The adapter of each row of a plain call."""
        self._rows = spans_of((key, 1) for key in rows)

    @contextmanager
    def running(self, batch: ForwardBatch) -> Iterator[None]:
        before = self.batch, self.attend
        self.batch = batch
        try:
            yield
        finally:
            self.batch, self.attend = before

    @contextmanager
    def only(self, key: str) -> Iterator[None]:
        """For a plain call on one adapter's share of the tokens."""
        before = self.batch, self._rows
        self.batch, self._rows = None, [Span(key, 0, 1)]
        try:
            yield
        finally:
            self.batch, self._rows = before

    @property
    def adapters(self) -> list[str]:
        return [span.adapter for span in (self.batch.spans if self.batch else self._rows)]

    def spans(self, shape: Sequence[int], of_logits: bool = False) -> list[Span]:
        """The adapters of an input's tokens, once its leading axes of this shape are flattened."""
        spans = self._rows
        if self.batch:
            spans = self.batch.logit_spans if of_logits else self.batch.spans
        count, rows = torch.Size(shape).numel(), spans[-1].stop
        if len(spans) == 1 or not count:
            return [Span(spans[0].adapter, 0, count)]
        if count % rows or not (self.batch or len(shape) == 1 or shape[0] == rows):
            raise RuntimeError(f"{rows} rows with different adapters cannot share a tensor of {list(shape)}")
        step = count // rows
        return [Span(key, start * step, stop * step) for key, start, stop in spans]


class Wrapper(nn.Module):
    """Answers for the layer that it wraps, since models read their layers' attributes."""

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.training = False

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "base_layer" or name.startswith("_"):
                raise
            return getattr(self._stands_for(), name)

    def _stands_for(self) -> nn.Module:
        return self.base_layer


class RoutedLayer(Wrapper):
    """A layer that holds a part of some adapters, and gives each token its own."""

    def __init__(self, base_layer: nn.Module, router: Router, is_head: bool = False) -> None:
        super().__init__(base_layer)
        self.router = router
        # The output layer sees only the tokens whose logits are wanted.
        self.is_head = is_head
        # Each adapter's part, by its key.
        self.parts: dict[str, Any] = {}
        # Whether it takes the batch's tokens in order, so that different adapters can pass it together.
        self.mixes = True

    def pack(self) -> None:
        """Hands its weights to the C kernels, if it has any that they can read."""


def routed_layers(model: nn.Module) -> dict[str, RoutedLayer]:
    """By their paths in the model as it is now."""
    return {path: module for path, module in model.named_modules() if isinstance(module, RoutedLayer)}


def bare_name(path: str) -> str:
    """A module's name before anything wrapped it or its parents."""
    return path.replace(".base_layer", "")


def numbered(layer: object) -> Tensor:
    """What a compiled graph knows a layer by. An int would be a constant, and tie the graph to one block."""
    number = next(_numbers)
    _numbered[number] = layer
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


def by_number(number: Tensor) -> Any:
    return _numbered[int(number)]
