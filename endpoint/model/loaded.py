"""What loading gives the rest of the package."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from endpoint.request import Sampling

BASE = "base"


class Adapters(Protocol):
    """The LoRAs over one base model. A model with none has only `BASE`."""

    # What a request gets when it names no adapter.
    default: str
    # Every name that a request may give, `BASE` included unless the adapter changed the base's weights.
    names: tuple[str, ...]
    # Whether one forward pass can serve rows with different adapters.
    mixable: bool
    # Prompt-learning adapters add tokens of their own, which only `generate` accounts for.
    adds_tokens: bool
    # The adapters that one compiled graph serves, `default` among them.
    numbers: Mapping[str, int]

    def resolve(self, name: str | None) -> str:
        """Raises `RequestError`, listing the known names, for an unknown one."""

    def applied(self, rows: Sequence[str]) -> AbstractContextManager[None]:
        """Inside, the model runs row i of a batch with adapter `rows[i]`. For the model thread only."""

    def applied_by_number(self, rows: torch.Tensor) -> AbstractContextManager[None]:
        """`applied` for a tensor of `numbers` on the device. The same operators run whatever it holds."""


@dataclass(frozen=True)
class LoadedModel:
    # In eval mode, with adapters in place: call it, or its `generate`, inside `adapters.applied`.
    model: Any
    tokenizer: Any
    # Only for a model that takes images.
    processor: Any | None
    adapters: Adapters
    name: str
    end_tokens: frozenset[int]
    # The width of the logits, which may differ from the tokenizer's size in either direction.
    vocab_size: int
    context_length: int
    # What the checkpoint's generation config states itself, without the library's defaults.
    default_sampling: Sampling
    # Where inputs go.
    device: torch.device
    dtype: torch.dtype
    # For each adapter name, a digest that changes with the weights, their precision and the tokenizer.
    fingerprints: Mapping[str, str]
    # For `info()`: base_model, tokenizer, quantization, dtype, device, model_sha and so on. No secrets.
    facts: Mapping[str, Any]
