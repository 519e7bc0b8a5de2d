"""Runners to call directly."""

import torch

from endpoint.runners.build import build_runner
from endpoint.settings import Settings


def runner_of(handler):
    """No request may run while it is used."""
    return handler.service._engine.backend._runner


@torch.inference_mode()
def runner_for(loaded, image_prompt=None, **settings):
    settings = Settings(**{"cache_tokens": 2000} | settings)
    return build_runner(loaded, settings, loaded.context_length, image_prompt)[0]
