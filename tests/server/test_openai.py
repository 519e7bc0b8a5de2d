import json
from typing import Literal

import openai
import pydantic
import pytest
import torch

from tests import tiny as tiny_models
from tests.passes import held_at_pass
from tests.server.running import HELLO

GREEDY = {"temperature": 0, "max_tokens": 12}
NO_END = {"logit_bias": {"2": -100}}
SCHEMA = {
    "type": "object",
    "properties": {"a": {"const": 7}},
    "required": ["a"],
    "additionalProperties": False,
}


def streamed(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_a_greedy_chat_is_what_transformers_generates(tiny):
    tokenizer = tiny_models.make_tokenizer()
    ids = tokenizer.encode(tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True))
    new = tiny_models.make_model().generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12)[
        0, len(ids) :
    ]
    reply = tiny.chat(**GREEDY)
    assert reply.choices[0].message.content == tokenizer.decode(new, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), len(new))
    assert (reply.object, reply.model, reply.choices[0].finish_reason) == (
        "chat.completion",
        "tiny",
        "length",
    )


def test_one_chat_has_the_same_tokens_on_every_route(tiny):
    tokenized = tiny.call("/chat_tokenize", {"messages": HELLO}).json
    text, ids = tokenized["templated_text"], [token["id"] for token in tokenized["tokenize_response"]]
    texts = {
        tiny.chat(**GREEDY).choices[0].message.content,
        tiny.complete(text, **GREEDY).choices[0].text,
        tiny.complete(ids, **GREEDY).choices[0].text,
        tiny.hub().chat_completion(HELLO, **GREEDY).choices[0].message.content,
        tiny.hub().text_generation("hello", max_new_tokens=12),
        tiny.hub("/generate").text_generation(text, max_new_tokens=12),
    }
    assert len(texts) == 1


def test_the_accumulator_rebuilds_every_choice(tiny):
    options = {"model": "tgi", "messages": HELLO, "n": 3, "seed": 5, "logprobs": True, "top_logprobs": 2}
    options["extra_body"] = {"grammar": "root ::= [a-z]{3,9}", "alignment": "mask"}
    whole = tiny.openai.chat.completions.create(**options)
    with tiny.openai.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        rebuilt = stream.get_final_completion()
    assert rebuilt.usage == whole.usage
    assert len({choice.message.content for choice in whole.choices}) == 3
    for ours, theirs in zip(rebuilt.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.finish_reason) == ("assistant", "stop")
        assert ours.message.content == theirs.message.content
        for choice in (ours, theirs):
            assert b"".join(bytes(t.bytes) for t in choice.logprobs.content).decode() == ours.message.content
            assert all(len(t.top_logprobs) == 2 for t in choice.logprobs.content)


def test_a_stream_is_live_and_its_counts_are_real(tiny):
    with held_at_pass(tiny, 10):
        stream = tiny.chat(max_tokens=200, stream=True, stream_options={"include_usage": True}, **NO_END)
        chunks = [next(stream), next(stream)]
        assert tiny.service.stats()["running"] == 1
    chunks += stream
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[-1].choices == [] and chunks[-1].usage.completion_tokens == 200
    assert chunks[-2].choices[0].finish_reason == "length" and not chunks[-2].choices[0].delta.content


def test_a_stop_string_spans_tokens(tiny):
    options = {"extra_body": {"grammar": 'root ::= "red green blue"'}, "stop": "een bl"}
    assert tiny.chat(**options).choices[0].message.content == "red gr"
    assert streamed(tiny.chat(stream=True, **options)) == "red gr"
    assert streamed(tiny.chat(stream=True, **options | {"stop": ["een bx", "blue!"]})) == "red green blue"


def test_a_character_spans_tokens(tiny):
    text = "é🦜很\u2028\x85."
    options = {"extra_body": {"grammar": f'root ::= "{text}"'}, "max_tokens": 30}
    assert tiny.chat(**options).choices[0].message.content == text
    assert streamed(tiny.chat(stream=True, **options)) == text
    assert streamed(tiny.hub().chat_completion(HELLO, stream=True, **options)) == text
    assert "".join(chunk.choices[0].text for chunk in tiny.complete(stream=True, **options)) == text


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    sure: bool


def test_parse_gives_the_model_class_or_raises_when_cut_off(tiny):
    options = {"model": "tgi", "messages": HELLO, "response_format": Verdict}
    assert isinstance(tiny.openai.chat.completions.parse(**options).choices[0].message.parsed, Verdict)
    with pytest.raises(openai.LengthFinishReasonError):
        tiny.openai.chat.completions.parse(**options, max_tokens=3)
    with pytest.raises(openai.LengthFinishReasonError):
        tiny.openai.chat.completions.parse(**options, stop="sure")


@pytest.mark.parametrize(
    "extra",
    [
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {"response_format": {"type": "json", "value": json.dumps(SCHEMA)}},
        {"response_format": {"type": "json_schema", "value": {"name": "x", "schema": SCHEMA}}},
        {"response_format": {"type": "regex", "value": r'\{"a":7\}'}},
        {"json_schema": SCHEMA},
        {"guided_json": SCHEMA, "response_format": {"type": "text"}},
        {"guided_regex": r'\{"a":7\}'},
        {"guided_choice": ['{"a":7}']},
        {"guided_grammar": r'root ::= "{\"a\":7}"'},
        {"structured_outputs": {"json": SCHEMA}},
        {"structured_outputs": {"regex": r'\{"a":7\}'}},
        {"structured_outputs": {"choice": ['{"a":7}']}},
        {"structured_outputs": {"grammar": r'root ::= "{\"a\":7}"'}},
        {"grammar": {"type": "json", "value": SCHEMA}},
    ],
)
def test_every_spelling_of_a_constraint(tiny, extra):
    choice = tiny.chat(extra_body=extra).choices[0]
    assert (json.loads(choice.message.content), choice.finish_reason, choice.valid) == (
        {"a": 7},
        "stop",
        True,
    )


def test_json_mode_gives_an_object(tiny):
    bias = {str(tiny_models.make_tokenizer().convert_tokens_to_ids("}")): 100}
    reply = tiny.chat(response_format={"type": "json_object"}, logit_bias=bias, temperature=0)
    assert json.loads(reply.choices[0].message.content) == {}


def test_the_hub_clients_rewritten_schema_is_kept(tiny):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    assert json.loads(tiny.hub().chat_completion(HELLO, response_format=form).choices[0].message.content) == {
        "a": 7
    }


def test_aligned_and_distinct_samples(tiny):
    extra = {"grammar": "root ::= [01] [01]", "alignment": "exact", "distinct": True}
    reply = tiny.chat(n=6, extra_body=extra)
    assert sorted(choice.message.content for choice in reply.choices) == ["00", "01", "10", "11"]
    assert reply.exhausted and all(choice.alignment["method"] == "exact" for choice in reply.choices)
    chunks = list(tiny.chat(n=6, extra_body=extra, stream=True))
    assert chunks[-1].exhausted and len(streamed(chunks)) == 8


def test_a_reset_forgets_what_alignment_learned(tiny):
    def attempts():
        extra = {"grammar": "root ::= [01] [01]", "alignment": "exact"}
        return tiny.complete("reset", seed=None, extra_body=extra).choices[0].alignment["attempts"]

    attempts()
    learned = min(attempts() for _ in range(8))
    assert tiny.call("/alignment/reset", b"").json == {"reset": True}
    assert attempts() > learned


def test_completions_of_several_prompts(tiny):
    options = {"prompt": ["red", "the quick"], "n": 2, "seed": 1, **NO_END}
    whole = tiny.complete(**options)
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert whole.usage.completion_tokens == 4 * 16
    texts = [""] * 4
    for chunk in tiny.complete(stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]


def test_echo_scores_the_prompt(tiny):
    prompt = "the quick é🦜 fox"
    ids = tiny_models.make_tokenizer().encode(prompt)
    expected = tiny_models.make_model()(torch.tensor([ids])).logits[0].log_softmax(-1)
    options = {"echo": True, "logprobs": 2, "extra_body": {"guided_choice": [" jumps"]}}
    choice = tiny.complete(prompt, **options).choices[0]
    assert choice.text == tiny.complete(ids, **options).choices[0].text == prompt + " jumps"
    scores = choice.logprobs
    assert scores.token_logprobs[0] is None
    assert scores.token_logprobs[1 : len(ids)] == pytest.approx(
        expected[range(len(ids) - 1), ids[1:]].tolist(), abs=0.02
    )
    assert scores.text_offset[len(ids)] == len(prompt)
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert "\ufffd" in token or choice.text.startswith(token, offset)
    assert scores.tokens[-1] in scores.top_logprobs[-1]


def test_best_of_returns_the_likeliest(tiny):
    options = {"seed": 3, "logprobs": 0, "max_tokens": 5, **NO_END}
    best = max(tiny.complete(n=4, **options).choices, key=lambda choice: sum(choice.logprobs.token_logprobs))
    assert [choice.text for choice in tiny.complete(best_of=4, **options).choices] == [best.text]


def test_a_chat_with_no_limit_may_use_the_whole_context(tiny):
    reply = tiny.chat([{"role": "user", "content": "7" * 480}], **NO_END)
    assert reply.usage.total_tokens == 1024


def test_the_model_name_picks_an_adapter(tiny):
    names = [model.id for model in tiny.openai.models.list()]
    assert names[0] == "tiny" and {"sql", "poems"} < set(names)
    assert tiny.openai.models.retrieve("sql").id == "sql"
    assert {"sql", "poems"} <= set(tiny.call("/info").json["adapters"])
    replies = {name: tiny.chat(model=name, **GREEDY) for name in ("tiny", "sql", "poems", "tgi")}
    texts = {name: reply.choices[0].message.content for name, reply in replies.items()}
    assert len(set(texts.values())) == 3 and texts["tiny"] == texts["tgi"]
    assert [reply.model for reply in replies.values()] == ["tiny", "sql", "poems", "tiny"]
    assert tiny.hub().text_generation("hello", max_new_tokens=12, adapter_id="sql") == texts["sql"]


def test_a_seed_of_minus_one_is_no_seed(tiny):
    assert len({tiny.complete(seed=-1, **NO_END).choices[0].text for _ in range(2)}) == 2


def test_fields_that_change_nothing_are_ignored(tiny):
    extra = {"user": "u", "store": False, "metadata": {}, "ignore_eos": False, "nwo": "a/b", "stop": None}
    assert tiny.chat(extra_body=extra, **GREEDY).choices == tiny.chat(**GREEDY).choices


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("extra", "param", "words"),
    [
        ({"messages": []}, "messages", "one or more"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"max_completion_tokens": 5000}, "max_completion_tokens", "1024"),
        ({"messages": [{"role": "user", "content": "7" * 1600}]}, "messages", "1024"),
        ({"temperature": "hot"}, "temperature", "number"),
        ({"logit_bias": {"99999": 1}}, "logit_bias", "99999"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"guided_grammar": 'root ::= "a"\nb ::= ('}, "guided_grammar", "line 2"),
        ({"guided_regex": "a", "grammar": 'root ::= "b"'}, "guided_regex and grammar", "keep one"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag", "not supported"),
        ({"structured_outputs": {"jsn": {}}}, "structured_outputs", "needs one of"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "object"),
        ({"use_beam_search": True}, "use_beam_search", "not supported"),
        ({"functions": [{"name": "f"}]}, "functions", "tools"),
        ({"adapter_id": "nope"}, "adapter_id", "poems"),
    ],
)
def test_bad_input_is_a_400_before_any_stream(tiny, extra, param, words, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        tiny.chat(extra_body=extra, stream=stream)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert words in caught.value.body["message"]


@pytest.mark.parametrize("extra", [{"regex": "ab"}, {"ebnf": 'root ::= "ab"'}])
def test_sglangs_constraints_are_not_ignored(tiny, extra):
    assert tiny.chat(extra_body=extra).choices[0].message.content == "ab"


@pytest.mark.parametrize(
    "turn",
    [
        {"content": [{"type": "refusal", "refusal": "No."}]},
        {"refusal": "No."},
        {"content": "", "refusal": "No."},
    ],
)
def test_an_earlier_refusal_is_what_the_assistant_said(tiny, turn):
    def prompt(turn):
        return tiny.call("/chat_tokenize", {"messages": [*HELLO, {"role": "assistant", **turn}, *HELLO]}).json

    assert prompt(turn) == prompt({"content": "No."})
