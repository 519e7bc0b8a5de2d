"""Whether a kernel, with some settings, gives what torch does."""

import sys
from collections.abc import Callable

import torch
from torch import Tensor

# How far rounding may move one token's result, as a share of its length.
_ROUNDING = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def fault_of(name: object, run: Callable[[], tuple[Tensor, Tensor]]) -> str | None:
    """`run` gives the kernel's result and torch's, with a row for each token."""
    try:
        found, expected = run()
    except Exception as error:
        # Too little shared memory is the usual cause.
        fault = summary(error)
    else:
        # This is outside the `try`, as nothing can run after a bad memory access, which shows here.
        errors = (found.float() - expected).flatten(1).norm(dim=1)
        # A layer with a single output can give nearly zero.
        errors /= expected.flatten(1).norm(dim=1).clamp(min=1)
        worst = float(errors.max())
        if worst <= _ROUNDING[found.dtype]:
            return None
        fault = f"its result differs from torch's by {worst:.2%}"
    print(f"{name} is passed over: {fault}", file=sys.stderr)
    return fault


def summary(error: Exception) -> str:
    """One line. Triton puts the cause of an error after the source that it quotes."""
    words = " ".join(str(error).split())
    shortened = words if len(words) <= 240 else f"{words[:120]} ... {words[-120:]}"
    return f"{type(error).__name__}: {shortened}"
