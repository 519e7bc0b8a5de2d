"""Tool calls through the handler."""

import json

import pytest

from endpoint import EndpointHandler, RequestError
from endpoint.events import Finished, Token, ToolCall
from tests import templates, tiny
from tests.conftest import REAL_MODEL

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Paris"]}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "The weather", "parameters": CITY},
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    tokenizer = templates.llama_tokenizer()
    ends = tokenizer.convert_tokens_to_ids(["<|eot_id|>", "<|eom_id|>"])
    model = tiny.make_model(vocab_size=len(tokenizer), eos_token_id=ends)
    with EndpointHandler(tiny.save(tmp_path_factory.mktemp("llama"), model, tokenizer)) as handler:
        yield handler


def favouring(handler, biases):
    token_id = handler.service.loaded.tokenizer.convert_tokens_to_ids
    return {"logit_bias": {token_id(name): bias for name, bias in biases.items()}, "temperature": 0}


def test_llama_calls_after_its_tag_and_ends_the_message(llama):
    steered = favouring(llama, {"<|python_tag|>": 100, "<|eom_id|>": 60})
    events = list(llama.stream({"inputs": "Weather?", "tools": [WEATHER], "max_new_tokens": 200} | steered))
    tokens = [event for event in events if isinstance(event, Token)]
    deltas = [event for event in events if isinstance(event, ToolCall)]
    (finished,) = [event for event in events if isinstance(event, Finished)]
    (call,) = finished.tool_calls
    assert (tokens[0].token.piece, tokens[-1].token.piece) == (b"<|python_tag|>", b"<|eom_id|>")
    assert (finished.generated_text, finished.finish_reason, finished.valid) == ("", "eos_token", True)
    assert (deltas[0].id, deltas[0].name) == (call.id, "weather")
    assert len(deltas) > 3
    assert "".join(delta.arguments for delta in deltas) == call.arguments
    assert json.loads(call.arguments)["city"] in ("Oslo", "Paris")
    assert not any(token.text for token in tokens)


def test_llama_calls_a_built_in_tool_and_reads_its_result(llama):
    tools, chat = [{"name": "brave_search"}], [{"role": "user", "content": "Look it up"}]
    steered = favouring(llama, {"<|python_tag|>": 100, "<|eom_id|>": 80, '"': 60, "b": 50})
    (reply,) = llama({"inputs": chat, "tools": tools, "tool_choice": "required"} | steered)
    assert [call["function"] for call in reply["tool_calls"]] == [
        {"name": "brave_search", "arguments": '{"query": ""}'}
    ]
    chat += [
        {"role": "assistant", "tool_calls": reply["tool_calls"]},
        {"role": "ipython", "content": "found"},
    ]
    (reply,) = llama(
        {"inputs": chat, "tools": tools, "max_new_tokens": 1, "decoder_input_details": True, "details": True}
    )
    prompt = "".join(token["text"] for token in reply["details"]["prefill"])
    assert (
        '<|python_tag|>brave_search.call(query="")<|eom_id|><|start_header_id|>ipython<|end_header_id|>\n\nfound'
        in prompt
    )


def test_none_cannot_call_however_much_the_model_wants_to(llama):
    steered = favouring(llama, {"<|python_tag|>": 100, "a": 60})
    (reply,) = llama(
        {"inputs": "Hi", "tools": [WEATHER], "tool_choice": "none", "max_new_tokens": 3} | steered
    )
    assert reply == {"generated_text": "aaa", "finish_reason": "length"}


def test_a_cut_off_call_is_text_and_not_valid(llama):
    steered = favouring(llama, {"<|python_tag|>": 100})
    (reply,) = llama({"inputs": "Hi", "tools": [WEATHER], "max_new_tokens": 4} | steered)
    assert (reply["valid"], reply["finish_reason"], "tool_calls" in reply) == (False, "length", False)
    assert reply["generated_text"].startswith("<|python_tag|>")


def test_each_sample_of_a_batch_has_its_own_call(llama):
    options = {"tools": [WEATHER], "tool_choice": "required", "n": 3, "seed": 1, "max_new_tokens": 300}
    calls = [reply["tool_calls"][0] for batch in llama({"inputs": ["a", "b"]} | options) for reply in batch]
    assert len({call["id"] for call in calls}) == 6
    assert all(json.loads(call["function"]["arguments"])["city"] in ("Oslo", "Paris") for call in calls)


@pytest.mark.parametrize(
    "schema", [{"type": "nope"}, {"$ref": "#/$defs/missing"}, {"type": "string", "pattern": "("}]
)
def test_a_bad_schema_names_its_tool(llama, schema):
    broken = {"name": "broken", "parameters": {"properties": {"a": schema}, "required": ["a"]}}
    with pytest.raises(RequestError, match=r"tools\[1\]\.parameters"):
        llama({"inputs": "Hi", "tools": [WEATHER, broken]})


@pytest.mark.real_model
def test_a_round_trip_on_smollm2():
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": city}
    options = {"tools": [tool], "temperature": 0, "max_new_tokens": 60, "max_time": 300}
    chat = [{"role": "user", "content": "What is the weather in Paris?"}]
    with EndpointHandler(REAL_MODEL) as handler:
        (reply,) = handler({"inputs": chat, "tool_choice": "required"} | options)
        (call,) = reply["tool_calls"]
        assert (reply["generated_text"], reply["valid"], call["function"]["name"]) == (
            "",
            True,
            "get_weather",
        )
        assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}

        chat.append({"role": "assistant", "tool_calls": [call]})
        chat.append(
            {"role": "tool", "tool_call_id": call["id"], "content": "It is 23 degrees and sunny in Paris."}
        )
        (answer,) = handler({"inputs": chat} | options)
        assert "23" in answer["generated_text"]
        assert "tool_calls" not in answer

        (greeting,) = handler({"inputs": "hello"} | options)
        assert greeting["generated_text"]
        assert "tool_calls" not in greeting
