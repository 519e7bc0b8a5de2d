# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
"""A LoRA for each token. The factors are found through addresses, so one CUDA graph serves every adapter.

`adapters` holds how many adapters the batch has, and then three numbers for each: the address of its table,
its first token and the token after its last. A table has three numbers for each linear layer of the model:
the addresses of its float32 factors, [rank, input] and [rank, output], and the rank, which may be zero.

`shrunk` holds the inputs times the first factor, as partial sums [split, token, layer, RANK_ROOM].
"""

import triton
import triton.language as tl

from endpoint.kernels.cuda.elementwise import summed


@triton.jit
def _factor(adapters, number, layer, token, first_token, TOKENS: tl.constexpr, WHICH: tl.constexpr):
    """One factor of a layer, its rank (zero if none of these tokens has the adapter), and which have it."""
    entry = adapters + 1 + 3 * number
    row = tl.load(entry).to(tl.pointer_type(tl.int64)) + 3 * layer
    begin = tl.load(entry + 1).to(tl.int32)
    end = tl.load(entry + 2).to(tl.int32)
    present = (begin < first_token + TOKENS) & (end > first_token)
    rank = tl.load(row + 2).to(tl.int32) * present.to(tl.int32)
    return tl.load(row + WHICH).to(tl.pointer_type(tl.float32)), rank, (token >= begin) & (token < end)


@triton.jit(do_not_specialize=["tokens", "first_layer", "layers"])
def shrink(
    x,
    planes,
    adapters,
    shrunk,
    tokens,
    inputs,
    first_layer,
    layers,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    RANK_ROOM: tl.constexpr,
    LANES: tl.constexpr,
):
    """Fills `shrunk` for layers that share the input `x`, if there are `adapters`.

    It also fills `planes`, if given, which saves the 4-bit product a launch of its own: that is `x` with its
    columns sorted by their remainder after division by four.

    Grid: (tokens / TOKENS, splits, layers * LANES * LANES). Lanes share out the adapters and the ranks.
    """
    first_token = tl.program_id(0) * TOKENS
    token = first_token + tl.arange(0, TOKENS)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    lane = tl.program_id(2)

    if planes is not None:
        # From the last lane down, as the first is the one that a single adapter keeps busy.
        turn = (tl.num_programs(2) - 1 - lane) * splits + split
        for start in range(turn * DEPTH, inputs, tl.num_programs(2) * splits * DEPTH):
            column = start + tl.arange(0, DEPTH)
            inside = (token < tokens)[:, None] & (column < inputs)[None, :]
            moved = tl.load(x + token[:, None] * inputs + column[None, :], inside, 0.0)
            target = column % 4 * (inputs // 4) + column // 4
            tl.store(planes + token[:, None] * inputs + target[None, :], moved, inside)

    if adapters is not None:
        layer = lane // (LANES * LANES)
        share = (inputs + splits * DEPTH - 1) // (splits * DEPTH)
        for number in range(lane % LANES, tl.load(adapters).to(tl.int32), LANES):
            down, rank, own = _factor(adapters, number, first_layer + layer, token, first_token, TOKENS, 0)
            for first_rank in range(lane // LANES % LANES * 16, rank, LANES * 16):
                r = first_rank + tl.arange(0, 16)
                total = tl.full([TOKENS, 16], 0.0, tl.float32)
                for step in range(split * share, (split + 1) * share):
                    k = step * DEPTH + tl.arange(0, DEPTH)
                    known = k < inputs
                    rows = tl.load(
                        x + token[:, None] * inputs + k[None, :], own[:, None] & known[None, :], 0.0
                    )
                    used = known[:, None] & (r < rank)[None, :]
                    factor = tl.load(down + r[None, :] * inputs + k[:, None], used, 0.0)
                    total = tl.dot(rows, factor.to(rows.dtype), total, input_precision="ieee")
                at = ((split * tokens + token[:, None]) * layers + layer) * RANK_ROOM + r[None, :]
                tl.store(shrunk + at, total, own[:, None])


@triton.jit
def expanded(
    total,
    adapters,
    shrunk,
    lane,
    lanes,
    first_token,
    tokens,
    column,
    outputs,
    first_layer,
    layer,
    layers,
    DTYPE: tl.constexpr,
    TOKENS: tl.constexpr,
    RANK_ROOM: tl.constexpr,
    SHRUNK_SPLITS: tl.constexpr,
):
    """`total`, which is [column, token], plus what this lane's share of the adapters adds to it."""
    token = first_token + tl.arange(0, TOKENS)
    for number in range(lane, tl.load(adapters).to(tl.int32), lanes):
        up, rank, own = _factor(adapters, number, first_layer + layer, token, first_token, TOKENS, 1)
        for first_rank in tl.range(0, rank, 16, num_stages=1):
            r = first_rank + tl.arange(0, 16)
            at = (token[None, :] * layers + layer) * RANK_ROOM + r[:, None]
            known = own[None, :] & (r < rank)[:, None]
            hidden = summed(shrunk, at, known, tokens * layers * RANK_ROOM, SHRUNK_SPLITS)
            used = (column < outputs)[:, None] & (r < rank)[None, :]
            factor = tl.load(up + r[None, :] * outputs + column[:, None], used, 0.0)
            total = tl.dot(factor.to(DTYPE), hidden.to(DTYPE), total, input_precision="ieee")
    return total


@triton.jit
def locate(block, outputs_0, outputs_1, outputs_2, COLUMNS: tl.constexpr):
    """For a block of the outputs of up to three layers, of which no block spans two.

    Gives its layer, its columns in that layer, that layer's outputs, and the outputs of the layers before.
    """
    blocks_0 = (outputs_0 + COLUMNS - 1) // COLUMNS
    blocks_1 = (outputs_1 + COLUMNS - 1) // COLUMNS
    past_0 = (block >= blocks_0).to(tl.int32)
    past_1 = (block >= blocks_0 + blocks_1).to(tl.int32)
    column = (block - past_0 * blocks_0 - past_1 * blocks_1) * COLUMNS + tl.arange(0, COLUMNS)
    outputs = outputs_0 + past_0 * (outputs_1 - outputs_0) + past_1 * (outputs_2 - outputs_1)
    return past_0 + past_1, column, outputs, past_0 * outputs_0 + past_1 * outputs_1


@triton.jit(do_not_specialize=["tokens", "first_layer", "layers"])
def expand(
    out,
    adapters,
    shrunk,
    tokens,
    outputs_0,
    outputs_1,
    outputs_2,
    first_layer,
    layers,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK_ROOM: tl.constexpr,
    SHRUNK_SPLITS: tl.constexpr,
):
    """Adds the adapters' part to a product that cuBLAS made. Grid: (tokens / TOKENS, blocks of outputs)."""
    count = tl.load(adapters).to(tl.int32)
    if count == 0:
        return
    layer, column, outputs, before = locate(tl.program_id(1), outputs_0, outputs_1, outputs_2, COLUMNS)
    first_token = tl.program_id(0) * TOKENS
    token = first_token + tl.arange(0, TOKENS)
    at = out + token[None, :] * (outputs_0 + outputs_1 + outputs_2) + before + column[:, None]
    inside = (token < tokens)[None, :] & (column < outputs)[:, None]
    total = expanded(
        tl.load(at, inside, 0.0).to(tl.float32),
        adapters,
        shrunk,
        0,
        1,
        first_token,
        tokens,
        column,
        outputs,
        first_layer,
        layer,
        layers,
        out.dtype.element_ty,
        TOKENS,
        RANK_ROOM,
        SHRUNK_SPLITS,
    )
    tl.store(at, total, inside)
