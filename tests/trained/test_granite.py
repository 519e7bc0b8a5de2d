"""Tool calls and extraction on granite-4.0-350m. It writes these well unaided, so we may change nothing."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from endpoint import EndpointHandler
from tests.trained.plain import GREEDY, TEXT, WHOLE, Plain, calls_of, record, tool, user

MODEL = "ibm-granite/granite-4.0-350m"
UNIT = {"type": "string", "enum": ["celsius", "fahrenheit"]}
WEATHER = tool("get_weather", "Current weather", record(["unit"], city=TEXT, unit=UNIT))
ITEMS = {"type": "array", "items": record(name=TEXT, quantity=WHOLE)}
CENTS = {"type": "number", "multipleOf": 0.01}
TWO_CITIES = "What's the weather in Oslo and in Rome?"

# Each question has the one tool that is offered, and the arguments of each call.
CALLS = {
    TWO_CITIES: (WEATHER, [{"city": "Oslo"}, {"city": "Rome"}]),
    "北京今天天气怎么样？": (WEATHER, [{"city": "北京"}]),  # noqa: RUF001
    "Hello, who are you?": (WEATHER, []),
    "What time is it?": (tool("now", "The current time", {"type": "object", "properties": {}}), [{}]),
    "Open C:\\Users\\ada\\notes.txt": (
        tool("open", "Open a file", record(path=TEXT)),
        [{"path": "C:\\Users\\ada\\notes.txt"}],
    ),
    "Pay 19.90 euros to account 00123.": (
        tool("pay", "Pay", record(amount=CENTS, account=TEXT, currency={"enum": ["USD", "EUR"]})),
        [{"amount": 19.9, "account": "00123", "currency": "EUR"}],
    ),
    "Order 2 pizzas and 3 colas.": (
        tool("shop.order-items", "Order", record(items=ITEMS)),
        [{"items": [{"name": "pizza", "quantity": 2}, {"name": "cola", "quantity": 3}]}],
    ),
}
# Each text has its schema and its value. The first schema's keys are not in the model's order.
EXTRACTIONS = {
    "Extract as JSON: Ada Lovelace, 36, lives in London.": (
        record(city=TEXT, age=WHOLE, name=TEXT),
        {"name": "Ada Lovelace", "age": 36, "city": "London"},
    ),
    "Extract total and due (YYYY-MM-DD) as JSON: The bill of $1,234.50 is due on March 5, 2026.": (
        record(total={"type": "number"}, due={"type": "string", "format": "date"}),
        {"total": 1234.5, "due": "2026-03-05"},
    ),
    "Extract as JSON: Tom (12) and Eve (9) are siblings.": (
        record(siblings={"type": "array", "items": record(name=TEXT, age=WHOLE), "uniqueItems": True}),
        {"siblings": [{"name": "Tom", "age": 12}, {"name": "Eve", "age": 9}]},
    ),
}


def ask_all():
    """For each question, its payload and our reply."""
    payloads = {question: {"tools": [offered]} for question, (offered, _) in CALLS.items()}
    payloads |= {text: {"grammar": {"type": "json", "value": each[0]}} for text, each in EXTRACTIONS.items()}
    payloads = {question: {"inputs": [user(question)]} | more for question, more in payloads.items()}
    payloads["required"] = payloads[TWO_CITIES] | {"tool_choice": "required"}
    with EndpointHandler(MODEL, device="cpu", cache_tokens=8192) as handler, ThreadPoolExecutor(16) as pool:

        def ask(payload):
            return handler(payload | GREEDY | {"max_new_tokens": 120})[0]

        items = dict(zip(payloads, pool.map(ask, payloads.values()), strict=True))
        calls = items[TWO_CITIES]["tool_calls"]
        chat = [user(TWO_CITIES), {"role": "assistant", "content": "", "tool_calls": calls}]
        for call, degrees in zip(calls, (-7, 23), strict=True):
            chat.append({"role": "tool", "tool_call_id": call["id"], "content": f'{{"celsius": {degrees}}}'})
        payloads["results"] = {"inputs": chat, "tools": [WEATHER]}
        items["results"] = ask(payloads["results"])
    return {name: (payload, items[name]) for name, payload in payloads.items()}


@pytest.fixture(scope="module")
def replies():
    """For each question, our reply and plain transformers' view of its tokens."""
    asked = ask_all()
    plain = Plain(MODEL, torch.float32)
    return {
        name: (item, plain.choices(item, payload["inputs"], tools=payload.get("tools")))
        for name, (payload, item) in asked.items()
    }


@pytest.mark.parametrize("name", [*CALLS, *EXTRACTIONS, "required", "results"])
def test_every_token_is_the_one_that_transformers_writes(replies, name):
    item, choices = replies[name]
    assert item["finish_reason"] == "eos_token"
    assert [choice for choice in choices if max(choice.behind, choice.error) > 0.01] == []


@pytest.mark.parametrize("question", CALLS)
def test_the_calls_are_those_that_were_asked_for(replies, question):
    offered, arguments = CALLS[question]
    item, _ = replies[question]
    assert calls_of(item) == [(offered["function"]["name"], each) for each in arguments]
    assert bool(item["generated_text"]) != bool(arguments)


def test_requiring_a_call_changes_none(replies):
    assert calls_of(replies["required"][0]) == calls_of(replies[TWO_CITIES][0])


def test_the_answer_has_both_results(replies):
    item, _ = replies["results"]
    assert "-7" in item["generated_text"] and "23" in item["generated_text"]


@pytest.mark.parametrize("text", EXTRACTIONS)
def test_the_values_are_those_of_the_text(replies, text):
    item, _ = replies[text]
    assert (json.loads(item["generated_text"]), item["valid"]) == (EXTRACTIONS[text][1], True)
