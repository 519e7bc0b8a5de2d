"""Reasoning and then a schema, and a tool loop, on SmolLM3-3B."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from endpoint import EndpointHandler
from tests.trained.plain import GREEDY, TEXT, WHOLE, Plain, calls_of, record, tool, user

MODEL = "HuggingFaceTB/SmolLM3-3B"
# Two bfloat16 passes over the same tokens differ by rounding, so log-probabilities this close are a tie.
TIE = 0.4
WEATHER = [tool("get_weather", "Current weather", record(city=TEXT))]
RULES = {"role": "system", "content": "Reply with bare JSON, no code fence."}
SUM = [RULES, user('What is 17 + 25? Reply as {"sum": n}.')]
# Left alone, the model thinks for hundreds of tokens, or by a near tie not at all. So both thoughts are begun
# for it. It ends one, and we end the other after a few tokens.
THOUGHT = '<think>\nOkay, 17 + 25 is 42. I checked it twice. So I will reply with {"sum": 42}.\n'
BEGUN = [*SUM, {"role": "assistant", "content": THOUGHT}]
OPENED = [*SUM, {"role": "assistant", "content": "<think>\nOkay, the user is asking"}]
QUESTION = user("How warm is it in Oslo?")
RESULT = '{"celsius": -7}'
BUDGET = 8


@pytest.fixture(scope="module")
def replies():
    """For each turn, our reply and plain transformers' view of its tokens."""
    # The template writes today's date, and the replies would change with it.
    template = AutoTokenizer.from_pretrained(MODEL).chat_template
    template = template.replace('strftime_now("%d %B %Y")', '"01 July 2025"')
    settings = {"device": "cpu", "dtype": "bfloat16", "cache_tokens": 2048, "chat_template": template}
    summing = {"inputs": SUM, "grammar": {"type": "json", "value": record(sum=WHOLE)}, "max_new_tokens": 100}
    calling = {"tools": WEATHER, "enable_thinking": False, "max_new_tokens": 60}
    with EndpointHandler(MODEL, **settings) as handler:
        [call] = handler({"inputs": [QUESTION]} | calling | GREEDY)
        result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": RESULT}
        chat = [QUESTION, {"role": "assistant", "tool_calls": call["tool_calls"]}, result]
        [answer] = handler({"inputs": chat} | calling | GREEDY)
        [whole] = handler(summing | GREEDY | {"inputs": BEGUN, "max_reasoning_tokens": BUDGET})
        [cut] = handler(summing | GREEDY | {"inputs": OPENED, "max_reasoning_tokens": BUDGET})
    del handler
    plain = Plain(MODEL, torch.bfloat16)
    # This template leaves `tool_calls` out, so its users send back the text that the model wrote.
    written = plain.tokenizer.decode([token["id"] for token in call["details"]["tokens"][:-1]])
    chat[1] = {"role": "assistant", "content": written}
    with_tools = {"chat_template": template, "tools": WEATHER, "enable_thinking": False}
    return {
        "call": (call, plain.choices(call, [QUESTION], **with_tools)),
        "answer": (answer, plain.choices(answer, chat, **with_tools)),
        "whole": (whole, plain.choices(whole, BEGUN, chat_template=template)),
        "cut": (cut, plain.choices(cut, OPENED, chat_template=template)),
    }


def overruled(choices):
    return [choice for choice in choices if choice.behind > TIE]


@pytest.mark.parametrize("turn", ["call", "answer", "whole"])
def test_every_token_is_the_one_that_transformers_writes(replies, turn):
    item, choices = replies[turn]
    assert (item["finish_reason"], overruled(choices)) == ("eos_token", [])
    assert max(choice.error for choice in choices) < TIE


def test_a_tool_is_called_and_its_result_is_read(replies):
    call, answer = replies["call"][0], replies["answer"][0]
    assert (calls_of(call), call["valid"]) == ([("get_weather", {"city": "Oslo"})], True)
    assert "-7" in answer["generated_text"] and not calls_of(answer)


def test_the_model_closes_its_thought_and_the_answer_meets_the_schema(replies):
    item, choices = replies["whole"]
    _, closer, answer = "".join(choice.text for choice in choices[:-1]).partition("</think>")
    assert closer and item["generated_text"] == answer.strip()
    assert (json.loads(item["generated_text"]), item["valid"]) == ({"sum": 42}, True)


def test_a_thought_that_we_close_is_the_model_s_own_on_both_sides(replies):
    item, choices = replies["cut"]
    assert [choice.text for choice in overruled(choices)] == ["\n", "</think>"]
    assert item["reasoning_content"] == "".join(choice.text for choice in choices[:BUDGET]).strip()
    assert (json.loads(item["generated_text"]), item["valid"]) == ({"sum": 42}, True)
