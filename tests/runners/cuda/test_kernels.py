"""Each kernel against torch."""

import random
import re
from array import array

import pytest
import torch

pytest.importorskip("triton")


from endpoint.kernels.cuda.attention import PagedAttention
from endpoint.kernels.cuda.card import Card
from endpoint.kernels.cuda.linear import Tiling, TritonLinear, Weights, lora_table
from endpoint.kernels.cuda.matmul import lookup_assembly, table_bytes
from endpoint.layers.attention import Attention, TorchAttention
from endpoint.layers.batch import RESERVED_SLOTS, ForwardBatch, Segment
from endpoint.layers.pool import Pool
from endpoint.runners.cuda.upload import Layout
from tests.runners.cuda.devices import DEVICE, HALF_TYPES, ON_GPU

pytestmark = [pytest.mark.gpu] if ON_GPU else []
DECODING = (16, [(0, 1), (300, 3), (64, 1)])
PREFILL = (128, [(0, 37), (150, 70), (9, 1)])


# How far rounding may move one token's result, as a share of its length.
ROUNDING = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def card_for(dtype):
    """The interpreter too gets the grids of a real card here."""
    return Card.of(DEVICE, dtype)._replace(processors=132)


def assert_rounded(found, expected):
    errors = (found.float() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1).clamp(min=1)
    assert errors.max() <= ROUNDING[found.dtype]


def uploaded(segments, size, tile_tokens, tables=None):
    batch = ForwardBatch.of(segments)
    layout = Layout(size, max(len(segments), len(batch.wanted)), tile_tokens)
    return layout.view(batch, layout.staged(batch, tables or {}, pinned=False).to(DEVICE), with_lora=True)


@pytest.mark.parametrize("trial", [DECODING, PREFILL], ids=["decoding", "prefill"])
@pytest.mark.parametrize(
    ("heads", "window", "cap", "has_sinks", "dtype"),
    [
        ((4, 2, 128), None, None, False, HALF_TYPES[-1]),
        ((7, 1, 24), 50, 2.0, False, torch.float32),
        ((2, 2, 16), 1, None, True, torch.float32),
        ((18, 1, 8), 70, 2.0, True, torch.float16),
    ],
)
def test_attention_reads_only_its_own_slots(trial, heads, window, cap, has_sinks, dtype):
    """They are scattered in a pool of NaN, so a stray read shows."""
    torch.manual_seed(0)
    size, sequences = trial
    used = sum(map(sum, sequences))
    free = (RESERVED_SLOTS + torch.randperm(2 * used)).tolist()
    stores = [
        torch.full((RESERVED_SLOTS + 2 * used, *heads[1:]), torch.nan, device=DEVICE).to(dtype) for _ in "kv"
    ]
    segments = []
    for cached, count in sequences:
        slots = array("q", (free.pop() for _ in range(cached + count)))
        for store in stores:
            store[slots.tolist()] = torch.randn_like(store[slots.tolist()])
        segments.append(Segment([0] * len(slots), slots, cached, count, 0, ""))
    queries = torch.randn((size, heads[0], heads[2]), device=DEVICE).to(dtype)
    sinks = 2 + torch.randn(heads[0], device=DEVICE) if has_sinks else None
    attention = PagedAttention(*heads, card_for(dtype))
    found = attention(
        queries, stores, uploaded(segments, size, attention.tile_tokens).tiles, 0.3, window, cap, sinks
    )

    pool, batch = Pool(0), ForwardBatch.of(segments).to(DEVICE)
    pool.layers[0] = [store.float().nan_to_num() for store in stores]
    layer = Attention(None, 0, True, *heads, 0.3, window, cap)
    tokens = len(batch.ids)
    assert_rounded(
        found[:tokens], TorchAttention(pool, batch)(layer, queries[:tokens].float(), None, None, sinks)
    )


def test_attention_reaches_slots_past_32_bits():
    far = 2**31 // 16 + 5
    if ON_GPU and torch.cuda.mem_get_info()[0] < 5 * 2**30:
        pytest.skip("needs 5 GB of free memory")
    # On a CPU only the pages that are written take memory.
    store = torch.empty((far + 1, 1, 16), dtype=torch.float16, device=DEVICE)
    store[far] = 3
    attention = PagedAttention(1, 1, 16, card_for(torch.float16))
    batch = uploaded([Segment([0], array("q", [far]), 0, 1, 0, "")], 1, attention.tile_tokens)
    assert attention(store.new_ones((1, 1, 16)), (store, store), batch.tiles, 1.0).unique().tolist() == [3]


def random_layer(inputs, outputs, dtype, biased=False, **quantization):
    """With its weights in float32."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit
    from bitsandbytes.nn import Linear4bit, Params4bit

    layer = torch.nn.Linear(inputs, outputs, bias=biased, dtype=dtype, device=DEVICE).requires_grad_(False)
    layer.weight.normal_(std=inputs**-0.5)
    if not quantization:
        return layer, layer.weight.float()
    packed, state = quantize_4bit(layer.weight.data, **quantization)
    quantized = Linear4bit(inputs, outputs, bias=False, compute_dtype=dtype, device="meta")
    quantized.weight = Params4bit(packed, quant_state=state, bnb_quantized=True, **quantization)
    quantized.bias = layer.bias
    return quantized, dequantize_4bit(packed, state).float()


NF4 = {"quant_type": "nf4", "blocksize": 64}
NESTED = NF4 | {"blocksize": 128, "compress_statistics": True}


@pytest.mark.parametrize(
    ("inputs", "outputs", "options", "tiling", "tokens"),
    [
        (200, (72, 24, 8), {"biased": True}, Tiling(64, 128, 4, 2, splits=2), 5),
        (100, (1,), {}, Tiling(32, 64, 4, 2, splits=4), 150),
        (200, (72, 24), {"biased": True}, None, 150),
        (192, (72, 24, 8), NF4 | {"biased": True}, Tiling(64, 128, 4, 2, splits=2), 20),
        (192, (40,), NESTED, Tiling(64, 64, 4, 2), 1),
        (64, (40, 40), NF4 | {"quant_type": "fp4"}, Tiling(64, 128, 4, 2), 3),
        (192, (72, 24), NESTED | {"biased": True}, None, 5),
        (2112, (24,), NF4, "its own", 20),
    ],
)
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_linear_layer_gives_each_token_its_own_lora(inputs, outputs, options, tiling, tokens, dtype):
    """A third of the tokens has each of two LoRAs, and a third none."""
    torch.manual_seed(0)
    layers = [random_layer(inputs, size, dtype, **options) for size in outputs]
    weights = [Weights.of(layer, inputs, len(plain), dtype) for layer, plain in layers]
    assert all(each.data is not None for each in weights)
    linear = TritonLinear(weights, 0, dtype, card_for(dtype))
    if tiling != "its own":
        linear.tiling = lambda tokens: tiling
    x = torch.randn((tokens, inputs), device=DEVICE).to(dtype)
    expected = [x.float() @ plain.T + (0 if layer.bias is None else layer.bias) for layer, plain in layers]
    third = -(-tokens // 3)
    entries, kept = [2], []
    for rank, start, stop in ((16, 0, third), (70, third, min(tokens, 2 * third))):
        factors = {
            index: [
                torch.randn((rank, each), device=DEVICE) * spread**-0.5
                for each, spread in ((inputs, inputs), (size, rank))
            ]
            for index, size in enumerate(outputs)
        }
        kept.append((factors, lora_table(factors, len(outputs), DEVICE)))
        entries += (kept[-1][1].data_ptr(), start, stop)
        for own, (down, up) in zip(expected, factors.values(), strict=True):
            own[start:stop] += x[start:stop].float() @ down.T @ up
    assert_rounded(linear(x, torch.tensor(entries, device=DEVICE)), torch.cat(expected, 1))


def test_the_assembly_looks_up_every_nibble():
    """The interpreter cannot run PTX, so its few instructions are played here."""
    code = torch.randn(16, generator=torch.Generator().manual_seed(0)).bfloat16()
    bits_of = [bits & 0xFFFF for bits in code.view(torch.int16).tolist()]
    table = [number & 0xFFFFFFFF for number in table_bytes(code).tolist()]

    def permute(low, high, picks):
        assert not picks & 0x8888, "that bit would copy a byte's sign"
        return sum(((high << 32 | low) >> 8 * (picks >> 4 * at & 7) & 255) << 8 * at for at in range(4))

    def logic(a, b, c, table):
        bits = ((a >> at & 1) << 2 | (b >> at & 1) << 1 | c >> at & 1 for at in range(32))
        return sum((table >> row & 1) << at for at, row in enumerate(bits))

    operations = {"and": int.__and__, "shr": int.__rshift__, "lop3": logic, "prmt": permute}
    rng = random.Random(0)
    for plane in range(4):
        instructions = re.findall(r"(and|shr|lop3|prmt)\.\w+ (\S+), ([^;]+);", lookup_assembly(plane))
        for words in (rng.getrandbits(32) for _ in range(100)):
            registers = {"$1": words} | {f"${2 + at}": table[at // 2] for at in range(16)}
            for name, target, sources in instructions:
                values = [
                    registers[each] if each in registers else int(each, 0) for each in sources.split(", ")
                ]
                registers[target] = operations[name](*values)
            # bitsandbytes keeps the first of two weights in a byte's high nibble.
            nibbles = [nibble for byte in words.to_bytes(4, "little") for nibble in divmod(byte, 16)]
            assert registers["$0"] == bits_of[nibbles[plane]] | bits_of[nibbles[4 + plane]] << 16


@pytest.mark.parametrize("tile_tokens", [(1, 1), (2, 18), (4, 32), (16, 128)])
def test_the_tiles_of_any_batch_cover_each_token_once(tile_tokens):
    rng = random.Random(0)
    tokens = list(range(2000))
    slots = array("q", tokens)
    for _ in range(25):
        counts = rng.choice([[1], [1, 2 * tile_tokens[0]], [2 * tile_tokens[0] + 1], [1, 3, 40, 900]])
        segments = [
            Segment(tokens, slots, rng.randrange(1000), count, rng.choice([0, 1, count]), rng.choice("ab"))
            for count in rng.choices(counts, k=rng.choice([1, 5, 300 if max(counts) < 900 else 9]))
        ]
        size = sum(segment.count for segment in segments) + rng.choice([0, 1, 100])
        batch = uploaded(segments, size, tile_tokens, {"a": 1234})
        sections = (batch.ids, batch.positions, batch.slots, batch.lora_tables, *batch.tiles)
        assert all(section.data_ptr() % 16 == 0 for section in sections)
        covered = []
        histories, written = batch.tiles.histories.tolist(), batch.slots.tolist()
        for history, first, count, start in torch.cat(batch.tiles[:2]).view(-1, 4).tolist():
            covered += range(first, first + count)
            if start >= 0:
                assert histories[history + start : history + start + count] == written[first : first + count]
        assert sorted(covered) == list(range(size))
        assert batch.positions[batch.wanted].tolist() == [
            at for each in segments for at in range(each.end - each.logit_rows, each.end)
        ]
