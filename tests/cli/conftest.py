import pytest

from endpoint.cli import main


@pytest.fixture
def generate(tiny_folder, capsys):
    """Runs `endpoint generate`, and gives its status, stdout and stderr."""

    def run(*arguments, model=tiny_folder):
        code = main(["generate", "--model", model, *map(str, arguments)])
        return code, *capsys.readouterr()

    return run
