"""Every difference between transformers 4.51, in the stock Inference Endpoints image, and 5.x."""

from typing import Any

import transformers

OLD_STACK = int(transformers.__version__.split(".")[0]) < 5


class CacheBase(transformers.Cache):
    """A cache that keeps no layer objects, which 5.x wants listed and 4.51 does not know."""

    def __init__(self) -> None:
        if OLD_STACK:
            super().__init__()
        else:
            super().__init__(layers=[])


def trims_sliding_masks(config: Any) -> bool:
    """Whether sliding layers cut their mask to the window, and so cannot be handed a full history."""
    return OLD_STACK and getattr(config, "cache_implementation", None) in ("hybrid", "hybrid_chunked")


def rope_options(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_scaling" if OLD_STACK else "rope_parameters", None) or {}
