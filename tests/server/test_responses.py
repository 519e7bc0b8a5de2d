import json
import re

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from endpoint.dialects.openai import chat, responses
from endpoint.events import Call, Finished, Text, ToolCall
from tests.server.models import starting_with
from tests.server.running import HELLO
from tests.server.test_openai import Verdict
from tests.server.test_tool_calls import WEATHER

TOOLS = [{"type": "function", **tool["function"]} for tool in WEATHER]
ONE_CALL = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
EVENT = TypeAdapter(ResponseStreamEvent)
ITEM = r"output_item\.added {} output_item\.done "
TEXT = r"content_part\.added ({0}\.delta )*{0}\.done content_part\.done"
ORDER = (
    "created in_progress "
    f"({ITEM.format(TEXT.format('reasoning_text'))})?"
    f"({ITEM.format(TEXT.format('output_text'))})?"
    f"({ITEM.format('(function_call_arguments.delta )*function_call_arguments.done')})*"
    "(completed|incomplete)"
)


def without_ids(response):
    return [{key: part for key, part in item.items() if "id" not in key} for item in response["output"]]


def both_ways(server, **body):
    """The response, which must fit the SDK's types and be the same streamed, in the protocol's order."""
    body = {"input": "hello", "seed": 1} | body
    whole = server.call("/v1/responses", body).json
    answer = server.call("/v1/responses", body | {"stream": True})
    events = answer.events
    for event in events:
        EVENT.validate_python(event)
    assert re.findall(r"^event: (.*)", answer.body.decode(), re.M) == [event["type"] for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert re.fullmatch(ORDER, " ".join(event["type"].removeprefix("response.") for event in events))
    last = events[-1]["response"]
    assert last["output"] == [event["item"] for event in events if event["type"].endswith("item.done")]
    for item in last["output"]:
        deltas = "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"])
        assert deltas == (item["arguments"] if "arguments" in item else item["content"][0]["text"])
    # The later of the two finds the prompt in the cache.
    uncached = [each["usage"] | {"input_tokens_details": None} for each in (last, whole)]
    assert (without_ids(last), uncached[0]) == (without_ids(whole), uncached[1])
    return Response.model_validate(whole)


def test_a_response_is_the_chats_reply(tiny):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    expected = tiny.chat(messages, model="sql", temperature=0, max_tokens=9)
    options = {"model": "sql", "instructions": "Be brief.", "temperature": 0, "max_output_tokens": 9}
    response = tiny.openai.responses.create(input="hello", **options)
    assert (
        response.output_text == both_ways(tiny, **options).output_text == expected.choices[0].message.content
    )
    assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.usage.prompt_tokens, 9)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.model, response.system_fingerprint) == ("sql", expected.system_fingerprint)


def test_parse_and_stream_give_the_model_class(tiny):
    options = {"model": "tgi", "input": HELLO, "text_format": Verdict, "temperature": 0}
    parsed = tiny.openai.responses.parse(**options)
    assert isinstance(parsed.output_parsed, Verdict) and parsed.status == "completed" and parsed.valid
    with tiny.openai.responses.stream(**options) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == parsed.output_parsed
    assert len(deltas) > 1 and "".join(deltas) == parsed.output_text


def test_an_empty_answer_is_still_a_message(tiny):
    assert [item.type for item in both_ways(tiny, grammar='root ::= ""').output] == ["message"]


def test_logprobs_spell_the_answer(scripted):
    response = both_ways(scripted, include=["message.output_text.logprobs"], top_logprobs=0)
    assert [token.token for token in response.output[0].content[0].logprobs] == ["Good", " day"]


NAMED = {"type": "function", "name": "weather"}


@pytest.mark.parametrize(
    "choice", ["required", NAMED, {"type": "allowed_tools", "mode": "required", "tools": [NAMED]}]
)
def test_a_demanded_call(tiny, choice):
    (call,) = both_ways(tiny, **ONE_CALL | {"tool_choice": choice}).output
    assert (call.name, call.status) == ("weather", "completed")
    assert json.loads(call.arguments)["city"] in ("Paris", "Rome")


def test_a_streamed_call_that_is_cut_off_is_not_completed(scripted):
    body = {"input": "hello", "tools": [{"type": "function", "name": "brave_search"}], "stream": True}
    body |= {"logit_bias": starting_with("<|python_tag|>"), "stop": ["gold"]}
    events = scripted.call("/v1/responses", body).events
    done = [event["item"] for event in events if event["type"].endswith("item.done")]
    assert [item["type"] for item in done] == ["function_call", "message"]
    assert [item["status"] for item in done] == ["incomplete", "incomplete"]
    assert events[-1]["response"]["output"] == done


def test_text_after_a_call_leaves_each_streamed_call_its_own_status(tiny):
    deployment = tiny.app.state.backend.ready().deployment
    stream = responses.parse({"input": "hello", "stream": True}, deployment).streamer
    events = [
        ToolCall(index=0, call=0, id="wrong", name="weather", arguments="{}"),
        Text(index=0, text="as it was written"),
        ToolCall(index=0, call=1, id="right", name="weather", arguments="{}"),
        Text(index=0, text="Done."),
        Finished(
            index=0,
            generated_text="as it was writtenDone.",
            finish_reason="eos_token",
            generated_tokens=9,
            tool_calls=(Call("right", "weather", "{}"),),
            valid=False,
        ),
    ]
    done = [event["item"] for event in stream(events) if event["type"].endswith("item.done")]
    assert [item.get("call_id") for item in done] == ["wrong", None, "right", None]
    assert [item["status"] for item in done[::2]] == ["incomplete", "completed"]


def test_a_tool_round_trip(scripted):
    options = {"model": "tgi", "tools": [{"type": "function", "name": "brave_search"}]}
    calling = {"logit_bias": starting_with("<|python_tag|>")}
    with scripted.openai.responses.stream(input=HELLO, extra_body=calling, **options) as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("brave_search", {"query": "gold"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "2000"}
    assert scripted.openai.responses.create(input=[*HELLO, call, result], **options).output_text == "Good day"


def test_items_become_the_messages_that_a_chat_would_have(tiny):
    def call(name):
        return {"call_id": name, "name": "weather", "arguments": '{"city": "Rome"}'}

    url = "data:image/png;base64,AAAA"
    picture = {"type": "input_image", "image_url": url, "detail": "low"}
    items = [
        {"role": "developer", "content": "Be brief."},
        {"type": "message", "role": "user", "content": [picture, {"type": "input_text", "text": "Where?"}]},
        {
            "type": "reasoning",
            "id": "r",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm"}],
        },
        {"role": "assistant", "content": [{"type": "output_text", "text": "I will look."}]},
        *({"type": "function_call", **call(name)} for name in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": "sun"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "rain"}]},
        {"type": "reasoning", "id": "s", "summary": [], "encrypted_content": "another server's"},
        {"role": "assistant", "content": "Both."},
        {"role": "user", "content": "Thanks"},
    ]
    calls = [{"id": name, "function": call(name)} for name in "ab"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": url, "detail": "low"}}, "Where?"],
        },
        {"role": "assistant", "reasoning_content": "Hm", "content": "I will look.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "sun"},
        {"role": "tool", "tool_call_id": "b", "content": "rain"},
        {"role": "assistant", "content": "Both."},
        {"role": "user", "content": "Thanks"},
    ]
    deployment = tiny.app.state.backend.ready().deployment
    ours = responses.parse({"input": items, "tools": TOOLS, "reasoning": {"effort": "low"}}, deployment)
    theirs = chat.parse({"messages": messages, "tools": WEATHER, "reasoning_effort": "low"}, deployment)
    assert ours.requests == theirs.requests


def test_earlier_turns_that_were_empty_or_cut_off_are_taken_back(tiny):
    items = [
        *HELLO,
        {"role": "assistant", "content": None},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city": "Ro'},
        {"type": "function_call_output", "call_id": "a", "output": None},
    ]
    options = {"model": "tgi", "max_output_tokens": 1, "text": {"verbosity": "low"}}
    assert tiny.openai.responses.create(input=items, **options).usage.output_tokens == 1


@pytest.mark.parametrize(
    ("extra", "param", "words"),
    [
        (
            {"previous_response_id": "resp_1"},
            "previous_response_id",
            "send the earlier input and output items",
        ),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": []}, "input", "one or more"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "send the item"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
            "input_",
        ),
        ({"input": [{"id": "a"}]}, "input[0]", "send the item"),
        (
            {"input": [{"role": "assistant", "tool_calls": [{"function": {"name": "weather"}}]}]},
            "input[0].tool_calls",
            "function_call item",
        ),
        ({"functions": [{"name": "weather"}]}, "functions", "in tools"),
        ({"text": {"type": "json_schema", "schema": {"type": "object"}}}, "text", '{"format"'),
        ({"text": {"type": "json_object"}}, "text", '{"format"'),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "function"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema", "JSON Schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"$ref": "#/a"}}}}, "text.format", "#/a"),
        ({"max_output_tokens": 5000}, "max_output_tokens", "1024"),
    ],
)
def test_bad_input_is_a_400_with_the_remedy(tiny, extra, param, words):
    with pytest.raises(openai.BadRequestError) as caught:
        tiny.openai.responses.create(model="tgi", input="hello", stream=True, extra_body=extra)
    assert caught.value.param == param and words in caught.value.body["message"]


def test_a_failure_in_a_stream_raises_in_the_sdk(scripted):
    def fail(*_):
        raise RuntimeError("broken")

    endless = {"logit_bias": {str(token): -100 for token in scripted.service.loaded.end_tokens}}
    stream = scripted.openai.responses.create(model="tgi", input="hello", stream=True, extra_body=endless)
    next(stream)
    embeddings = scripted.service.loaded.model.get_input_embeddings()
    with embeddings.register_forward_hook(fail), pytest.raises(openai.APIError, match=r"request \w{16}"):
        list(stream)
