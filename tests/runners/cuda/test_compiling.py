"""The kernels compile for real cards, which needs no GPU."""

import json
import os
import subprocess
import sys

import pytest

triton = pytest.importorskip("triton")

from endpoint.kernels.cuda import attention, elementwise, lora, matmul  # noqa: E402
from tests.runners.cuda.offline import SHARED_BYTES  # noqa: E402

# Triton dropped the T4's tensor cores in 3.3.
CAPABILITIES = [75, 86, 90] if triton.__version__.startswith(("3.1.", "3.2.")) else [86, 90]
PRODUCTS = {"_attend", "multiply", "multiply_experts", "shrink", "expand"}


def test_every_kernel_compiles_within_each_cards_shared_memory():
    # In another process, because this one may be interpreting, and because the compiler can abort.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.runners.cuda.offline", *map(str, CAPABILITIES)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    # A function that says what its grid is, is one that the host launches.
    kernels = {
        name
        for module in (attention, elementwise, lora, matmul)
        for name, kernel in vars(module).items()
        if "Grid:" in (getattr(kernel, "fn", None).__doc__ or "")
    }
    for capability in CAPABILITIES:
        assert {each["kernel"] for each in compiled if each["capability"] == capability} == kernels
    for each in compiled:
        assert each["shared"] <= SHARED_BYTES[each["capability"]], each
        assert each["tensor_cores"] == (each["kernel"] in PRODUCTS), each
        if each["kernel"] in ("_attend", "multiply") and each["capability"] >= 80:
            assert each["prefetch"], each
