"""`questions` through the handler, against plain forward passes over the prompt that the manual shows."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import transformers

from endpoint import EndpointHandler, RequestError
from endpoint.decisions import messages_for
from endpoint.dialects.handler import parse
from tests import lora, pictures, tiny
from tests.decisions.asking import (
    PREDICATE,
    QUESTIONS,
    TEXT,
    ask,
    choice,
    logs,
    plain_logprobs,
    score,
    shares,
)
from tests.families import tokenizer_of
from tests.runners.shapes import HYBRIDS

YES_OR_NO = [["Yes", "yes", "true", "True"], ["No", "no", "false", "False"]]
FOX = 'Text: "{}"\n\nIs there a fox? Yes or No?'
# Spellings with less than 1% of a label's probability are left out.
CLOSE = 0.03


def chat_ids(tokenizer, text, before=""):
    chat = [{"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(f"{prompt}{before}Answer:", add_special_tokens=False)


@pytest.fixture(scope="module")
def adapter(tiny_folder, tmp_path_factory):
    return lora.save(tmp_path_factory.mktemp("adapter"), tiny_folder)


@pytest.fixture(scope="module")
def handler(tiny_folder, adapter):
    with EndpointHandler(tiny_folder, adapters={"tuned": adapter}, prefill_chunk=32, max_time=600) as handler:
        yield handler


def test_each_adapter_has_the_odds_of_its_plain_forward_passes(handler, tiny_folder, adapter):
    tokenizer = tiny.make_tokenizer()
    question = choice("red", "Green")
    question["choices"][0]["description"] = "as a fox"
    models = {"base": lora.load_base(tiny_folder), "tuned": lora.reference(tiny_folder, adapter)}
    for name, model in models.items():

        def colours(text, model=model):
            turn = f'Text: "{text}"\n\nWhich? Answer with one of: red (as a fox), Green.'
            return plain_logprobs(
                model, tokenizer, chat_ids(tokenizer, turn), [["red", "Red"], ["Green", "green"]]
            )

        fox = plain_logprobs(model, tokenizer, chat_ids(tokenizer, FOX.format(TEXT)), YES_OR_NO)
        prior = np.exp((colours("") + colours("N/A")) / 2)
        odds = np.exp(colours(TEXT)) / (0.9 * prior / prior.sum() + 0.05)
        # The second time, the prior is remembered.
        for _ in range(2):
            found = logs(ask(handler, [PREDICATE, question], adapter_id=name))
            assert found == pytest.approx([*fox, *np.log(odds / odds.sum())], abs=CLOSE)
        assert logs(ask(handler, [question], "", adapter_id=name)) == pytest.approx(colours(""), abs=CLOSE)


def test_an_answer_depends_on_neither_the_other_questions_nor_the_engine(handler, tiny_folder):
    together = logs(ask(handler))
    alone = np.concatenate([logs(ask(handler, [question])) for question in QUESTIONS])
    assert alone == pytest.approx(together, abs=1e-3)
    with EndpointHandler(tiny_folder, engine="generate", max_time=600) as fallback:
        assert logs(ask(fallback)) == pytest.approx(together, abs=1e-3)


def test_the_fields_of_each_type_of_answer(handler):
    item = ask(handler, [*QUESTIONS, choice(True, "true", False, "")])
    predicate, colour, speed, typed = item["answers"]
    assert list(item)[:2] == ["answers", "usage"]
    assert predicate.keys() == {"type", "name", "probability"} and predicate["name"] == "fox"
    best = max(colour["probabilities"], key=lambda each: each["probability"])
    assert colour["choice"] == best["value"]
    assert colour["confidence"] == pytest.approx((best["probability"] - 1 / 3) / (1 - 1 / 3))
    assert [(each["value"], each["label"]) for each in speed["probabilities"]] == [
        *enumerate(["slow", "quick", "lazy"])
    ]
    assert speed["score"] == pytest.approx(np.dot(shares(speed), range(3)))
    assert [each["value"] for each in typed["probabilities"]] == [True, "true", False, ""]
    assert len(set(shares(typed))) == 4


def test_255_labels_and_400_questions(handler):
    labels = [f"{number:x}" for number in range(255)]
    [answer] = ask(handler, [choice(*labels)], "hi")["answers"]
    assert min(shares(answer)) > 0 and sum(shares(answer)) == pytest.approx(1)
    named = [PREDICATE | {"name": str(number)} for number in range(400)]
    assert [each["name"] for each in ask(handler, named, "hi")["answers"]] == [each["name"] for each in named]


def computed(handler):
    stats = handler.info()["stats"]
    return stats["computed_tokens"] + stats.get("replayed_tokens", 0)


@pytest.mark.parametrize("family", ["llama", "lfm2", "mamba"])
def test_the_input_is_prefilled_once(family, tmp_path):
    if family != "llama" and not hasattr(transformers.cache_utils, "LinearAttentionLayer"):
        pytest.skip("recurrent models are batched only on transformers 5")
    model, tokenizer = tiny.make_model(family, shape=HYBRIDS.get(family, tiny.SHAPE)), tiny.make_tokenizer()
    questions = [PREDICATE | {"instructions": f"{number} foxes?"} for number in range(4)] + [PREDICATE]
    long = TEXT * 10
    length = len(tokenizer.encode(long))
    with EndpointHandler(tiny.save(tmp_path, model), prefill_chunk=64, max_time=600) as handler:
        ask(handler, questions, "a")
        for_short = computed(handler)
        # Two callers at once, with the same input.
        with ThreadPoolExecutor(2) as pool:
            first, _ = pool.map(lambda each: ask(handler, each, long), [questions, questions[:2]])
        assert length < computed(handler) - for_short < 1.25 * length + 1.5 * for_short
        again = ask(handler, questions, long)
    truth = plain_logprobs(model, tokenizer, chat_ids(tokenizer, FOX.format(long)), YES_OR_NO)
    assert logs(first)[-2:] == pytest.approx(truth, abs=CLOSE)
    usage = again["usage"]
    assert 5 * length < usage["input_tokens_details"]["cached_tokens"] < usage["input_tokens"]


def test_a_thought_is_closed_before_the_answer(tmp_path):
    template = tiny.CHATML.replace("assistant\n", "assistant\n<think>\n")
    tokenizer = tokenizer_of(template, also="</think>", markers="added")
    model = tiny.make_model(vocab_size=len(tokenizer))
    with EndpointHandler(tiny.save(tmp_path, model, tokenizer)) as handler:
        found = logs(ask(handler, [PREDICATE]))
    prompt = chat_ids(tokenizer, FOX.format(TEXT), before="\n</think>\n\n")
    assert found == pytest.approx(plain_logprobs(model, tokenizer, prompt, YES_OR_NO), abs=CLOSE)


def test_a_model_with_no_chat_template_continues_the_text(tmp_path):
    model, tokenizer = tiny.make_model(), tiny.make_tokenizer(None)
    with EndpointHandler(tiny.save(tmp_path, model, tokenizer)) as handler:
        found = logs(ask(handler, [PREDICATE | {"instructions": "A dog?"}, PREDICATE]))[2:]
    prompt = tokenizer.encode(FOX.format(TEXT) + "\nAnswer:")
    assert found == pytest.approx(plain_logprobs(model, tokenizer, prompt, YES_OR_NO), abs=CLOSE)


def test_images_in_the_input_and_in_a_question(tmp_path):
    folder = pictures.save_llava(tmp_path)
    model, processor = (
        transformers.LlavaForConditionalGeneration.from_pretrained(folder),
        pictures.make_llava_processor(),
    )
    red, blue = pictures.drawn("red"), pictures.drawn("blue")
    parts = [{"type": "input_image", "image_url": blue}, {"type": "input_text", "text": "The same?"}]
    questions = [choice("red", "blue"), PREDICATE | {"instructions": parts}, PREDICATE]
    with EndpointHandler(folder) as handler:
        found = logs(ask(handler, questions, "hi", images=[red]))

    def truth(question, *colours):
        turn = f'Text: "<image>\nhi"\n\n{question} Yes or No?'
        text = f"<|im_start|>user\n{turn}<|im_end|>\n<|im_start|>assistant\nAnswer:"
        images = [pictures.PIL.Image.new("RGB", (32, 32), colour) for colour in colours]
        batch = processor(text=text, images=images, return_tensors="pt")
        ids = batch["input_ids"][0].tolist()
        return plain_logprobs(model, processor.tokenizer, ids, YES_OR_NO, pixel_values=batch["pixel_values"])

    expected = [*truth("<image>\nThe same?", "red", "blue"), *truth("Is there a fox?", "red")]
    assert found[2:] == pytest.approx(expected, abs=CLOSE)


def test_the_digest_follows_all_that_the_numbers_depend_on(handler):
    def digest(question, inputs="a", **options):
        call = parse({"inputs": inputs, "questions": [question], **options}, handler.service.settings)
        return handler.service.run(call.requests)[0].samples[0].finished.answers[0].digest

    usual = choice("a", "b")
    assert digest(usual) == digest(usual | {"name": "other"}, "another input")
    described = usual | {"choices": [{"value": "a", "description": "first"}, {"value": "b"}]}
    others = [
        digest(each) for each in (usual, choice("b", "a"), choice("a", "b", instructions="?"), described)
    ]
    others.append(
        digest(usual, [{"role": "system", "content": "Be strict"}, {"role": "user", "content": "a"}])
    )
    others.append(digest(usual, template="raw"))
    assert len(set(others)) == len(others)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"questions": []}, "questions"),
        ({"questions": [PREDICATE] * 401}, "questions"),
        ({"questions": [choice(*map(str, range(255)))] * 40}, "questions"),
        ({"questions": [PREDICATE, {"type": "rank", "instructions": "?"}]}, "questions[1].type"),
        ({"questions": [{"type": "predicate"}]}, "questions[0].instructions"),
        ({"questions": [PREDICATE | {"choices": []}]}, "questions[0].choices"),
        ({"questions": [choice("a")]}, "questions[0].choices"),
        ({"questions": [choice(*map(str, range(256)))]}, "questions[0].choices"),
        ({"questions": [choice("a", "a")]}, "questions[0].choices[1].value"),
        ({"questions": [choice("a", 1)]}, "questions[0].choices[1].value"),
        ({"questions": [score("a", "b" * 501)]}, "questions[0].levels[1].label"),
        ({"questions": [PREDICATE | {"instructions": "a" * 1_000_001}]}, "questions"),
        ({"inputs": ["a"] * 100, "questions": [PREDICATE] * 100}, "questions"),
        ({"inputs": "fox " * 2000}, "inputs"),
        ({"grammar": 'root ::= "a"'}, "grammar"),
        ({"enable_thinking": True}, "enable_thinking"),
        ({"stream": True}, "stream"),
        ({"images": [pictures.drawn("red")]}, "images"),
        ({"max_time": 1e-6}, "max_time"),
    ],
)
def test_what_cannot_be_answered_is_refused_by_name(handler, options, field):
    with pytest.raises(RequestError) as refused:
        handler({"inputs": "a", "questions": QUESTIONS} | options)
    assert refused.value.field == field


def test_labels_that_the_tokenizer_cannot_tell_apart_are_refused(tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
    with EndpointHandler(tiny.save(tmp_path, tiny.make_model(), tokenizer)) as handler:
        for labels in (["caf\xe9", "cafe\u0301"], ["caf\xe9", "cafe\u0301", "tea"]):
            with pytest.raises(RequestError, match=r"^questions: .*cafe.*tokenizer"):
                ask(handler, [choice(*labels)], "hi")


def test_the_messages_to_train_on_are_the_prompt_that_is_served():
    tokenizer = tiny.make_tokenizer()
    text = tokenizer.apply_chat_template(
        messages_for(TEXT, PREDICATE), continue_final_message=True, tokenize=False
    )
    assert tokenizer.encode(text, add_special_tokens=False) == chat_ids(tokenizer, FOX.format(TEXT))
