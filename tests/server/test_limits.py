import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from itertools import pairwise
from pathlib import Path

import pytest

from endpoint import RequestError
from endpoint.server.body import parse_body
from endpoint.settings import Settings
from tests import pictures
from tests.server import limits, running
from tests.server.running import until

SMALL = {
    "max_body_bytes": 50_000,
    "max_json_depth": 20,
    "max_prompt_chars": 300,
    "max_inputs": 3,
    "max_n": 5,
    "max_samples": 8,
    "max_new_tokens_limit": 7,
    "max_time_limit": 60,
    "max_stop_strings": 4,
    "max_stop_chars": 9,
    "max_grammar_bytes": 2000,
    "max_grammar_rules": 40,
    "max_grammar_depth": 30,
    "max_schema_depth": 6,
    "max_quote_chars": 50,
    "max_images": 2,
    "max_image_bytes": 3000,
    "max_image_pixels": 2500,
}
CACHES = {"cache_tokens": 128, "grammar_cache_mb": 0.2, "trie_cache_mb": 0.02}
TESTED_APART = {"max_total_tokens", "max_compile_time", "max_mask_time", "max_queue", "max_batch_size"}
TESTED_APART |= {"max_connections", "max_client_wait", "max_total_body_bytes"}
DEFAULTS_FOR_REQUESTS = {"max_new_tokens", "max_time"}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = pictures.save_llava(tmp_path_factory.mktemp("limited"))
    with running.serve(folder, max_total_tokens=100, **SMALL, **CACHES) as server:
        yield server


def refusal(server, route, body):
    answer = server.call(route, body)
    assert answer.status in (400, 413, 422), answer.body
    assert server.call("/", limits.PLAIN).status == 200
    return str(answer.json["error"])


def test_every_limit_is_tested_and_documented():
    names = {f.name for f in fields(Settings) if f.name.startswith("max_") or "cache" in f.name}
    assert names - DEFAULTS_FOR_REQUESTS == {*SMALL, *CACHES, *TESTED_APART}
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    assert [name for name in names - DEFAULTS_FOR_REQUESTS if f"| `{name}` |" not in page] == []


@pytest.mark.parametrize("name", SMALL)
def test_a_limit_admits_its_value_and_refuses_one_more(small, name):
    make = (limits.TEXT | limits.IMAGES)[name]
    answer = small.call(*make(SMALL[name]))
    assert answer.status == 200, answer.body
    assert name in refusal(small, *make(SMALL[name] + 1))


def test_max_total_tokens(small):
    assert small.call(*limits.of_tokens(100)).status == 200
    assert "context of 100" in refusal(small, *limits.of_tokens(101))


@pytest.mark.parametrize(
    ("route", "body", "name"),
    [
        ("/v1/completions", {"prompt": ["a"] * 4, "max_tokens": 1}, "max_inputs"),
        ("/v1/completions", {"prompt": "a", "best_of": 6, "max_tokens": 1}, "max_n"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 8}, "max_new_tokens_limit"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a" * 301}]}, "max_prompt_chars"),
        ("/v1/engines/x/completions", {"prompt": "a", "stop": list("abcde")}, "max_stop_strings"),
        ("/generate", {"inputs": "a", "parameters": {"particles": 6}}, "max_n"),
        ("/generate_stream", {"inputs": "a", "parameters": {"max_time": 61}}, "max_time_limit"),
        ("/tokenize", {"inputs": "a" * 301}, "max_prompt_chars"),
    ],
)
def test_the_limits_hold_on_the_other_routes(small, route, body, name):
    assert name in refusal(small, route, body)


@pytest.mark.parametrize("value", [[], 0, "\\", '"'])
def test_a_body_of_very_many_values_is_refused_before_it_is_parsed(value):
    with pytest.raises(RequestError, match="max_body_bytes"):
        parse_body(json.dumps([value] * 1_000_001).encode() + b"not parsed", Settings())


def test_punctuation_inside_strings_is_not_counted_as_values():
    payload = ["\\", '"' + "[{,:" * 300_000, [0] * 999_000]
    assert parse_body(json.dumps(payload).encode(), Settings()) == payload


def test_full_caches_evict_and_refuse_nothing(small):
    for number in range(40):
        body = {"inputs": f"{number} red green", "grammar": f'root ::= "{number}" [01]', "max_new_tokens": 6}
        assert [sample["valid"] for sample in small.call("/", body | {"n": 5}).json] == [True] * 5
    stats = small.service.stats()
    assert 0 < stats["tries"] < 40 and stats["trie_bytes"] <= CACHES["trie_cache_mb"] * 2**20
    assert stats["slots_total"] == CACHES["cache_tokens"]
    assert 0 < len(small.service.grammars._entries) <= 4


def test_max_compile_time(tiny_folder):
    with running.serve(tiny_folder, max_compile_time=0.05) as server:
        assert server.call(*limits.slow_to_compile(2)).status == 200
        assert "max_compile_time" in refusal(server, *limits.slow_to_compile(50_000))


def test_the_chain_of_rules_that_crashes_llguidance_is_refused(tiny):
    for count, name in ((20_000, "max_grammar_rules"), (5000, "max_grammar_depth")):
        assert name in refusal(tiny, "/", {"inputs": "a", "grammar": limits.chain_of_rules(count)})


def test_max_batch_size_and_max_queue(scripted):
    body, connections = {"prompt": "a", "max_tokens": 16000, "temperature": 0}, []
    try:
        for queued in range(4):
            connections.append(scripted.send("/v1/completions", body))
            until(lambda n=queued: [scripted.service.stats()[k] for k in ("running", "queued")] == [1, n])
        answer = scripted.call("/", limits.PLAIN)
        assert answer.status == 429 and "max_queue" in answer.json["error"] and answer.headers["retry-after"]
    finally:
        for connection in connections:
            connection.close()
    until(lambda: not scripted.service.stats()["running"])
    assert scripted.call("/", limits.PLAIN).status == 200


def test_an_ambiguous_grammar_is_stopped_and_stalls_no_stream_for_long(scripted_folder):
    with running.serve(scripted_folder, max_mask_time=0.005) as server, ThreadPoolExecutor() as threads:
        with server.complete("a", max_tokens=16000, temperature=0, stream=True) as stream:
            times = [next(stream) and time.monotonic()]
            body = {"inputs": "a", "template": "raw", "grammar": limits.AMBIGUOUS, "max_new_tokens": 16000}
            refused = threads.submit(refusal, server, "/", body | {"alignment": "mask"})
            while not refused.done():
                assert next(stream).choices[0].text == "x"
                times.append(time.monotonic())
        assert "max_mask_time" in refused.result()
        assert max(later - earlier for earlier, later in pairwise(times)) < 2


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/", {"inputs": ["a"] * 256, "n": 1000}),
        ("/", {"inputs": ["a"] * 256, "particles": 1000, "alignment": "smc", "grammar": 'root ::= "a"'}),
        ("/v1/completions", {"prompt": ["a"] * 256, "n": 1000}),
        ("/v1/completions", {"prompt": ["a"] * 256, "best_of": 1000}),
    ],
)
def test_the_most_prompts_with_the_most_samples_are_refused_by_default(tiny, route, body):
    assert "max_samples" in refusal(tiny, route, body)
