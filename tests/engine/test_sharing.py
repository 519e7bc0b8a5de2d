"""Requests share the model thread and the pool without holding up or changing one another."""

import math
import threading
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch

from endpoint import EndpointHandler, GenerationError
from endpoint.decoding import stops
from endpoint.decoding.protocol import ask, ask_all
from endpoint.decoding.questions import Score
from endpoint.decoding.tokens import EMPTY_PATH, TokenPath
from endpoint.dialects.handler import parse
from endpoint.engine.job import Job
from endpoint.events import Ended, Token
from endpoint.request import Sampling
from endpoint.settings import Settings
from tests import tiny
from tests.calls import plain_greedy, settled, token_ids
from tests.engine.test_engine import LONG
from tests.passes import held_at_pass


@pytest.fixture
def pooled(tiny_folder):
    with EndpointHandler(tiny_folder, draft_tokens=0, device="cpu") as handler:
        yield handler


def plain_logprobs(model, ids):
    """Of each token but the first."""
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()


@pytest.mark.parametrize("engine", ["batching", "generate"])
def test_callers_take_turns(tiny_folder, engine):
    with EndpointHandler(tiny_folder, engine=engine) as handler:
        events = []
        [one] = parse({"inputs": "hi", "max_new_tokens": 1}, Settings()).requests
        many = [replace(one, max_new_tokens=4, sampling=Sampling(min_new_tokens=4))] * 100
        ended = threading.Event()

        def deliver(event):
            events.append(("one", type(event)))
            if isinstance(event, Ended):
                ended.set()

        with held_at_pass(handler, 1):
            cancel = handler.service.start(many, lambda event: events.append(("many", type(event))))
            handler.service.start([one], deliver)
        assert ended.wait(60)
        cancel()
    assert events[: events.index(("one", Ended))].count(("many", Ended)) <= 1


def test_a_call_runs_between_steps_and_a_job_is_released_once(pooled):
    engine, released = pooled.service._engine, []
    assert engine.call(lambda: threading.current_thread().name).result() == "model"
    with pytest.raises(ZeroDivisionError):
        engine.call(lambda: 1 / 0).result()
    prompt = pooled.service.preparer.prepare(parse({"inputs": "hi"}, Settings()).requests[0]).prompt
    done = threading.Event()

    def release():
        released.append(engine.call(done.set))

    engine.submit([Job(ask(Score(path=EMPTY_PATH)), prompt, "base", math.inf, print, on_release=release)])
    assert done.wait(30)
    stats = settled(pooled)
    assert (len(released), stats["prompt_tokens"], stats["slots_cached"]) == (1, *[len(prompt.ids)] * 2)
    for adapter, cached in (("other", len(prompt.ids)), ("base", 0)):
        engine.call(partial(engine.backend.drop_prefixes, adapter)).result()
        assert settled(pooled)["slots_cached"] == cached
    pooled.close()
    with pytest.raises(GenerationError, match="closed"):
        engine.call(print).result()


def test_a_chain_of_scored_paths_runs_once(pooled):
    prompt = pooled.service.preparer.prepare(parse({"inputs": "hi"}, Settings()).requests[0]).prompt
    paths = [tuple(range(50, 50 + length)) for length in range(1, 21)] + [(50, 9), (50, 9, 8)]
    found = Future()

    def decoder():
        for _ in range(2):
            questions = [Score(path=EMPTY_PATH.then(*path), tokens=[7]) for path in paths]
            scores = yield from ask_all(questions)
            yield ()
        found.set_result([each.logprobs[0] for each in scores])

    pooled.service._engine.submit([Job(decoder(), prompt, "base", math.inf, found.set_exception)])
    model = tiny.make_model()
    expected = [plain_logprobs(model, [*prompt.ids, *path, 7])[-1] for path in paths]
    assert found.result(30) == pytest.approx(expected, abs=1e-3)
    assert settled(pooled)["computed_tokens"] <= 2 * (len(prompt.ids) + len(paths) + 1)


@pytest.mark.parametrize("options", [{"cache_tokens": 420, "prefill_chunk": 64}, {"engine": "generate"}])
def test_prompts_are_scored_inside_the_pool(tiny_folder, options):
    """Together they overflow it, and the second time they are cached."""
    prompts = ["a b c d e f " * 30 + "x", "a b c d e f " * 30 + "y z", "q r " * 40, "z"]
    payload = {"inputs": prompts, "template": "raw", "max_new_tokens": 3, "temperature": 0, "details": True}
    model, tokenizer = tiny.make_model(), tiny.make_tokenizer()
    with EndpointHandler(tiny_folder, device="cpu", **options) as handler:
        for _ in range(2):
            for prompt, [item] in zip(
                prompts, handler(payload | {"decoder_input_details": True}), strict=True
            ):
                scores = [token["logprob"] for token in item["details"]["prefill"]]
                assert scores[1:] == pytest.approx(plain_logprobs(model, tokenizer.encode(prompt)), abs=1e-3)
                assert token_ids(item) == plain_greedy(model, prompt, 3)
        if "cache_tokens" in options:
            assert settled(handler)["computed_tokens"] >= 2 * sum(len(tokenizer.encode(p)) for p in prompts)


def test_a_step_does_not_walk_along_a_samples_tokens(pooled, monkeypatch):
    after, walked = TokenPath.after, []
    monkeypatch.setattr(
        TokenPath, "after", lambda *arguments: walked.extend(found := after(*arguments)) or found
    )
    payload = {
        "inputs": "a",
        "n": 3,
        "temperature": 1,
        "top_k": 1,
        "min_new_tokens": 100,
        "max_new_tokens": 100,
    }
    pooled(payload | {"frequency_penalty": 0.1})
    assert len(walked) <= 100


def test_the_vocabulary_is_searched_for_stop_strings_once_and_by_the_caller(pooled, monkeypatch):
    search, threads = stops._find_beginnings, []

    def watched(*arguments):
        threads.append(threading.current_thread())
        return search(*arguments)

    monkeypatch.setattr(stops, "_find_beginnings", watched)
    pooled({"inputs": ["a"] * 31, "grammar": 'root ::= "yes" | "no"', "stop": ["\n", ".", "</s>", "Q:"]})
    assert threads == [threading.current_thread()]


def test_a_seeded_text_is_the_same_with_details_and_when_streamed(pooled):
    payload = {"inputs": "a", "grammar": {"type": "regex", "value": "#[0-9]{4}"}, "temperature": 1, "seed": 1}
    [plain] = pooled(payload)
    streamed = "".join(event.text for event in pooled.stream(payload) if isinstance(event, Token))
    assert pooled(payload | {"details": True})[0]["generated_text"] == plain["generated_text"] == streamed


@pytest.mark.parametrize("alignment", ["asap", "exact", "smc"])
def test_seeded_aligned_samples_do_not_depend_on_other_traffic(pooled, alignment):
    payload = {"inputs": "a", "grammar": "root ::= [a-c] [a-c]?", "alignment": alignment, "n": 12, "seed": 1}
    payload |= {"response_style": "strings", "max_attempts": 40}
    alone = pooled(payload)
    with closing(pooled.stream(LONG | {"n": 30})):
        assert pooled(payload) == alone
