import asyncio

import pytest

from endpoint import SetupError
from endpoint.client import Client, Complete, Start, TextProgress, ToolCallProgress, _DeltaReader
from tests.server.models import LLAMA, starting_with
from tests.server.running import HELLO, until


def events(stream):
    async def drain():
        return [event async for event in stream]

    return asyncio.run(drain())


def statuses(found):
    return [event.status for event in found if isinstance(event, ToolCallProgress)]


@pytest.fixture
def client(scripted):
    return Client(scripted.url, model=LLAMA, token=scripted.key)


def test_text(client):
    expected = [Start(), TextProgress("Good"), TextProgress(" day"), Complete("end_of_turn")]
    assert events(client.chat([*HELLO, {"role": "ipython", "content": "42"}], top_k=5)) == expected
    assert events(client.complete("\n\n")) == expected
    assert events(client.complete("\n\n", stop=[" day!"])) == expected
    assert events(client.chat(HELLO, max_tokens=1)) == [*expected[:2], Complete("out_of_tokens")]


def test_a_built_in_call(client):
    tag = starting_with("<|python_tag|>")
    found = events(client.chat(HELLO, logit_bias=tag))
    assert statuses(found) == ["started", "in_progress", "in_progress", "parsed"]
    assert (found[-2].call.name, found[-2].call.arguments) == ("brave_search", {"query": "gold"})
    assert found[-1] == Complete("end_of_message")
    found = events(client.chat(HELLO, logit_bias=tag, max_tokens=2))
    assert found[-2:] == [ToolCallProgress("failed", text="brave_search.call("), Complete("out_of_tokens")]


def test_a_tagged_call(client):
    found = events(client.chat(HELLO, logit_bias=starting_with("<function=sum>")))
    assert (found[-2].call.name, found[-2].call.arguments) == ("sum", {"a": 1})


@pytest.mark.parametrize(
    ("text", "call"),
    [
        ('{"type": "function", "name": "f", "parameters": {"a": [1]}}', ("f", {"a": [1]})),
        ("subprocess.call(shell=True)", ("code_interpreter", {"code": "subprocess.call(shell=True)"})),
        ("wolfram_alpha.call(query=open('x'))", None),
        ('{"name": "f"', None),
        ('{"name": "f", "parameters": 3}', None),
    ],
)
def test_llamas_other_notations(text, call):
    reply = _DeltaReader(has_tools=False)
    *_, last, _ = [*reply.delta("<|python_tag|>", ()), *reply.delta(text, ()), *reply.finish("stop")]
    assert (last.call and (last.call.name, last.call.arguments)) == call
    assert last.status == ("parsed" if call else "failed")


def test_the_wrong_model_is_refused(tiny):
    with pytest.raises(SetupError, match="serves 'tiny'"):
        events(Client(tiny.url, model=LLAMA).chat(HELLO))


def test_the_servers_reason_reaches_the_caller(client):
    for stream in (client.chat(HELLO, top_p=7), client.complete("a", top_p=7)):
        with pytest.raises(Exception, match="top_p: must be between"):
            events(stream)


def test_closing_the_events_cancels_the_request(scripted, client):
    async def leave():
        stream = client.complete("a", max_new_tokens=16000)
        assert [await anext(stream), await anext(stream)] == [Start(), TextProgress("x")]
        await stream.aclose()
        until(lambda: scripted.service.stats()["running"] == 0, seconds=3)

    asyncio.run(leave())


def test_what_llama_stacks_own_adapter_relies_on(scripted):
    assert scripted.call("/info", authorization="").json["model_id"] == LLAMA
    options = {"model": LLAMA, "extra_body": {"logit_bias": starting_with("<|python_tag|>")}}
    choices = [chunk.choices[0] for chunk in scripted.hub().chat_completion(HELLO, stream=True, **options)]
    pieces = ["<|python_tag|>", "brave_search.call(", 'query="gold")', "<|eom_id|>"]
    assert [choice.delta.content for choice in choices] == ["", *pieces, None]
    assert [choice.finish_reason for choice in choices] == [None] * 5 + ["stop"]
    assert scripted.hub().chat_completion(HELLO, **options).choices[0].message.content == "".join(pieces)
    assert scripted.hub().chat_completion(HELLO).choices[0].message.content == "Good day"
