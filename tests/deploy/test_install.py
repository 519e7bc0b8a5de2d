"""The package as a user gets it: installed outside the checkout, over the dependencies already here."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests import lora
from tests.deploy.needs import require

ROOT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Exactly what the Dockerfile copies, so its build context is tested too."""
    folder, ignored = tmp_path_factory.mktemp("source"), (ROOT / ".dockerignore").read_text().split()
    for names in re.findall(r"^COPY (.+) /src/", (ROOT / "Dockerfile").read_text(), re.MULTILINE):
        for name in names.split():
            assert f"!{name}" in ignored
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(ROOT / name, folder)
    return folder


def install(folder, requirement):
    """Returns the new environment's `bin`. Folders named in a .pth file bring no editable installs along."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = folder / "bin/python"
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement, cwd=folder)
    found = run(python, "-c", "import endpoint; print(endpoint.__file__)", cwd=folder)
    assert Path(found.strip()).is_relative_to(packages)
    return folder / "bin"


def generates(commands, model, *flags, **options):
    command = [commands / "endpoint", "generate", "hi", "--model", model, "--regex", "[01]{5}", *flags]
    return re.fullmatch("[01]{5}\n", run(*command, cwd=commands, **options))


def files(folder):
    paths = (file for file in folder.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(folder) for file in paths}


def test_a_wheel_generates_and_packs(source, tiny_folder, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
    commands = install(tmp_path / "environment", next(tmp_path.glob("*.whl")))
    # With an empty cache, the kernels can come only from the wheel's sources.
    assert generates(
        commands, tiny_folder, "--native", "on", env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    )
    assert list(tmp_path.glob("grammar-endpoint/*.so"))
    run(commands / "endpoint", "pack", "packed", "--model", tiny_folder, cwd=tmp_path)
    assert files(tmp_path / "packed/endpoint") == files(source / "endpoint")
    assert (tmp_path / "packed/handler.py").read_text() == (ROOT / "handler.py").read_text()


def test_the_image_has_compilers_and_caches_that_its_user_can_write():
    as_root, as_user = (ROOT / "Dockerfile").read_text().split("\nUSER 1000\n")
    assert {"gcc", "g++"} <= set(re.search("apt-get install ([^&]+)", as_root)[1].split())
    home = "/home/" + re.search(r"useradd --create-home --uid 1000 (\w+)", as_root)[1]
    variables = dict(re.findall(r"(\w+)=(\S+)", as_user))
    cache = variables["XDG_CACHE_HOME"]
    # Docker gives a new volume to root unless the image already has the folder.
    assert Path(cache).parent == Path(home) and f"RUN mkdir {cache}\n" in as_user
    assert all(
        Path(variables[f"{tool}_CACHE_DIR"]).parent == Path(cache) for tool in ("TORCHINDUCTOR", "TRITON")
    )


def test_a_git_url_installs_what_the_wheel_does(source, tmp_path):
    require(shutil.which("git"), "git")
    clone = shutil.copytree(source, tmp_path / "clone", ignore=shutil.ignore_patterns("build", "*.egg-info"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *step, cwd=clone)
    commands = install(tmp_path / "environment", f"git+{clone.as_uri()}")
    (installed,) = commands.parent.glob("lib/*/site-packages/endpoint")
    assert files(installed) == files(source / "endpoint")
    assert "generate" in run(commands / "endpoint", "--help", cwd=commands)


def test_the_model_cards_commands_work_in_a_packed_folder(tiny_folder, tmp_path):
    from endpoint.cli import main
    from tests.server import running

    require(shutil.which("curl"), "curl")
    folder = lora.save(tmp_path, tiny_folder)
    assert main(["pack", folder, "--force"]) == 0
    blocks = re.findall(r"```(\w+)\n(.*?)```", (tmp_path / "README.md").read_text(), re.DOTALL)
    (_, curl), (_, reply), (_, local), (_, python) = blocks
    # With no index, pip succeeds only if this environment already meets the requirements.
    env = os.environ | {"PIP_NO_INDEX": "1", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with running.serve(folder, api_key="sesame") as server:
        (sample,) = json.loads(run("bash", "-c", curl, env=env | {"URL": server.url, "HF_TOKEN": "sesame"}))
    assert sample["generated_text"] in ("yes", "no")
    assert [sample | {"generated_text": "yes"}] == json.loads(reply)
    assert run("bash", "-ec", local, cwd=folder, env=env).splitlines()[-1] in ("yes", "no")
    printed = run(sys.executable, "-c", python + "print(handler.info()['native'])", cwd=folder)
    assert printed.count("'valid': True") == 3 and printed.endswith("\non\n")


def test_the_image_gets_the_kernels_of_hybrid_models_along_with_its_torch():
    """In one command, so that pip cannot replace that torch for them."""
    assert re.search(
        r'pip install .*"\$TORCH".*"flash-linear-attention\[cuda\]', (ROOT / "Dockerfile").read_text()
    )
