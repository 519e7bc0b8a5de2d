"""Idle and slow clients cannot use up the server."""

import http.client
import socket
from contextlib import ExitStack

import pytest

from tests.server import limits, running
from tests.server.running import until


@pytest.fixture(scope="module")
def crowded(scripted_folder):
    with running.serve(scripted_folder, max_connections=20, max_total_body_bytes=5000) as server:
        yield server


@pytest.fixture(scope="module")
def impatient(scripted_folder):
    with running.serve(scripted_folder, max_client_wait=0.5) as server:
        yield server


@pytest.fixture
def connect():
    def opened(server, data=b""):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=30))
        connection.sendall(data)
        return connection

    with ExitStack() as stack:
        yield opened


def unfinished_post(size=0):
    return b"POST / HTTP/1.1\r\nhost: x\r\ncontent-length: 9000\r\n\r\n" + b" " * size


def answer_of(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read().decode()


def begun(server):
    """Read in the process, since a server that is full would refuse /metrics."""
    return server.app.state.metrics._registry.get_sample_value("tgi_request_count_total")


def test_idle_connections_make_way_for_a_request(crowded, connect):
    idle = [connect(crowded, b"POST / HT" * (number % 2)) for number in range(200)]
    assert crowded.call("/", limits.PLAIN).status == 200
    for connection in idle[:180]:
        status, text = answer_of(connection)
        assert status == 503 and "max_connections" in text


def test_a_newcomer_is_refused_when_every_connection_is_in_use(crowded, connect):
    before = begun(crowded)
    busy = [connect(crowded, unfinished_post()) for _ in range(20)]
    until(lambda: begun(crowded) == before + 20)
    answer = crowded.call("/", limits.PLAIN)
    assert (
        answer.status == 503 and "max_connections" in answer.json["error"] and answer.headers["retry-after"]
    )
    busy[0].close()
    until(lambda: crowded.call("/", limits.PLAIN).status == 200)


def test_bodies_are_limited_together(crowded, connect):
    body = b'{"inputs": "a", "max_new_tokens": 1}'.ljust(3000)
    slow = connect(crowded, unfinished_post(3000))
    answer = until(lambda: (answer := crowded.call("/", body)).status == 429 and answer)
    assert "max_total_body_bytes" in answer.json["error"]
    slow.close()
    until(lambda: crowded.call("/", body.ljust(6000)).status == 200)


@pytest.mark.parametrize("data", [b"", b"POST / HTTP/1.1\r\nhost"])
def test_a_connection_that_brings_no_request_is_closed(impatient, connect, data):
    assert connect(impatient, data).recv(1) == b""


def test_a_body_that_stalls_gets_408(impatient, connect):
    status, text = answer_of(connect(impatient, unfinished_post(10)))
    assert status == 408 and "max_client_wait" in text


def test_a_client_that_never_reads_is_cancelled(impatient):
    body = {"prompt": "a", "max_tokens": 16000, "temperature": 0, "stream": True, "n": 8, "logprobs": 20}
    with impatient.send("/v1/completions", body):
        until(lambda: impatient.metric('tgi_request_failure{err="cancelled"}'), seconds=120)


def test_a_request_that_waits_for_the_model_is_not_dropped(impatient):
    body = {"inputs": "a", "template": "raw", "max_new_tokens": 16000, "max_time": 1.5}
    assert impatient.call("/", body).json[0]["finish_reason"] == "time"
