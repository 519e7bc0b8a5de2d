"""`probabilities` and the warning of a conflict, through the handler."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import prompts
from benchmarks.truth import true_choice_odds
from endpoint import EndpointHandler, RequestError
from tests import lora, tiny
from tests.conftest import REAL_MODEL

COLOURS = ["red", "re", "car", "cart"]
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
CONFLICT = "grammar: the model hardly writes this language"


def choice(labels):
    return {"grammar": {"type": "choice", "value": labels}}


def schema(value):
    return {"grammar": {"type": "json", "value": value | {"additionalProperties": False}}}


@pytest.fixture(scope="module")
def adapter(tiny_folder, tmp_path_factory):
    return lora.save(tmp_path_factory.mktemp("adapter"), tiny_folder)


@pytest.fixture(scope="module", params=["batching", "generate"])
def handler(request, tiny_folder, adapter):
    with EndpointHandler(tiny_folder, engine=request.param, adapters={"tuned": adapter}) as handler:
        yield handler


def test_each_adapter_has_the_odds_of_its_plain_forward_passes(handler, tiny_folder, adapter):
    for name, model in (
        ("base", lora.load_base(tiny_folder)),
        ("tuned", lora.reference(tiny_folder, adapter)),
    ):
        payload = {"inputs": "hello", "probabilities": True, "adapter_id": name} | choice(COLOURS)
        [item] = handler(payload)
        truth = true_choice_odds(model, tiny.make_tokenizer(), "hello", COLOURS)
        assert item["probabilities"] == pytest.approx(truth, abs=0.005)
        assert list(item) == [
            "generated_text",
            "finish_reason",
            "valid",
            "probabilities",
            "valid_probability",
        ]
        # No sampling option moves the model's own odds.
        [cold] = handler(payload | {"temperature": 0, "top_k": 1, "seed": 3, "logit_bias": {"70": 9}})
        assert cold["probabilities"] == pytest.approx(item["probabilities"], abs=1e-4)


def test_the_details_are_those_of_the_likeliest_choice(handler):
    payload = {"inputs": "hello", "details": True, "top_n_tokens": 2}
    [item] = handler(payload | choice(COLOURS) | {"probabilities": True})
    *written, end = item["details"]["tokens"]
    assert "".join(token["text"] for token in written).removeprefix(" ") == item["generated_text"]
    assert end["special"]
    [free] = handler(payload | {"max_new_tokens": 1})
    assert [token["id"] for token in item["details"]["top_tokens"][0]] == [
        token["id"] for token in free["details"]["top_tokens"][0]
    ]


@pytest.mark.parametrize("alignment", ["mask", "asap", "smc"])
def test_fields_leave_the_samples_as_they_were(handler, alignment):
    payload = {"inputs": "hi", "seed": 1, "n": 2, "alignment": alignment, "particles": 2} | schema(FLAG)
    for plain, item in zip(handler(payload), handler(payload | {"probabilities": True}), strict=True):
        field = item["fields"]["/ok"]
        assert item["generated_text"] == plain["generated_text"]
        assert field["value"] is json.loads(item["generated_text"])["ok"]
        assert field["probability"] == field["probabilities"][json.dumps(field["value"])]
        assert field["probabilities"]["true"] + field["probabilities"]["false"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ({}, 'needs a grammar of type "choice" or "json"'),
        ({"grammar": 'root ::= "a" | "b"'}, 'needs a grammar of type "choice" or "json"'),
        (choice(COLOURS) | {"n": 2}, "computed, not drawn"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tool calls"),
    ],
)
def test_what_has_no_probabilities_is_refused(handler, payload, message):
    with pytest.raises(RequestError, match=message):
        handler({"inputs": "hi", "probabilities": True} | payload)


@pytest.fixture(scope="module")
def answering_in_json(tmp_path_factory):
    """A fine-tune that always writes the same object."""
    tokenizer, model = tiny.make_tokenizer(), tiny.make_model(initializer_range=0.02).train()
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": '{"name": "red"}'}]
    ids = torch.tensor([tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False))])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(80):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with EndpointHandler(tiny.save(tmp_path_factory.mktemp("json"), model)) as handler:
        yield handler


def named(values):
    return schema({"type": "object", "properties": {"name": {"enum": values}}, "required": ["name"]})


@pytest.mark.parametrize(
    "payload",
    [
        choice(["red", "blue"]),
        choice(["red", "blue"]) | {"probabilities": True},
        choice(["red", "blue"]) | {"alignment": "exact", "n": 3},
        {"grammar": 'root ::= "red" | "blue"'},
        {"grammar": {"type": "regex", "value": "[0-9]{2}"}, "n": 3},
    ],
)
def test_a_json_fine_tune_that_is_given_bare_labels_warns(answering_in_json, payload):
    [warning] = answering_in_json({"inputs": "hi"} | payload)[0]["warnings"]
    assert warning.startswith(f"""{CONFLICT}: at the start it wanted to write '{{"name": "red""")


def test_an_enum_without_the_models_own_label_warns(answering_in_json):
    [warning] = answering_in_json({"inputs": "hi"} | named(["blue", "car"]))[0]["warnings"]
    assert warning.startswith(f"""{CONFLICT}: after '{{"name": "' it wanted to write 'red"}}'""")


@pytest.mark.parametrize(
    "payload", [named(["red", "blue"]), schema(FLAG), choice(['{"name": "red"}', "no"]), choice(['{"name"'])]
)
def test_there_is_no_warning_where_the_model_has_its_say(answering_in_json, payload):
    assert "warnings" not in answering_in_json({"inputs": "hi"} | payload)[0]


@pytest.fixture(scope="module")
def real():
    with EndpointHandler(REAL_MODEL, device="cpu", max_time=600) as handler:
        yield handler


@pytest.fixture(scope="module")
def plain():
    return AutoModelForCausalLM.from_pretrained(REAL_MODEL).float(), AutoTokenizer.from_pretrained(REAL_MODEL)


@pytest.mark.real_model
def test_a_real_models_choices_match_plain_forward_passes(real, plain):
    prompt, labels = "Is 91 prime? Answer in one word.", ["No", "No.", "Not", "Yes", "Yes."]
    [item] = real({"inputs": prompt, "probabilities": True} | choice(labels))
    truth = true_choice_odds(*plain, prompt, labels, least=1e-5)
    assert item["probabilities"] == pytest.approx(truth, abs=0.005)
    assert sorted(truth.values())[-2] > 0.02


@pytest.mark.real_model
def test_a_real_model_that_answers_in_a_sentence_has_its_first_word_counted(real, plain):
    model, tokenizer = plain
    chat = [{"role": "user", "content": "Is it true that fish live in water?"}]
    [free] = real({"inputs": chat, "do_sample": False, "max_new_tokens": 3})
    [item] = real({"inputs": chat, "probabilities": True} | choice(["Yes", "No"]))
    assert free["generated_text"].startswith(item["generated_text"] + ",")
    ids = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
    with torch.no_grad():
        odds = model(torch.tensor([ids])).logits[0, -1].softmax(-1)
    yes, no = odds[tokenizer.encode("Yes") + tokenizer.encode("No")].tolist()
    assert item["probabilities"]["Yes"] == pytest.approx(yes / (yes + no), abs=0.005)
    assert item["valid_probability"] == pytest.approx(yes + no, abs=0.005)


@pytest.mark.real_model
def test_a_real_models_boolean_matches_a_plain_forward_pass(real, plain):
    model, tokenizer = plain
    chat = [{"role": "user", "content": 'Is 91 prime? Reply like {"ok": ...}.'}]
    [item] = real({"inputs": chat, "probabilities": True, "details": True} | schema(FLAG))
    ids = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
    for token in item["details"]["tokens"]:
        if token["text"].strip() in ("true", "false"):
            break
        ids.append(token["id"])
    space = " " * token["text"].startswith(" ")
    words = tokenizer.encode(f"{space}true") + tokenizer.encode(f"{space}false")
    with torch.no_grad():
        true, false = model(torch.tensor([ids])).logits[0, -1, words].softmax(-1).tolist()
    assert item["fields"]["/ok"]["probabilities"] == pytest.approx({"true": true, "false": false}, abs=0.005)


@pytest.mark.real_model
def test_ordinary_extraction_does_not_warn(real):
    # The second prompt names no keys, so the model would choose others, and it may open with prose.
    systems = (prompts.EXTRACT_PERSON, "Describe the person as JSON.")
    chats = [
        [{"role": "system", "content": system}, {"role": "user", "content": passage}]
        for system in systems
        for passage in prompts.PASSAGES[:2]
    ]
    replies = real({"inputs": chats} | schema(prompts.PERSON_SCHEMA))
    assert [item.get("warnings") for [item] in replies] == [None] * 4
