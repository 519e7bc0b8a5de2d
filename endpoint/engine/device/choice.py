"""Choosing the sampler. The kernel serves only if it draws what torch does, on this device."""

import logging

import numpy as np
import torch

from endpoint.decoding.questions import Draw
from endpoint.decoding.task import Task
from endpoint.decoding.tokens import EMPTY_PATH, TokenMask
from endpoint.engine.device.operations import Choose, chosen
from endpoint.engine.device.torch_sampler import TorchSampler
from endpoint.engine.sampler import HostSampler, Sampler
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request import Sampling

log = logging.getLogger(__name__)

_TRIED = 4 * (
    Sampling(do_sample=False),
    Sampling(do_sample=True, temperature=0.7, top_p=0.9),
    Sampling(do_sample=True, temperature=2.0, top_k=5, min_p=0.3),
)


class BareVocabulary(Vocabulary):
    """As much of one as a sampler reads."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.end_tokens = frozenset({1})
        self.drawable = np.arange(size) < size - 1


def choose_sampler(device: torch.device, size: int, triton: str) -> tuple[Sampler, str]:
    """The sampler to serve with, and what `info()` says of it."""
    if device.type != "cuda" and triton != "on":
        return HostSampler(), "host: the device's is for CUDA"
    kernel = checked_kernel(device, size) if device.type == "cuda" and triton != "off" else None
    return TorchSampler(kernel or chosen), "device"


def checked_kernel(device: torch.device, size: int) -> Choose | None:
    rng = np.random.default_rng(0)
    logits = torch.from_numpy(4 * rng.standard_normal((len(_TRIED), size), np.float32)).to(device)
    questions = [
        Draw(
            task=Task(BareVocabulary(size), (), sampling, 1, 0, records=True),
            path=EMPTY_PATH,
            mask=TokenMask.of(rng.random(size) < 0.5),
            uniforms=(rng.random(), rng.random()),
        )
        for sampling in _TRIED
    ]
    try:
        from endpoint.engine.device.fused import fused_draw

        agrees = fused_draw(questions, logits).isclose(chosen(questions, logits), rtol=0, atol=1e-3).all(1)
        # Rounding may move one random number across the edge between two tokens.
        if (~agrees).sum() <= 1:
            return fused_draw
        reason = "draws other tokens"
    except Exception as error:
        reason = f"raised {type(error).__name__}: {error}"
    log.warning("Tokens are drawn by torch, because the faster Triton kernel %s", reason)
    return None
