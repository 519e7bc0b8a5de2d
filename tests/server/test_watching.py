"""What an operator sees in the log and the metrics."""

import logging
import time

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.running import HELLO, until

CUT_OFF = {"messages": HELLO, "model": "sql", "guided_regex": "[01]{40}", "max_tokens": 3, "n": 2}


@pytest.fixture
def logged(tiny, caplog):
    """Calls a route and returns its line in the log."""
    caplog.set_level(logging.INFO, "endpoint")

    def line(route, body=None):
        caplog.clear()
        mark = f"id={tiny.call(route, body).headers['x-request-id']} "
        return until(lambda: next((text for text in caplog.messages if mark in text), None))

    return line


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_not_valid_is_logged_and_counted(tiny, logged, stream):
    series = 'endpoint_replies_total{adapter="sql",finish_reason="length",valid="false"}'
    before = tiny.metric(series)
    line = logged("/v1/chat/completions", CUT_OFF | {"stream": stream})
    assert {"outcome=invalid", "adapter=sql", "finish_reason=length", "valid=false"} < set(line.split())
    assert tiny.metric(series) == before + 2


def test_other_replies_are_counted_apart(tiny, logged):
    valid = 'endpoint_replies_total{adapter="poems",finish_reason="eos_token",valid="true"}'
    free = 'endpoint_replies_total{adapter="poems",finish_reason="length",valid="unchecked"}'
    before = [tiny.metric(valid), tiny.metric(free)]
    body = {"inputs": "a", "adapter_id": "poems"}
    assert "outcome=ok" in logged("/", body | {"grammar": 'root ::= "a"'})
    assert "valid=" not in logged("/", body | {"max_new_tokens": 1, "min_new_tokens": 1})
    assert [tiny.metric(valid), tiny.metric(free)] == [count + 1 for count in before]


def test_the_first_token_and_each_gap_are_timed(tiny, logged):
    names = ("endpoint_time_to_first_token_seconds_count", "endpoint_time_between_tokens_seconds_count")
    first, gaps = map(tiny.metric, names)
    logged("/v1/completions", {"prompt": "a", "n": 2, "max_tokens": 5, "min_tokens": 5})
    assert [tiny.metric(name) for name in names] == [first + 1, gaps + 2 * 4]


def growth(server, names, action):
    before = [server.metric(name) for name in names]
    result = action()
    return result, [server.metric(name) - count for name, count in zip(names, before, strict=True)]


def test_a_repeated_prompt_counts_as_prefix_hits(tiny, logged):
    names = ("endpoint_prompt_tokens_total", "endpoint_prefix_hit_tokens_total")
    body = {"prompt": list(range(300, 100, -1)), "max_tokens": 1}
    assert growth(tiny, names, lambda: logged("/v1/completions", body))[1] == [200, 0]
    _, (prompt, hits) = growth(tiny, names, lambda: logged("/v1/completions", body))
    assert prompt == 200 and 180 < hits < 200


def test_drafts_and_their_acceptance_are_counted(scripted):
    """The model writes x for ever, and the prompt suggests that a y follows soon."""
    names = ("endpoint_drafted_tokens_total", "endpoint_accepted_draft_tokens_total")
    _, (drafted, accepted) = growth(
        scripted, names, lambda: scripted.complete("axxxxxyzzzzaxxx", max_tokens=40)
    )
    assert drafted > accepted > 0


def test_the_acceptance_of_exact_is_counted(tiny, logged):
    names = (
        'endpoint_aligned_samples_total{exact="true",method="exact"}',
        'endpoint_aligned_attempts_total{method="exact"}',
    )
    body = {"inputs": "a", "grammar": "root ::= [01] [01]", "alignment": "exact", "n": 3, "seed": 1}
    _, counted = growth(tiny, names, lambda: logged("/", body))
    attempts = sum(item["alignment"]["attempts"] for item in tiny.call("/", body).json)
    assert counted == [3, attempts] and attempts > 3


def test_the_log_names_the_field_or_the_path_at_fault(logged):
    assert logged("/generate", {"inputs": "a", "parameters": {"top_p": 7}}).endswith(" field=top_p")
    assert logged("/tokenize", {"inputs": 7}).endswith(" field=inputs")
    assert logged("/v1/embeddings?key=secret", {}).endswith(" path=/v1/embeddings")
    assert logged("/a%0Aforged").endswith(r' path="/a\nforged"')


@pytest.mark.parametrize(
    "options", [{"messages": [{"role": "user", "content": "7" * 1600}]}, {"max_tokens": 1020}]
)
def test_what_does_not_fit_the_context_has_openais_code(tiny, options):
    with pytest.raises(openai.BadRequestError) as caught:
        tiny.chat(**options)
    assert caught.value.code == "context_length_exceeded"


def test_tgis_counters_have_tgis_names_and_a_type(tiny):
    tiny.call("/generate", {})
    text = tiny.call("/metrics").body.decode()
    for name in ("tgi_request_count", "tgi_request_success", "tgi_request_failure"):
        assert f"# TYPE {name} counter\n{name}" in text
    assert all(family.type != "unknown" for family in text_string_to_metric_families(text))


@pytest.mark.parametrize("scores_prompt", [False, True])
def test_the_prefill_is_inference_and_not_queueing(tiny, logged, monkeypatch, scores_prompt):
    # A clock on which only forward passes take long.
    backend, real, passes = tiny.service._engine.backend, time.perf_counter, []
    step = backend.step
    monkeypatch.setattr(backend, "step", lambda *given: passes.append(1) or step(*given))
    monkeypatch.setattr(time, "perf_counter", lambda: real() + 1000 * len(passes))
    body = {"inputs": "a b", "parameters": {"max_new_tokens": 1, "decoder_input_details": scores_prompt}}
    names = ("tgi_request_queue_duration_sum", "tgi_request_inference_duration_sum")
    _, (queue, inference) = growth(tiny, names, lambda: logged("/generate", body))
    assert queue < 1000 <= inference
