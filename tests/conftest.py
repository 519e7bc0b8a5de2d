import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    # Triton reads this once, when it is first imported, and transformers may import it.
    os.environ.setdefault("TRITON_INTERPRET", "1")

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED = Path(__file__).resolve().parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public test files in ../shared are absent")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith("ENDPOINT_")]:
    del os.environ[variable]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests import tiny

    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def half_precision(tmp_path_factory):
    """A checkpoint saved in bfloat16, and the same weights in float32."""
    from tests import tiny

    folder, model = tmp_path_factory.mktemp("bf16"), tiny.make_model(attention_bias=True)
    for parameter in model.parameters():
        parameter.data = (parameter.data + 0.1 * torch.randn_like(parameter)).bfloat16()
    tiny.save(folder, model)
    return folder, model.float()
