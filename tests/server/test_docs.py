"""/docs and /openapi.json say what the routes really take and give."""

import shutil
from importlib.util import find_spec

import jsonschema
import pytest

from tests.deploy.needs import require
from tests.server.running import HELLO
from tests.server.test_responses import ONE_CALL

BITS = {"grammar": "root ::= [01] [01]\nunused ::= missing", "alignment": "exact"}
SAMPLES = BITS | {"n": 2, "distinct": True}
DETAILS = {"details": True, "top_n_tokens": 2}
USAGE = {"stream_options": {"include_usage": True}}


def closed(schema):
    """The schema, except that a field that it does not describe is an error."""
    if isinstance(schema, list):
        return [closed(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if "required" in schema else {}
    return strict | {key: closed(part) for key, part in schema.items()}


def check_reply(server, route, body):
    answer = server.call(route, body)
    operation = server.app.openapi()["paths"][route]["get" if body is None else "post"]
    media_type = answer.headers["content-type"]
    schema = operation["responses"]["200" if answer.status == 200 else "default"]["content"][media_type][
        "schema"
    ]
    reader = {"application/json": lambda: [answer.json], "text/event-stream": lambda: answer.events}
    parts = reader.get(media_type, lambda: answer.frames)()
    assert parts
    for part in parts:
        jsonschema.Draft202012Validator(closed(schema)).validate(part)
    return answer


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/", {"inputs": ["a", HELLO], **SAMPLES, **DETAILS}),
        ("/", {"inputs": HELLO, **ONE_CALL}),
        ("/generate", {"inputs": "a", "parameters": BITS | DETAILS}),
        (
            "/v1/chat/completions",
            {"messages": HELLO, "logprobs": True, "top_logprobs": 2, **SAMPLES, **USAGE},
        ),
        ("/v1/chat/completions", {"messages": HELLO, **ONE_CALL}),
        ("/v1/completions", {"prompt": "a b", "echo": True, "logprobs": 1, **SAMPLES, **USAGE}),
        ("/v1/responses", {"input": "a", "include": ["message.output_text.logprobs"], **BITS}),
        ("/v1/responses", {"input": "a", **ONE_CALL}),
        ("/worker_generate_stream", {"prompt": "a", **BITS}),
        ("/chat_tokenize", {"messages": HELLO}),
    ],
)
def test_every_field_of_a_reply_is_described(tiny, route, body):
    for stream in (False, True):
        assert check_reply(tiny, route, body | {"stream": stream}).status == 200


def test_status_routes_and_errors_are_described(tiny):
    for route in ("/v1/models", "/info", "/copilot_internal/v2/token"):
        assert check_reply(tiny, route, None).status == 200
    for route in ("/", "/v1/responses", "/v1/load_lora_adapter"):
        assert check_reply(tiny, route, {}).status >= 400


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
        expect(route.locator(".responses-table")).to_contain_text("reasoning_content", timeout=120_000)
        route.get_by_role("button", name="Try it out").click()
        route.get_by_role("button", name="Execute").click()
        expect(route.locator(".live-responses-table")).to_contain_text('"valid": true', timeout=120_000)
        page.screenshot(path=tmp_path / "docs.png", full_page=True)
    assert all(url.startswith(tiny.url) for url in asked)
