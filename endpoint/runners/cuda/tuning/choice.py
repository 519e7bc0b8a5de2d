"""Asks a child process for the kernels' settings, and caches its answer.

The child compiles, checks and times the kernels on random weights of the model's shapes. A compiler that
aborts, a bad memory access and a hang cannot be caught in the process where they happen, but there they
cost only the fast path.
"""

import hashlib
import json
import logging
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from endpoint.errors import UnavailableError
from endpoint.runners.cuda.pool_attention import (
    INTERPRETED,
    NARROW_TILINGS,
    WIDE_TILINGS,
    AttentionTiling,
    Heads,
)
from endpoint.runners.cuda.products import Method, ProductShape, ProductTiling

log = logging.getLogger(__name__)

_CHILD = ("-m", "endpoint.runners.cuda.tuning.child")
_PATIENCE_SECONDS = 240


class KernelNeeds(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    heads: Heads
    capped: bool
    has_sinks: bool
    shapes: tuple[ProductShape, ...]
    # Whether the products are timed with a LoRA, and whether the next kernel adds up their partial sums.
    with_lora: bool
    fused: bool
    # Leaves the products to cuBLAS and bitsandbytes.
    libraries_only: bool = False

    @property
    def has_tensor_cores(self) -> bool:
        """Whether Triton's products use them. It stopped using the T4's in version 3.3."""
        if self.dtype == torch.float32:
            return False
        if self.device.type != "cuda" or triton.__version__.startswith(("3.1.", "3.2.")):
            return True
        return torch.cuda.get_device_capability(self.device) >= (8, 0)


class KernelSettings(NamedTuple):
    narrow: AttentionTiling
    wide: AttentionTiling
    # For each of the shapes that are needed, by token class.
    methods: list[dict[int, Method]]

    @classmethod
    def from_json(cls, text: str) -> "KernelSettings":
        narrow, wide, tables = json.loads(text)
        methods = [{int(tokens): _method(each) for tokens, each in table.items()} for table in tables]
        return cls(AttentionTiling(*narrow), AttentionTiling(*wide), methods)


def choose(needs: KernelNeeds) -> KernelSettings:
    if INTERPRETED:
        return _untimed(needs)
    file = _cache_file(needs)
    # There may be no answer yet, or a damaged one.
    with suppress(OSError, ValueError, TypeError, AttributeError):
        return KernelSettings.from_json(file.read_text())
    log.info("Compiling and timing the Triton kernels for this GPU and model; later starts skip this")
    torch.cuda.empty_cache()
    try:
        answer = ask_child(needs)
    except UnavailableError as error:
        log.warning("Trying again with cuBLAS and bitsandbytes for every product, as %s", error)
        # Not cached, as the cause may pass.
        return ask_child(needs._replace(libraries_only=True))
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        file.write_text(json.dumps(answer))
    return answer


def ask_child(needs: KernelNeeds) -> KernelSettings:
    with tempfile.TemporaryDirectory() as folder:
        asked = Path(folder, "needs")
        answered = Path(folder, "answer")
        asked.write_bytes(pickle.dumps(needs))
        # A host may have put this package on the path by hand.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        command = [sys.executable, *_CHILD, str(asked), str(answered)]
        try:
            done = subprocess.run(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PATIENCE_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise UnavailableError(f"the trial of its kernels took over {_PATIENCE_SECONDS} s") from None
        output = done.stderr.decode(errors="replace").strip()
        if done.returncode:
            log.info("The trial of the Triton kernels wrote:\n%s", output)
            last_line = output.rpartition("\n")[2][:300]
            raise UnavailableError(
                f"the trial of its kernels ended with status {done.returncode}: {last_line}"
            )
        log.debug("The trial of the Triton kernels wrote:\n%s", output)
        return KernelSettings.from_json(answered.read_text())


def _method(stored: Any) -> Method:
    return stored if stored in ("cublas", "module") else ProductTiling(*stored)


def _untimed(needs: KernelNeeds) -> KernelSettings:
    """The fused kernel for few tokens and the library's product for many, so that both are exercised."""
    few: dict[int, Method] = {16: ProductTiling(256, 64, 4, 1, splits=2)}
    methods = [{} if shape.storage == "other" else few for shape in needs.shapes]
    return KernelSettings(NARROW_TILINGS[0], WIDE_TILINGS[0], methods)


def _card(device: torch.device) -> str:
    properties = torch.cuda.get_device_properties(device)
    return f"{properties.name} with {properties.multi_processor_count} processors"


def _cache_file(needs: KernelNeeds) -> Path:
    versions = (torch.__version__, triton.__version__, metadata.version("bitsandbytes"))
    facts = (needs._replace(device=torch.device("cuda")), _card(needs.device), versions)
    digest = hashlib.sha256(repr(facts).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return home / "grammar-endpoint" / f"triton-{digest.hexdigest()[:24]}.json"
