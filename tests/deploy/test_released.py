"""Every name, flag, option, route, reply field and metric of the last release is still there."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import endpoint
from endpoint.settings import load_settings
from tests.deploy import released

ROOT = Path(__file__).parents[2]
THEN = json.loads((ROOT / "tests/data/released.json").read_text())


@pytest.fixture(scope="module")
def now(tmp_path_factory):
    return released.describe(tmp_path_factory.mktemp("released"))


def losses(old, new, place=""):
    """A later release may add keys, and nothing else."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old:
            if name in new:
                yield from losses(old[name], new[name], f"{place}/{name}")
            else:
                yield f"{place}/{name} is gone"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from losses(*pair, f"{place}/{index}")
    elif old != new:
        yield f"{place} was {old!r} and is {new!r}"


@pytest.mark.parametrize("part", THEN)
def test_nothing_released_is_lost_or_changed(now, part):
    assert list(losses(THEN[part], now[part])) == []


def test_every_released_setting_is_still_a_variable(monkeypatch):
    stated = {name: value for name, value in THEN["settings"].items() if value not in (None, [], {})}
    for name, value in stated.items():
        other = {bool: not value, int: 7, float: 7.5}.get(type(value), value)
        stated[name] = other
        monkeypatch.setenv(f"ENDPOINT_{name.upper()}", str(other))
    settings = load_settings()
    assert {name: getattr(settings, name) for name in stated} == stated


def test_the_package_runs_as_a_module():
    printed = subprocess.check_output([sys.executable, "-m", "endpoint", "--version"], cwd=ROOT, text=True)
    assert printed.strip() == endpoint.__version__
