"""Launches the products of a mixture's experts, without a wait for the routing."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from endpoint.kernels.cuda import matmul
from endpoint.kernels.cuda.card import Card


def multiply_experts(card: Card, x: Tensor, weights: Tensor, routing: Any, state: Any = None) -> Tensor:
    """`weights` is [expert, output, input], or with bitsandbytes' `state` a row of bytes for each expert."""
    rows, inputs = x.shape
    count, outputs = len(weights), state.shape[0] if state else weights.shape[1]
    four_bit: tuple[Any, ...] = (None, None, None)
    if state:
        x = x.view(rows, -1, 4).mT
        weights = weights.view(torch.int16)
        four_bit = (state.scales, state.code, state.table)
    out = x.new_empty((rows, outputs))
    block = 64 if rows >= 32 * count and card.tensor_cores else 16
    columns, depth = (64, 128) if card.tensor_cores else (32, 64)
    # Each expert that has any rows may end in a block that is not full.
    blocks = min(rows, rows // block + count)
    matmul.multiply_experts[(blocks, cdiv(outputs, columns))](
        *(x.contiguous(), weights, *four_bit, routing.order, routing.starts, out, inputs, outputs, count),
        *(next_power_of_2(count), block, columns, depth, 3, state.blocksize if state else 0),
    )
    return out
