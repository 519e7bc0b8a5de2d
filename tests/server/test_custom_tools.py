"""OpenAI's custom tools, through its own client."""

import re

import openai
import pytest

from tests.server.running import HELLO

# Its texts need JSON's escapes, and are not ASCII.
PATTERN = r'[ab]{2}"\\\né😀'
GRAMMARS = {"regex": PATTERN, "lark": r'start: pair "\"\\\né😀"' + '\npair: "(" pair ")" | /[ab]{2}/'}
TEXT = re.compile(rf"\(*{PATTERN[:7]}\)*{PATTERN[7:]}")
OPTIONS = {"model": "tiny", "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}


def chat_tool(syntax, definition):
    form = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": "run", "format": form}}


@pytest.mark.parametrize("syntax", GRAMMARS)
def test_a_chat_calls_it_and_takes_its_result(tiny, syntax):
    options = OPTIONS | {"tools": [chat_tool(syntax, GRAMMARS[syntax])], "max_tokens": 200}
    options["tool_choice"] = {"type": "custom", "custom": {"name": "run"}}
    choice = tiny.chat(**options).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.type, call.custom.name) == ("tool_calls", "custom", "run")
    assert TEXT.fullmatch(call.custom.input)
    chunks = [chunk.choices[0].delta.tool_calls for chunk in tiny.chat(stream=True, **options)]
    pieces = [calls[0] for calls in chunks if calls]
    assert (pieces[0].type, pieces[0].custom["name"]) == ("custom", "run")
    assert "".join(piece.custom["input"] for piece in pieces) == call.custom.input

    history = [*HELLO, choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Qx1"}]
    prompt = tiny.call("/chat_tokenize", {"messages": history}).json["templated_text"]
    assert call.custom.input.partition('"')[0] in prompt and "Qx1" in prompt


@pytest.mark.parametrize("syntax", GRAMMARS)
def test_a_response_calls_it_and_takes_its_result(tiny, syntax):
    form = {"type": "grammar", "syntax": syntax, "definition": GRAMMARS[syntax]}
    tools = [{"type": "custom", "name": "run", "format": form}]
    options = OPTIONS | {"tools": tools, "max_output_tokens": 200}
    (call,) = tiny.openai.responses.create(input="hello", **options).output
    assert call.type == "custom_tool_call" and TEXT.fullmatch(call.input)
    with tiny.openai.responses.stream(input="hello", **options) as stream:
        events = [event for event in stream if event.type.startswith("response.custom_tool_call_input.")]
        (streamed,) = stream.get_final_response().output
    assert "".join(event.delta for event in events[:-1]) == events[-1].input == streamed.input == call.input

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "done"}
    assert tiny.openai.responses.create(input=[*HELLO, call, result], **options).status == "completed"


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("lark", "start: other", "'other' is not defined"),
        ("lark", '%import os.path\nstart: "a"', "line 1: expected a rule"),
        ("regex", "a(", "regex"),
        ("gbnf", 'root ::= "a"', "must be one of lark, regex"),
    ],
)
def test_a_bad_grammar_is_refused_by_its_field(tiny, syntax, definition, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        tiny.chat(tools=[chat_tool(syntax, definition)])
    assert caught.value.param.startswith("tools[0].format")
