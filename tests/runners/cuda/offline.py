"""Compiles the kernels for real GPUs on a machine with none: python -m tests.runners.cuda.offline 75 86 90

The runner's own code launches them, so they get the arguments that they do on a GPU. It prints a line of JSON
for each launch. `--all` tries every tiling that the child process may. TRITON_INTERPRET must not be set.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from endpoint.runners.cuda import layer_ops
from endpoint.runners.cuda.batch import BatchBuffer
from endpoint.runners.cuda.pool_attention import NARROW_TILINGS, WIDE_TILINGS, Heads, PoolAttention, Scoring
from endpoint.runners.cuda.products import TOKEN_CLASSES, Product
from endpoint.runners.cuda.tuning.timing import FOUR_BIT_TILINGS, PLAIN_TILINGS

# The most that one program may have on a T4, on an A10G or L4, and on an H100.
SHARED_BYTES = {75: 64 * 1024, 86: 99 * 1024, 90: 227 * 1024}
CPU = torch.device("cpu")


class Card:
    """Stands in for Triton's driver. Each capability is a device of its own, so that none shares kernels."""

    def __init__(self, capability):
        self.capability = capability
        self.dtype = torch.bfloat16 if capability >= 80 else torch.float16
        self.launched = []

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launcher(self, kernel, grid):
        return lambda *args, **kwargs: self.launched.append(
            kernel.run(*args, grid=grid, warmup=True, **kwargs)
        )

    def report(self, case):
        for kernel in self.launched:
            ptx = kernel.asm["ptx"]
            facts = {"capability": self.capability, "case": case, "kernel": kernel.name}
            facts |= {
                "shared": kernel.metadata.shared,
                "tensor_cores": "mma" in ptx,
                "prefetch": "cp.async" in ptx,
            }
            print(json.dumps(facts), flush=True)
        self.launched.clear()

    def empty(self, *shape):
        return torch.empty(shape, dtype=self.dtype)


class Linear4bit:
    """All that a product reads of bitsandbytes' layer, whose import takes seconds."""

    def __init__(self, inputs, outputs):
        self.in_features = inputs
        self.out_features = outputs
        state = {"absmax": torch.ones(inputs * outputs // 64), "code": torch.linspace(-1, 1, 16)}
        self.weight = SimpleNamespace(
            data=torch.zeros(inputs * outputs // 2, dtype=torch.uint8),
            quant_state=SimpleNamespace(**state, blocksize=64, nested=False, quant_type="nf4"),
        )


def attention(card, heads, scoring, first=0):
    """As the child process does, it takes the first tilings that fit."""
    stores = (card.empty(4, heads.keys, heads.size), card.empty(4, heads.keys, heads.size))

    def fits(narrow, wide, tokens):
        card.launched.clear()
        attend = PoolAttention(heads, narrow, wide)
        batch = BatchBuffer([tokens], attend.tile_sizes, 8, CPU).batches[tokens]
        attend(card.empty(tokens, heads.queries, heads.size), stores, batch, scoring)
        return all(kernel.metadata.shared <= SHARED_BYTES[card.capability] for kernel in card.launched)

    narrow = next(tiling for tiling in NARROW_TILINGS[first:] if fits(tiling, WIDE_TILINGS[-1], 1))
    card.report(f"{heads} {narrow}")
    wide = next(tiling for tiling in WIDE_TILINGS[first:] if fits(narrow, tiling, 512))
    card.report(f"{heads} {wide}")


def product(card, layers, method, tokens, with_lora=True):
    made = Product(layers, 0, card.dtype)
    made.methods = dict.fromkeys(TOKEN_CLASSES, method)
    made.whole(
        card.empty(tokens, made.shape.inputs), torch.zeros(4, dtype=torch.int64) if with_lora else None
    )
    card.report(f"{made.shape.storage} {method} {tokens}")


def between_products(card):
    """At the sizes of an 8B model."""
    norm = SimpleNamespace(weight=card.empty(4096), epsilon=1e-5)
    layer_ops.add_norm(card.empty(1, 4096), torch.empty(4, 1, 4096), norm, card.empty(1, 4096))
    layer_ops.gated_silu(torch.empty(2, 1, 2 * 14336), card.dtype)
    batch = SimpleNamespace(positions=torch.arange(1), slots=torch.arange(1))
    head_norms = SimpleNamespace(weight=torch.empty(256), epsilon=1e-6)
    angles = (torch.empty(8, 64), torch.empty(8, 64))
    stores = (card.empty(4, 8, 128), card.empty(4, 8, 128))
    layer_ops.rotate_and_store(torch.empty(4, 1, 48 * 128), head_norms, angles, batch, stores)
    card.report("between products")


def compile_for(capability, everything):
    card = Card(capability)
    triton.runtime.driver.set_active(card)
    triton.JITFunction.__getitem__ = lambda kernel, grid: card.launcher(kernel, grid)
    four_bit = [Linear4bit(256, outputs) for outputs in (256, 64, 64)]
    plain = [torch.nn.Linear(256, 256, dtype=card.dtype).requires_grad_(False)]
    between_products(card)
    attention(card, Heads(32, 8, 128), Scoring(0.1, 4096, 50.0, card.empty(32)))
    product(card, four_bit, FOUR_BIT_TILINGS[0]._replace(splits=4), 1)
    product(card, plain, PLAIN_TILINGS[0]._replace(splits=4), 1)
    product(card, four_bit, "cublas", 16)
    if not everything:
        return
    for heads in (Heads(32, 8, 128), Heads(16, 8, 256), Heads(28, 4, 96), Heads(71, 1, 64)):
        attention(card, heads, Scoring(0.1))
    for layers, tilings in ((four_bit, FOUR_BIT_TILINGS), (plain, PLAIN_TILINGS)):
        for tiling in tilings:
            for tokens in (16, 32, 64):
                product(card, layers, tiling, tokens)
        product(card, layers, tilings[0], 16, with_lora=False)
    product(card, four_bit, "cublas", 512)
    # Triton makes a constant of an integer that equals 1.
    single = [torch.nn.Linear(200, 1, dtype=card.dtype).requires_grad_(False)]
    for method in (PLAIN_TILINGS[0], "cublas"):
        product(card, single, method, 1)
    card.dtype = torch.float32
    attention(card, Heads(32, 8, 128), Scoring(0.1), first=-1)
    product(card, four_bit, "cublas", 64)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        if argument != "--all":
            compile_for(int(argument), "--all" in sys.argv)
