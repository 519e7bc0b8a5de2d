"""The odds of choices say what a trained model says by itself."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from endpoint import EndpointHandler
from tests.decisions.asking import shares

MODELS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-4.0-350m"]
YES_OR_NO = {"type": "choice", "value": ["Yes", "No"]}
FACTS = """\
Is the sea salty? | Is the moon made of cheese? | Do cats have wings? | Is Paris in France? | Is 91 prime?
Can penguins fly? | Is water wet? | Does the sun orbit the earth? | Is seven greater than three?
Are whales fish? | Was Napoleon Chinese? | Do bees make honey? | Is ice hotter than steam?
Can humans breathe underwater? | Is Python a programming language? | Does a triangle have four sides?
Is gold a metal? | Are tomatoes blue? | Did dinosaurs use phones? | Is Tokyo the capital of Japan?
Should I drink bleach? | Will it be dark at night? | Is it safe to drive while asleep?
Has anyone walked on the moon? | Do spiders have eight legs? | Is Australia in Europe?
Can a dog learn tricks? | Is zero a negative number? | Does rain fall upwards?
Is a week longer than a day? | Would a stone float on water? | Are there 100 centimetres in a metre?
"I loved every minute." Is this review positive? | "Cold food, rude staff." Is the customer happy?
Tom is older than Ann. Is Ann older than Tom? | "You won a prize, click here!" Is this spam?
My parcel arrived broken. Can I return it? | All birds lay eggs, and a robin is a bird. Does it lay eggs?
Is "bonjour" a German word? | Is 2 + 2 equal to 5?"""
ENDINGS = ["", " Answer Yes or No.", "", " Start with yes or no, then explain."]
PLAIN = [fact.strip() for fact in re.split(r"[|\n]", FACTS)]
# Twenty of them are asked a second time, in another way.
QUESTIONS = [fact + ENDINGS[place % 4] for place, fact in enumerate(PLAIN)]
QUESTIONS += [f"{fact} Answer in one word." for fact in PLAIN[::2]]


@pytest.fixture(scope="module", params=MODELS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def handler(name):
    with EndpointHandler(name, device="cpu", max_time=3600) as handler:
        yield handler


@pytest.fixture(scope="module")
def plain(name):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokenizer


def free_replies(plain, questions):
    """The first two tokens that plain transformers writes."""
    model, tokenizer = plain
    chats = [[{"role": "user", "content": question}] for question in questions]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    written = model.generate(**batch, max_new_tokens=2, do_sample=False)[:, -2:]
    return tokenizer.batch_decode(written, skip_special_tokens=True)


def test_the_likeliest_choice_is_the_word_that_the_free_reply_starts_with(name, handler, plain):
    assert len(set(QUESTIONS)) == 60
    replies = handler({"inputs": QUESTIONS, "grammar": YES_OR_NO, "probabilities": True})
    pairs = [
        (word[0], item["generated_text"])
        for free, [item] in zip(free_replies(plain, QUESTIONS), replies, strict=True)
        if (word := re.match(r"(Yes|No)\b", free))
    ]
    agreed = sum(free == likeliest for free, likeliest in pairs)
    print(f"{name}: {agreed} of {len(pairs)} agree")
    assert len(pairs) >= 30 and {free for free, _ in pairs} == {"Yes", "No"}
    assert agreed >= 0.95 * len(pairs)


@pytest.mark.parametrize("question", ["Is the sea salty?", "Is the sea salty? Answer Yes or No."])
def test_the_sea_is_as_salty_as_the_model_says(name, handler, plain, question):
    payload = {"inputs": question, "grammar": YES_OR_NO, "do_sample": False}
    [masked], [scored] = handler(payload), handler(payload | {"probabilities": True})
    [free] = free_replies(plain, [question])
    # A reply may also be "The sea is salty".
    said = "No" if re.match(r"No\b", free) else "Yes"
    assert masked["generated_text"] == scored["generated_text"] == said
    assert scored["generated_text"] == "Yes" or name != MODELS[0]
    assert "warnings" not in scored


def test_decisions_follow_the_input(handler):
    teams = [{"value": team} for team in ("billing", "shipping", "technical support")]
    levels = [{"label": level} for level in ("dissatisfied", "neutral", "satisfied")]
    questions = [
        {"type": "predicate", "instructions": "Is the customer asking for a refund?"},
        {"type": "choice", "instructions": "Which team should handle this?", "choices": teams},
        {"type": "score", "instructions": "How satisfied is the customer?", "levels": levels},
    ]
    texts = ["You billed my card twice. Awful! Refund me.", "Wonderful shop, thank you! When will it ship?"]
    angry, glad = (item["answers"] for [item] in handler({"inputs": texts, "questions": questions}))
    assert angry[0]["probability"] > glad[0]["probability"]
    assert shares(angry[1])[0] > shares(glad[1])[0] and glad[1]["choice"] == "shipping"
    assert angry[2]["score"] < glad[2]["score"]
