"""What the runner asks of a forward pass, of which there are two kinds: fused blocks, and the model's own."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from endpoint.runners.cuda.batch import Batch, UploadedPass
from endpoint.runners.cuda.pool_attention import Heads, PoolAttention, Scoring
from endpoint.runners.cuda.products import Product

# A layer's keys and values in the pool, by the layer's index.
Stores = Mapping[int, tuple[Tensor, Tensor]]


class FlatForward(Protocol):
    description: str
    heads: Heads
    # By the layer's index in the pool.
    scorings: dict[int, Scoring]
    products: list[Product]
    # The module name of each layer of `products`, with its place in an adapter's table.
    sites: dict[str, int]
    # What `body` applies to the rest of the model. Unless that is the base, no other adapter is served.
    fixed_adapter: str

    def serves_adapters_at(self, name: str) -> bool:
        """Whether an adapter may change this module, which is not among the `sites`."""

    def prepare(self, attention: PoolAttention, largest: int, context: int) -> None:
        """Allocates what passes of up to `largest` tokens share."""

    def embed(self, batch: Batch, uploaded: UploadedPass) -> None:
        """Runs before `body`."""

    def body(self, batch: Batch, stores: Stores, adapters: Tensor | None) -> None:
        """What a CUDA graph records. It leaves its result in a buffer from `prepare`."""

    def logits(self, batch: Batch, uploaded: UploadedPass) -> Tensor:
        """Runs after `body`, and gives a new float32 tensor."""
