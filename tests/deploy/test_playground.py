"""The page in headless Chromium, against real servers."""

import ast
import json
import os
import re
import shutil
import subprocess
from datetime import date
from importlib.util import find_spec

import pytest

from tests import pictures, tiny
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


def compare(page, samples):
    page.fill("#samples", str(samples))
    page.click("#compare")
    expect(page.locator("#compare")).to_be_enabled()
    return page.locator("[role=rowheader]").all_text_contents()


def write(page, kind, text):
    page.select_option("#kind", kind)
    page.fill("#grammar", text)


def selection(page):
    return page.locator("#grammar").evaluate("e => e.value.slice(e.selectionStart, e.selectionEnd)")


def test_every_example_is_accepted(visit, server):
    page = visit(server)
    assert not page.is_visible("#image")
    page.fill("#max-tokens", "12")
    for name in page.locator("#example option").all_text_contents():
        page.select_option("#example", name)
        generate(page)
        assert re.search(r"\d+ tokens? (read )?in", page.text_content("#verdict")), name
        assert page.locator(".error:visible").count() == 0


def test_the_examples_end_and_make_sense_whatever_the_model(visit, server):
    page = visit(server)
    for name, read in (("Arithmetic", ast.parse), ("Date", date.fromisoformat)):
        page.select_option("#example", name)
        body = json.loads(page.text_content("#curl").splitlines()[1])
        for sample in server.call(
            "/", body | {"n": 60, "seed": 1, "temperature": 5, "alignment": "mask"}
        ).json:
            assert sample["finish_reason"] == "eos_token"
            read(sample["generated_text"])


def test_output_is_text_and_never_markup(visit, server):
    page = visit(server)
    write(page, "json", json.dumps({"const": {MARKUP: MARKUP}}))
    generate(page)
    assert page.text_content("#fields tbody").count("<img src=x") == 2
    assert page.locator(".results img, .results b").count() == 0
    write(page, "choice", MARKUP)
    assert generate(page) == MARKUP
    assert page.text_content("#verdict .good") == "valid"
    assert compare(page, 2) == [MARKUP]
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


def test_an_error_is_marked_and_in_view(visit, server):
    page = visit(server)
    properties = {name: {"type": "string"} for name in "abc"} | {
        "a b/c": {"anyOf": [{}, {"type": "interger"}]}
    }
    schema = json.dumps({"properties": properties}, indent=2)
    unclosed = 'root ::= a b c d\na ::= "x\nb ::= "y"\nc ::= "z"\nd ::= "w"\ne ::= "v"'
    for kind, text, line, selected in (
        ("ebnf", 'root ::= a\n\na ::= "🦜" )', 3, ")"),
        ("ebnf", unclosed, 2, '"'),
        ("json", '{\n\n"type": object}', 3, "o"),
        ("json", schema, 16, '"interger"'),
        ("regex", "🦜a(b", 1, "("),
        ("questions", '[\n{"type": predicate}]', 2, "p"),
        ("questions", '[{"type": "predicate", "instructions": "A?"},\n{"type": "choise"}]', 2, '"choise"'),
    ):
        write(page, kind, text)
        generate(page)
        assert (page.text_content("#lines .faulty"), selection(page)) == (str(line), selected)
        editor, marked = page.locator("#editor").bounding_box(), page.locator(".faulty").bounding_box()
        assert 0 <= marked["y"] - editor["y"] < editor["height"]
        assert page.is_visible("#grammar-error")

    write(page, "ebnf", "root ::=" + ' "a"' * 200 + " )" + ' "b"' * 200)
    generate(page)
    left, width, whole = page.locator("#grammar").evaluate(
        "e => [e.scrollLeft, e.clientWidth, e.scrollWidth]"
    )
    assert left < whole / 2 < left + width
    page.fill("#grammar", "")
    assert page.locator(".faulty, .error:visible").count() == 0


def test_choices_are_charted_by_their_computed_odds_and_stay_readable(visit, server):
    page = visit(server)
    start = "a long label that begins like the other one, " * 3
    choices = ["red", "red ", start + "0", start + "1"]
    page.fill("#prompt", "hello")
    write(page, "choice", "\n".join(choices))
    assert "Line 2" in page.text_content("#grammar-note")
    generate(page)
    body = {"inputs": "hello", "grammar": {"type": "choice", "value": choices}, "probabilities": True}
    odds = server.call("/", body).json[0]["probabilities"]
    labels = page.locator("[role=rowheader]").all_text_contents()
    shares = [float(text.rstrip("%")) / 100 for text in page.locator("#chart .computed").all_text_contents()]
    assert "red␣" in labels
    assert shares == pytest.approx([odds[label.replace("␣", " ")] for label in labels], abs=0.002)
    assert page.locator("[role=rowheader]").evaluate_all(
        "all => all.every(e => e.scrollWidth <= e.clientWidth)"
    )
    assert len(compare(page, 4)) == 4
    assert page.locator("#legend span").all_text_contents() == ["masked", "computed"]


def test_each_field_has_its_confidence(visit, server):
    page = visit(server)
    schema = {"properties": {"hue": {"enum": ["red", "blue"]}, "ok": {"type": "boolean"}}}
    write(
        page,
        "json",
        json.dumps(schema | {"type": "object", "required": ["hue", "ok"], "additionalProperties": False}),
    )
    generate(page)
    fields = server.call("/", json.loads(page.text_content("#curl").splitlines()[1])).json[0]["fields"]
    rows = [row.locator("td").all_text_contents() for row in page.locator("#fields tbody tr").all()]
    assert sorted(row[0] for row in rows) == ["/hue", "/ok"]
    for pointer, value, confidence, other in rows:
        assert json.loads(value) == fields[pointer]["value"]
        assert float(confidence.rstrip("%")) / 100 == pytest.approx(fields[pointer]["probability"], abs=0.002)
        assert other.split()[0] in fields[pointer]["probabilities"].keys() - {value.strip('"')}
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_quotes_are_marked_in_their_source(visit, server):
    page = visit(server)
    quotes = {"a": "é🦜 two", "b": "two <b>", "c": "two <b>"}
    properties = {name: {"format": "quote", "const": text} for name, text in quotes.items()}
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*quotes],
        "additionalProperties": False,
    }
    assert not page.is_visible("#source")
    write(page, "json", json.dumps(schema))
    for field, source in (("#prompt", "🦜🦜\né🦜 two <b> end"), ("#source", "🙂 é🦜 two <b>")):
        page.fill(field, source)
        generate(page)
        assert page.text_content("#quoted") == source
        marks = page.locator("#quoted mark").evaluate_all("all => all.map(e => [e.title, e.textContent])")
        for name, text in quotes.items():
            assert "".join(part for title, part in marks if f"/{name}" in title) == text
    page.select_option("#example", "Date")
    assert not page.is_visible("#quoted")


def test_each_answer_is_charted(visit, server):
    page = visit(server)
    page.select_option("#example", "Questions")
    page.select_option("#adapter", "poems")
    generate(page)
    assert "/v1/decisions" in page.text_content("#curl")
    reply = server.call("/v1/decisions", json.loads(page.text_content("#curl").splitlines()[1])).json
    predicate, choice, score = reply["answers"]
    assert reply["model"] == "poems"
    expected = [
        {"yes": predicate["probability"], "no": 1 - predicate["probability"]},
        {each["value"]: each["probability"] for each in choice["probabilities"]},
        {f"{each['value']} {each['label']}": each["probability"] for each in score["probabilities"]},
    ]
    for figure, odds in zip(page.locator("figure").all(), expected, strict=True):
        labels = figure.locator("[role=rowheader]").all_text_contents()
        shares = [float(text.rstrip("%")) / 100 for text in figure.locator("[role=cell]").all_text_contents()]
        assert dict(zip(labels, shares, strict=True)) == pytest.approx(odds, abs=0.002)
    assert page.locator("figure .verdict").all_text_contents()[1] == choice["choice"]
    assert page.locator("figure .good, figure .bad").count() == 0
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    reply["answers"] = [predicate | {"accepted": False}, choice | {"accepted": True}, score]
    page.route(f"{server.url}/v1/decisions", lambda route: route.fulfill(json=reply))
    generate(page)
    assert page.locator("figure .good, figure .bad").all_text_contents() == ["not accepted", "accepted"]


def test_the_chart_shows_warnings_and_leaves_out_what_was_cut_off(visit, server):
    page = visit(server)
    write(page, "ebnf", 'root ::= "a" | bti\nbit ::= "b"')
    compare(page, 2)
    assert "bti" in page.text_content("#chart-warnings")
    write(page, "json", '{"type": "array", "items": {"type": "string"}, "minItems": 1}')
    page.fill("#max-tokens", "6")
    page.fill("#seed", "1")
    body = json.loads(page.text_content("#curl").splitlines()[1])
    assert server.call("/", body).json[0].items() >= {"valid": True, "finish_reason": "length"}.items()
    assert compare(page, 2) == []
    assert "2 of 2 masked samples were cut off" in page.text_content("#chart-warnings")


def test_a_time_limit_is_said(visit, server):
    page = visit(server)
    page.route(
        f"{server.url}/",
        lambda route: route.continue_(post_data=route.request.post_data_json | {"max_time": 1e-6}),
    )
    generate(page)
    assert "cut off at the time limit" in page.text_content("#verdict")


def test_results_are_stale_while_the_request_differs(visit, server):
    page = visit(server)
    write(page, "choice", "red\nblue")
    generate(page)
    for field, edit in (("#prompt", page.fill), ("#grammar", page.fill), ("#adapter", page.select_option)):
        before = page.input_value(field)
        edit(field, "sql")
        assert (page.locator(".stale-mark:visible").count(), page.is_visible("#verdict .good")) == (2, False)
        edit(field, before)
        assert (page.locator(".stale-mark:visible").count(), page.is_visible("#verdict .good")) == (0, True)


def test_own_texts_outlive_examples_and_reloads(visit, server):
    page = visit(server)
    page.fill("#prompt", "first")
    write(page, "regex", "a+")
    page.select_option("#example", "Date")
    page.fill("#prompt", "second")
    page.reload()
    assert page.input_value("#prompt") == "second"
    page.click("#forget")
    page.reload()
    assert "second" not in page.text_content("#example")
    page.select_option("#example", label="Yours: first")
    assert [page.input_value(field) for field in ("#prompt", "#kind", "#grammar")] == ["first", "regex", "a+"]


def test_the_page_works_where_replies_are_bare_strings(visit, tiny_folder):
    with running.serve(tiny_folder, response_style="strings") as server:
        page = visit(server)
        write(page, "json", '{"type": "boolean"}')
        assert json.loads(generate(page)) in (True, False)
        assert page.is_visible("#fields")
        write(page, "choice", "red\nblue")
        assert sorted(compare(page, 2)) == ["blue", "red"]


def test_a_thought_is_shown_apart_from_the_answer(visit, tmp_path):
    tokenizer = tiny.make_tokenizer(tiny.CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}")
    tokenizer.add_tokens(["<think>", "</think>"])
    with running.serve(tiny.save(tmp_path, tiny.make_model(vocab_size=len(tokenizer)), tokenizer)) as server:
        page = visit(server)
        page.fill("#max-tokens", "30")
        for kind, answer in (("regex", "[01]{3}"), ("none", "")):
            write(page, "regex", "[01]{3}")
            page.select_option("#kind", kind)
            assert re.fullmatch(answer, generate(page))
            (reply,) = server.call("/", json.loads(page.text_content("#curl").splitlines()[1])).json
            assert page.is_visible("#thought")
            assert page.text_content("#thought") == reply["reasoning_content"] != ""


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


def test_an_image_and_a_key_are_sent_and_a_dead_server_is_said(visit, tmp_path):
    import PIL.Image

    PIL.Image.new("RGB", (32, 32), "red").save(file := tmp_path / "red.png")
    with running.serve(pictures.save_llava(tmp_path / "llava"), api_key="sesame") as server:
        page = visit(server)
        assert not page.is_visible("#adapter")
        page.set_input_files("#image", os.fspath(file))
        expect(page.locator("#preview")).to_be_visible()
        generate(page)
        assert "needs its API key" in page.text_content("#error")
        page.fill("#key", "barley")
        generate(page)
        assert "key is wrong" in page.text_content("#error")
        page.fill("#key", "sesame")
        with page.expect_request(f"{server.url}/") as sent:
            assert re.fullmatch("[01]{5}", generate(page))
        (image,) = sent.value.post_data_json["parameters"]["images"]
        page.click("#copy")
        expect(page.locator("#copy")).to_have_text("Copied")
        copied = page.evaluate("navigator.clipboard.readText()")
        assert image.startswith("data:image/png;base64,") and image in copied
        assert "$ENDPOINT_API_KEY" in copied and "sesame" not in copied
        page.select_option("#example", "Questions")
        with page.expect_request(f"{server.url}/v1/decisions") as sent:
            generate(page)
        assert image in sent.value.post_data and page.locator("figure").count() == 3
    generate(page)
    assert "server does not answer" in page.text_content("#error")
