import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

from endpoint.affinity import affinity_key
from endpoint.cli import main
from tests.deploy.needs import require
from tests.server import models


def isolation():
    """Each replica opens a port on every interface. In a namespace there is only loopback."""
    for prefix in (["unshare", "--net"], ["unshare", "--map-root-user", "--net"]):
        if shutil.which("unshare") and not subprocess.run([*prefix, "true"], capture_output=True).returncode:
            return prefix
    return []


slow = pytest.mark.skipif(not os.environ.get("SLOW_TESTS"), reason="takes a minute; set SLOW_TESTS=1")


@pytest.mark.parametrize("scenario", ["two_replicas", pytest.param("existing_cluster", marks=slow)])
def test_replicas(scenario, tmp_path):
    require(find_spec("ray"), "the ray extra")
    folder, _ = models.with_adapters(tmp_path)
    prefix = isolation()
    program = Path(__file__).with_name("replicas.py")
    done = subprocess.run([*prefix, sys.executable, program, scenario, folder, str(bool(prefix))])
    assert done.returncode == 0


def key(**payload):
    return affinity_key(json.dumps(payload).encode())


def test_the_key_follows_prompt_grammar_and_adapter():
    assert key(inputs="a", grammar="g", seed=1) == key(inputs="a", parameters={"grammar": "g", "n": 9})
    different = [
        key(inputs="a"),
        key(inputs="b"),
        key(inputs="a", grammar="g"),
        key(inputs="a", adapter_id="x"),
    ]
    assert len(set(different)) == 4


def test_a_conversation_keeps_its_key():
    turns = [{"role": role, "content": "hi"} for role in ("system", "user", "assistant", "user")]
    assert key(messages=turns[:2]) == key(messages=turns) != key(messages=turns[1:])


@pytest.mark.parametrize("body", [b"", b"[1]", b"{}", b"\xff", b"[" * 100_000], ids=range(5))
def test_a_body_with_no_prompt_has_no_key(body):
    assert affinity_key(body) is None


@pytest.mark.parametrize(
    "flags",
    [
        "--replicas 0",
        "--replicas 3 --max-replicas 2",
        "--max-replicas 2",
        "--replicas 1 --gpus-per-replica 1.5",
        "--replicas 1 --cpus-per-replica nan",
    ],
)
def test_impossible_scaling_is_refused_before_ray_starts(flags, capsys):
    assert main(["serve", "--port", "0", *flags.split()]) == 1
    assert flags.split()[-2] in capsys.readouterr().err


def test_ray_is_bounded_and_used_by_its_public_names():
    root = Path(__file__).parents[2]
    (requirement,) = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"][
        "ray"
    ]
    assert ",<" in requirement
    for module in (root / "endpoint/server/ray").glob("*.py"):
        assert not re.search(r"_internal|\._private|\._common", module.read_text())
