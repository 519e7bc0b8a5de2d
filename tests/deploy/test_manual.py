"""The README's commands and the manual's examples run as written, and its links and settings are complete."""

import json
import re
import shlex
import shutil
import subprocess
from dataclasses import fields
from pathlib import Path

import pytest

from endpoint.cli import main
from endpoint.settings import Settings
from tests import lora
from tests.deploy.needs import require
from tests.server import running

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_commands_run(tmp_path, tiny_folder, monkeypatch, capsys):
    """A tiny model stands in for the default one. test_install.py covers `pip install`."""
    require(shutil.which("curl"), "curl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENDPOINT_MODEL", tiny_folder)
    shutil.copytree(ROOT / "examples", "examples")
    lora.save(tmp_path / "my-adapter", tiny_folder)
    install, *commands, serve, curl = "".join(blocks("README.md", "sh")).splitlines()
    assert (install, serve) == ("pip install .", "endpoint serve")
    dry_run = ["make", "--dry-run", "--no-print-directory", "demo"]
    demo = subprocess.run(dry_run, cwd=ROOT, capture_output=True, text=True, check=True)
    printed = []
    for command in (demo.stdout.rpartition(".venv/bin/")[2].replace("\\\n", ""), *commands):
        program, *arguments = shlex.split(command)
        assert (program, main(arguments)) == ("endpoint", 0)
        printed.append(capsys.readouterr().out)
    assert [list(json.loads(text)) for text in printed[:2]] == [["name", "age", "interests"]] * 2
    odds = json.loads(printed[2])["probabilities"]
    assert (set(odds), sum(odds.values())) == ({"Yes", "No"}, pytest.approx(1))
    assert Path("my-adapter/handler.py").is_file()

    exec(*blocks("README.md", "python"), {})
    assert "'valid': True" in capsys.readouterr().out
    with running.serve(tiny_folder) as server:
        reply = subprocess.check_output(shlex.split(curl.replace("http://127.0.0.1:8080", server.url)))
    assert json.loads(reply)[0]["generated_text"].isdigit()


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("page", "place", "output"),
    [
        ("handler", 0, "'valid': True"),
        ("handler", 1, "The year was [0-9]{4}"),
        ("probabilities", 0, r"\{'(Yes|No)': 0\.\d+, '(Yes|No)': 0\.\d+\}"),
        ("alignment", 0, "(Three random bits: [01]{3}.*\n){3}"),
    ],
)
def test_the_python_examples_run(page, place, output, capsys):
    exec(blocks(f"docs/{page}.md", "python")[place], {})
    assert re.search(output, capsys.readouterr().out)


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.+)", file.read_text(), re.MULTILINE)
                slugs = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
                assert anchor in slugs, f"{page.name} links to {target}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_setting_is_documented():
    text = (ROOT / "docs/settings.md").read_text() + (ROOT / "docs/limits.md").read_text()
    assert [setting.name for setting in fields(Settings) if f"`{setting.name}`" not in text] == []
