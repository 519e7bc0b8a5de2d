"""The handler's payloads and replies, on a tiny model."""

import json
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from endpoint import EndpointHandler, RequestError
from endpoint.dialects import handler as inference
from endpoint.events import Finished, Text, Token
from endpoint.request.options import options_of
from endpoint.settings import Settings
from tests import tiny
from tests.calls import settled, token_ids

BITS = "root ::= [01] [01] [01]"


@pytest.fixture(scope="module", params=["batching", "generate"])
def handler(request, tiny_folder):
    with EndpointHandler(tiny_folder, engine=request.param, max_new_tokens=16) as handler:
        yield handler


def literal(text):
    return {"type": "choice", "value": [text]}


def test_options_are_read_in_every_spelling(handler):
    expected = handler(
        {"inputs": "hi", "parameters": {"max_new_tokens": 3, "seed": 1, "n": 2, "do_sample": True}}
    )
    for options in (
        {"max-new-tokens": "3", "seed": 1.0, "num_return_sequences": "2", "do-sample": "TRUE"},
        {"maxNewTokens": 3, "Parameters": {"SEED": "1", "n": 2, "max_new_tokens": "3", "top_p": None}},
        {"max_new_tokens": 3, "seed": 1, "n": 2, "grammar": " \n", "parameters": None, "stop": []},
    ):
        assert handler({"inputs": "hi", **options}) == expected


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (["inputs"], "payload: must be an object"),
        ({"inputs": None}, "inputs: is missing"),
        ({"inputs": []}, "inputs: is empty"),
        ({"inputs": 5}, "inputs: is 5"),
        ({"inputs": ["a", 5]}, r"inputs\[1\]: must be a string"),
        ({"inputs": [{"role": "robot", "content": "x"}]}, r"inputs\[0\].role: must be one of"),
        ({"inputs": "\ud800"}, "inputs: has half of a surrogate"),
        ({"inputs": "~" * 1500}, r"inputs: the prompt has 15\d\d tokens.* 1024"),
        ({"max_tokens": 3}, "max_tokens: is not an option; did you mean 'max_new_tokens'"),
        ({"n": 1, "parameters": {"num-return-sequences": 2}}, "n: is given twice"),
        ({"parameters": "n=1"}, "parameters: must be an object"),
        ({"max_new_tokens": 1020}, r"max_new_tokens: 1020 new tokens after a prompt of \d+ .* 1024"),
        ({"max_new_tokens": 0}, "max_new_tokens: must be at least 1"),
        ({"max_new_tokens": 2.5}, "max_new_tokens: must be a whole number"),
        ({"max_new_tokens": 2, "min_new_tokens": 3}, "min_new_tokens: 3 is more than the 2"),
        ({"temperature": "nan"}, "temperature: must be a finite number"),
        ({"top_p": 1.5}, "top_p: must be between 0 and 1"),
        ({"do_sample": "maybe"}, "do_sample: must be true or false"),
        ({"n": 1001}, "n: 1001 is over the limit of 1000"),
        ({"max_time": 3601}, "max_time: 3601.0 is over the limit"),
        ({"stop": [""]}, "stop: cannot hold an empty string"),
        ({"logit_bias": {"384": 1}}, "logit_bias: 384 is not a token id"),
        ({"grammar": 'root ::= "a"\nb ::= ("x"'}, "grammar: .*line 2, column"),
        ({"grammar": {"type": "object"}}, "grammar: has the keys"),
        ({"grammar": {"type": "json", "value": "{"}}, "grammar.value: is not valid JSON"),
        ({"alignment": "exact"}, "alignment: exact needs a grammar"),
        ({"alignment": "exact", "grammar": BITS, "temperature": 0}, "alignment: .*greedy"),
        ({"adapter_id": "sql"}, "adapter_id: .*base"),
        ({"stream": True}, "stream: a plain call cannot stream"),
    ],
)
def test_bad_input_names_its_cause_and_the_next_request_works(handler, payload, message):
    with pytest.raises(RequestError, match=message):
        handler({"inputs": "hi"} | payload if isinstance(payload, dict) else payload)
    assert handler({"inputs": "hi", "grammar": literal("ok")})[0]["generated_text"] == "ok"


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "1", "user", "json", "text", "auto"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["role", "content", "type", "value", "function", "name", "n", "tool_calls"]),
            inner,
        )
    ),
    max_leaves=6,
)


@settings(max_examples=400)
@given(
    st.dictionaries(
        st.sampled_from([*options_of("handler"), "inputs", "parameters"]), JSON_VALUES, max_size=2
    )
)
def test_any_payload_is_parsed_or_refused(options):
    try:
        assert inference.parse({"inputs": "hi"} | options, Settings()).requests
    except RequestError as error:
        assert error.field
        assert error.reason


def test_a_bad_item_refuses_the_whole_batch_before_anything_runs(handler):
    before = settled(handler)["forward_passes"]
    with pytest.raises(RequestError):
        handler.stream({"inputs": ["hi", "~" * 1500]})
    assert settled(handler)["forward_passes"] == before


def test_batches_and_styles(handler):
    payload = {"inputs": ["a", [{"role": "user", "content": "b"}]], "n": 2, "grammar": literal("x")}
    item = {"generated_text": "x", "finish_reason": "eos_token", "valid": True}
    assert handler(payload) == [[item, item], [item, item]]
    assert handler(payload | {"response_style": "strings"}) == [["x", "x"], ["x", "x"]]
    assert handler(payload | {"inputs": "a", "response_style": "prediction"}) == {"prediction": ["x", "x"]}
    assert handler(payload | {"inputs": "a", "return_full_text": True})[0]["generated_text"] == "ax"


@pytest.mark.parametrize(
    ("options", "text", "reason", "valid"),
    [
        ({"grammar": literal("é🦜很")}, "é🦜很", "eos_token", True),
        ({"grammar": literal("red green blue"), "stop": "een bl"}, "red gr", "stop_sequence", False),
        ({"grammar": literal("red green"), "stop": "een bl"}, "red green", "eos_token", True),
        ({"grammar": 'root ::= "~"+ ("~~~~~" | ";")', "stop": "~~"}, None, None, None),
        ({"grammar": literal("~~~~~~"), "max_new_tokens": 3}, "~~~", "length", False),
        ({"grammar": literal("~~~"), "max_new_tokens": 3}, "~~~", "eos_token", True),
        ({"grammar": literal("~🦜"), "max_new_tokens": 3}, "~", "length", False),
        ({"grammar": literal("~"), "min_new_tokens": 3}, "~", "eos_token", True),
        ({"grammar": literal("")}, "", "eos_token", True),
        ({"n": 3, "stop": ["e", "ab"]}, None, None, None),
        ({"grammar": BITS, "alignment": "exact", "n": 3}, None, "eos_token", True),
        ({"grammar": BITS, "alignment": "smc", "n": 3}, None, "eos_token", True),
    ],
)
def test_streamed_pieces_add_up_to_the_reply(handler, options, text, reason, valid):
    payload = {"inputs": "hi", "seed": 3, "max_new_tokens": 30} | options
    events = list(handler.stream(payload))
    for index, item in enumerate(handler(payload)):
        pieces = [event.text for event in events if isinstance(event, Token | Text) and event.index == index]
        [finished] = [event for event in events if isinstance(event, Finished) and event.index == index]
        assert "".join(pieces) == item["generated_text"] == finished.generated_text
        for expected, name in ((text, "generated_text"), (reason, "finish_reason"), (valid, "valid")):
            assert expected is None or item[name] == expected


def test_details_hold_the_models_own_logprobs(handler):
    payload = {
        "inputs": "hello world ~" * 70,
        "template": "raw",
        "temperature": 2,
        "seed": 7,
        "top_n_tokens": 2,
    }
    [item] = handler(payload | {"decoder_input_details": True, "grammar": "root ::= [a-z]{4}"})
    details = item["details"]
    ids = [token["id"] for token in details["prefill"]] + token_ids(item)
    with torch.no_grad():
        logprobs = tiny.make_model()(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    reported = [token["logprob"] for token in details["prefill"] + details["tokens"]]
    assert reported[0] is None
    assert reported[1:] == pytest.approx(logprobs[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)
    assert [top[0]["id"] for top in details["top_tokens"]] == logprobs[-len(token_ids(item)) :].argmax(
        -1
    ).tolist()
    assert (details["seed"], details["prompt_tokens"]) == (7, len(details["prefill"]))
    assert details["tokens"][-1]["special"]
    json.dumps(item, allow_nan=False)


def test_best_of_returns_the_likeliest(handler):
    [best] = handler({"inputs": "hi", "best_of": 3, "seed": 2, "details": True})
    candidates = [best["details"], *best["details"]["best_of_sequences"]]
    means = [sum(token["logprob"] for token in c["tokens"]) / len(c["tokens"]) for c in candidates]
    assert (len(means), means[0]) == (3, max(means))
    [chosen] = handler({"inputs": "hi", "best_of": 3, "grammar": BITS, "alignment": "exact"})
    assert not chosen["alignment"]["exact"]


@pytest.mark.parametrize(
    ("options", "sampled", "method"),
    [
        ({}, False, None),
        ({"top_k": 5}, True, None),
        ({"n": 2}, True, None),
        ({"n": 2, "temperature": 0}, False, None),
        ({"top_p": 0.5, "do_sample": False}, False, None),
        ({"grammar": BITS}, True, "asap"),
        ({"grammar": BITS, "temperature": 0}, False, None),
        ({"grammar": literal("a")}, False, None),
        ({"grammar": literal("a"), "alignment": "EXACT"}, True, "exact"),
    ],
)
def test_defaults_for_sampling_and_alignment(handler, options, sampled, method):
    item = handler({"inputs": "hi", "details": True} | options)[0]
    assert (item["details"]["seed"] is not None) == sampled
    assert item.get("alignment", {}).get("method") == method
    assert ("logprob" in item) == (method is not None)


def test_the_generation_config_is_the_default_but_not_for_gbnf(tmp_path):
    model = tiny.make_model()
    model.generation_config.update(do_sample=True, top_k=1)
    with EndpointHandler(tiny.save(tmp_path, model), response_style="strings", max_new_tokens=6) as handler:
        assert len(set(handler({"inputs": "hi", "n": 8}))) == 1
        assert (
            len(set(handler({"inputs": "hi", "n": 8, "grammar": "root ::= [a-z]{4}", "alignment": "mask"})))
            > 1
        )


def test_any_end_token_stops_and_none_is_shown(tmp_path):
    model = tiny.make_model()
    model.generation_config.eos_token_id = [0, 2]
    with EndpointHandler(tiny.save(tmp_path, model)) as handler:
        for end in ("0", "2"):
            payload = {"inputs": "hi", "logit_bias": {end: 100}, "details": True, "temperature": 0}
            for grammar, text in ((None, ""), ('root ::= "ab" "c"*', "ab")):
                [item] = handler(payload | {"grammar": grammar})
                assert (item["generated_text"], item["finish_reason"], token_ids(item)[-1]) == (
                    text,
                    "eos_token",
                    int(end),
                )


@pytest.mark.parametrize("rows", [380, 600])
def test_model_and_tokenizer_sizes_may_differ(tmp_path, rows):
    with EndpointHandler(tiny.save(tmp_path, tiny.make_model(vocab_size=rows))) as handler:
        payload = {"inputs": "~", "template": "raw", "max_new_tokens": 30}
        assert handler(payload | {"grammar": 'root ::= "A"'})[0]["generated_text"] == "A"
        items = handler(payload | {"n": 4, "temperature": 5, "details": True})
        assert max(token for item in items for token in token_ids(item)) < 384


def test_an_undefined_rule_warns(handler):
    [item] = handler({"inputs": "hi", "grammar": 'root ::= "a" | missing'})
    assert item["generated_text"] == "a"
    assert "missing" in item["warnings"][0]


@pytest.mark.parametrize("alignment", [None, "mask", "exact", "smc"])
def test_distinct_says_when_the_language_runs_out(handler, alignment):
    items = handler({"inputs": "hi", "grammar": BITS, "n": 10, "distinct": True, "alignment": alignment})
    assert sorted(item["generated_text"] for item in items) == [f"{number:03b}" for number in range(8)]
    assert all(item["alignment"]["exhausted"] for item in items)


def upper_bound(handler, **options):
    payload = {"inputs": "A", "grammar": BITS, "alignment": "asap"} | options
    return handler(payload)[-1]["alignment"]["valid_probability"][1]


def test_what_is_learned_stays_with_its_setup(handler):
    handler.reset_alignment()
    fresh = upper_bound(handler, seed=1)
    assert handler.info()["stats"]["tries"] == 0
    learned = upper_bound(handler, n=50)
    assert upper_bound(handler) <= learned * (1 + 1e-4) < fresh / 2
    assert upper_bound(handler, seed=1) == pytest.approx(fresh, rel=1e-3)
    changes = [{"inputs": "B"}, {"grammar": BITS + " [01]"}, {"temperature": 0.9}, {"top_k": 300}]
    changes += [{"max_new_tokens": 9}, {"stop": "x"}, {"repetition_penalty": 1.1}, {"logit_bias": {"5": 1}}]
    for count, change in enumerate(changes, 2):
        upper_bound(handler, **change)
        assert handler.info()["stats"]["tries"] == count
    handler.reset_alignment()
    assert (settled(handler)["tries"], settled(handler)["trie_bytes"]) == (0, 0)


def test_concurrent_requests_share_a_trie(handler):
    payloads = [
        {"inputs": "C", "grammar": BITS, "alignment": name, "n": 20} for name in ("exact", "asap", "smc") * 2
    ]
    with ThreadPoolExecutor(6) as threads:
        items = [item for reply in threads.map(handler, payloads) for item in reply]
    assert len(items) == 120
    assert all(re.fullmatch("[01]{3}", item["generated_text"]) for item in items)
    lows, highs = zip(*(item["alignment"]["valid_probability"] for item in items), strict=True)
    assert max(lows) <= min(highs) * 1.001


def test_memory_stays_under_the_ceiling_through_10000_samples(tiny_folder):
    ceiling = 2**19
    schema = {
        "type": "object",
        "properties": {"a": {"type": "integer", "minimum": 0, "maximum": 9999}},
        "required": ["a"],
    }
    payload = {"inputs": "hi", "grammar": {"type": "json", "value": schema | {"additionalProperties": False}}}
    with EndpointHandler(tiny_folder, trie_cache_mb=0.5, json_whitespace=0, max_batch_size=128) as handler:
        for batch in range(10):
            if batch == 0:
                tracemalloc.start()
            items = handler(payload | {"alignment": "asap", "n": 1000, "max_time": 600})
            if batch == 0:
                allocations = tracemalloc.take_snapshot().filter_traces(
                    [tracemalloc.Filter(True, "*/trie.py")]
                )
                tracemalloc.stop()
                assert sum(trace.size for trace in allocations.traces) <= settled(handler)["trie_bytes"]
            assert [item["valid"] for item in items] == [True] * 1000
            assert settled(handler)["trie_bytes"] <= ceiling
        assert settled(handler)["trie_bytes"] > 0.99 * ceiling


def test_closing_a_stream_that_was_never_read_cancels_it(handler):
    before = settled(handler)["forward_passes"]
    events = handler.stream({"inputs": "hi", "n": 3, "min_new_tokens": 900, "max_new_tokens": 900})
    events.close()
    assert settled(handler)["forward_passes"] - before < 450
    # It is still held, so closing it did this and not the garbage collector.
    assert list(events) == []
