"""/v1/decisions through OpenAI's client, and /v1/systemone."""

import asyncio

import openai
import pytest
from huggingface_hub.errors import HfHubHTTPError

from endpoint.client import Client
from tests.decisions.asking import PREDICATE, QUESTIONS, TEXT, choice, logs

CONVERSATION = [
    {"role": "developer", "content": "Be strict."},
    {
        "role": "user",
        "content": [{"type": "input_text", "text": "hi"}, {"type": "input_json", "data": {"a": 1}}],
    },
    {"type": "function_call", "call_id": "1", "name": "look", "arguments": '{"at": "fox"}'},
    {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "red"}]},
    {"type": "custom_tool_call", "call_id": "2", "name": "run", "input": "ls"},
    {"type": "custom_tool_call_output", "call_id": "2", "output": "dog"},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "phase": "final_answer"},
]
TRANSCRIPT = """User: hi
{"a": 1}
Assistant: look({"at": "fox"})
Tool: red
Assistant: run(ls)
Tool: dog
Assistant: No."""


def decide(server, **body):
    raw = server.openai.decisions.with_raw_response.create(
        **{"model": "tiny", "input": TEXT, "questions": QUESTIONS} | body
    )
    assert openai.types.Decision.model_validate_json(raw.text, strict=True).answers == raw.parse().answers
    return raw.http_response.json()


def test_the_reply_validates_strictly_and_is_the_handlers(tiny):
    questions = [*QUESTIONS, choice(True, "true")]
    before = tiny.metric("tgi_request_success")
    reply = decide(
        tiny, questions=questions, safety_identifier="someone", prompt_cache_options={"ttl": "30m"}
    )
    assert tiny.metric("tgi_request_success") == before + 1
    [item] = tiny.call("/", {"inputs": TEXT, "parameters": {"questions": questions}}).json
    assert logs(reply) == pytest.approx(logs(item), abs=1e-3)
    assert reply["model"] == "tiny" and reply["usage"]["input_tokens"] == item["usage"]["input_tokens"]


def test_our_own_client(tiny):
    client = Client(tiny.url, model="tiny")
    answers = asyncio.run(client.decide(TEXT, QUESTIONS))
    assert logs({"answers": answers}) == pytest.approx(logs(decide(tiny)), abs=1e-3)
    with pytest.raises(HfHubHTTPError, match="questions: must have"):
        asyncio.run(client.decide(TEXT, []))


def test_a_cache_key_keeps_prefixes_apart(tiny):
    cached = [
        decide(tiny, questions=[PREDICATE], prompt_cache_key=key)["usage"]["input_tokens_details"][
            "cached_tokens"
        ]
        for key in ("first", "second", "first")
    ]
    assert cached[:2] == [0, 0] and cached[2] > 50


def test_a_conversation_is_read_as_a_transcript(tiny):
    written_out = [CONVERSATION[0], {"role": "user", "content": TRANSCRIPT}]
    assert logs(decide(tiny, input=CONVERSATION)) == pytest.approx(
        logs(decide(tiny, input=written_out)), abs=1e-3
    )


def test_the_model_names_an_adapter(tiny):
    name = tiny.service.loaded.adapters.names[0]
    reply = decide(tiny, model=name)
    assert reply["model"] == reply["adapter"] == name
    assert logs(reply) != pytest.approx(logs(decide(tiny)), abs=0.01)
    with pytest.raises(openai.NotFoundError):
        decide(tiny, model="gpt-6-luna")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": []}, "input"),
        ({"input": "fox " * 2000}, "input"),
        ({"input": CONVERSATION[3:]}, "input[0].call_id"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_json", "data": 1}]}]},
            "input[0].content[0].data",
        ),
        ({"questions": [PREDICATE, choice("a", "a")]}, "questions[1].choices[1].value"),
    ],
)
def test_a_refusal_names_the_field(tiny, body, param):
    with pytest.raises(openai.BadRequestError) as refused:
        decide(tiny, **body)
    assert refused.value.param == param


def test_system_one_asks_the_same_questions(tiny):
    questions = {
        "fox": {"type": "noul", "instructions": "Is there a fox?"},
        "which": {
            "type": "choice",
            "instructions": "Which?",
            "criteria": dict.fromkeys(["red", "green", "The United States"]),
        },
        "speed": {"type": "score", "instructions": "How quick?", "criteria": ["slow", "quick", "lazy"]},
    }
    reply = tiny.call("/v1/systemone", {"state": TEXT, "questions": questions}).json
    same = decide(tiny)
    (fox, which, speed), found = same["answers"], reply["answers"]
    assert found["fox"] == {"type": "noul", "noul": pytest.approx(fox["probability"], abs=1e-3)}
    assert found["which"]["choice"] == which["choice"]
    assert found["speed"]["score"] == pytest.approx(speed["score"], abs=1e-3)
    assert found["speed"]["legend"] == {"0": "slow", "1": "quick", "2": "lazy"}
    assert reply["usage"] == {"input_tokens": same["usage"]["input_tokens"], "output_tokens": 0}


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"state": None}, "state"),
        ({"questions": {}}, "questions"),
        ({"questions": {"a": {"type": "choice"}}}, "questions.a.criteria"),
        ({"questions": {"a": {"type": "noul", "criteria": {"yes": "x"}}}}, "questions.a.criteria.yes"),
        ({"assets": {"x": {}}}, "assets.x.data_base64"),
    ],
)
def test_system_one_names_the_field_too(tiny, body, field):
    answer = tiny.call("/v1/systemone", {"state": "a", "questions": {"a": {"type": "noul"}}} | body)
    assert answer.status == 400 and answer.json["detail"].startswith(f"{field}:")


@pytest.mark.parametrize("route", ["/v1/decisions", "/v1/systemone"])
def test_the_key_is_needed(scripted, route):
    assert scripted.call(route, {}, authorization="Bearer wrong").status == 401
