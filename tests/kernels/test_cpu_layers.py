"""The CPU's attention, LoRAs and fused blocks against the same arithmetic in torch."""

from array import array

import pytest
import torch
from torch.nn import functional

from endpoint.kernels.cpu.attention import attend, token_table
from endpoint.kernels.cpu.blocks import Block, NativeBlocks, Norm
from endpoint.kernels.cpu.matrix import Format, Lora, Matrix


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def reference_attention(queries, keys, values, scale, window=0, cap=None, sinks=None):
    count, heads, _ = queries.shape
    keys, values = (each.repeat_interleave(heads // each.shape[1], 1) for each in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    behind = torch.arange(count)[:, None] - torch.arange(count)
    scores = scores.masked_fill((behind < 0) | (behind >= (window or count)), -torch.inf)
    sinks = torch.full((heads,), -torch.inf) if sinks is None else sinks
    shares = torch.cat((scores, sinks[:, None, None].expand(-1, count, 1)), -1).softmax(-1)[..., :-1]
    return torch.einsum("hqk,khd->qhd", shares, values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_are_kept_exactly(dtype):
    weight = torch.randn(70, 50).to(dtype)
    matrix = Matrix.lossless(weight)
    assert matrix.format is not Format.FLOAT32
    assert torch.equal(matrix.unpacked(), weight.float())


def test_each_lora_adds_to_its_own_rows():
    weight, x = torch.randn(70, 50), torch.randn(30, 50)
    expected, loras = x @ weight.T, []
    for rank, start, stop in [(3, 2, 9), (40, 9, 29)]:
        down, up = torch.randn(rank, 50), torch.randn(rank, 70)
        expected[start:stop] += x[start:stop] @ down.T @ up
        loras.append((Lora(down, up), start, stop))
    torch.testing.assert_close(Matrix.lossless(weight).multiply(x, loras), expected, atol=1e-3, rtol=1e-4)
    with pytest.raises(ValueError, match="rows"):
        Matrix.lossless(weight).multiply(x[:20], loras)


@pytest.mark.parametrize("size", [6, 24, 64, 136])
@pytest.mark.parametrize("heads", [2, 6])
@pytest.mark.parametrize("options", [{}, {"window": 21}, {"cap": 2.0, "sinks": torch.linspace(-2, 4, 6)}])
def test_attention_is_right_however_the_tokens_are_cut(size, heads, options):
    options = {name: value[:heads] if name == "sinks" else value for name, value in options.items()}
    queries, keys, values = torch.randn(150, heads, size), *torch.randn(2, 150, 2, size)
    stores = tuple(torch.full((2, 200, 2, size), torch.nan))
    slots = array("q", torch.randperm(200)[:150].tolist())

    def run(start, stop):
        parts = (each[start:stop] for each in (queries, keys, values))
        return attend(*parts, stores, token_table([(slots, start, stop - start)]), scale=0.3, **options)

    cut = torch.cat([run(0, 37), run(37, 38), run(38, 41), run(41, 149), run(149, 150)])
    torch.testing.assert_close(
        cut, reference_attention(queries, keys, values, 0.3, **options), atol=2e-5, rtol=0
    )
    shared = attend(queries, None, None, stores, token_table([(slots, 0, 150)]), scale=0.3, **options)
    assert torch.equal(shared, cut)


@pytest.mark.parametrize(("fused", "rotary_size"), [(False, 12), (True, 8), (True, 0)])
def test_a_block_with_a_lora_on_some_rows(fused, rotary_size):
    width, inner, count = 40, 52, 19
    shapes = {"output": (width, 48), "down": (width, inner)}
    if fused:
        shapes |= {"query": (96, width), "gate": (2 * inner, width)}
    else:
        shapes |= {"query": (48, width), "key": (24, width), "value": (24, width)}
        shapes |= {"gate": (inner, width), "up": (inner, width)}
    weights = {name: torch.randn(shape) / 6 for name, shape in shapes.items()}
    factors = {name: (torch.randn(4, i) / 6, torch.randn(4, o) / 6) for name, (o, i) in shapes.items()}
    matrices = {name: Matrix.lossless(weight) for name, weight in weights.items()}
    norm, hidden = Norm(torch.rand(width) + 0.5, 1e-5), torch.randn(count, width)
    angles = torch.randn(count, (rotary_size or 12) // 2).repeat(1, 2)

    def project(x, *names):
        adapted = (torch.arange(count) >= 7)[:, None]
        own = [name for name in names if name in weights]
        return torch.cat([x @ weights[n].T + adapted * (x @ factors[n][0].T @ factors[n][1]) for n in own], 1)

    def normed(x):
        return functional.rms_norm(x, (width,), norm.weight, norm.epsilon)

    heads = project(normed(hidden), "query", "key", "value").view(count, 8, 12)
    if rotary_size:
        part = heads[:, :6, :rotary_size]
        first, second = part.chunk(2, -1)
        part.copy_(part * angles.cos()[:, None] + torch.cat((-second, first), -1) * angles.sin()[:, None])
    attended = [reference_attention(*own.split([4, 2, 2], 1), 0.2) for own in heads.split([7, 12])]
    expected = hidden + 0.3 * project(torch.cat(attended).flatten(1), "output")
    gate, up = project(normed(expected), "gate", "up").chunk(2, 1)
    expected += 0.3 * project(functional.silu(gate) * up, "down")

    sizes = {"heads": 4, "key_heads": 2, "head_size": 12, "scale": 0.2, "residual_scale": 0.3}
    blocks = NativeBlocks(
        [Block(**matrices, **sizes, attention_norm=norm, mlp_norm=norm, rotates=bool(rotary_size))]
    )
    blocks.attach([tuple(torch.empty(2, count, 2, 12))])
    adapter = blocks.adapter_table({matrices[name]: Lora(*factors[name]) for name in shapes})
    table = token_table([(array("q", range(7)), 0, 7), (array("q", range(7, count)), 0, 12)])
    blocks.run(hidden, angles.cos(), angles.sin(), table, [(adapter, 7, count)])
    torch.testing.assert_close(hidden, expected, atol=2e-5, rtol=0)


def test_4_bit_products_neither_overflow_nor_depend_on_the_other_rows():
    entries = torch.randint(16, (40, 512), dtype=torch.uint8)
    entries[0], entries[1] = 0, 15
    matrix = Matrix(Format.CODE4, entries, None, torch.ones(40, 8), torch.linspace(-1, 1, 16))
    spike = torch.randn(512).index_fill(0, torch.tensor(5), 3e4)
    extremes = [torch.ones(512), -torch.ones(512), torch.zeros(512), spike, 1e30 * spike, 1e-25 * spike]
    x = torch.cat([torch.stack(extremes), torch.randn(20, 512)])
    found, weight = matrix.multiply(x), matrix.unpacked().double()
    expected = x.double() @ weight.T
    assert ((found - expected).norm(dim=1) <= 2e-4 * expected.norm(dim=1)).all()
    assert torch.equal(found, torch.stack([matrix.multiply(row) for row in x]))
    x[7, 3], x[8, 70] = torch.nan, torch.inf
    assert (~matrix.multiply(x).isfinite()).all(1).nonzero().flatten().tolist() == [7, 8]
