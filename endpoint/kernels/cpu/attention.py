"""Causal attention that reads the pool in place, for decoding, drafts and prefill alike."""

from array import array
from collections.abc import Iterable, Sequence
from ctypes import byref
from dataclasses import dataclass

from torch import Tensor

from endpoint.kernels.cpu.library import call, require_floats
from endpoint.kernels.cpu.structures import AttentionStruct


@dataclass(frozen=True)
class TokenTable:
    """A `struct token` of attention.h for each token. The slots must not be resized while it is in use."""

    entries: "array[int]"
    slots: list["array[int]"]

    def __len__(self) -> int:
        return len(self.entries) // 3

    @property
    def address(self) -> int:
        return self.entries.buffer_info()[0]

    def only(self, places: Sequence[int]) -> "TokenTable":
        """For the last few tokens of each sequence."""
        entries = array("q")
        for place, following in zip(places, [*places[1:], None], strict=False):
            position, left, slots = self.entries[3 * place : 3 * place + 3]
            if left > 1 and following != place + 1:
                raise ValueError("a wanted token is followed by one that is not")
            entries.extend((position, left, slots))
        return TokenTable(entries, self.slots)


def token_table(sequences: Iterable[tuple["array[int]", int, int]]) -> TokenTable:
    """From each sequence's slots, the position of its first token in this pass, and its number of tokens."""
    table = TokenTable(array("q"), [])
    for slots, start, count in sequences:
        address, length = slots.buffer_info()
        if slots.itemsize != 8 or not 0 <= start <= length - count:
            raise IndexError("a token has no slot")
        table.slots.append(slots)
        for before in range(count):
            table.entries.extend((start + before, count - before, address))
    return table


def attend(
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    stores: tuple[Tensor, Tensor],
    table: TokenTable,
    *,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Writes `keys` and `values` to the stores, unless an earlier layer that shares them did.

    All are [token, head, size], and the stores [slot, head, size]. `window` counts the token itself.
    """
    _, heads, size = queries.shape
    layer = AttentionStruct(heads=heads, size=size, window=window or 0, scale=scale, cap=cap or 0)
    attach(layer, stores)
    queries = queries.contiguous()
    require_floats(queries, len(table), heads, size)
    new = [] if keys is None or values is None else [keys.contiguous(), values.contiguous()]
    for each in new:
        require_floats(each, len(table), layer.key_heads, size)
    if sinks is not None:
        sinks = sinks.float().contiguous()
        require_floats(sinks, heads)
        layer.sinks = sinks.data_ptr()
    out = queries.new_empty(queries.shape)
    addresses: Iterable[int | None] = [each.data_ptr() for each in new] or [None, None]
    call(
        "run_attention",
        byref(layer),
        table.address,
        len(table),
        queries.data_ptr(),
        *addresses,
        out.data_ptr(),
    )
    return out


def attach(layer: AttentionStruct, stores: tuple[Tensor, Tensor]) -> None:
    slots, key_heads, _ = stores[0].shape
    for store in stores:
        require_floats(store, slots, key_heads, layer.size)
    if layer.heads % key_heads or layer.key_heads not in (0, key_heads):
        raise ValueError(f"stores of {key_heads} heads do not fit this layer")
    layer.key_heads = key_heads
    layer.keys, layer.values = (store.data_ptr() for store in stores)
