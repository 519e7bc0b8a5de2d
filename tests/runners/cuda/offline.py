"""Compiles the kernels for real GPUs on a machine with none: python -m tests.runners.cuda.offline 75 86 90

The runner's own code launches them, so they get the arguments that they do on a GPU. It prints a line of JSON
for each launch. `--all` tries more shapes. TRITON_INTERPRET must not be set.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from endpoint.kernels.cuda import card, elementwise
from endpoint.kernels.cuda.attention import PagedAttention, Tiles
from endpoint.kernels.cuda.experts import multiply_experts
from endpoint.kernels.cuda.linear import TritonLinear, Weights
from endpoint.kernels.cuda.matmul import table_bytes

# The most that one program may have on a T4, on an A10G or L4, and on an H100.
SHARED_BYTES = {75: 64 * 1024, 86: 99 * 1024, 90: 227 * 1024}


class Driver:
    """Stands in for Triton's driver. Each capability is a device of its own, so that none shares kernels."""

    def __init__(self, capability):
        self.capability = capability
        self.dtype = torch.bfloat16 if capability >= 80 else torch.float16
        self.card = card.Card(80, SHARED_BYTES[capability], tensor_cores=True)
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


def attention(driver, heads, key_heads, size, *scoring):
    attend = PagedAttention(heads, key_heads, size, driver.card)
    stores = (driver.empty(4, key_heads, size), driver.empty(4, key_heads, size))
    tiles = Tiles(*(torch.zeros(4, dtype=torch.int64) for _ in range(3)))
    for tokens in (1, 512):
        attend(driver.empty(tokens, heads, size), stores, tiles, 0.1, *scoring)
    driver.report(f"attention {heads} {key_heads} {size}")


def linear(driver, inputs, outputs, four_bit, tokens, with_lora=True):
    weights = [Weights(None, inputs, size, None, driver.empty(size, inputs)) for size in outputs]
    code = torch.linspace(-1, 1, 16)
    if four_bit:
        parts = {"scales": torch.ones(64), "code": code, "scale_block": 64}
        weights = [each._replace(data=each.data.view(torch.int16), **parts) for each in weights]
    layer = TritonLinear(weights, 0, driver.dtype, driver.card)
    if four_bit and driver.card.tensor_cores:
        layer._table = table_bytes(code.to(driver.dtype))
    x = driver.empty(tokens, inputs)
    layer(x, torch.zeros(4, dtype=torch.int64)) if with_lora else layer.parts(x, None)
    driver.report(f"{'4-bit' if four_bit else 'plain'} {layer.tiling(tokens)} {tokens}")


def experts(driver, rows):
    routing = SimpleNamespace(order=torch.arange(rows), starts=torch.arange(9))
    code = torch.linspace(-1, 1, 16)
    table = table_bytes(code.to(driver.dtype))
    state = SimpleNamespace(shape=(256, 256), scales=torch.ones(64), code=code, table=table, blocksize=64)
    x = driver.empty(rows, 256)
    multiply_experts(driver.card, x, torch.empty((8, 2**15), dtype=torch.uint8), routing, state)
    multiply_experts(driver.card, x, driver.empty(8, 4, 256), routing)
    driver.report(f"experts {rows}")


def between_products(driver):
    """At the sizes of an 8B model."""
    norm = elementwise.Norm(driver.empty(4096), 1e-5)
    elementwise.add_norm(driver.empty(1, 4096), torch.empty(4, 1, 4096), 1.0, norm)
    elementwise.gated_silu(torch.empty(2, 1, 2 * 14336), driver.dtype)
    head_norms = elementwise.Norm(torch.empty(256), 1e-6)
    angles = (torch.empty(8, 64), torch.empty(8, 64))
    stores = (driver.empty(4, 8, 128), driver.empty(4, 8, 128))
    places = (torch.arange(1), torch.arange(1))
    elementwise.rotate_and_store(torch.empty(4, 1, 48 * 128), head_norms, angles, *places, stores)
    driver.report("between products")


def compile_for(capability, everything):
    driver = Driver(capability)
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = lambda kernel, grid: driver.launcher(kernel, grid)
    between_products(driver)
    attention(driver, 32, 8, 128, 4096, 50.0, driver.empty(32))
    linear(driver, 4096, (256, 64, 64), True, 1)
    linear(driver, 4096, (256,), False, 1)
    linear(driver, 256, (256, 64, 64), True, 512)
    experts(driver, 8)
    if not everything:
        return
    experts(driver, 512)
    for heads in ((32, 8, 128), (16, 8, 256), (8, 2, 512), (28, 4, 96), (71, 1, 64)):
        attention(driver, *heads)
    for four_bit in (True, False):
        for outputs in ((256,), (14336, 14336)):
            for tokens in (16, 32, 64, 128):
                linear(driver, 4096, outputs, four_bit, tokens)
        linear(driver, 4096, (256,), four_bit, 16, with_lora=False)
    # Triton makes a constant of an integer that equals 1.
    for tokens in (1, 512):
        linear(driver, 200, (1,), False, tokens)
    driver.dtype, driver.card = torch.float32, driver.card._replace(tensor_cores=False)
    attention(driver, 32, 8, 128)
    linear(driver, 256, (256, 64, 64), True, 64)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        if argument != "--all":
            compile_for(int(argument), "--all" in sys.argv)
