"""A packed adapter under each host's rules, with neither host installed."""

import json
import os
import re
import site
import subprocess
import sys
import tomllib
from dataclasses import fields
from pathlib import Path

import peft
import pytest
import transformers
from packaging.requirements import Requirement
from transformers.models.auto import modeling_auto

from endpoint import EndpointHandler
from endpoint.cli import main
from endpoint.cli.check.hosts import TOOLKIT
from tests import lora

ROOT = Path(__file__).parents[2]
BITS = "root ::= [01]{5}"
PAYLOADS = {
    "bare": {"inputs": "hi"},
    "greedy": {"inputs": "hi", "parameters": {"temperature": 0}},
    "grammar": {"inputs": "hi", "grammar": BITS, "max-new-tokens": 8},
    # The toolkit's query string gives digits as integers and leaves other numbers as text.
    "query": {"inputs": "hi", "parameters": {"max_new_tokens": 3, "temperature": "0.5", "seed": "-1"}},
    "details": {
        "inputs": ["hi", [{"role": "user", "content": "é🦜"}]],
        "parameters": {
            "grammar": 'root ::= "é🦜" [01]',
            "alignment": "smc",
            "n": 2,
            "seed": 2**64 - 1,
            "decoder_input_details": True,
            "top_n_tokens": 20,
        },
    },
    "list": ["inputs"],
    "null": {"inputs": None},
    "stream": {"inputs": "hi", "stream": True},
    "broken": {"inputs": "hi", "grammar": "root ::= ("},
    "surrogate": {"inputs": "hi", "\ud800": 1},
}
TOOLKIT_IMAGE = {
    "torch": "2.5.1",
    "transformers": "4.51.3",
    "peft": "0.15.1",
    "accelerate": "1.6.0",
    "numpy": "1.26.4",
}
HF_SERVE_IMAGE = {"torch": "2.13.0", "transformers": "5.27.1", "peft": "0.14.0", "numpy": "2.4.6"}
WEB_FRAMEWORKS = {"fastapi", "starlette", "uvicorn", "ray"}


@pytest.mark.skipif(
    transformers.__version__ != TOOLKIT.transformers, reason="needs the stock image's libraries"
)
def test_what_the_stock_container_is_said_to_know_is_what_its_libraries_know():
    tasks = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
    known = {name for task in tasks for name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")}
    assert (peft.__version__, known) == (TOOLKIT.peft, TOOLKIT.model_types)
    assert {kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING} == TOOLKIT.adapter_types
    assert {option.name for option in fields(peft.LoraConfig) if option.init} == TOOLKIT.lora_options


def test_the_image_leads_to_the_driver_and_has_a_torch_for_cuda_12():
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert "/usr/local/nvidia/lib64" in re.search(r"LD_LIBRARY_PATH=(\S+)", dockerfile)[1].split(":")
    torch = re.search(r"ARG TORCH=torch==(\S+)", dockerfile)[1]
    # transformers 5 needs 2.6, and from 2.11 on PyPI's builds are for CUDA 13.
    assert torch in Requirement("torch>=2.6,<2.11").specifier


@pytest.fixture(scope="module")
def packed(tmp_path_factory, tiny_folder):
    """Laid out as in the Hub's cache, where each file is a link to a blob."""
    cache = tmp_path_factory.mktemp("packed") / "my modèle 很"
    folder = lora.save(cache / "snapshot", tiny_folder)
    assert main(["pack", folder, "--max-new-tokens", "12", "--native", "on"]) == 0
    for number, file in enumerate([file for file in Path(folder).rglob("*") if file.is_file()]):
        file.symlink_to(file.rename(cache / f"blob{number}"))
    return folder


@pytest.fixture(scope="module", params=["toolkit", "hf-serve"])
def replies(request, packed, tmp_path_factory):
    # -S and -P hide the checkout, which an editable install or the script's folder would make importable.
    # The two hosts share a cache of their own, so the first must build the kernels from the packed sources.
    env = {"PYTHONPATH": os.pathsep.join(site.getsitepackages()), "XDG_CACHE_HOME": str(Path(packed).parent)}
    done = subprocess.run(
        [sys.executable, "-S", "-P", ROOT / "tests/host.py", request.param, packed],
        input=json.dumps(PAYLOADS),
        env=os.environ | env,
        cwd=tmp_path_factory.mktemp("app"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_packed_code_runs_without_a_web_framework(replies, packed):
    assert Path(replies["package"]) == Path(packed, "endpoint/__init__.py")
    assert WEB_FRAMEWORKS.isdisjoint(replies["modules"])


def test_the_packed_sources_build_the_native_kernels(replies, packed):
    assert list(Path(packed).parent.glob("grammar-endpoint/*.so"))


def test_the_adapter_gives_a_valid_answer(replies, packed):
    (sample,) = replies["grammar"]
    assert sample["valid"] and re.fullmatch("[01]{5}", sample["generated_text"])
    with EndpointHandler(packed) as handler:
        assert replies["greedy"] == handler(PAYLOADS["greedy"])
        assert replies["greedy"] != handler(PAYLOADS["greedy"] | {"adapter_id": "base"})


def test_replies_survive_the_hosts_encoders(replies):
    assert all("generated_text" in replies[name][0] for name in ("bare", "query"))
    assert [[sample["valid"] for sample in item] for item in replies["details"]] == [[True, True]] * 2


def test_bad_input_raises_a_value_error(replies):
    fields = {name: replies[name]["error"].partition(":")[0] for name in ("list", "null", "stream", "broken")}
    assert fields == {"list": "payload", "null": "inputs", "stream": "stream", "broken": "grammar"}
    assert "error" in replies["surrogate"]


def requirements():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    return [Requirement(line) for line in lines if line and not line.startswith("#")]


@pytest.mark.parametrize("image", [TOOLKIT_IMAGE, HF_SERVE_IMAGE])
def test_requirements_change_nothing_in_an_image(image):
    assert [str(r) for r in requirements() if r.name in image and image[r.name] not in r.specifier] == []


def test_requirements_add_only_what_the_images_lack():
    assert {r.name for r in requirements()} - TOOLKIT_IMAGE.keys() == {
        "bitsandbytes",
        "llguidance",
        "jsonschema",
        "sentencepiece",
        "protobuf",
    }
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert set(requirements()) <= set(map(Requirement, declared))
