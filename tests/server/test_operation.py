import asyncio
import json
import logging
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import openai
import pytest
from huggingface_hub.errors import OverloadedError

import endpoint.errors
from endpoint import SetupError
from endpoint.server import create_app
from endpoint.server.loader import Loader
from endpoint.settings import Settings
from tests.server import running
from tests.server.running import HELLO, until

LONG = {"prompt": "a", "max_tokens": 16000, "temperature": 0}
BODIES = {
    "/": {"inputs": "a", "max_new_tokens": 1},
    "/generate": {"inputs": "a", "parameters": {"max_new_tokens": 1}},
    "/tokenize": {"inputs": "a"},
    "/chat_tokenize": {"messages": HELLO},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v1/engines/codegen/completions": {"prompt": "a", "max_tokens": 1},
    "/worker_generate_stream": {"prompt": "a", "max_new_tokens": 1},
}


def idle(server):
    stats = server.service.stats()
    return stats["running"] == stats["queued"] == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled_whether_running_or_queued(scripted, stream):
    until(lambda: idle(scripted))
    steps = scripted.metric("endpoint_forward_passes_total")
    cancelled = scripted.metric('tgi_request_failure{err="cancelled"}')
    with scripted.send("/v1/completions", LONG | {"stream": stream}):
        until(lambda: scripted.metric("tgi_batch_current_size") == 1)
        with scripted.send("/v1/completions", LONG | {"stream": stream}):
            until(lambda: scripted.metric("tgi_queue_size") == 1)
        until(lambda: scripted.metric("tgi_queue_size") == 0)
        assert scripted.metric("tgi_batch_current_size") == 1
    assert scripted.complete("a", max_tokens=1).choices[0].text == "x"
    assert scripted.metric("endpoint_forward_passes_total") - steps < 4000
    assert scripted.metric('tgi_request_failure{err="cancelled"}') == cancelled + 2


def test_a_full_queue_answers_429(scripted):
    waiting = [scripted.send("/v1/completions", LONG) for _ in range(6)]
    try:
        until(lambda: scripted.metric('tgi_request_failure{err="overloaded"}') >= 2)
        with pytest.raises(openai.RateLimitError):
            scripted.chat(stream=True, n=2)
        with pytest.raises(OverloadedError):
            scripted.hub("/generate").text_generation("a", best_of=2, do_sample=True)
    finally:
        for connection in waiting:
            connection.close()
    until(lambda: idle(scripted))


def test_a_reader_that_never_reads_stalls_nobody(tiny):
    # Megabytes of alternatives, which no socket buffer holds.
    body = {
        "messages": HELLO,
        "n": 16,
        "max_tokens": 250,
        "stream": True,
        "logprobs": True,
        "top_logprobs": 20,
    }
    answered = tiny.metric("tgi_request_success")
    with tiny.send("/v1/chat/completions", body | {"logit_bias": {"2": -100}}):
        until(lambda: not idle(tiny))
        until(lambda: idle(tiny))
        assert tiny.chat(max_tokens=1).usage.completion_tokens == 1
        until(lambda: tiny.metric("tgi_request_success") == answered + 1)


@pytest.mark.parametrize("route", [*BODIES, "/alignment/reset"])
def test_the_key_guards_every_route_that_does_work(scripted, route):
    for header in ("", "Bearer wrong", "Basic sesame", "Bearer sésame"):
        assert scripted.call(route, BODIES.get(route, {}), authorization=header).status == 401
    assert scripted.call(route, BODIES.get(route, {}), authorization="bearer sesame").status == 200


def test_status_routes_need_no_key_and_do_not_reveal_it(scripted):
    for route in (
        "/",
        "/health",
        "/info",
        "/metrics",
        "/v1/models",
        "/openapi.json",
        "/copilot_internal/v2/token",
    ):
        answer = scripted.call(route, authorization="")
        assert answer.status == 200 and b"sesame" not in answer.body
    with pytest.raises(openai.AuthenticationError):
        scripted.openai.with_options(api_key="wrong").completions.create(model="m", prompt="a")


@pytest.mark.parametrize("content_type", ["text/plain", "application/json; charset=utf-8", "image/png"])
def test_json_is_read_whatever_its_content_type_or_encoding(tiny, content_type):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert (
            tiny.call("/", json.dumps(BODIES["/"]).encode(encoding), content_type=content_type).status == 200
        )


def message_of(route, answer):
    if route.startswith("/worker"):
        assert answer.frames[0]["error_code"] == 1
        return answer.frames[0]["text"]
    assert 400 <= answer.status < 500 and answer.status != 424
    if route.startswith("/v1/"):
        return answer.json["error"]["message"]
    assert answer.json["error_type"]
    return answer.json["error"]


@pytest.mark.parametrize("route", BODIES)
def test_a_bad_body_gets_the_protocols_own_error(tiny, route):
    for body, words in [
        (b"", "empty"),
        (b'{"inputs": ', "line 1"),
        (b'{"a": "\xff"}', "UTF-8"),
        (b'["inputs"]', "object"),
        (b"[" * 201 + b"]" * 201, "max_json_depth"),
        (b"[" * 100_000, "too deeply"),
        (b" " * 1_000_001, "max_body_bytes"),
        (iter([b" " * 500_001] * 2), "max_body_bytes"),
    ]:
        assert words in message_of(route, tiny.call(route, body))


@pytest.mark.parametrize("route", BODIES)
def test_no_value_of_a_documented_field_is_a_server_error(tiny, route, caplog):
    path = route.replace("codegen", "{engine}")
    content = tiny.call("/openapi.json").json["paths"][path]["post"]["requestBody"]["content"]
    fields = content["application/json"]["schema"]["properties"]
    nested = fields.get("parameters", {}).get("properties", {})
    for value in (-1, 10**30, float("nan"), True, "\ud800", [[None]], {"type": [], "value": {}}):
        bodies = [BODIES[route] | {name: value} for name in fields]
        bodies += [BODIES[route] | {"parameters": {"max_new_tokens": 1, name: value}} for name in nested]
        for body in bodies:
            # None of these values names a model that is served.
            expected = (404,) if "model" in body else (200, 400, 422)
            assert tiny.call(route, body).status in expected, body
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.parametrize(
    ("route", "extra", "name"),
    [
        ("/generate", {"grammar": 'root ::= "a"'}, "grammar"),
        ("/generate", {"parameters": {"images": ["AAAA"]}}, "images"),
        ("/generate", {"parameters": {"response_format": {"type": "json_object"}}}, "response_format"),
        ("/v1/chat/completions", {"images": ["AAAA"]}, "images"),
        ("/v1/chat/completions", {"extra_body": {"grammar": 'root ::= "a"'}}, "extra_body"),
        ("/v1/completions", {"parameters": {"grammar": 'root ::= "a"'}}, "parameters"),
        ("/worker_generate_stream", {"guided_regex": "a"}, "guided_regex"),
        ("/worker_generate_stream", {"n": 2}, "n"),
    ],
)
def test_an_option_that_belongs_elsewhere_is_refused_not_ignored(tiny, route, extra, name):
    assert message_of(route, tiny.call(route, BODIES[route] | extra)).startswith(f"{name}: ")


def test_tokenizing_waits_in_the_bounded_queue_too(scripted):
    release, backend = threading.Event(), scripted.app.state.backend
    try:
        with pytest.raises(endpoint.errors.OverloadedError):
            for _ in range(100):
                backend.prepare(release.wait)
        answer = scripted.call("/tokenize", BODIES["/tokenize"])
        assert answer.status == 429 and "max_queue" in answer.json["error"]
    finally:
        release.set()
    until(lambda: scripted.call("/tokenize", BODIES["/tokenize"]).status == 200)


def test_info_is_the_handlers(tiny):
    assert tiny.call("/info").json | {"stats": None} == tiny.service.info() | {"stats": None}


def test_a_hub_client_whose_url_ends_in_v1_finds_the_status_routes(tiny):
    assert tiny.hub("/v1").health_check()
    assert tiny.hub("/v1").get_endpoint_info()["model_id"] == "tiny"


def test_unknown_routes_keep_their_protocols_shape(tiny):
    assert "/docs" in message_of("/v1/", tiny.call("/v1/embeddings", {}))
    assert tiny.call("/generate").status == 405


def test_logs_have_ids_and_timings_but_no_content(scripted, caplog):
    caplog.set_level(logging.DEBUG, "endpoint")
    body = {"inputs": "private", "grammar": 'root ::= "private"'}
    answer = scripted.call("/?private", body, x_request_id="trace-1")
    scripted.call("/", body | {"grammar": "root ::= private"})
    scripted.call("/private", body, authorization="Bearer private", x_request_id="trace-2")
    until(lambda: "trace-2" in caplog.text)
    assert answer.headers["x-request-id"] == "trace-1"
    assert re.search(r"id=trace-1 POST / status=200 seconds=[\d.]+ outcome=ok prompt_tokens=\d+", caplog.text)
    assert "private" not in caplog.text and "sesame" not in caplog.text


def test_a_failed_step_is_reported_in_the_stream_and_the_next_request_works(scripted, caplog):
    def fail(*_):
        raise RuntimeError("broken")

    stream = scripted.complete(stream=True, **LONG)
    next(stream)
    with scripted.service.loaded.model.get_input_embeddings().register_forward_hook(fail):
        with pytest.raises(openai.APIError, match=r"request [0-9a-f]{16}"):
            list(stream)
        with pytest.raises(openai.InternalServerError) as caught:
            scripted.chat(stream=True)
    assert caught.value.response.headers["x-should-retry"] == "false"
    assert scripted.chat().choices[0].message.content == "Good day"


def test_health_is_503_until_loaded_and_after_the_engine_stops(scripted_folder, monkeypatch):
    allowed, build = threading.Event(), Loader._build
    monkeypatch.setattr(Loader, "_build", lambda self: allowed.wait(20) and build(self))
    with running.serve(scripted_folder, loaded=False) as server:
        assert server.call("/health").json["error_type"] == "healthcheck"
        assert {server.call(route, body).status for route, body in BODIES.items()} == {503}
        allowed.set()
        until(lambda: server.call("/health").status == 200)
        server.service.close()
        assert server.call("/health").status == server.call("/", BODIES["/"]).status == 503


def test_a_host_that_waits_for_the_model_learns_why_it_did_not_load(tmp_path):
    async def start():
        app = create_app(str(tmp_path), Settings(), wait=True)
        async with app.router.lifespan_context(app):
            pass

    with pytest.raises(SetupError, match=tmp_path.name):
        asyncio.run(start())


def command(*arguments, prelude=""):
    # Under nohup, the command would inherit an ignored SIGHUP and rightly leave it so.
    program = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); "
    program += prelude + "from endpoint.cli import main; raise SystemExit(main())"
    line = [sys.executable, "-c", program, "serve"]
    return subprocess.Popen([*line, *arguments], stderr=subprocess.PIPE, text=True)


def once_serving(process):
    lines = iter(process.stderr)
    port = next(m[1] for line in lines if (m := re.search(r"listening on http://127.0.0.1:(\d+)", line)))
    loading = list(takewhile(lambda line: "serving" not in line, lines))
    assert not [line for line in loading if "%|" in line], "a progress bar with no terminal"
    return running.Server(int(port))


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP], ids=lambda stop: stop.name)
def test_the_command_listens_on_loopback_and_drains_on_a_signal(scripted_folder, stop):
    flags = ("--model", scripted_folder, "--port", "0", "--drain-time", "3")
    with command(*flags) as process, ThreadPoolExecutor() as threads:
        try:
            server = once_serving(process)
            endless = LONG | {"n": 8, "temperature": 1}
            unstreamed = threads.submit(server.call, "/v1/completions", endless)
            streamed = threads.submit(server.call, "/v1/completions", endless | {"stream": True})
            until(lambda: server.metric("tgi_batch_current_size") == 2)
            stream = server.complete("a", max_tokens=40, stream=True)
            first = next(stream)
            process.send_signal(stop)
            assert "".join(chunk.choices[0].text for chunk in [first, *stream]) == "x" * 40
            # What outlasts drain_time is told so.
            assert unstreamed.result().status == 503
            assert "drain_time" in unstreamed.result().json["error"]["message"]
            assert "drain_time" in streamed.result().events[-1]["error"]["message"]
            log = process.stderr.read()
            assert stop.name in log and "Traceback" not in log
            assert process.wait(20) == 0
        finally:
            process.kill()


def test_the_command_takes_the_libraries_out_of_the_garbage_collectors_way(scripted_folder):
    report = "lambda *_: print('frozen', gc.get_freeze_count(), file=sys.stderr)"
    prelude = f"import gc, sys; signal.signal(signal.SIGUSR1, {report}); "
    with command("--model", scripted_folder, "--port", "0", prelude=prelude) as process:

        def frozen():
            process.send_signal(signal.SIGUSR1)
            return next(int(line.split()[1]) for line in process.stderr if line.startswith("frozen"))

        try:
            once_serving(process)
            until(lambda: frozen() > 100_000)
        finally:
            process.kill()


def test_the_command_says_when_its_port_is_taken(tiny):
    with command("--port", str(tiny.port)) as process:
        assert "--port" in process.stderr.read() and process.wait() != 0
