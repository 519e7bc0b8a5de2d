"""Serve a fine-tuned language model whose output always parses."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from endpoint.errors import GenerationError, OverloadedError, RequestError, SetupError

if TYPE_CHECKING:
    from endpoint.handler import EndpointHandler
    from endpoint.processors import AlignedLogitsProcessor, GrammarLogitsProcessor

__version__ = "0.2.0"
__all__ = [
    "AlignedLogitsProcessor",
    "EndpointHandler",
    "GenerationError",
    "GrammarLogitsProcessor",
    "OverloadedError",
    "RequestError",
    "SetupError",
]

# Imported on first use, so that `endpoint --help` and the client do not wait for torch.
_HEAVY = {
    "AlignedLogitsProcessor": "endpoint.processors",
    "GrammarLogitsProcessor": "endpoint.processors",
    "EndpointHandler": "endpoint.handler",
}


def __getattr__(name: str) -> Any:
    if name in _HEAVY:
        return getattr(import_module(_HEAVY[name]), name)
    raise AttributeError(f"module 'endpoint' has no attribute {name!r}")
