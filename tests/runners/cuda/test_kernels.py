"""Each kernel against torch."""

import random
import re
from array import array

import pytest
import torch

pytest.importorskip("triton")

from endpoint.kernels.cuda.matmul import lookup_assembly, lookup_table
from endpoint.runners.cuda import budget, pool_attention, products
from endpoint.runners.cuda.batch import MOST_ROWS, BatchBuffer, TileSizes
from endpoint.runners.cuda.pool_attention import NARROW_TILINGS, WIDE_TILINGS, Heads, PoolAttention, Scoring
from endpoint.runners.cuda.products import ProductShape, ProductTiling
from endpoint.runners.cuda.tuning.comparison import fault_of
from endpoint.runners.cuda.tuning.tilings import attend_both_ways
from endpoint.runners.cuda.tuning.timing import RandomProduct
from endpoint.runners.interface import Segment
from tests.runners.cuda.devices import DEVICE, HALF_TYPES, ON_GPU

pytestmark = [pytest.mark.gpu] if ON_GPU else []
CPU = torch.device("cpu")
DECODING = (16, [(0, 1), (300, 3), (64, 1)])
PREFILL = (128, [(0, 37), (150, 70), (9, 1)])


@pytest.mark.parametrize("trial", [DECODING, PREFILL], ids=["decoding", "prefill"])
@pytest.mark.parametrize(
    ("heads", "window", "cap", "has_sinks", "dtype"),
    [
        (Heads(4, 2, 128), None, None, False, HALF_TYPES[-1]),
        (Heads(7, 1, 24), 50, 2.0, False, torch.float32),
        (Heads(2, 2, 16), 1, None, True, torch.float32),
        (Heads(18, 1, 8), 70, 2.0, True, torch.float16),
    ],
)
def test_attention_reads_only_its_own_slots(trial, heads, window, cap, has_sinks, dtype):
    torch.manual_seed(0)
    sinks = 2 + torch.randn(heads.queries, device=DEVICE) if has_sinks else None
    attention = PoolAttention(heads, NARROW_TILINGS[1], WIDE_TILINGS[2])
    scoring = Scoring(0.3, window, cap, sinks)
    assert fault_of("", lambda: attend_both_ways(attention, dtype, DEVICE, trial, scoring)) is None


def test_attention_reaches_slots_past_32_bits():
    heads = Heads(1, 1, 16)
    far = 2**31 // heads.size + 5
    if ON_GPU and torch.cuda.mem_get_info()[0] < 5 * 2**30:
        pytest.skip("needs 5 GB of free memory")
    # On a CPU only the pages that are written take memory.
    store = torch.empty((far + 1, 1, heads.size), dtype=torch.float16, device=DEVICE)
    store[far] = 3
    attention = PoolAttention(heads, NARROW_TILINGS[0], WIDE_TILINGS[0])
    buffer = BatchBuffer([1], attention.tile_sizes, 8, DEVICE)
    buffer.upload([Segment([0], array("q", [far]), 0, 1, 0, "")], 1, {})
    mixed = attention(store.new_ones((1, 1, heads.size)), (store, store), buffer.batches[1], Scoring(1.0))
    assert mixed.unique().tolist() == [3]


@pytest.mark.parametrize(
    ("shape", "method", "tokens"),
    [
        (ProductShape(200, (72, 24, 8), "plain", 0, True), ProductTiling(64, 128, 4, 2, splits=2), 5),
        (ProductShape(100, (1,), "plain", 0, False), ProductTiling(32, 64, 4, 2, splits=4), 150),
        (ProductShape(200, (72, 24), "plain", 0, True), "cublas", 150),
        (ProductShape(192, (72, 24, 8), "nf4", 64, True), ProductTiling(64, 128, 4, 2, splits=2), 20),
        (ProductShape(192, (40,), "nf4", 128, False, nested=True), ProductTiling(64, 64, 4, 2), 1),
        (ProductShape(64, (40, 40), "fp4", 64, False), ProductTiling(64, 128, 4, 2), 3),
        (ProductShape(192, (72, 24), "nf4", 128, True, nested=True), "cublas", 5),
    ],
)
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_product_gives_each_token_its_own_lora(shape, method, tokens, dtype):
    torch.manual_seed(0)
    trial = RandomProduct(shape, dtype, DEVICE)
    assert trial.product.shape == shape
    trial.add_loras()
    assert fault_of(method, lambda: trial.both_ways(method, tokens, with_lora=True)) is None


def test_the_grids_of_a_gpu_give_the_same_results(monkeypatch):
    """The interpreter otherwise gets fewer and larger programs."""
    torch.manual_seed(0)
    trial = RandomProduct(ProductShape(320, (24,), "nf4", 64, False), torch.float16, DEVICE)
    trial.add_loras()
    monkeypatch.setattr(products, "INTERPRETED", False)
    monkeypatch.setattr(pool_attention, "INTERPRETED", False)
    assert fault_of("", lambda: trial.both_ways(ProductTiling(32, 64, 2, 2, splits=4), 20, True)) is None
    attention = PoolAttention(Heads(2, 1, 16), NARROW_TILINGS[2], WIDE_TILINGS[0])
    decoding = (4, [(300, 2), (3, 1)])
    assert (
        fault_of("", lambda: attend_both_ways(attention, torch.float16, DEVICE, decoding, Scoring(0.3)))
        is None
    )


def test_the_assembly_looks_up_every_nibble():
    """The interpreter cannot run PTX, so its few instructions are played here."""
    code = torch.randn(16, generator=torch.Generator().manual_seed(0)).bfloat16()
    bits_of = [bits & 0xFFFF for bits in code.view(torch.int16).tolist()]
    table = [number & 0xFFFFFFFF for number in lookup_table(code).tolist()]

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


@pytest.mark.parametrize("tiles", [TileSizes(1, 1), TileSizes(2, 18), TileSizes(4, 32), TileSizes(16, 128)])
def test_any_batch_is_cut_into_passes_whose_tiles_cover_each_token_once(tiles):
    rng = random.Random(0)
    sizes = budget.pass_sizes(600)
    buffer = BatchBuffer(sizes, tiles, 2000, CPU)
    tokens = list(range(2000))
    slots = array("q", tokens)
    for _ in range(25):
        counts = rng.choice([[1], [1, 2 * tiles.narrow], [2 * tiles.narrow + 1], [1, 3, 40, 900]])
        segments = []
        for count in rng.choices(counts, k=rng.choice([1, 5, 300 if max(counts) < 900 else 9])):
            logit_rows = rng.choice([0, 1, count])
            segments.append(Segment(tokens, slots, rng.randrange(1000), count, logit_rows, rng.choice("ab")))
        wanted_positions = []
        for members in buffer.passes(segments):
            size = next(size for size in sizes if size >= sum(segment.count for segment in members))
            uploaded = buffer.upload(members, size, {"a": 1234})
            batch = buffer.batches[size]
            assert uploaded.logit_rows <= MOST_ROWS
            assert all(section.data_ptr() % 16 == 0 for section in batch)
            wanted_positions += batch.positions[batch.wanted[: uploaded.logit_rows]].tolist()
            covered = []
            histories = batch.histories[: sum(segment.end for segment in members)].numpy()
            written = batch.slots.tolist()
            for history, first, count, start in torch.cat(batch[5:7]).view(-1, 4).tolist():
                covered += range(first, first + count)
                if start >= 0:
                    assert histories[history + start :][:count].tolist() == written[first : first + count]
            assert sorted(covered) == list(range(size))
        assert wanted_positions == [
            at for each in segments for at in range(each.end - each.logit_rows, each.end)
        ]


@pytest.mark.parametrize("nested", [False, True])
def test_an_8b_adapter_leaves_a_16_gb_card_a_pool_for_several_whole_contexts(nested):
    """Llama 3's sizes on a T4, which shows 15,360 MiB, of which CUDA's context takes up to 600."""
    width, feed, layers, vocabulary = 4096, 14336, 32, 128_256
    projections = [(width, width)] * 2 + [(width, 1024)] * 2 + [(width, feed)] * 3
    weights = layers * sum(inputs * outputs for inputs, outputs in projections)
    # Nested scales are held as stored, a byte each, and decoded.
    scales = weights // 64 * (5 if nested else 4)
    rank_64_lora = layers * 64 * 4 * sum(map(sum, projections))
    held = weights // 2 + scales + 2 * vocabulary * width * 2 + rank_64_lora
    model = budget.ModelSizes(2 * layers * 1024 * 2, 2, width + 2 * feed, width * feed, vocabulary)
    free = (15_360 - 600) * 2**20 - held
    largest = budget.pass_sizes(2048 + MOST_ROWS)[-1]
    slots = budget.pool_slots(free, model, largest)
    assert slots >= 4 * 8192
    assert slots * model.bytes_per_slot + budget.working_bytes(model, largest) < free
