import json

import pytest

from endpoint.client import Client, Complete
from tests.server.models import starting_with
from tests.server.running import HELLO
from tests.server.test_client import events, statuses

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The weather in a city", "strict": True}
WEATHER = [
    {"type": "function", "function": FUNCTION | {"parameters": CITY | {"additionalProperties": False}}}
]
ONE_CALL = {"tools": WEATHER, "tool_choice": "required", "parallel_tool_calls": False}


def test_auto_is_not_required(scripted):
    for choice in ("auto", "none"):
        reply = scripted.chat(tools=WEATHER, tool_choice=choice).choices[0]
        assert (reply.message.content, reply.message.tool_calls, reply.finish_reason) == (
            "Good day",
            None,
            "stop",
        )


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_demanded_call_is_valid_streamed_or_not(tiny, choice):
    options = ONE_CALL | {"model": "tgi", "messages": HELLO, "tool_choice": choice, "seed": 1, "n": 2}
    whole = tiny.openai.chat.completions.create(**options)
    with tiny.openai.chat.completions.stream(**options) as stream:
        rebuilt = stream.get_final_completion()
    for ours, theirs in zip(rebuilt.choices, whole.choices, strict=True):
        (call,) = ours.message.tool_calls
        assert ours.finish_reason == theirs.finish_reason == "tool_calls" and theirs.message.content is None
        assert call.id and call.function.name == "weather"
        assert call.function.arguments == theirs.message.tool_calls[0].function.arguments
        assert json.loads(call.function.arguments)["city"] in ("Paris", "Rome")


@pytest.mark.parametrize("budget", [56, 300])
def test_a_demanded_call_has_logprobs_streamed_or_not(tiny, budget):
    """They cover the tokens that the grammar forces, and those that close the call in time."""
    note = {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}, "required": ["a"]}}
    choice = {"type": "function", "function": {"name": "f"}}
    tools = [choice | {"function": note}] if budget < 100 else WEATHER
    options = {"tools": tools, "tool_choice": choice if budget < 100 else "required", "max_tokens": budget}
    options |= {"logprobs": True, "top_logprobs": 2, "seed": 1, "parallel_tool_calls": False}
    whole = tiny.chat(**options).choices[0]
    scored = whole.logprobs.content
    chunks = [chunk.choices[0].logprobs for chunk in tiny.chat(stream=True, **options)]
    streamed = [token for logprobs in chunks if logprobs for token in logprobs.content]
    written = b"".join(bytes(token.bytes) for token in scored).decode()
    assert whole.message.tool_calls[0].function.arguments in written and written.endswith("</tool_call>")
    assert all(-50 < token.logprob < 0 and len(token.top_logprobs) == 2 for token in scored)
    assert [token.logprob for token in streamed] == pytest.approx([t.logprob for t in scored], abs=1e-3)


def test_llamas_built_in_call_and_its_result(scripted):
    tools = [{"type": "function", "function": {"name": "brave_search"}}]
    first = scripted.chat(tools=tools, logit_bias=starting_with("<|python_tag|>")).choices[0]
    (call,) = first.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("brave_search", {"query": "gold"})
    messages = [*HELLO, first.message, {"role": "ipython", "content": "2000"}]
    assert scripted.chat(messages, tools=tools).choices[0].message.content == "Good day"


def test_the_client_reports_a_call_that_the_server_parsed(tiny):
    found = events(Client(tiny.url).chat(HELLO, **ONE_CALL))
    assert [*dict.fromkeys(statuses(found))] == ["started", "in_progress", "parsed"]
    assert found[-2].call.arguments["city"] in ("Paris", "Rome") and found[-1] == Complete("end_of_message")


def test_chat_tokenize_counts_the_tools(tiny):
    tokens = tiny.call("/chat_tokenize", {"messages": HELLO, "tools": WEATHER}).json["tokenize_response"]
    assert len(tokens) == tiny.chat(tools=WEATHER, max_tokens=1).usage.prompt_tokens


@pytest.mark.real_model
def test_a_round_trip(real):
    messages = [{"role": "user", "content": "What is the temperature in Paris?"}]
    first = real.chat(messages, temperature=0, **ONE_CALL).choices[0].message
    assert json.loads(first.tool_calls[0].function.arguments) == {"city": "Paris"}
    messages += [
        first,
        {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "It is 23 degrees."},
    ]
    second = real.chat(messages, temperature=0, tools=WEATHER, tool_choice="none", max_tokens=40).choices[0]
    assert "23" in second.message.content
