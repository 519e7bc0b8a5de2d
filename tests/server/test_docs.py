"""/docs and /openapi.json say what the routes really take and give."""

import shutil
from importlib.util import find_spec

import jsonschema
import pytest

from tests.deploy.needs import require
from tests.server.running import HELLO

BITS = {"grammar": "root ::= [01] [01]\nunused ::= missing", "alignment": "exact"}


@pytest.mark.parametrize(
    ("route", "body", "sample"),
    [
        ("/", {"inputs": "a", **BITS}, lambda reply: reply[0]),
        ("/generate", {"inputs": "a", "parameters": BITS}, lambda reply: reply),
        ("/v1/chat/completions", {"messages": HELLO, **BITS}, lambda reply: reply["choices"][0]),
        ("/v1/completions", {"prompt": "a", **BITS}, lambda reply: reply["choices"][0]),
        ("/v1/responses", {"input": "a", **BITS}, lambda reply: reply),
    ],
)
def test_the_added_fields_are_described_where_they_are(tiny, route, body, sample):
    schema = tiny.app.openapi()["paths"][route]["post"]["responses"]["200"]["content"]["application/json"][
        "schema"
    ]
    reply = tiny.call(route, body).json
    jsonschema.validate(reply, schema)
    assert sample(reply)["valid"] is True
    sample(reply)["valid"] = "yes"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(reply, schema)


def test_the_examples_work(tiny):
    for path, methods in tiny.call("/openapi.json").json["paths"].items():
        body = methods.get("post", {}).get("requestBody")
        # The adapter routes need an adapter_folder, and have tests of their own.
        if body and "lora" not in path:
            content = body["content"]["application/json"]
            jsonschema.validate(content["example"], content["schema"])
            answer = tiny.call(path.replace("{engine}", "codegen"), content["example"])
            assert answer.status == 200 and b'"error_code":1' not in answer.body


def test_the_page_works_without_the_internet(tiny, tmp_path):
    program = require(shutil.which("chromium") or shutil.which("google-chrome"), "Chromium")
    require(find_spec("playwright"), "playwright")
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = playwright.chromium.launch(executable_path=program, args=flags).new_page()
        page.set_default_timeout(120_000)
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(f"{tiny.url}/docs")
        route = page.locator(".opblock", has=page.locator('[data-path="/v1/chat/completions"]'))
        route.locator(".opblock-summary-control").click()
        expect(route.locator(".responses-table")).to_contain_text("valid_probability", timeout=120_000)
        route.get_by_role("button", name="Try it out").click()
        route.get_by_role("button", name="Execute").click()
        expect(route.locator(".live-responses-table")).to_contain_text('"valid": true', timeout=120_000)
        page.screenshot(path=tmp_path / "docs.png", full_page=True)
    assert all(url.startswith(tiny.url) for url in asked)
