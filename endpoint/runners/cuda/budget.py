"""How much of a GPU's free memory the pool may take, and which sizes of pass there are."""

from typing import NamedTuple

from endpoint.runners.cuda.batch import MOST_ROWS

_MB = 2**20
# A pass is padded to one of these. They are close together where a token costs more than reading the weights.
_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144)
# A larger pass is no faster for each token, and could overflow the kernels' offsets of 32 bits.
_LARGEST_PASS = 8192


class ModelSizes(NamedTuple):
    """What a model needs beside its weights."""

    bytes_per_slot: int
    bytes_per_number: int
    # The inputs and outputs of its widest product together, and the weights of its largest 4-bit layer.
    widest_product: int
    largest_4bit_layer: int
    vocabulary: int


def pass_sizes(most_tokens: int) -> list[int]:
    largest = min(most_tokens + -most_tokens % 16, _LARGEST_PASS)
    return [size for size in _SIZES if size < largest] + [largest]


def working_bytes(model: ModelSizes, largest_pass: int) -> int:
    """What serving takes beside the weights and the pool."""
    # A feed-forward layer that is not fused keeps four of its wide tensors alive at once.
    activations = 4 * largest_pass * model.widest_product * model.bytes_per_number
    decoded_weights = model.largest_4bit_layer * model.bytes_per_number
    # Float32 logits, and the sampler's few copies of them.
    logits = 6 * MOST_ROWS * model.vocabulary * 4
    # The graphs themselves, the kernels' code and cuBLAS's workspaces.
    overhead = 512 * _MB
    return activations + decoded_weights + logits + overhead


def pool_slots(free_bytes: int, model: ModelSizes, largest_pass: int) -> int:
    """The rest is for adapters that are loaded later, and for the stock passes that serve images."""
    spare = free_bytes - working_bytes(model, largest_pass)
    return max(0, int(0.85 * spare) // model.bytes_per_slot)
