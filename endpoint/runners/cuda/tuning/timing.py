"""Timing each way to make a product, on random weights, and keeping the fastest that is right."""

import math
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from triton import cdiv, next_power_of_2

from endpoint.errors import UnavailableError
from endpoint.runners.cuda.products import (
    TOKEN_CLASSES,
    Method,
    Product,
    ProductShape,
    ProductTiling,
    lora_table,
    token_block,
)
from endpoint.runners.cuda.tuning.choice import KernelNeeds
from endpoint.runners.cuda.tuning.comparison import fault_of
from endpoint.runners.stock.graphs import Recorder, waits_on_device

PLAIN_TILINGS = (ProductTiling(64, 128, 4, 4), ProductTiling(32, 128, 4, 3))
FOUR_BIT_TILINGS = (ProductTiling(64, 256, 4, 3), ProductTiling(32, 256, 2, 3), ProductTiling(128, 128, 4, 3))
# Copies of the weights take turns, up to this many bytes, so that none is still in the card's cache.
_PAST_THE_CACHE = 2**28


class Stopwatch:
    """Times work as a CUDA graph replays it, where launching a kernel costs the host nothing."""

    def __init__(self, device: torch.device) -> None:
        self._recorder = Recorder(device) if device.type == "cuda" else None
        # Freeing a graph may free what the next one shares with it, such as cuBLAS's workspace.
        self._replays: list[Callable[[], None]] = []

    def seconds(self, run: Callable[[], None]) -> float:
        if self._recorder and waits_on_device(run):
            # It could not be recorded, which would cost every other kernel of the pass its graph.
            return math.inf
        replay = self._recorder.record(run) if self._recorder else run
        self._replays.append(replay)
        times = []
        for _ in range(5 if self._recorder else 1):
            self._wait()
            start = time.perf_counter()
            replay()
            self._wait()
            times.append(time.perf_counter() - start)
        return min(times)

    def _wait(self) -> None:
        if self._recorder:
            torch.cuda.synchronize()


class RandomProduct:
    """A product of some shape with random weights, and two LoRAs for it."""

    def __init__(self, shape: ProductShape, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device
        self.product = Product(
            [_random_layer(shape, size, dtype, device) for size in shape.outputs], 0, dtype
        )

    def add_loras(self) -> None:
        shape = self.product.shape
        self._factors = [
            {
                layer: (
                    self._random(rank, shape.inputs),
                    self._random(rank, outputs) * (outputs / rank) ** 0.5,
                )
                for layer, outputs in enumerate(shape.outputs)
            }
            for rank in (16, 70)
        ]
        self._tables = [lora_table(own, len(shape.outputs), self._device) for own in self._factors]

    def adapters(self, spans: list[range]) -> Tensor:
        entries = [len(spans)]
        for table, span in zip(self._tables, spans, strict=False):
            entries += (table.data_ptr(), span.start, span.stop)
        return torch.tensor(entries, device=self._device)

    def inputs(self, tokens: int) -> Tensor:
        return torch.randn((tokens, self.product.shape.inputs), device=self._device).to(self._dtype)

    def both_ways(self, method: Method, tokens: int, with_lora: bool) -> tuple[Tensor, Tensor]:
        """The product's result and torch's. A third of the tokens has each LoRA, and a third none."""
        x = self.inputs(tokens)
        third = cdiv(tokens, 3)
        spans = [range(third), range(third, min(tokens, 2 * third))] if with_lora else []
        expected = []
        for index, layer in enumerate(self.product.layers):
            bias = None if layer.bias is None else layer.bias.float()
            own = nn.functional.linear(x.float(), _float_weights(layer), bias)
            for factors, span in zip(self._factors, spans, strict=False):
                down, up = factors[index]
                own[span.start : span.stop] += x[span.start : span.stop].float() @ down.T @ up
            expected.append(own)
        self.product.methods = dict.fromkeys(TOKEN_CLASSES, method)
        return self.product.whole(x, self.adapters(spans) if with_lora else None), torch.cat(expected, 1)

    def _random(self, rows: int, columns: int) -> Tensor:
        return torch.randn((rows, columns), device=self._device) * columns**-0.5


def choose_methods(needs: KernelNeeds, shape: ProductShape, stopwatch: Stopwatch) -> dict[int, Method]:
    """By token class. Raises `UnavailableError` if even the libraries' product is wrong with our LoRA."""
    trial = RandomProduct(shape, needs.dtype, needs.device)
    trial.add_loras()
    for tokens in (3, TOKEN_CLASSES[-1] + 16):
        if fault := fault_of("cublas", partial(trial.both_ways, "cublas", tokens, True)):
            raise UnavailableError(f"a product of {shape.inputs} inputs with a LoRA does not work: {fault}")
    if shape.storage == "other":
        return {}

    copies = 1
    if needs.device.type == "cuda":
        bytes_per_weight = needs.dtype.itemsize if shape.storage == "plain" else 0.5
        copies = min(32, cdiv(_PAST_THE_CACHE, int(shape.inputs * sum(shape.outputs) * bytes_per_weight)))
    products = [RandomProduct(shape, needs.dtype, needs.device).product for _ in range(max(2, copies))]

    def run_all(x: Tensor, adapters: Tensor | None, method: Method) -> None:
        for product in products:
            product.methods = dict.fromkeys(TOKEN_CLASSES, method)
            (product.parts if needs.fused else product.whole)(x, adapters)

    chosen: dict[int, Method] = {}
    for tokens in TOKEN_CLASSES:
        x = trial.inputs(tokens)
        adapters = trial.adapters([range(tokens)]) if needs.with_lora else None
        seconds = {
            method: stopwatch.seconds(partial(run_all, x, adapters, method)) / len(products)
            for method in _candidates(needs, trial.product, tokens)
            if not fault_of(method, partial(trial.both_ways, method, tokens, needs.with_lora))
        }
        # Adapters come and go, so the choice must be right with a LoRA and without.
        for method in sorted(seconds, key=seconds.__getitem__):
            if not fault_of(method, partial(trial.both_ways, method, tokens, not needs.with_lora)):
                chosen[tokens] = method
                print(f"{shape}, {tokens} tokens: {method}, {1e6 * seconds[method]:.1f} µs", file=sys.stderr)
                break
    return chosen


def _candidates(needs: KernelNeeds, product: Product, tokens: int) -> list[Method]:
    shape = product.shape
    methods: list[Method] = ["cublas"]
    if shape.scale_block and not shape.computes_in_other_dtype:
        methods.append("module")
    if needs.libraries_only or not needs.has_tensor_cores:
        return methods
    processors = 1
    if needs.device.type == "cuda":
        processors = torch.cuda.get_device_properties(needs.device).multi_processor_count
    for tiling in FOUR_BIT_TILINGS if shape.scale_block else PLAIN_TILINGS:
        programs = product.column_blocks(tiling.columns) * cdiv(tokens, token_block(tokens))
        # Splitting the inputs gives every processor work, at the price of partial sums to write and read.
        most = min(8 if tokens <= 64 else 2, next_power_of_2(cdiv(shape.inputs, 4 * tiling.depth)))
        splits = {min(most, next_power_of_2(cdiv(each * processors, programs))) for each in (1, 3, 8)}
        methods += [tiling._replace(splits=count) for count in sorted(splits)]
    return methods


def _random_layer(shape: ProductShape, outputs: int, dtype: torch.dtype, device: torch.device) -> Any:
    weights = torch.randn((outputs, shape.inputs), dtype=dtype, device=device).mul_(shape.inputs**-0.5)
    layer: Any
    if shape.scale_block:
        from bitsandbytes.functional import quantize_4bit
        from bitsandbytes.nn import Linear4bit, Params4bit

        options = {
            "blocksize": shape.scale_block,
            "compress_statistics": shape.nested,
            "quant_type": shape.storage,
        }
        packed, state = quantize_4bit(weights, **options)
        layer = Linear4bit(shape.inputs, outputs, bias=False, compute_dtype=dtype, device="meta")
        layer.weight = Params4bit(
            packed, requires_grad=False, quant_state=state, bnb_quantized=True, **options
        )
    else:
        layer = nn.Linear(shape.inputs, outputs, bias=False, device="meta")
        layer.weight = nn.Parameter(weights, requires_grad=False)
    if shape.biased:
        layer.bias = nn.Parameter(torch.randn(outputs, dtype=dtype, device=device), requires_grad=False)
    return layer


def _float_weights(layer: Any) -> Tensor:
    if type(layer) is nn.Linear:
        return layer.weight.float()
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()
