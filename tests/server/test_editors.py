import openai
import pytest
from tokenizers import AddedToken

from endpoint.grammar.vocabulary import Vocabulary
from endpoint.prompt.infill import Infiller
from tests import tiny as tiny_models

ROUTE = "/v1/engines/copilot-codex/completions"


def infiller(*markers, context=1024):
    tokenizer = tiny_models.make_tokenizer()
    tokenizer.add_tokens([AddedToken(marker, special=True) for marker in markers], special_tokens=True)
    return Infiller(tokenizer, Vocabulary(tokenizer, len(tokenizer), [2]), context, 10**6), tokenizer


def test_copilots_request_is_answered(tiny):
    assert tiny.call("/copilot_internal/v2/token").json.keys() == {"token", "expires_at", "refresh_in"}
    body = {"prompt": "the quick", "suffix": " fox", "max_tokens": 9, "temperature": 0, "top_p": 1, "n": 2}
    body |= {"stop": ["\n\n\n"], "logprobs": 2, "nwo": "a/b", "extra": {"language": "python"}}
    whole = tiny.call(ROUTE, body).json
    assert whole["id"].startswith("cmpl-") and whole["model"] == "codegen"
    texts = ["", ""]
    for event in tiny.call(ROUTE, body | {"stream": True}).events:
        texts[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert texts == [choice["text"] for choice in whole["choices"]]
    # This model has no use for the suffix.
    assert tiny.call(ROUTE, body | {"suffix": ""}).json["choices"][0]["text"] == texts[0]


def test_only_the_editor_route_cuts_a_long_prompt(tiny):
    body = {"prompt": "7" * 1600, "max_tokens": 100, "logit_bias": {"2": -100}}
    usage = tiny.call(ROUTE, body).json["usage"]
    assert usage["completion_tokens"] == 100 and 850 < usage["prompt_tokens"] <= 924
    with pytest.raises(openai.BadRequestError, match=r"1,?600.*1,?024"):
        tiny.complete(**body)
    assert tiny.call(ROUTE, {"prompt": ""}).status == 200


def test_the_text_nearest_the_cursor_is_kept_and_its_start_is_steady():
    filler, tokenizer = infiller("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
    before, after = "".join(f"{i};" for i in range(900)), "".join(f"{i}," for i in range(900))
    prompts = [filler.near_cursor(before + "7" * typed, after, 500, heal=False)[0] for typed in range(20)]
    assert all(400 < len(ids) <= 524 for ids in prompts)
    assert len({ids[:50] for ids in prompts}) <= 2
    assert "898;899;<fim_suffix>0,1,2," in tokenizer.decode(prompts[0])


@pytest.mark.parametrize(
    ("markers", "layout"),
    [
        (("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"), "{0}a={1};b{2}"),
        (("<fim-prefix>", "<fim-suffix>", "<fim-middle>"), "{0}a={1};b{2}"),
        (("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"), "{0}a={1};b{2}"),
        (("▁<PRE>", "▁<SUF>", "▁<MID>"), "{0}a={1};b{2}"),
        (("[PREFIX]", "[SUFFIX]"), "{1};b{0}a="),
    ],
)
def test_each_family_of_markers(markers, layout):
    filler, tokenizer = infiller(*markers)
    assert list(filler.whole("a=", ";b")) == tokenizer.encode(layout.format(*markers))
    assert list(filler.near_cursor("a=", "", 16, heal=True)[0]) == tokenizer.encode("a=")


@pytest.mark.parametrize(
    ("text", "typed"),
    [
        ("The United Stat", b" Stat"),
        ("the lazy ", b" "),
        ("the lazy;", b""),
        ("a<|im_end|>", b""),
        ("a🦜", b""),
    ],
)
def test_healing_backs_up_only_over_what_a_longer_token_could_cover(text, typed):
    filler, tokenizer = infiller()
    ids, taken = filler.near_cursor(text, "", 16, heal=True)
    assert taken == typed and tokenizer.decode(ids) + taken.decode() == text


def test_a_middle_is_filled_and_ends_at_the_familys_own_token(scripted):
    body = {"prompt": "a=", "suffix": ";", "max_tokens": 2000, "stop": ["\t\t"]}
    steps = scripted.metric("endpoint_forward_passes_total")
    for route in (ROUTE, "/v1/completions"):
        reply = scripted.call(route, body).json
        assert [(c["text"], c["finish_reason"]) for c in reply["choices"]] == [("middle\t", "stop")]
        assert reply["usage"]["completion_tokens"] == 3
        events = scripted.call(route, body | {"stream": True}).events
        assert "".join(event["choices"][0]["text"] for event in events) == "middle\t"
    assert scripted.metric("endpoint_forward_passes_total") - steps < 1000


def test_a_suffix_that_cannot_be_used_is_refused_outside_the_editor_route(tiny):
    with pytest.raises(openai.BadRequestError, match="fill-in-the-middle"):
        tiny.complete(suffix="end")


@pytest.mark.real_model
def test_a_partly_typed_word_is_finished(real):
    body = {"prompt": "The United Stat", "temperature": 0, "max_tokens": 4}
    text = real.call(ROUTE, body).json["choices"][0]["text"]
    assert text.startswith("es")
    assert "".join(e["choices"][0]["text"] for e in real.call(ROUTE, body | {"stream": True}).events) == text


def test_a_huge_file_gives_the_same_steady_window():
    filler, tokenizer = infiller()
    text = "".join(f"{i};" for i in range(150_000))
    prompts = [filler.near_cursor(text + "7" * typed, "", 500, heal=False)[0] for typed in range(20)]
    assert all(400 < len(ids) <= 524 for ids in prompts) and len({ids[:50] for ids in prompts}) <= 2
    assert text.endswith(tokenizer.decode(prompts[0]))
