"""Launching the kernel that draws a batch's tokens. Importing this needs Triton."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
from torch import Tensor

from endpoint.decoding.logits import BLOCK
from endpoint.decoding.questions import Draw
from endpoint.engine.device import operations
from endpoint.kernels.cuda.sampling import draw_tokens

# Each of 512 threads reads four neighbours, eight times over, before it has to wait for the first.
_WARPS, _WIDTH, _DEPTH = 16, 2048, 8


def fused_draw(questions: Sequence[Draw], logits: Tensor) -> Tensor:
    """`operations.chosen`, with one launch in place of sixty. The kernel has no typical-p."""
    rows, size = logits.shape
    table = []
    for question in questions:
        options = question.task.sampling
        temperature, top_k, top_p, floor, typical_p = operations.warpers(options, size)
        if typical_p < 1:
            return operations.chosen(questions, logits)
        temperature = temperature if options.do_sample else 0
        table.append((temperature, top_k, top_p, floor, *question.uniforms, question.reports))
    logits = logits.contiguous()
    blocks = max(16, 1 << ((size - 1) // BLOCK).bit_length())
    stride = triton.cdiv(size, BLOCK) * BLOCK
    out = logits.new_empty(rows, 5, dtype=torch.float64)
    draw_tokens[(rows,)](
        logits,
        operations.penalized(logits, questions),
        operations.packed([question.mask for question in questions], logits),
        operations.upload(np.array(table, np.float64), logits.device),
        logits.new_empty(rows, stride + blocks),
        out,
        SIZE=size,
        STRIDE=stride,
        BLOCK=BLOCK,
        BLOCKS=blocks,
        DEPTH=_DEPTH,
        WIDTH=_WIDTH,
        num_warps=_WARPS,
    )
    return out
