import subprocess
import sys
from pathlib import Path

import pytest

from endpoint.cli import main


@pytest.fixture
def generate(tiny_folder, capsys):
    """Runs `endpoint generate`, and gives its status, stdout and stderr."""

    def run(*arguments, model=tiny_folder):
        code = main(["generate", "--model", model, *map(str, arguments)])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def first_release(tmp_path):
    """Runs a command of 8a04faa."""
    root = Path(__file__).parents[2]
    archive = subprocess.run(["git", "archive", "8a04faa", "endpoint"], cwd=root, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the history of the release")
    (release := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=release, check=True)

    def run(*arguments):
        command = [sys.executable, "-m", "endpoint", *map(str, arguments)]
        subprocess.run(command, cwd=release, check=True, capture_output=True)

    return run
