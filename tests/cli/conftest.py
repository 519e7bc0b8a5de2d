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
def release(tmp_path):
    """Runs Python on the package as it was at a commit."""

    def run(commit, *arguments):
        root = Path(__file__).parents[2]
        archive = subprocess.run(["git", "archive", commit, "endpoint"], cwd=root, capture_output=True)
        if archive.returncode:
            pytest.skip("this checkout lacks the history of the release")
        (folder := tmp_path / "release").mkdir()
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
        subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, check=True)

    return run
