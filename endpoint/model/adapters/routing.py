"""Layers that give each row of a batch its own adapter.

peft's way costs several operators for every adapter in every layer. Here the adapters' factors lie side by
side, so a layer takes two products and one mask however many adapters the batch holds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

# Adapters share a product up to this total rank, which bounds the work spent on those not in the batch.
_BLOCK_RANK = 128
# Stands for "never": finite, so that differences of logits are too, and within float16.
_NO_TOKEN = -1e4


@dataclass(frozen=True)
class _Layout:
    """The adapter that owns each column. Most layers have the same one, and so share a mask."""

    owners: tuple[str, ...]
    device: torch.device


@dataclass(frozen=True)
class _Selection:
    # One name if every row has the same adapter.
    rows: tuple[str, ...]
    # For each layout: [rows, 1, columns], 1 where the row's adapter owns the column.
    masks: list[Tensor]
    # For each layout: the range of columns in use, or None.
    spans: list[slice | None]
    # If so only `masks` tell the rows apart, and `rows` holds a name that may stand for them all.
    numbered: bool = False


class Router:
    """What the routed layers of one model share: the adapter of each row."""

    def __init__(self) -> None:
        self.selection = _Selection((), [], [])
        self._layouts: dict[_Layout, int] = {}
        self._selection_for = lru_cache(maxsize=256)(self._build)
        # Never dropped, since CUDA graphs read them by address.
        self._tables: dict[tuple[str, ...], _Selection] = {}

    def register(self, owners: Sequence[str], device: torch.device) -> int:
        self._selection_for.cache_clear()
        return self._layouts.setdefault(_Layout(tuple(owners), device), len(self._layouts))

    def select(self, rows: Sequence[str]) -> None:
        self.selection = self._selection_for((rows[0],) if len(set(rows)) == 1 else tuple(rows))

    def select_by_number(self, names: tuple[str, ...], rows: Tensor) -> None:
        """Row i gets `names[rows[i]]`. The names must not differ in which copies of modules they use."""
        if names not in self._tables:
            self._tables[names] = self._build(names)
        table = self._tables[names]
        masks = [mask[rows.to(mask.device)] for mask in table.masks]
        for mask in masks:
            torch._dynamo.maybe_mark_dynamic(mask, 0)
        self.selection = _Selection(names[:1], masks, table.spans, numbered=True)

    def _build(self, rows: tuple[str, ...]) -> _Selection:
        masks, spans = [], []
        for layout in self._layouts:
            owned = [[[owner == row for owner in layout.owners]] for row in rows]
            # Always an ordinary tensor: a compiled graph would be rebuilt for the other kind.
            with torch.inference_mode(False):
                masks.append(torch.tensor(owned, dtype=torch.float32, device=layout.device))
            used = [column for column, owner in enumerate(layout.owners) if owner in rows]
            spans.append(slice(used[0], used[-1] + 1) if used else None)
        return _Selection(rows, masks, spans)


class Wrapper(nn.Module):
    """Answers for the layer that it wraps, since models read their layers' attributes."""

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer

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
    def __init__(self, base_layer: nn.Module, router: Router) -> None:
        super().__init__(base_layer)
        self.router = router
        # How the batch's rows show in the output: as its first axis, or merged with the tokens' axis.
        # None where they do not, as in an image encoder or an expert, or until it has been seen.
        self.rows_are: Literal["first", "merged"] | None = None

    def _per_row(self, mask: Tensor, like: Tensor) -> Tensor:
        """`mask`, which is [rows, 1, n], shaped to broadcast over `like`."""
        rows = mask.shape[0]
        if rows == 1:
            return mask[0, 0]
        if self.rows_are and like.shape[0] == rows:
            return mask if like.ndim == 3 else mask.view(rows, *[1] * (like.ndim - 2), -1)
        if self.rows_are == "merged" and like.ndim == 2 and like.shape[0] % rows == 0:
            return mask[:, 0].repeat_interleave(like.shape[0] // rows, dim=0)
        raise RuntimeError(f"{rows} rows with different adapters cannot share a tensor of {list(like.shape)}")


class _Block(nn.Module):
    down: Tensor
    up: Tensor

    def __init__(
        self, factors: Mapping[str, tuple[Tensor, Tensor]], router: Router, device: torch.device
    ) -> None:
        super().__init__()
        owners = [name for name, (down, _) in factors.items() for _ in range(len(down))]
        self.layout = router.register(owners, device)
        self.whole = slice(0, len(owners))
        for name, parts in zip(("down", "up"), zip(*factors.values(), strict=True), strict=True):
            self.register_buffer(name, torch.cat(parts).to(device).contiguous(), persistent=False)


class RoutedLora(RoutedLayer):
    """Like peft, it computes the adapters' part in float32 whatever the base's precision."""

    def __init__(
        self,
        base_layer: nn.Module,
        factors: Mapping[str, tuple[Tensor, Tensor]],
        router: Router,
        device: torch.device,
    ) -> None:
        super().__init__(base_layer, router)
        groups: list[dict[str, tuple[Tensor, Tensor]]] = []
        for name, pair in factors.items():
            if not groups or sum(len(down) for down, _ in (*groups[-1].values(), pair)) > _BLOCK_RANK:
                groups.append({})
            groups[-1][name] = pair
        self.blocks = nn.ModuleList(_Block(group, router, device) for group in groups)

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        outputs: Tensor = self.base_layer(inputs, *args, **kwargs)
        selection = self.router.selection
        compiling = torch.compiler.is_compiling()
        block: Any
        for block in self.blocks:
            down, up, mask = block.down, block.up, selection.masks[block.layout]
            # A compiled graph reads only the mask, so that one graph serves every adapter.
            if not compiling:
                span = selection.spans[block.layout]
                if span is None:
                    continue
                if span != block.whole:
                    down, up, mask = down[span], up[span], mask[..., span]
            if inputs.is_floating_point():
                hidden = functional.linear(inputs.to(down), down)
            else:
                hidden = functional.embedding(inputs.to(down.device), down.T)
            if compiling or selection.numbered or len(selection.rows) > 1:
                hidden *= self._per_row(mask, hidden)
            outputs += hidden @ up
        return outputs


class RoutedCopies(RoutedLayer):
    """A module of which some adapters have their own copy."""

    def __init__(
        self, base_layer: nn.Module, copies: Mapping[str, nn.Module], router: Router, device: torch.device
    ) -> None:
        super().__init__(base_layer, router)
        self.copies = nn.ModuleList(copies.values())
        self._owners = tuple(copies)
        self._device = device
        self._layout = router.register(self._owners, device)

    def _stands_for(self) -> nn.Module:
        rows = self.router.selection.rows
        if len(rows) == 1 and rows[0] in self._owners:
            return self.copies[self._owners.index(rows[0])]
        return self.base_layer

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        selection = self.router.selection
        inputs = inputs.to(self._device)
        outputs = None
        if any(row not in self._owners for row in selection.rows):
            outputs = self.base_layer(inputs, *args, **kwargs)
        for column, (owner, copy) in enumerate(zip(self._owners, self.copies, strict=True)):
            if owner in selection.rows:
                own = copy(inputs, *args, **kwargs)
                if outputs is not None:
                    mask = selection.masks[self._layout][..., column : column + 1]
                    own = torch.where(self._per_row(mask, own) > 0, own, outputs)
                outputs = own
        return outputs


class WidenedHead(Wrapper):
    """An output layer that never chooses the tokens that another adapter added."""

    def __init__(self, base_layer: nn.Module, width: int) -> None:
        super().__init__(base_layer)
        self.out_features = width

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self.base_layer(hidden)
        return functional.pad(logits, (0, self.out_features - logits.shape[-1]), value=_NO_TOKEN)
