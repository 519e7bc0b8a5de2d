"""Every protocol takes `quote_from` and gives `quotes`."""

import asyncio
import json

import openai
import pytest

from endpoint.client import Client
from tests.server.running import HELLO
from tests.test_quotes import QUOTE, grammar, record

# It has only one quote, which a character outside the BMP is part of.
SOURCE = {"quote_from": "\n \U00020000 "}
SCHEMA = record(a=QUOTE)
QUOTES = {"/a": {"start": 2, "end": 3}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}


def test_chat(tiny):
    ask = {"model": "tiny", "messages": HELLO, "response_format": FORMAT, "max_tokens": 30, "seed": 0}
    (choice,) = tiny.openai.chat.completions.create(**ask, extra_body=SOURCE).choices
    assert (json.loads(choice.message.content), choice.quotes) == ({"a": "\U00020000"}, QUOTES)
    chunks = [
        chunk.choices[0]
        for chunk in tiny.openai.chat.completions.create(**ask, extra_body=SOURCE, stream=True)
    ]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == choice.message.content
    assert chunks[-1].quotes == QUOTES
    with pytest.raises(openai.BadRequestError) as refusal:
        tiny.openai.chat.completions.create(**ask, extra_body={"quote_from": "a" * 200_001})
    assert refusal.value.param == "quote_from"


def test_responses(tiny):
    text = {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}
    response = tiny.openai.responses.create(
        model="tiny", input=SOURCE["quote_from"], text=text, max_output_tokens=30
    )
    assert response.quotes == QUOTES


def test_tgi_and_the_client(tiny):
    options = {"grammar": grammar(SCHEMA), "max_new_tokens": 30}
    assert tiny.call("/generate", {"inputs": "Go.", "parameters": options | SOURCE}).json["quotes"] == QUOTES

    async def last(events):
        return [event async for event in events][-1]

    client = Client(tiny.url)
    assert asyncio.run(last(client.chat(HELLO, **options, **SOURCE))).quotes == QUOTES
    assert asyncio.run(last(client.complete(SOURCE["quote_from"], **options))).quotes == QUOTES
