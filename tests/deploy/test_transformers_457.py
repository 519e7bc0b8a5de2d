"""transformers 4.57 is the newest that the stock host starts under, and has a `Cache` of a third kind."""

import os
import sys

import pytest

from tests.deploy.test_install import ROOT, run

LIBRARIES = ["transformers==4.57.6", "tokenizers==0.22.*", "huggingface_hub==0.36.*"]
PROGRAM = """
import sys, transformers
from endpoint import EndpointHandler
from tests import calls, tiny
model = tiny.make_model("gemma2", sliding_window=8)
prompts = ["hello world red", "the quick brown fox jumps over the lazy dog"]
with EndpointHandler(tiny.save(sys.argv[1], model), device="cpu", cache_tokens=256) as handler:
    same = calls.greedy_ids(handler, prompts) == [calls.plain_greedy(model, prompt) for prompt in prompts]
    print(transformers.__version__, handler.info()["engine"], same)
"""


@pytest.mark.real_model  # It downloads.
def test_it_batches(tmp_path):
    libraries = tmp_path / "libraries"
    run(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", libraries, *LIBRARIES
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (libraries, ROOT)))}
    printed = run(sys.executable, "-c", PROGRAM, tmp_path / "model", env=environment)
    assert printed.split() == ["4.57.6", "batching", "True"]
