"""A quote is a stretch of the source, and the one that the model meant."""

import gc
import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endpoint import EndpointHandler
from endpoint.errors import RequestError
from endpoint.grammar.json_schema.source import Source
from endpoint.processors import GrammarLogitsProcessor
from tests import masks
from tests.calls import settled
from tests.families import FAMILIES, ONE_PER_TOOL_FORMAT, model_of
from tests.scripted import SAMPLED, Scripted, calls_of, tool

QUOTE = {"type": "string", "format": "quote"}
OR_NULL = {"type": ["string", "null"], "format": "quote"}
LIST = {"type": "array", "items": QUOTE}
SOURCE = (
    "The parcel from Zoë Müller reached the depot on 3 March. She was refunded $1,200.50, a known\n"
    'sum, and said "it\u2019s fine". Path: C:\\new. 我们明天去北京。 Paris Hilton flew to Paris.'
)
PARTS = ["cat", "Cats", "né", '"', "'", "\\", "\\n", "\n", " ", " ", "\t", "\x00", "👩\u200d👩\u200d👧", "🙂"]
PARTS += ["北京", "去", "。", "1,200", ".", "}", "<|im_end|>", "\u2028", "T1"]


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def grammar(schema):
    return {"type": "json", "value": schema}


def at(value, pointer):
    for step in pointer.split("/")[1:]:
        value = value[int(step) if isinstance(value, list) else step.replace("~1", "/").replace("~0", "~")]
    return value


@pytest.fixture(scope="module")
def model():
    return Scripted(masks.TOKENIZER)


@pytest.fixture(scope="module")
def handler(tiny_folder):
    with EndpointHandler(str(tiny_folder), device="cpu", max_time=600) as handler:
        yield handler


def quoted(model, schema, wanted, source=SOURCE, **options):
    """The value that comes of a model which wants to write `wanted`."""
    script = wanted if isinstance(wanted, str) else json.dumps(wanted, ensure_ascii=False)
    finished = model.one(script, grammar=grammar(schema), quote_from=source, **options)
    assert finished.valid
    value = json.loads(finished.generated_text)
    assert all(source[start:end] == at(value, key) for key, (start, end) in finished.quotes.items())
    return value, finished.quotes


@settings(max_examples=25)
@given(
    parts=st.lists(st.sampled_from(PARTS), max_size=30),
    seed=st.integers(0, 1000),
    alignment=st.sampled_from(["mask", "mask", "asap"]),
)
def test_the_offsets_always_give_the_value(handler, parts, seed, alignment):
    source = "".join(parts) + " end"
    schema = record(one=QUOTE | {"maxLength": 12}, many=LIST | {"maxItems": 2}, maybe=OR_NULL)
    options = {"grammar": grammar(schema), "quote_from": source, "seed": seed, "alignment": alignment}
    (item,) = handler({"inputs": "Go.", "do_sample": True, "max_new_tokens": 70, **options})
    if alignment == "asap" and not item["valid"]:
        assert (item["finish_reason"], item["quotes"]) == ("length", {})
        return
    value = json.loads(item["generated_text"])
    pointers = ["/one", *(f"/many/{place}" for place in range(len(value["many"])))]
    assert item["quotes"].keys() == {*pointers, *["/maybe"] * (value["maybe"] is not None)}
    for pointer, span in item["quotes"].items():
        start, end = span["start"], span["end"]
        assert source[start:end] == at(value, pointer) == at(value, pointer).strip() != ""
        for edge in filter(None, (start, end)):
            assert not re.fullmatch(r"[a-zA-Z0-9é]{2}|.\u200d|\u200d.", source[edge - 1 : edge + 1])


@pytest.mark.parametrize(
    ("text", "is_quote"),
    [
        *(
            (text, True)
            for text in ["The", "Zoë Müller", "known\nsum", '"it\u2019s fine"', "C:\\new", "天去北"]
        ),
        *((text, True) for text in ["$1,200.50", "Paris.", "it", SOURCE]),
        *((text, False) for text in ["", "the parcel", "arcel", "parc", " parcel", "parcel ", "Zo", "200"]),
        *((text, False) for text in ["1,200", "known sum", "parcel Zoë", "C:\new"]),
    ],
)
def test_the_masks_allow_whole_words_of_the_source(model, text, is_quote):
    spelled = json.dumps(text, ensure_ascii=False)
    assert model.allows(spelled, grammar=grammar(QUOTE), quote_from=SOURCE) == is_quote


@pytest.mark.parametrize(
    "schema",
    [
        QUOTE | {"minLength": 9, "maxLength": 11},
        QUOTE | {"pattern": "^[A-Z][a-z]+$"},
        LIST | {"uniqueItems": True, "minItems": 3, "items": QUOTE | {"maxLength": 2}},
        {
            "properties": {"never": QUOTE | {"minLength": 999}},
            "additionalProperties": False,
            "type": "object",
        },
    ],
)
def test_no_mask_leads_to_a_dead_end(model, schema):
    compiled = model.prepare(grammar=grammar(schema), quote_from=SOURCE).task.grammar
    chance = random.Random(0)
    texts = list(filter(None, (masks.wander(compiled, chance) for _ in range(15))))
    assert texts
    assert all(map(compiled.accepts, texts))


@pytest.mark.parametrize(
    ("wanted", "meant"),
    [
        ("the depot", "the depot"),
        ("the parcel from Zoë", "The parcel from Zoë"),
        (" reached the depot ", "reached the depot"),
        ("ZOE MULLER", "Zoë Müller"),
        ("a known sum", "a known\nsum"),
        ("it's fine", "it\u2019s fine"),
        ("1200.5", "1,200.50"),
        ("refund", "refunded"),
        ("She refunded $1,200.50", "She was refunded $1,200.50"),
        ("Müller, Zoë", "Zoë Müller"),
        ("March 3", "3 March"),
        ("Ms Zoë Müller", "Zoë Müller"),
        ("我们明天要去北京", "我们明天去北京"),
        *((absent, None) for absent in ["", "N/A", "unknown", "none", "null", "Barack Obama"]),
        ("zoe.muller@mail.com", None),
    ],
)
def test_a_draft_becomes_the_stretch_that_it_meant(model, wanted, meant):
    value, quotes = quoted(model, record(a=OR_NULL), {"a": wanted})
    assert (value, list(quotes)) == ({"a": meant}, ["/a"] if meant else [])


@pytest.mark.parametrize(("wanted", "meant"), [("서울", "서울에"), ("김철수", "김철수는"), ("부산", None)])
def test_a_korean_word_is_found_before_its_particle(model, wanted, meant):
    assert quoted(model, OR_NULL, json.dumps(wanted, ensure_ascii=False), "김철수는 서울에 간다")[0] == meant


def test_escapes_in_a_draft_are_written_as_characters(model):
    options = {"grammar": grammar(QUOTE), "quote_from": SOURCE}
    assert model.one(json.dumps("明天去北京"), **options).generated_text == '"明天去北京"'


@pytest.mark.parametrize(
    ("wanted", "meant"),
    [
        (["N/A"], []),
        (["Obama", "depot"], ["depot"]),
        (["depot", "Obama"], ["depot"]),
        (["depot", "Obama", "Xi", "March"], ["depot", "March"]),
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_a_list_leaves_out_what_is_not_in_the_source(model, wanted, meant, indent):
    assert quoted(model, record(a=LIST), json.dumps({"a": wanted}, indent=indent))[0] == {"a": meant}


def test_a_field_that_must_quote_what_is_not_there_is_warned_of(model):
    reply = model.reply('"Barack Obama"', grammar=grammar(QUOTE), quote_from=SOURCE, max_new_tokens=30)
    assert json.loads(reply.samples[0].finished.generated_text) in SOURCE
    (warning,) = reply.ended.warnings
    assert warning.startswith("quotes: the model wrote 'Barack Obama'")


def test_a_draft_that_rambles_on_keeps_its_start(model):
    wanted = {"a": "$1,200.50" + "".join(f"; total {number}" for number in range(30))}
    assert quoted(model, record(a=OR_NULL), wanted)[0]["a"].startswith("$1,200.50")


def test_lengths_move_the_end_of_a_quote(model):
    assert quoted(model, QUOTE | {"maxLength": 13}, '"The parcel from Zoë"')[0] == "The parcel"
    assert quoted(model, QUOTE | {"minLength": 13}, '"The parcel"')[0] == "The parcel from"


def test_only_the_quotes_of_a_schema_are_located(model):
    schema = record(
        **{"a/b": {"$ref": "#/$defs/quote"}},
        free={"type": "string"},
        either={"oneOf": [QUOTE, {"const": "absent"}]},
        pair={"type": "array", "prefixItems": [{"type": "string"}], "items": record(c=QUOTE)},
    ) | {"$defs": {"quote": QUOTE}}
    wanted = {"a/b": "depot", "free": "depot", "either": "absent", "pair": ["She", {"c": "March"}]}
    value, quotes = quoted(model, schema, wanted)
    assert (value, list(quotes)) == (wanted, ["/a~1b", "/pair/1/c"])


def test_a_stretch_that_occurs_twice():
    source = Source("Parisian Paris Hilton flew to Paris.")
    assert source.locate([("/a", "Paris"), ("/b", "Paris")]) == {"/a": (9, 14), "/b": (9, 14)}
    listed = source.locate([("/a/0", "Paris Hilton"), ("/a/1", "Paris"), ("/a/2", "Paris")])
    assert list(listed.values()) == [(9, 21), (30, 35), (9, 14)]


@pytest.mark.parametrize("budget", range(24, 60, 5))
def test_a_reply_that_is_cut_closes_on_a_whole_word(model, budget):
    wanted = {"a": SOURCE[:90], "b": "depot"}
    value, _ = quoted(model, record(a=QUOTE, b=OR_NULL), wanted, max_new_tokens=budget)
    assert SOURCE.startswith(value["a"])
    assert value["b"] in ("depot", None)


@pytest.mark.parametrize(
    ("schema", "wanted"),
    [
        (record(a=OR_NULL, b=OR_NULL), {"a": "Paris Hilton", "b": "1,200.50"}),
        (record(a=OR_NULL, b=OR_NULL), {"a": "paris hilton", "b": "1,200.5"}),
        (LIST, ["Paris Hilton", "1,200.50"]),
        (LIST, ["Paris Hilton", "Obama", "1,200.50"]),
    ],
)
def test_a_reply_that_is_cut_says_so_and_quotes_only_what_was_meant(model, schema, wanted):
    options = {"grammar": grammar(schema), "quote_from": "Park 1 is where Paris Hilton paid 1,200.50."}
    seen = set()
    for budget in range(12, 40):
        reply = model.reply(json.dumps(wanted), max_new_tokens=budget, **options)
        finished = reply.samples[0].finished
        value = json.loads(finished.generated_text)
        seen.add(quotes := tuple(at(value, pointer) for pointer in finished.quotes))
        if finished.finish_reason == "eos_token":
            assert (quotes, reply.ended.warnings) == (("Paris Hilton", "1,200.50"), ())
        else:
            assert reply.ended.warnings[0].startswith("quotes: max_new_tokens cut")
    assert seen - {()} == {("Paris",), ("Paris Hilton",), ("Paris Hilton", "1,200.50")}


@pytest.mark.parametrize("budget", range(12, 20))
def test_a_required_quote_that_had_no_room_is_blamed_on_the_limit(model, budget):
    options = {"grammar": grammar(record(a=QUOTE, b=QUOTE)), "quote_from": SOURCE, "max_new_tokens": budget}
    (warning,) = model.reply('{"a": "depot", "b": "1,200.50"}', **options).ended.warnings
    assert warning.startswith("quotes: max_new_tokens cut")


def test_an_aligned_method_weighs_whole_quotes(model):
    """The mask alone gives "b" half of the time, as the model starts so and then leaves the source."""
    options = {"grammar": grammar(QUOTE), "quote_from": "a b", "alignment": "exact", "n": 20}
    reply = model.reply(['"a"', '"b!"'], sampling=SAMPLED, **options)
    assert {sample.finished.generated_text for sample in reply.samples} == {'"a"'}


@pytest.mark.parametrize("name", ONE_PER_TOOL_FORMAT)
@pytest.mark.parametrize(
    ("source", "meant"),
    [('To Ber "gen"\n<b>.', 'Ber "gen"\n<b>'), ("To BER 'gen' <b>.", "BER 'gen' <b>"), ("Oslo", None)],
)
def test_quotes_in_every_notation_of_tool_arguments(name, source, meant):
    family = FAMILIES[name]
    hours = {"type": "array", "items": {"type": "integer"}}
    tide = tool("tide", ["port"], port=OR_NULL, hours=hours, exact={"type": "boolean"}, days=hours["items"])
    script = family.thought % "Hm." + family.calls if family.thought else family.calls
    options = {"enable_thinking": True} if family.thought else {}
    finished = model_of(name).one(script, tools=[tide, tool("tide_table")], quote_from=source, **options)
    assert calls_of(finished)[0][1]["port"] == meant
    assert finished.valid
    assert finished.quotes == ({"/0/port": (3, 3 + len(meant))} if meant else {})


@pytest.mark.parametrize("name", ONE_PER_TOOL_FORMAT)
def test_a_call_that_is_cut_still_quotes(name):
    tools = [tool("tide", ["port"], port=QUOTE)]
    options = {"choice": "required", "quote_from": SOURCE, "enable_thinking": False, "max_new_tokens": 70}
    finished = model_of(name).one(FAMILIES[name].calls, tools=tools, **options)
    assert calls_of(finished)[0][1]["port"] == SOURCE[slice(*finished.quotes["/0/port"])]


def test_the_source_is_the_last_user_message_or_the_prompt(model):
    def source_of(messages):
        return model.prepare(messages, grammar=grammar(QUOTE)).task.grammar.quoting.source.text

    turns = [("user", "first"), ("assistant", "a"), ("user", "second"), ("assistant", "b")]
    assert source_of([{"role": role, "content": text} for role, text in turns]) == "second"
    assert source_of("a prompt") == "a prompt"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"quote_from": "a" * 200_001}, "max_quote_chars"),
        ({"quote_from": " \n"}, "has no stretch"),
        ({"quote_from": ["a"]}, "must be"),
        ({"inputs": [{"role": "system", "content": "a"}]}, "is needed"),
    ],
)
def test_a_bad_source_is_refused_by_name(handler, options, reason):
    with pytest.raises(RequestError, match=f"^quote_from: .*{reason}"):
        handler({"inputs": "Go.", "grammar": grammar(QUOTE), **options})


def test_sources_share_neither_a_trie_nor_room_in_the_cache(handler):
    handler.reset_alignment()
    options = {"inputs": "Go.", "grammar": grammar(QUOTE), "alignment": "asap", "n": 3}
    sizes = set()
    for source in ("cat", "dog", "cat"):
        items = handler(options | {"quote_from": source})
        assert {item["generated_text"] for item in items} == {f'"{source}"'}
        sizes.add(len(handler.service.grammars._entries))
    assert (settled(handler)["tries"], len(sizes)) == (2, 1)
    gc.collect()
    assert not handler.service.grammars._quoting


def test_a_quote_has_a_confidence_and_log_probabilities(handler):
    options = {"inputs": "cat", "grammar": grammar(record(a=QUOTE)), "max_new_tokens": 80, "temperature": 0}
    (item,) = handler(options | {"probabilities": True, "details": True})
    assert item["fields"]["/a"] == {"value": "cat", "probability": pytest.approx(1, abs=0.01)}
    assert item["quotes"] == {"/a": {"start": 0, "end": 3}}
    assert all(token["logprob"] < 0 for token in item["details"]["tokens"])


def test_a_seed_gives_the_same_quotes_alone_and_in_a_batch(handler):
    options = {
        "grammar": grammar(record(a=LIST)),
        "quote_from": SOURCE,
        "seed": 1,
        "n": 2,
        "max_new_tokens": 40,
    }
    assert handler({"inputs": ["Go.", "No."], **options})[0] == handler({"inputs": "Go.", **options})


def test_a_logits_processor_needs_the_source():
    with pytest.raises(RequestError, match=r"^quote_from: is needed"):
        GrammarLogitsProcessor(grammar(QUOTE), masks.TOKENIZER)
