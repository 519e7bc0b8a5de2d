"""What loading gives the rest of the package."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from endpoint.model.adapters.registry import AdapterRegistry
from endpoint.model.decision_config import DecisionConfig
from endpoint.request import Sampling


@dataclass(frozen=True)
class LoadedModel:
    # In eval mode, with adapters in place: call it, or its `generate`, inside `adapters.applied`.
    model: Any
    tokenizer: Any
    # Only for a model that takes images.
    processor: Any | None
    adapters: AdapterRegistry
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
    # Why the C kernels do not run the model, or None if they do.
    native_off: str | None
    # For `info()`: base_model, tokenizer, quantization, dtype, device, model_sha and so on. No secrets.
    facts: Mapping[str, Any]
    # The base's, if it was trained for decisions. An adapter may have its own.
    decision_config: DecisionConfig | None = None

    @property
    def fingerprints(self) -> Mapping[str, str]:
        return self.adapters.fingerprints
