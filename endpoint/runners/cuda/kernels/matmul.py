# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
"""Products with the model's own weights, where they lie: plain ones, or bitsandbytes' 4-bit ones.

bitsandbytes keeps a row's inputs two to a byte, the even one in the high nibble. A nibble picks one of the 16
values of `code`, and every SCALE_BLOCK weights, counted across rows, share a float32 scale.
"""

import struct
from collections.abc import Sequence

import triton
import triton.language as tl

from endpoint.runners.cuda.kernels.lora import expanded, locate


def lookup_assembly(code_bits: Sequence[int]) -> tuple[str, str]:
    """PTX that turns four bytes into the 16-bit values of their low nibbles, and the same for the high ones.

    `prmt` picks among eight bytes, so the 16 values are four such tables: the low or the high byte, of
    entries 0-7 or 8-15. One block with both results would abort Triton 3.1's compiler. ptxas merges what the
    two have in common.
    """
    data = struct.pack("<16h", *code_bits)
    low = [f"0x{word:08x}" for word in struct.unpack("<4I", data[0::2])]
    high = [f"0x{word:08x}" for word in struct.unpack("<4I", data[1::2])]
    # `i` holds each nibble's place among eight entries, and `p` which eight.
    four_nibbles = (
        f"prmt.b32 a, {low[0]}, {low[1]}, i; prmt.b32 b, {low[2]}, {low[3]}, i; prmt.b32 l, a, b, p; "
        f"prmt.b32 a, {high[0]}, {high[1]}, i; prmt.b32 b, {high[2]}, {high[3]}, i; prmt.b32 h, a, b, p;"
    )

    def plane(order: str) -> str:
        return (
            "{ .reg .b32 i, p, a, b, l, h; and.b32 i, $2, 0x77777777; shr.u32 p, $2, 1; "
            f"lop3.b32 p, p, 0x44444444, 0x32103210, 0xEA; {four_nibbles} prmt.b32 $0, l, h, {order}; "
            f"shr.u32 i, i, 16; shr.u32 p, p, 16; {four_nibbles} prmt.b32 $1, l, h, {order}; }}"
        )

    return plane("0x6240"), plane("0x7351")


@triton.jit
def _decoded(packed, code, like, LOW: tl.constexpr, HIGH: tl.constexpr):
    """The values of the high and of the low nibbles, in the type that `like` points to.

    Without assembly they are read from memory.
    """
    if LOW == "":
        high = tl.load(code + (packed.to(tl.int32) >> 4)).to(like.dtype.element_ty)
        low = tl.load(code + (packed.to(tl.int32) & 15)).to(like.dtype.element_ty)
    else:
        high = tl.inline_asm_elementwise(HIGH, "=r,=r,r", [packed], like.dtype.element_ty, True, 4)
        low = tl.inline_asm_elementwise(LOW, "=r,=r,r", [packed], like.dtype.element_ty, True, 4)
    return high, low


@triton.jit
def dequantize(weights, scales, code, out, blocks, SCALE_BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    """Gives the values that bitsandbytes does. A block is 64 weights. Grid: (blocks / BLOCKS,)."""
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    packed = tl.load(weights + block * 32 + tl.arange(0, 32)[None, :], block < blocks, 0)
    scale = tl.load(scales + block // (SCALE_BLOCK // 64), block < blocks, 0.0)
    even, odd = _decoded(packed, code, code, "", "")
    both = tl.join((even * scale).to(out.dtype.element_ty), (odd * scale).to(out.dtype.element_ty))
    tl.store(out + block * 64 + tl.arange(0, 64)[None, :], tl.reshape(both, (BLOCKS, 64)), block < blocks)


@triton.jit
def _of_layer(layer, first, second, third):
    chosen = first
    if layer == 1:
        chosen = second
    if layer == 2:
        chosen = third
    return chosen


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
    SCALE_FIRST: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    RANK_ROOM: tl.constexpr,
    SHRUNK_SPLITS: tl.constexpr,
):
    """`x` times up to three layers, with their biases and LoRAs, as partial sums [split, token, output].

    The weights are the left operand, so that they are decoded in registers and few tokens waste little. With
    4-bit weights, `inputs` is a multiple of 64 and `x` is the `planes` of `shrink`.
    Grid: (tokens / TOKENS, blocks of outputs, splits).
    """
    layer, column, outputs, before = locate(tl.program_id(1), outputs_0, outputs_1, outputs_2, COLUMNS)
    weights = _of_layer(layer, weights_0, weights_1, weights_2)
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

    total = tl.full([COLUMNS, TOKENS], 0.0, tl.float32)
    for step in tl.range(split * share, tl.minimum((split + 1) * share, steps), num_stages=STAGES):
        if code is None:
            k = step * DEPTH + tl.arange(0, DEPTH)
            tile = tl.load(weights + column[:, None] * inputs + k[None, :], real & (k < inputs)[None, :], 0.0)
            rows = tl.load(x + token[None, :] * inputs + k[:, None], live & (k < inputs)[:, None], 0.0)
            total = tl.dot(tile, rows, total, input_precision="ieee")
        else:
            for within in tl.static_range(DEPTH // 64):
                start = step * DEPTH + within * 64
                block = column * (inputs // 64) + start // 64
                pair = tl.arange(0, 32)
                packed = tl.load(weights + block[:, None] * 32 + pair[None, :], real & (start < inputs), 0)
                known = (column < outputs) & (start < inputs)
                scale = tl.load(scales + block // (SCALE_BLOCK // 64), known, 0.0)
                high, low = _decoded(packed, code, x, LOW, HIGH)
                plane = x + token[None, :] * inputs + start + pair[:, None]
                even = tl.load(plane, live & (start < inputs), 0.0)
                odd = tl.load(plane + 32, live & (start < inputs), 0.0)
                if SCALE_FIRST:
                    narrow = scale.to(high.dtype)[:, None]
                    total = tl.dot(high * narrow, even, total, input_precision="ieee")
                    total = tl.dot(low * narrow, odd, total, input_precision="ieee")
                else:
                    unscaled = tl.dot(high, even, input_precision="ieee")
                    total += tl.dot(low, odd, unscaled, input_precision="ieee") * scale[:, None]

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
