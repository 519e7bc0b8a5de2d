"""An option means the same on every route, streamed or not, and /tokenize counts the prompt that is used."""

import pytest

from tests.server.running import HELLO

CHOICES = {"type": "choice", "value": ["car", "cart", "bus"]}
GREEDY = {"temperature": 0, "max_new_tokens": 40}
PREFILLED = [*HELLO, {"role": "assistant", "content": "red"}]
THINKS = {"chat_template_kwargs": {"thinks_by_default": True}}
PAD = 0
LOVES_PAD = {"logit_bias": {str(PAD): 100}, "max_new_tokens": 2}


def read_tgi(answer, stream):
    if stream:
        last = answer.events[-1]
        assert "".join(event.get("reasoning", "") for event in answer.events) == last.get(
            "reasoning_content", ""
        )
        assert "".join(event["token"]["text"] for event in answer.events) == last["generated_text"]
    else:
        last = answer.json[0] if isinstance(answer.json, list) else answer.json
    return last["generated_text"], last.get("reasoning_content", "")


def read_choices(answer, stream):
    choices = [part["choices"][0] for part in (answer.events if stream else [answer.json])]
    pieces = [choice.get("delta") or choice.get("message") or choice for choice in choices]
    text = "".join(piece.get("content") or piece.get("text", "") for piece in pieces)
    return text, "".join(piece.get("reasoning_content", "") for piece in pieces)


def read_response(answer, stream):
    response = answer.events[-1]["response"] if stream else answer.json
    texts = {item["type"]: item["content"][0]["text"] for item in response["output"]}
    return texts["message"], texts.get("reasoning", "")


def everywhere(server, options, messages=HELLO):
    """The prompt, the answer and the thought, which all routes must agree on."""
    options = GREEDY | options
    counted = server.call("/chat_tokenize", {"messages": messages, **options}).json
    prompt = counted["templated_text"]
    replies = set()
    for stream in (False, True):
        for route, body, read in (
            ("/", {"inputs": messages, **options}, read_tgi),
            ("/generate", {"inputs": prompt, "parameters": options}, read_tgi),
            ("/v1/chat/completions", {"messages": messages, **options}, read_choices),
            ("/v1/completions", {"prompt": prompt, **options}, read_choices),
            ("/v1/responses", {"input": messages, **options}, read_response),
        ):
            answer = server.call(route, body | {"stream": stream})
            assert answer.status == 200, (route, answer.body)
            assert stream or int(answer.headers["x-prompt-tokens"]) == len(counted["tokenize_response"])
            replies.add(read(answer, stream))
    assert len(replies) == 1
    return prompt, *replies.pop()


@pytest.mark.parametrize(
    ("options", "thinks"),
    [
        ({"enable_thinking": True}, True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"reasoning_effort": "high"}, True),
        ({"max_reasoning_tokens": 2}, True),
        (THINKS, True),
        (THINKS | {"enable_thinking": False}, False),
        (THINKS | {"reasoning_effort": "none"}, False),
        (THINKS | {"max_reasoning_tokens": 0}, False),
        (THINKS | {"probabilities": True}, False),
        (THINKS | {"probabilities": True, "max_reasoning_tokens": 2}, True),
        (THINKS | {"alignment": "exact", "temperature": 1, "seed": 1}, False),
        (THINKS | {"max_new_tokens": 4}, False),
    ],
    ids=str,
)
def test_thinking_is_turned_on_and_off(thinker, options, thinks):
    prompt, answer, thought = everywhere(thinker, {"grammar": CHOICES} | options)
    assert answer in CHOICES["value"]
    assert prompt.endswith("<think>\n") == bool(thought) == thinks


def test_a_thought_ends_at_its_budget(thinker):
    short, long = (
        everywhere(thinker, {"grammar": CHOICES, "max_reasoning_tokens": budget})[2] for budget in (2, 9)
    )
    assert len(short) < len(long)


def test_the_prompt_ends_as_asked(thinker):
    def prompt(messages, **options):
        return everywhere(thinker, options | {"max_new_tokens": 3}, messages)[0]

    assert prompt(PREFILLED, continue_final_message=True).endswith("assistant\nred")
    assert prompt(PREFILLED, add_generation_prompt=True).endswith("red<|im_end|>\n<|im_start|>assistant\n")
    assert prompt(HELLO, add_generation_prompt=False).endswith("hello<|im_end|>\n")


def test_special_tokens_are_kept_or_stop_the_reply(thinker):
    assert everywhere(thinker, LOVES_PAD)[1] == ""
    assert everywhere(thinker, LOVES_PAD | {"skip_special_tokens": False})[1] == "<|endoftext|>" * 2
    assert everywhere(thinker, LOVES_PAD | {"skip_special_tokens": False, "stop_token_ids": [PAD]})[1] == ""


@pytest.mark.parametrize(
    "options",
    [{}, {"truncate": 2}, {"template": "chat"}, {"template": "chat", "grammar": "root ::= [01]", **THINKS}],
    ids=str,
)
def test_tokenize_counts_what_generate_is_given(thinker, options):
    body = {"inputs": "hello red world", "parameters": options | {"max_new_tokens": 20}}
    used = thinker.call("/generate", body).headers["x-prompt-tokens"]
    assert len(thinker.call("/tokenize", body).json) == int(used)


def test_a_prompt_that_cannot_be_generated_from_is_still_counted(thinker):
    assert len(thinker.call("/tokenize", {"inputs": "7" * 1600}).json) == 1600
    assert thinker.call("/tokenize", {"inputs": ""}).status == 200
    messages = [{"role": "user", "content": "7" * 1600}]
    assert len(thinker.call("/chat_tokenize", {"messages": messages}).json["tokenize_response"]) > 1600
