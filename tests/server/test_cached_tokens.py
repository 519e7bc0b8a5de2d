"""`usage` says how much of a prompt was cached, and only ever of the caller's own earlier prompts."""

import uuid

import pytest


def new_text():
    return f"{uuid.uuid4().hex} red green blue"


def chat(server, text, stream):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = server.chat([{"role": "user", "content": text}], max_tokens=2, n=2, **options)
    usage = (list(reply)[-1] if stream else reply).usage
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def completion(server, text, stream):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = server.complete(text, max_tokens=2, **options)
    usage = (list(reply)[-1] if stream else reply).usage
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def response(server, text, stream):
    reply = server.openai.responses.create(model="tiny", input=text, max_output_tokens=2, stream=stream)
    usage = (list(reply)[-1].response if stream else reply).usage
    return usage.input_tokens, usage.input_tokens_details.cached_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [chat, completion, response])
def test_a_repeated_prompt_is_cached_up_to_its_last_token(tiny, ask, stream):
    text = new_text()
    length, cached = ask(tiny, text, stream)
    assert cached < length - 10
    assert ask(tiny, text, stream) == (length, length - 1)


def cached(server, prompt, key="one", **options):
    body = {"prompt": prompt, "max_tokens": 1} | options
    usage = server.call("/v1/completions", body, authorization=f"Bearer {key}").json["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_only_the_shared_start_counts_and_a_batch_adds_up(tiny):
    start = list(range(40, 70))
    assert cached(tiny, [*start, 1, 2], "adds") == 0
    assert cached(tiny, [[*start[:20], 3, 4], [*start[:7], 5]], "adds") == 27


def test_another_key_or_salt_learns_nothing_of_a_prompt(tiny):
    secret = list(range(80, 110))
    assert [cached(tiny, secret), cached(tiny, secret)] == [0, 29]
    assert cached(tiny, secret, "two") == 0
    assert [cached(tiny, secret, cache_salt="a"), cached(tiny, secret, cache_salt="a")] == [0, 29]
    assert cached(tiny, secret, cache_salt="b") == cached(tiny, secret, "two", cache_salt="a") == 0


def test_another_key_does_not_meet_what_alignment_has_learned(tiny):
    def kept(key):
        body = {"inputs": text, "grammar": 'root ::= "ab"', "alignment": "asap"}
        tiny.call("/", body, authorization=f"Bearer {key}")
        return tiny.service.stats()["tries"]

    text, before = new_text(), tiny.service.stats()["tries"]
    assert [kept(key) - before for key in ("one", "one", "two")] == [1, 1, 2]
