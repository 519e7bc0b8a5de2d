"""The sizes that `--shape` names, under the names of transformers' config."""

from typing import NamedTuple


class LlamaSizes(NamedTuple):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int


SHAPES = {
    "8b": LlamaSizes(128256, 4096, 14336, 32, 32, 8),
    "1b": LlamaSizes(128256, 2048, 8192, 16, 32, 8),
    "tiny": LlamaSizes(512, 64, 128, 1, 2, 1),
}
