"""The page in headless Chromium, against real servers."""

import json
import os
import re
import shutil
import subprocess
from importlib.util import find_spec

import pytest

from tests import pictures
from tests.deploy.needs import require
from tests.server import models, running

MARKUP = "<img src=x onerror=alert(1)><b>é🦜</b>"


@pytest.fixture(scope="module")
def browser():
    program = require(shutil.which("chromium") or shutil.which("google-chrome"), "Chromium")
    require(find_spec("playwright"), "playwright")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, adapters = models.with_adapters(tmp_path_factory.mktemp("playground"))
    with running.serve(folder, adapters=adapters, served_name="tiny") as server:
        yield server


@pytest.fixture
def visit(browser):
    """Opens a server's page. Afterwards: no script failed, and nothing was asked of another host."""
    context, faults = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []

    def open_page(server):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(server.url) or faults.append(sent.url))
        page.goto(f"{server.url}/playground")
        expect(page.locator("#model")).to_contain_text("float32")
        return page

    yield open_page
    context.close()
    assert faults == []


def expect(locator):
    from playwright import sync_api

    return sync_api.expect(locator)


def generate(page):
    page.click("#generate")
    expect(page.locator("#generate")).to_be_enabled()
    return page.text_content("#output")


def test_every_example_is_accepted(visit, server):
    page = visit(server)
    assert not page.is_visible("#image")
    page.fill("#max-tokens", "12")
    for name in page.locator("#example option").all_text_contents():
        page.select_option("#example", name)
        generate(page)
        assert re.search(r"\d+ tokens? in", page.text_content("#verdict")), name
        assert page.locator(".error:visible").count() == 0


def test_output_is_text_and_never_markup(visit, server):
    page = visit(server)
    page.select_option("#kind", "choice")
    page.fill("#grammar", MARKUP)
    assert generate(page) == MARKUP
    assert page.text_content("#verdict .good") == "valid"
    page.fill("#samples", "2")
    page.click("#compare")
    expect(page.locator("[role=rowheader]")).to_have_text(MARKUP)
    assert page.locator(".results img, .results b").count() == 0


def test_output_streams_and_stop_cancels(visit, server):
    page = visit(server)
    page.fill("#grammar", 'root ::= "0"{5000}')
    page.select_option("#alignment", "mask")
    page.fill("#max-tokens", "900")
    # From inside the page, since a tiny model could finish before a click from outside arrives.
    page.evaluate("""() => new MutationObserver(() => output.textContent && document.all.stop.click())
        .observe(output, {childList: true})""")
    assert 0 < len(generate(page)) < 900
    assert page.text_content("#verdict") == "stopped"
    running.until(lambda: server.service.stats()["running"] == 0)


@pytest.mark.parametrize(
    ("kind", "text", "selected"),
    [("ebnf", 'root ::= a\n\na ::= "🦜" )', ")"), ("json", '{\n\n"type": object}', "o")],
)
def test_an_error_is_shown_at_its_line(visit, server, kind, text, selected):
    page = visit(server)
    page.select_option("#kind", kind)
    page.fill("#grammar", text)
    generate(page)
    assert "line 3" in page.text_content("#grammar-error")
    assert page.text_content("#lines .faulty") == "3"
    assert (
        page.locator("#grammar").evaluate("e => e.value.slice(e.selectionStart, e.selectionEnd)") == selected
    )
    page.fill("#grammar", "")
    assert page.locator(".faulty, .error:visible").count() == 0


def test_the_chart_shows_the_servers_samples(visit, server):
    page = visit(server)
    grammar = 'root ::= "a" | "b" "cd"'
    for field, value in {"prompt": "hello", "grammar": grammar, "seed": "1", "samples": "20"}.items():
        page.fill(f"#{field}", value)
    page.click("#compare")
    expect(page.locator("#chart-note")).to_contain_text("20 masked and 20 exact")
    labels = page.locator("[role=rowheader]").all_text_contents()
    for method in ("mask", "exact"):
        body = {"inputs": "hello", "grammar": grammar, "seed": 1, "n": 20, "alignment": method}
        texts = [sample["generated_text"] for sample in server.call("/", body).json]
        assert set(texts) <= set(labels)
        shares = page.locator(f"#chart .{method}").all_text_contents()
        assert shares == [f"{5 * texts.count(label)}%" for label in labels]


def test_the_curl_command_repeats_the_request_for_each_adapter(visit, server):
    require(shutil.which("curl"), "curl")
    page, outputs = visit(server), set()
    page.select_option("#example", "Free text")
    for field, value in {"prompt": "it's $HOME `id` \\ é\nJSON", "seed": "3", "max-tokens": "12"}.items():
        page.fill(f"#{field}", value)
    for name in ("base", "sql", "poems"):
        page.select_option("#adapter", name)
        outputs.add(output := generate(page))
        done = subprocess.run(["bash", "-c", page.text_content("#curl")], capture_output=True, check=True)
        assert json.loads(done.stdout)[0]["generated_text"] == output
    assert len(outputs) == 3


def test_an_image_and_a_key_are_sent(visit, tmp_path):
    import PIL.Image

    PIL.Image.new("RGB", (32, 32), "red").save(file := tmp_path / "red.png")
    with running.serve(pictures.save_llava(tmp_path / "llava"), api_key="sesame") as server:
        page = visit(server)
        assert not page.is_visible("#adapter")
        page.set_input_files("#image", os.fspath(file))
        expect(page.locator("#preview")).to_be_visible()
        generate(page)
        assert "API key" in page.text_content("#error")
        page.fill("#key", "sesame")
        with page.expect_request(f"{server.url}/") as sent:
            assert re.fullmatch("[01]{5}", generate(page))
        (image,) = sent.value.post_data_json["parameters"]["images"]
        page.click("#copy")
        expect(page.locator("#copy")).to_have_text("Copied")
        copied = page.evaluate("navigator.clipboard.readText()")
        assert image.startswith("data:image/png;base64,") and image in copied
        assert "$ENDPOINT_API_KEY" in copied and "sesame" not in copied
