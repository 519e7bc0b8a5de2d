"""Mistakes that are common in servers like this one, each as a client would meet it."""

import base64
import json
import random
import re
from pathlib import Path

import openai
import PIL.Image
import pytest

from endpoint.request.constraint import parse_constraint
from tests import pictures, templates
from tests import tiny as tiny_models
from tests.server import running
from tests.server.running import HELLO

BASE_MODEL = "distilbert/distilgpt2"


def schema(value):
    return {"type": "json", "value": value}


def favouring(text):
    (token,) = tiny_models.make_tokenizer().encode(text)
    return {str(token): 100}


@pytest.fixture(scope="module")
def base_model():
    with running.serve(BASE_MODEL, cache_tokens=2048) as server:
        yield server


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """Its template and its tokenizer both add BOS, and the template wants one user turn and no more."""
    guard = "{% if messages | length > 1 or messages[0].role != 'user' %}{{ raise_exception('one turn') }}"
    tokenizer = templates.llama_tokenizer(guard + "{% endif %}" + templates.LLAMA)
    model = tiny_models.make_model(vocab_size=len(tokenizer))
    with running.serve(tiny_models.save(tmp_path_factory.mktemp("strict"), model, tokenizer)) as server:
        yield server


def test_every_route_gives_the_model_one_bos(strict, monkeypatch):
    tokenized = strict.call("/chat_tokenize", {"messages": HELLO}).json
    text, ids = tokenized["templated_text"], [token["id"] for token in tokenized["tokenize_response"]]
    assert ids.count(bos := strict.service.loaded.tokenizer.bos_token_id) == 1 and ids[0] == bos
    seen, engine = [], strict.service._engine
    submit = engine.submit
    monkeypatch.setattr(engine, "submit", lambda jobs: (seen.append(list(jobs[0].prompt.ids)), submit(jobs)))
    bodies = {
        "/": {"inputs": HELLO, "max_new_tokens": 1},
        "/generate": {"inputs": text, "parameters": {"max_new_tokens": 1}},
        "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
        "/v1/completions": {"prompt": text, "max_tokens": 1},
        "/worker_generate_stream": {"prompt": text, "max_new_tokens": 1},
    }
    assert [strict.call(route, body).status for route, body in bodies.items()] == [200] * len(bodies)
    assert seen == [ids] * len(bodies)


def test_a_refused_system_message_is_folded_and_other_refusals_give_their_reason(strict):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    assert (
        "Be brief.\n\nhello" in strict.call("/chat_tokenize", {"messages": messages}).json["templated_text"]
    )
    assert strict.chat(messages, max_tokens=1).usage.completion_tokens == 1
    with pytest.raises(openai.BadRequestError, match="one turn"):
        strict.chat([*HELLO, {"role": "assistant", "content": "hi"}, *HELLO], max_tokens=1)


@pytest.mark.real_model
def test_without_a_template_a_prompt_is_used_as_it_is_and_a_chat_is_refused(base_model):
    (item,) = base_model.call(
        "/", {"inputs": "The United States of", "max_new_tokens": 1, "details": True}
    ).json
    assert (item["generated_text"], item["details"]["prompt_tokens"]) == (" America", 4)
    with pytest.raises(openai.BadRequestError, match="chat_template setting"):
        base_model.chat()


@pytest.mark.real_model
def test_a_base_models_whitespace_is_bounded_and_its_object_closes(base_model):
    age = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
    body = {"inputs": "Ada is 36.", "grammar": schema(age), "temperature": 0, "max_new_tokens": 60}
    (item,) = base_model.call("/", body).json
    assert item["valid"] and type(json.loads(item["generated_text"])["age"]) is int
    assert max(map(len, re.findall(r"\s+", item["generated_text"]))) == 20, "the model wants more"


@pytest.mark.parametrize(
    ("page", "words"), [("deploying.md", "cannot stream"), ("server.md", "the suffix is unused")]
)
def test_the_manual_says_what_is_not_done(page, words):
    assert words in " ".join((Path(__file__).parents[2] / "docs" / page).read_text().split())


def test_a_greedy_rule_leaves_its_ending_to_the_next(tiny):
    grammar = tiny.service.grammars.get(parse_constraint('root ::= n d\nn ::= [a-z]+\nd ::= "end"'))
    for text, is_valid in {"abend": True, "endend": True, "end": False, "abendx": False}.items():
        matcher = grammar.matcher()
        for token in tiny.service.loaded.tokenizer.encode(text):
            assert matcher.allowed()[token]
            matcher.consume(token)
        assert matcher.complete == is_valid, text


def test_a_model_that_wants_to_repeat_itself_meets_unique_items_and_multiple_of(tiny):
    def ask(items, **keywords):
        triple = {"type": "array", "items": {"type": "integer"} | items, "minItems": 3, "maxItems": 3}
        body = {"inputs": "Say 4, 4, 4.", "grammar": schema(triple | keywords), "temperature": 0}
        return tiny.call("/", body | {"logit_bias": favouring("4"), "max_new_tokens": 200})

    def numbers(answer):
        return json.loads(answer.json[0]["generated_text"])

    digit = {"minimum": 1, "maximum": 9}
    assert numbers(ask(digit)) == [4, 4, 4]
    assert len(set(numbers(ask(digit, uniqueItems=True)))) == 3
    assert set(numbers(ask(digit | {"multipleOf": 3}))) <= {3, 6, 9}
    assert len(set(numbers(ask({}, uniqueItems=True)))) == 3


@pytest.mark.parametrize("other", [{"inputs": "B"}, {"adapter_id": "sql"}])
def test_another_prompt_or_adapter_learns_nothing_from_the_first(tiny, other):
    def bound(**options):
        # The grammar has one path, so a setup's bound is the same after any number of samples.
        body = {"inputs": "A", "grammar": 'root ::= "~"', "alignment": "asap"} | options
        return tiny.call("/", body).json[-1]["alignment"]["valid_probability"][1]

    tiny.service.reset_alignment()
    fresh = bound(**other)
    tiny.service.reset_alignment()
    assert bound(n=50) != pytest.approx(fresh, rel=0.05, abs=0)
    assert bound(**other) == pytest.approx(fresh, rel=1e-3, abs=0)


def test_a_300_kb_image_counts_as_its_image_tokens(tmp_path):
    noise = pictures.file_of(
        PIL.Image.frombytes("RGB", (320, 320), random.Random(0).randbytes(320 * 320 * 3))
    )
    assert len(noise) > 300_000
    image = {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(noise).decode()},
    }
    with running.serve(pictures.save_llava(tmp_path), max_prompt_chars=1000) as server:
        plain = server.chat(max_tokens=1)
        shown = server.chat(
            [{"role": "user", "content": [image, {"type": "text", "text": "hello"}]}], max_tokens=1
        )
    assert shown.usage.prompt_tokens - plain.usage.prompt_tokens == pictures.TOKENS_PER_IMAGE
