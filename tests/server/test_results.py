"""Thoughts, probabilities and warnings reach every protocol's reply, streamed or not."""

import json

import openai
import pytest

from endpoint.dialects.results import best_first
from endpoint.events import Finished, Sample, Scored, Token
from tests.server import models
from tests.server.running import HELLO
from tests.server.test_responses import both_ways

CHOICES = {"type": "choice", "value": ["car", "cart", "bus"]}
THINKING = {"grammar": CHOICES, "enable_thinking": True, "max_reasoning_tokens": 8, "temperature": 0}
SURE = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
SCHEMA = {"type": "json", "value": SURE | {"additionalProperties": False}}
CHAT = "/v1/chat/completions"


def endings(server, options):
    """For the same chat on each route, whole and streamed: the object that has the sample's results."""
    for stream in (False, True):
        answer = server.call("/", {"inputs": HELLO, "stream": stream, **options})
        yield answer.events[-1] if stream else answer.json[0]
        parameters = options | {"template": "chat"}
        answer = server.call("/generate", {"inputs": "hello", "stream": stream, "parameters": parameters})
        yield answer.events[-1] if stream else answer.json
        answer = server.call(CHAT, {"messages": HELLO, "stream": stream, **options})
        last = answer.events[-1] if stream else answer.json
        yield last | last["choices"][0]
        prompt = server.call("/chat_tokenize", {"messages": HELLO}).json["templated_text"]
        answer = server.call("/v1/completions", {"prompt": prompt, "stream": stream, **options})
        last = answer.events[-1] if stream else answer.json
        yield last | last["choices"][0]
        answer = server.call("/v1/responses", {"input": HELLO, "stream": stream, **options})
        yield answer.events[-1]["response"] if stream else answer.json


def test_a_thought_is_apart_from_the_answer(thinker):
    (item,) = thinker.call("/", {"inputs": HELLO, "details": True, **THINKING}).json
    expected = (item["reasoning_content"], item["generated_text"])
    count = item["details"]["reasoning_tokens"]
    assert expected[0] and expected[1] in CHOICES["value"] and count >= 8

    events = thinker.call("/", {"inputs": HELLO, "stream": True, **THINKING}).events
    assert "".join(event.get("reasoning", "") for event in events) == events[-1]["reasoning_content"]
    assert (events[-1]["reasoning_content"], "".join(event["token"]["text"] for event in events)) == expected

    options = {"model": "tgi", "messages": HELLO, "extra_body": THINKING}
    with thinker.openai.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        rebuilt = stream.get_final_completion()
    for reply in (rebuilt, thinker.chat(**options)):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == expected
        assert reply.usage.completion_tokens_details.reasoning_tokens == count

    response = both_ways(thinker, **THINKING)
    assert tuple(each.content[0].text for each in response.output) == expected
    assert response.usage.output_tokens_details.reasoning_tokens == count


def test_a_chat_has_the_answer_alone_even_with_no_grammar(thinker):
    options = THINKING | {"grammar": None, "max_new_tokens": 16}
    (item,) = thinker.call("/", {"inputs": HELLO, **options}).json
    message = thinker.chat(extra_body=options).choices[0].message
    assert "</think>" in item["generated_text"] and "</think>" not in message.content
    assert message.reasoning_content == item["reasoning_content"]


def test_the_odds_of_choices(tiny):
    first, *others = endings(tiny, {"grammar": CHOICES, "probabilities": True})
    assert sum(first["probabilities"].values()) == pytest.approx(1)
    assert first["generated_text"] == max(CHOICES["value"], key=first["probabilities"].get)
    for other in others:
        assert other["probabilities"] == pytest.approx(first["probabilities"], abs=1e-3)
        assert other["valid_probability"] == pytest.approx(first["valid_probability"], rel=0.01)
        assert "probability_bounds" not in other


def test_odds_that_were_cut_short_have_bounds(tiny):
    options = {"grammar": CHOICES, "probabilities": True}
    truth = tiny.call("/", {"inputs": HELLO, **options}).json[0]["probabilities"]
    for ending in endings(tiny, options | {"max_new_tokens": 2}):
        for choice, (least, most) in ending["probability_bounds"].items():
            assert least - 0.005 <= truth[choice] <= most + 0.005
        assert ending["probability_bounds"].keys() == truth.keys()


def test_a_warning_that_comes_with_the_requests_end(scripted):
    """The model is sure that it wants to write "Good day"."""
    for ending in endings(scripted, {"grammar": CHOICES, "temperature": 0}):
        assert "hardly writes" in ending["warnings"][0]


def test_the_odds_of_fields(tiny):
    first, *others = endings(tiny, {"grammar": SCHEMA, "probabilities": True, "temperature": 0})
    field = first["fields"]["/sure"]
    assert field["value"] == json.loads(first["generated_text"])["sure"]
    for other in others:
        assert other["fields"]["/sure"]["probabilities"] == pytest.approx(field["probabilities"], abs=1e-3)


def test_a_reply_style_that_would_drop_the_odds_is_refused(tiny):
    body = {"inputs": "a", "grammar": CHOICES, "probabilities": True, "response_style": "strings"}
    assert tiny.call("/", body).json["error"].startswith("response_style: ")


def test_echo_with_no_new_tokens_scores_the_prompt(tiny):
    options = {"prompt": "the quick brown fox", "echo": True, "logprobs": 0}
    longer = tiny.complete(max_tokens=1, **options)
    expected = longer.choices[0].logprobs.token_logprobs[: longer.usage.prompt_tokens]
    reply = tiny.complete(max_tokens=0, **options)
    opening, last = tiny.complete(max_tokens=0, stream=True, **options)
    assert reply.usage.completion_tokens == 0 and last.choices[0].finish_reason == "length"
    for choice in (reply.choices[0], opening.choices[0]):
        assert choice.text == options["prompt"]
        assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)
    with pytest.raises(openai.BadRequestError, match="unless echo"):
        tiny.complete(max_tokens=0)


def test_stop_tokens_special_tokens_and_verbosity(scripted):
    day = models.scripted_tokenizer().convert_tokens_to_ids(" day")
    choice = scripted.chat(verbosity="low", extra_body={"stop_token_ids": [day]}).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Good", "stop")
    options = {"logit_bias": models.starting_with("<|python_tag|>"), "max_tokens": 2}
    choice = scripted.chat(extra_body={"skip_special_tokens": False}, **options).choices[0]
    assert choice.message.content == "<|python_tag|>brave_search.call("


@pytest.mark.parametrize("valid", [None, False])
def test_best_of_never_picks_a_sample_that_did_not_start(valid):
    def sample(*logprobs):
        tokens = [Token(index=0, token=Scored(1, b"a", logprob, False), text="a") for logprob in logprobs]
        text = "a" * len(tokens)
        ending = Finished(
            index=0, generated_text=text, finish_reason="time", generated_tokens=len(text), valid=valid
        )
        return Sample(ending, tokens)

    samples = [sample(), sample(-9.0), sample(-1.0, -2.0)]
    assert best_first(samples) == samples[::-1]


def test_a_client_of_vllm_finds_the_thought_in_reasoning(thinker):
    message = thinker.chat(extra_body=THINKING).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in thinker.chat(extra_body=THINKING, stream=True)]
    assert message.reasoning and message.reasoning == message.reasoning_content
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == message.reasoning
