import pytest
from huggingface_hub.errors import ValidationError

ROUTES = ["", "/v1", "/generate"]
COLOURS = {"type": "ebnf", "value": 'root ::= "red green blue"'}


@pytest.mark.parametrize("route", ROUTES)
def test_a_stream_adds_up_to_the_reply(tiny, route):
    options = {"max_new_tokens": 20, "details": True, "do_sample": True, "seed": 4, "top_n_tokens": 2}
    whole = tiny.hub(route).text_generation("hello", **options)
    events = list(tiny.hub(route).text_generation("hello", stream=True, **options))
    assert "".join(event.token.text for event in events) == events[-1].generated_text == whole.generated_text
    assert [event.index for event in events] == list(range(1, whole.details.generated_tokens + 1))
    assert [event.token.id for event in events] == [token.id for token in whole.details.tokens]
    assert [e.token.logprob for e in events] == pytest.approx(
        [t.logprob for t in whole.details.tokens], abs=1e-2
    )
    assert all(event.details is None and len(event.top_tokens) == 2 for event in events[:-1])
    assert (events[-1].details.finish_reason, events[-1].details.seed) == (whole.details.finish_reason, 4)


@pytest.mark.parametrize("route", ROUTES)
def test_stop_strings_and_end_tokens_stay_out_of_the_text(tiny, route):
    for stop, text in (("een bl", "red gr"), ("blue!", "red green blue")):
        options = {"grammar": COLOURS, "stop": [stop]}
        assert tiny.hub(route).text_generation("hello", **options) == text
        assert "".join(tiny.hub(route).text_generation("hello", stream=True, **options)) == text
        events = tiny.hub(route).text_generation("hello", stream=True, details=True, **options)
        assert "".join(event.token.text for event in events if not event.token.special) == text


@pytest.mark.parametrize("route", ["", "/generate"])
def test_best_of_and_the_prompts_details(tiny, route):
    options = {"details": True, "decoder_input_details": True, "return_full_text": True, "watermark": False}
    reply = tiny.hub(route).text_generation(
        "hello world", max_new_tokens=5, best_of=3, do_sample=True, **options
    )
    assert reply.generated_text.startswith("hello world")
    assert "hello world" in "".join(token.text for token in reply.details.prefill)
    samples = [reply.details, *reply.details.best_of_sequences]
    means = [sum(token.logprob for token in sample.tokens) / len(sample.tokens) for sample in samples]
    assert len(means) == 3 and means[0] == max(means)


def test_generate_samples_only_when_tgi_would(tiny):
    def seed(**parameters):
        parameters |= {"details": True, "max_new_tokens": 1}
        return tiny.call("/generate", {"inputs": "hello", "parameters": parameters}).json["details"]["seed"]

    assert seed() is None and seed(temperature=1.0) is None and seed(temperature=0, do_sample=True) is None
    assert None not in (seed(do_sample=True), seed(temperature=0.5), seed(top_k=5), seed(grammar=COLOURS))


def test_the_root_route_takes_the_handlers_payload(tiny):
    payload = {"inputs": ["a", "b"], "grammar": 'root ::= "x"', "max-new-tokens": "5", "n": 2}
    answer = tiny.call("/", payload)
    assert [[sample["generated_text"] for sample in samples] for samples in answer.json] == [["x", "x"]] * 2
    assert answer.headers["x-generated-tokens"] == "8"
    ends = [event for event in tiny.call("/", payload | {"stream": True}).events if event["details"]]
    assert [(end["generated_text"], end["valid"]) for end in ends] == [("x", True)] * 4


def test_generate_stream_has_no_done_marker(tiny):
    answer = tiny.call("/generate_stream", {"inputs": "hello world", "parameters": {"max_new_tokens": 2}})
    assert answer.headers["content-type"] == "text/event-stream" and b"[DONE]" not in answer.body
    assert answer.events[-1]["details"]["input_length"] == len(
        tiny.call("/tokenize", {"inputs": "hello world"}).json
    )


def test_tokenize_gives_character_spans(tiny):
    text = "é hello the"
    tokens = tiny.call("/tokenize", {"inputs": text}).json
    assert [token["id"] for token in tokens] == tiny.service.loaded.tokenizer.encode(text)
    assert tokens[-1] | {"id": 0} == {"id": 0, "text": " the", "start": 7, "stop": 11}


def test_info_and_health(tiny):
    info = tiny.hub().get_endpoint_info()
    assert tiny.hub().health_check()
    assert (info["model_id"], info["max_total_tokens"]) == ("tiny", 1024)
    assert {"model_sha", "max_input_tokens", "max_concurrent_requests", "max_best_of", "version"} < set(info)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["", "/generate"])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"watermark": True}, "watermark"),
        ({"max_new_tokens": 2000}, "1024"),
        ({"top_p": 2}, "top_p"),
        ({"adapter_id": "../sql"}, "poems"),
        ({"grammar": {"type": "regex", "value": "("}}, "grammar"),
    ],
)
def test_bad_input_raises_the_typed_error(tiny, route, options, words, stream):
    with pytest.raises(ValidationError, match=words):
        tiny.hub(route).text_generation("hello", stream=stream, **options)


def test_the_query_string_holds_the_parameters_if_the_body_has_none(tiny):
    route = "/?max_new_tokens=2&min_new_tokens=2&details=true"
    assert tiny.call(route, {"inputs": "a"}).json[0]["details"]["generated_tokens"] == 2
    assert "details" not in tiny.call(route, {"inputs": "a", "parameters": {"max_new_tokens": 1}}).json[0]


def test_generate_refuses_an_empty_prompt(tiny):
    answer = tiny.call("/generate", {"inputs": ""})
    assert (answer.status, answer.json["error_type"]) == (422, "validation")
