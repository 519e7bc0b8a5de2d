# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
"""Products with the model's own weights, where they lie: plain ones, or bitsandbytes' 4-bit ones.

bitsandbytes keeps a row's inputs two to a byte, the even one in the high nibble. A nibble picks one of the 16
values of `code`, and every SCALE_BLOCK weights, counted across rows, share a float32 scale.

The kernels read those bytes as words of 16 bits. A tile of words has the layout of a tile of 16-bit weights,
so it is loaded in long rows and decoded in the registers that the tensor cores read. Each of a word's four
nibbles then meets its own plane of the input: every fourth column.
"""

import triton
import triton.language as tl
from torch import Tensor, dtype, int32, uint8

from endpoint.kernels.cuda.lora import expanded, locate


def lookup_table(code: Tensor | None, precision: dtype) -> Tensor | None:
    """For `lookup_assembly`: the low bytes of the 16-bit values of `code`, and then the high ones."""
    if code is None or not code.is_cuda or precision.itemsize != 2:
        return None
    return table_bytes(code.to(precision))


def table_bytes(code: Tensor) -> Tensor:
    return code.view(uint8).view(16, 2).T.contiguous().view(int32).flatten()


def lookup_assembly(plane: int) -> str:
    """PTX that turns one plane's nibbles of two words, $1, into their 16-bit values, $0.

    The table's eight numbers follow, each once for either word. `prmt` picks among eight bytes, so `i` holds
    each nibble's place among eight entries, and `p` which eight. One block with all four planes would abort
    Triton 3.1's compiler. ptxas merges what they have in common.
    """
    shift = 16 * (plane // 2)
    order = "0x6240" if plane % 2 else "0x7351"
    return (
        "{ .reg .b32 w, i, p, a, b, l, h; prmt.b32 w, $1, $1, 0x3120; and.b32 i, w, 0x77777777; "
        "shr.u32 p, w, 1; lop3.b32 p, p, 0x44444444, 0x32103210, 0xEA; "
        f"shr.u32 i, i, {shift}; shr.u32 p, p, {shift}; "
        "prmt.b32 a, $2, $4, i; prmt.b32 b, $6, $8, i; prmt.b32 l, a, b, p; "
        "prmt.b32 a, $10, $12, i; prmt.b32 b, $14, $16, i; prmt.b32 h, a, b, p; "
        f"prmt.b32 $0, l, h, {order}; }}"
    )


_PLANE_0, _PLANE_1, _PLANE_2, _PLANE_3 = (tl.constexpr(lookup_assembly(plane)) for plane in range(4))
_OPERANDS = tl.constexpr("=r,r" + ",r,r" * 8)


@triton.jit
def _looked_up(words, code, plane):
    """The float32 values of one plane's nibbles, read from memory."""
    return tl.load(code + (words.to(tl.int32) >> 4 * (plane ^ 1) & 15))


@triton.jit
def dequantize(weights, scales, code, out, blocks, SCALE_BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    """Gives the values that bitsandbytes does. A block is 64 weights. Grid: (blocks / BLOCKS,)."""
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    words = tl.load(weights + block * 16 + tl.arange(0, 16)[None, :], block < blocks, 0)
    scale = tl.load(scales + block // (SCALE_BLOCK // 64), block < blocks, 0.0)
    values = _looked_up(words[:, :, None], code, tl.arange(0, 4)[None, None, :]) * scale[:, :, None]
    tl.store(out + block * 64 + tl.arange(0, 64)[None, :], tl.reshape(values, (BLOCKS, 64)), block < blocks)


@triton.jit
def _of_layer(layer, first, second, third):
    chosen = first
    if layer == 1:
        chosen = second
    if layer == 2:
        chosen = third
    return chosen


@triton.jit
def _product(
    x,
    token,
    live,
    weights,
    scales,
    code,
    table,
    column,
    inputs,
    outputs,
    first_step,
    last_step,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
):
    """[column, token], over some steps of DEPTH inputs.

    The weights are the left operand, so that they are decoded in registers and few tokens waste little. With
    4-bit weights, `inputs` is a multiple of 64 and `x` is in planes. The interpreter runs no assembly, so it
    is given no `table`.
    """
    real = (column < outputs)[:, None]
    if table is not None:
        # Loaded once, they stay in registers. As constants they would cost an instruction at each use.
        t0, t1, t2, t3 = tl.load(table), tl.load(table + 1), tl.load(table + 2), tl.load(table + 3)
        t4, t5, t6, t7 = tl.load(table + 4), tl.load(table + 5), tl.load(table + 6), tl.load(table + 7)

    total = tl.full([COLUMNS, TOKENS], 0.0, tl.float32)
    for step in tl.range(first_step, last_step, num_stages=STAGES):
        if code is None:
            k = step * DEPTH + tl.arange(0, DEPTH)
            tile = tl.load(weights + column[:, None] * inputs + k[None, :], real & (k < inputs)[None, :], 0.0)
            rows = tl.load(x + token[None, :] * inputs + k[:, None], live & (k < inputs)[:, None], 0.0)
            total = tl.dot(tile, rows, total, input_precision="ieee")
        else:
            blocks = inputs // 64
            # A column past the end repeats the last, which spares the loads a mask. It is not stored.
            first_block = tl.minimum(column, outputs - 1)[:, None] * blocks
            block = step * (DEPTH // 64) + tl.arange(0, DEPTH // 64)[None, :]
            scale = tl.load(scales + (first_block + block) // (SCALE_BLOCK // 64), block < blocks, 0.0)
            scale = tl.broadcast_to(scale.to(x.dtype.element_ty)[:, :, None], (COLUMNS, DEPTH // 64, 16))
            scale = tl.reshape(scale, (COLUMNS, DEPTH // 4))
            word = step * (DEPTH // 4) + tl.arange(0, DEPTH // 4)
            known = word < blocks * 16
            words = tl.load(weights + first_block * 16 + word[None, :], known[None, :], 0)
            for plane in tl.static_range(4):
                if table is None:
                    tile = _looked_up(words, code, plane).to(scale.dtype)
                else:
                    tile = tl.inline_asm_elementwise(
                        _PLANE_0
                        if plane == 0
                        else _PLANE_1
                        if plane == 1
                        else _PLANE_2
                        if plane == 2
                        else _PLANE_3,
                        _OPERANDS,
                        [words, t0, t1, t2, t3, t4, t5, t6, t7],
                        scale.dtype,
                        True,
                        2,
                    )
                at = token[None, :] * inputs + plane * blocks * 16 + word[:, None]
                rows = tl.load(x + at, live & known[:, None], 0.0)
                total = tl.dot(tile * scale, rows, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["tokens", "first_layer", "layers"])
def multiply(
    x,
    weights_0,
    weights_1,
    weights_2,
    scales_0,
    scales_1,
    scales_2,
    code,
    table,
    bias,
    adapters,
    shrunk,
    parts,
    tokens,
    inputs,
    outputs_0,
    outputs_1,
    outputs_2,
    first_layer,
    layers,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    RANK_ROOM: tl.constexpr,
    SHRUNK_SPLITS: tl.constexpr,
):
    """`x` times up to three layers, with their biases and LoRAs, as partial sums [split, token, output].

    Grid: (tokens / TOKENS, blocks of outputs, splits).
    """
    layer, column, outputs, before = locate(tl.program_id(1), outputs_0, outputs_1, outputs_2, COLUMNS)
    weights = _of_layer(layer, weights_0, weights_1, weights_2)
    scales = scales_0
    if code is not None:
        scales = _of_layer(layer, scales_0, scales_1, scales_2)
    first_token = tl.program_id(0) * TOKENS
    token = first_token + tl.arange(0, TOKENS)
    live = (token < tokens)[None, :]
    real = (column < outputs)[:, None]
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    steps = (inputs + DEPTH - 1) // DEPTH
    share = (steps + splits - 1) // splits

    first_step = split * share
    last_step = tl.minimum(first_step + share, steps)
    total = _product(
        x,
        token,
        live,
        weights,
        scales,
        code,
        table,
        column,
        inputs,
        outputs,
        first_step,
        last_step,
        TOKENS,
        COLUMNS,
        DEPTH,
        STAGES,
        SCALE_BLOCK,
    )
    if adapters is not None:
        total = expanded(
            total,
            adapters,
            shrunk,
            split,
            splits,
            first_token,
            tokens,
            column,
            outputs,
            first_layer,
            layer,
            layers,
            x.dtype.element_ty,
            TOKENS,
            RANK_ROOM,
            SHRUNK_SPLITS,
        )
    if bias is not None:
        total += tl.load(bias + before + column[:, None], real & (split == 0), 0.0).to(tl.float32)
    at = (split * tokens + token[None, :]) * (outputs_0 + outputs_1 + outputs_2) + before + column[:, None]
    tl.store(parts + at, total, live & real)


@triton.jit
def multiply_experts(
    x,
    weights,
    scales,
    code,
    table,
    order,
    starts,
    out,
    inputs,
    outputs,
    experts,
    EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
):
    """Each row of `x` times its own expert's weights, which lie one after another.

    `order` lists the rows by expert, and `starts` says where each expert's begin in it. So the routing is
    data, and one CUDA graph serves any. Grid: (the most blocks that the rows can take, outputs / COLUMNS).
    """
    each = tl.arange(0, EXPERTS)
    begins = tl.load(starts + each, each < experts, 0).to(tl.int32)
    ends = tl.load(starts + each + 1, each < experts, 0).to(tl.int32)
    blocks = (ends - begins + TOKENS - 1) // TOKENS
    passed = tl.cumsum(blocks, 0) <= tl.program_id(0)
    expert = tl.sum(passed.to(tl.int32), 0)
    if expert >= experts:
        return
    block = tl.program_id(0) - tl.sum(tl.where(passed, blocks, 0), 0)
    at = tl.load(starts + expert) + block * TOKENS + tl.arange(0, TOKENS)
    known = at < tl.load(starts + expert + 1)
    token = tl.load(order + at, known, 0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    before = expert.to(tl.int64) * outputs
    if code is None:
        weights += before * inputs
    else:
        weights += before * (inputs // 64) * 16
        scales += before * (inputs // 64) // (SCALE_BLOCK // 64)
    live = known[None, :]
    steps = (inputs + DEPTH - 1) // DEPTH
    total = _product(
        x,
        token,
        live,
        weights,
        scales,
        code,
        table,
        column,
        inputs,
        outputs,
        0,
        steps,
        TOKENS,
        COLUMNS,
        DEPTH,
        STAGES,
        SCALE_BLOCK,
    )
    tl.store(out + token[None, :] * outputs + column[:, None], total, live & (column < outputs)[:, None])
