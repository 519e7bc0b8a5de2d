"""Layers that give each row of a batch its own adapter.

peft's way costs several operators for every adapter in every layer. Here the adapters' factors lie side by
side, so a layer takes two products and one mask however many adapters the batch holds.
"""

import copy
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

# One layer's LoRA in float32: `down` is [rank, inputs], and `up` is [rank, outputs] times the scale.
Factors = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _Layout:
    """The adapter that owns each column. Most layers have the same one, and so share a mask."""

    owners: tuple[str, ...]
    device: torch.device


@dataclass(frozen=True)
class _Selection:
    # One key if every row has the same adapter.
    rows: tuple[str, ...]
    # For each layout: [rows, 1, columns], 1 where the row's adapter owns the column.
    masks: list[Tensor]
    # For each layout: the range of columns in use, or None.
    spans: list[slice | None]
    # If so only `masks` tell the rows apart, and `rows` holds a key that may stand for them all.
    numbered: bool = False


class Router:
    """What the routed layers of one model share: the adapter of each row."""

    def __init__(self) -> None:
        self.selection = _Selection((), [], [])
        self._layouts: dict[_Layout, int] = {}
        self._selection_for = lru_cache(maxsize=256)(self._build)
        # A row for each slot. It is never replaced, since CUDA graphs read it by address.
        self._pinned: _Selection | None = None

    @property
    def is_pinned(self) -> bool:
        return self._pinned is not None

    def forget_layouts(self) -> None:
        """Every layer must then register its layouts again."""
        self._layouts.clear()
        self._selection_for.cache_clear()

    def register(self, owners: Sequence[str], device: torch.device) -> int:
        return self._layouts.setdefault(_Layout(tuple(owners), device), len(self._layouts))

    def select(self, rows: Sequence[str]) -> None:
        self.selection = self._selection_for((rows[0],) if len(set(rows)) == 1 else tuple(rows))

    def pin(self, slots: tuple[str, ...]) -> None:
        """Numbers these keys for `select_by_number`. They must all use the same copies of modules."""
        self._pinned = self._build(slots)

    def select_by_number(self, rows: Tensor) -> None:
        """Row i gets what is now in the slot numbered `rows[i]`."""
        table = self._pinned
        assert table is not None
        masks = [mask[rows.to(mask.device)] for mask in table.masks]
        for mask in masks:
            torch._dynamo.maybe_mark_dynamic(mask, 0)
        self.selection = _Selection(table.rows[:1], masks, table.spans, numbered=True)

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
    def __init__(self, base_layer: nn.Module, router: Router, device: torch.device) -> None:
        super().__init__(base_layer)
        self.router = router
        self._device = device
        # Whether rows with different adapters can pass through it together.
        self.mixes = True
        # How the batch's rows show in the output: as its first axis, or merged with the tokens' axis.
        # None where they do not, as in an image encoder or an expert, or until it has been seen.
        self.rows_are: Literal["first", "merged"] | None = None

    def register_layouts(self) -> None:
        raise NotImplementedError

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


class LoraBlock(nn.Module):
    """The factors of some adapters, side by side."""

    down: Tensor
    up: Tensor

    def __init__(self, factors: Mapping[str, Factors], device: torch.device) -> None:
        super().__init__()
        self.owners = [key for key, (down, _) in factors.items() for _ in range(len(down))]
        self.whole = slice(0, len(self.owners))
        # The number of its mask in the router's selection.
        self.layout = 0
        downs = [down.to(device) for down, _ in factors.values()]
        ups = [up.to(device) for _, up in factors.values()]
        self.register_buffer("down", torch.cat(downs).contiguous(), persistent=False)
        self.register_buffer("up", torch.cat(ups).contiguous(), persistent=False)

    @property
    def factors(self) -> dict[str, Factors]:
        """Views, by key."""
        found = {}
        for key in dict.fromkeys(self.owners):
            start = self.owners.index(key)
            columns = slice(start, start + self.owners.count(key))
            found[key] = (self.down[columns], self.up[columns])
        return found


class RoutedLora(RoutedLayer):
    """Like peft, it computes the adapters' part in float32 whatever the base's precision."""

    def __init__(self, base_layer: nn.Module, router: Router, device: torch.device) -> None:
        super().__init__(base_layer, router, device)
        self.blocks: Any = nn.ModuleList()
        # The blocks that compiled graphs read. Their tensors keep their shapes and addresses.
        self.pinned: Any = nn.ModuleList()

    @property
    def factors(self) -> dict[str, Factors]:
        return {key: pair for block in self.blocks for key, pair in block.factors.items()}

    def add(self, key: str, factors: Factors) -> None:
        rank = len(factors[0])
        for index, block in enumerate(self.blocks):
            if len(block.owners) + rank <= _BLOCK_RANK:
                self.blocks[index] = LoraBlock(block.factors | {key: factors}, self._device)
                return
        self.blocks.append(LoraBlock({key: factors}, self._device))

    def remove(self, key: str) -> None:
        for index, block in enumerate(self.blocks):
            if key in block.owners:
                others = {owner: pair for owner, pair in block.factors.items() if owner != key}
                if others:
                    self.blocks[index] = LoraBlock(others, self._device)
                else:
                    del self.blocks[index]
                return

    def register_layouts(self) -> None:
        for block in self.blocks:
            block.layout = self.router.register(block.owners, self._device)

    def pin(self) -> None:
        # The copies share the tensors, and keep the layout numbers that they have now.
        self.pinned = nn.ModuleList(copy.copy(block) for block in self.blocks)

    def fits(self, slot: str, key: str) -> bool:
        rank = sum(block.owners.count(key) for block in self.blocks)
        return rank <= sum(block.owners.count(slot) for block in self.pinned)

    def fill(self, slot: str, key: str) -> None:
        """Writes the factors of `key` over those of `slot`, which must have been removed."""
        factors = self.factors.get(key)
        for block in self.pinned:
            for half, room in enumerate(block.factors.get(slot, ())):
                room.zero_()
                if factors is not None:
                    room[: len(factors[half])] = factors[half]

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        outputs: Tensor = self.base_layer(inputs, *args, **kwargs)
        selection = self.router.selection
        compiling = torch.compiler.is_compiling()
        for block in self.pinned if selection.numbered else self.blocks:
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

    def __init__(self, base_layer: nn.Module, router: Router, device: torch.device) -> None:
        super().__init__(base_layer, router, device)
        self.copies = nn.ModuleList()
        self.owners: tuple[str, ...] = ()
        self._layout = 0

    def add(self, key: str, own: nn.Module) -> None:
        self.copies.append(own)
        self.owners += (key,)

    def remove(self, key: str) -> None:
        if key in self.owners:
            del self.copies[self.owners.index(key)]
            self.owners = tuple(owner for owner in self.owners if owner != key)

    def register_layouts(self) -> None:
        self._layout = self.router.register(self.owners, self._device)

    def _stands_for(self) -> nn.Module:
        rows = self.router.selection.rows
        if len(rows) == 1 and rows[0] in self.owners:
            return self.copies[self.owners.index(rows[0])]
        return self.base_layer

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        selection = self.router.selection
        inputs = inputs.to(self._device)
        outputs = None
        if any(row not in self.owners for row in selection.rows):
            outputs = self.base_layer(inputs, *args, **kwargs)
        for column, (owner, module) in enumerate(zip(self.owners, self.copies, strict=True)):
            if owner in selection.rows:
                own = module(inputs, *args, **kwargs)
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
