"""Sampling on the device, played on a CPU."""

import numpy as np
import pytest
import torch

from endpoint import EndpointHandler, GenerationError
from endpoint.decoding.questions import Draw
from endpoint.decoding.tokens import EMPTY_PATH
from endpoint.engine import batching
from endpoint.engine.device import choice, operations
from endpoint.engine.device.torch_sampler import TorchSampler
from endpoint.engine.scheduler import Scheduler
from endpoint.request import Sampling
from tests.calls import settled, token_ids
from tests.decoding.test_closing import TEXT, record
from tests.decoding.test_logits import WARPINGS, assert_warped_as_in_transformers
from tests.device import HostReads
from tests.engine import agreement
from tests.passes import on_forward
from tests.toy import Toy, fit

CPU = torch.device("cpu")
SCHEMA = {"type": "json", "value": record(lazy={"type": "boolean"}, quick=TEXT)}
BITS = "root ::= [01] [01] [01]?"
PAYLOADS = {
    "greedy": {"temperature": 0, "repetition_penalty": 1.2},
    "top-p": {"temperature": 0.3, "top_p": 0.9, "top_n_tokens": 2},
    "penalties": {"temperature": 0.5, "logit_bias": {"70": 9}, "frequency_penalty": 0.3, "min_new_tokens": 9},
    "schema": {"grammar": SCHEMA, "temperature": 0.5, "top_k": 3, "max_new_tokens": 40},
    "forced runs": {"grammar": 'root ::= ([a-b] "~~~")+', "alignment": "mask", "max_new_tokens": 40},
    "prompt scores": {"temperature": 1, "decoder_input_details": True},
    "asap": {"grammar": BITS, "alignment": "asap", "top_n_tokens": 1},
    "exact": {"grammar": BITS, "alignment": "exact", "n": 2, "top_n_tokens": 1},
    "smc": {"grammar": BITS, "alignment": "smc", "n": 3},
}


@pytest.fixture(scope="module")
def on_host(tiny_folder):
    with EndpointHandler(tiny_folder, device="cpu") as handler:
        yield handler


@pytest.fixture(scope="module")
def on_device(tiny_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            batching, "choose_sampler", lambda device, size, _: choice.choose_sampler(device, size, "on")
        )
        handler = EndpointHandler(tiny_folder, device="cpu")
    with handler:
        assert handler.info()["sampler"] == "device"
        yield handler


class Reads(HostReads):
    """Notes how each tensor was read, and how many numbers it held."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        before = self.count
        result = super().__torch_function__(function, types, args, kwargs)
        if self.count > before:
            self.seen.append((function.__name__, args[0].numel()))
        return result


def numbers(item):
    details = item["details"]
    tokens = [*details["tokens"], *details["prefill"][1:], *np.ravel(details.get("top_tokens", []))]
    return [token[key] for token in tokens for key in ("id", "logprob")]


@pytest.mark.parametrize("name", PAYLOADS)
def test_a_step_reads_once_and_the_replies_are_numpys(on_host, on_device, monkeypatch, name):
    payload = {"inputs": "abba baab ab", "max_new_tokens": 16, "seed": 1, "details": True} | PAYLOADS[name]
    expected = on_host(payload)
    runner = type(on_device.service._engine.backend._runner)
    step, run, steps = batching.Batching.step, runner.run, []

    def watched_step(engine, *arguments):
        with Reads() as reads:
            step(engine, *arguments)
        steps.append(reads.seen)

    answer, questions = TorchSampler.answer, [0]

    def counted_answer(sampler, asked, fresh):
        questions[0] += len(asked)
        return answer(sampler, asked, fresh)

    def unwatched_run(*arguments):
        """The CPU's runner reads what it likes. The GPU's has a test of its own."""
        with torch._C.DisableTorchFunction():
            return run(*arguments)

    monkeypatch.setattr(batching.Batching, "step", watched_step)
    monkeypatch.setattr(TorchSampler, "answer", counted_answer)
    monkeypatch.setattr(runner, "run", unwatched_run)
    found = on_device(payload)
    settled(on_device)
    assert {tuple(read for read, _ in seen) for seen in steps if seen} == {("cpu", "numpy")}
    assert sum(seen[0][1] for seen in steps if seen) < 64 * questions[0], "a vocabulary has 384"
    assert [item["generated_text"] for item in found] == [item["generated_text"] for item in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert numbers(ours) == pytest.approx(numbers(theirs), abs=1e-4)
    plain = on_device(payload | {"details": False, "top_n_tokens": None, "decoder_input_details": None})
    assert name == "asap" or plain[0]["generated_text"] == expected[0]["generated_text"]


def test_drafted_tokens_are_drawn_in_the_same_read(on_device):
    before = settled(on_device)
    payload = {"inputs": "hi", "logit_bias": {"70": 100}, "temperature": 1, "max_new_tokens": 60}
    [item] = on_device(payload | {"grammar": {"type": "regex", "value": ".*"}, "details": True})
    spent = {name: count - before[name] for name, count in settled(on_device).items()}
    assert len(token_ids(item)) == 60
    assert spent["accepted_draft_tokens"] > 20
    assert spent["forward_passes"] < 40


def test_a_row_of_nan_fails_its_own_request(on_device):
    def sabotage(ids, logits):
        logits[:] = torch.nan

    with on_forward(on_device, sabotage):
        for name in ("top-p", "schema", "asap", "prompt scores"):
            with pytest.raises(GenerationError, match="NaN"):
                on_device({"inputs": "hi"} | PAYLOADS[name])
    assert on_device({"inputs": "hi", "max_new_tokens": 1})


def test_a_step_that_the_device_cannot_sample_is_sampled_on_the_host(on_host, on_device, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError("injected")

    payload = {"inputs": "hi", "temperature": 1, "seed": 0, "max_new_tokens": 4}
    monkeypatch.setattr(operations, "warped", full)
    assert on_device(payload) == on_host(payload)


@pytest.mark.parametrize("size", [7, 1001, 20_000])
def test_the_samplers_agree(size):
    assert agreement.disagreement(CPU, size, seed=size) is None


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("_apply_penalties", lambda *_: None),
        ("_atypical", lambda scores, _: scores > 1),
        ("_first_reaching", lambda _, target: target.long() * 0),
    ],
)
def test_the_comparison_finds_a_broken_operation(monkeypatch, name, broken):
    monkeypatch.setattr(operations, name, broken)
    assert agreement.disagreement(CPU, 1000).startswith("differs from NumPy's")


def test_a_batch_of_different_options_is_warped_as_in_transformers():
    logits = 3 * torch.randn(len(WARPINGS), 2000, generator=torch.Generator().manual_seed(0))
    warped = operations.warped(logits, [Sampling(do_sample=True, **options) for options in WARPINGS])
    for row, options in enumerate(WARPINGS):
        assert_warped_as_in_transformers(warped[row], logits[row], options)


def test_draws_follow_the_weights_across_blocks():
    toy = Toy([f"<{number}>" for number in range(999)])
    truth = {0: 1, 255: 2, 256: 3, 700: 4, 999: 5}
    logits = torch.full((1000,), -torch.inf)
    logits[list(truth)] = torch.tensor(list(truth.values())).log() - 500
    task = toy.task('root ::= "<"', "mask", 1)
    uniforms = np.random.default_rng(0).random((3000, 2))
    questions = [Draw(task=task, path=EMPTY_PATH, uniforms=tuple(pair)) for pair in uniforms]
    TorchSampler().answer([(question, logits) for question in questions])
    assert fit([question.answer.token for question in questions], truth) > 0.001


@pytest.mark.gpu
def test_the_samplers_agree_on_a_gpu():
    assert agreement.disagreement(torch.device("cuda"), 128_256) is None


BATCHES = {
    "free": {"temperature": 1, "stop": ["e"], "no_repeat_ngram_size": 2},
    "schema": {"grammar": SCHEMA, "temperature": 1, "top_p": 0.9},
    "forced runs": {"grammar": 'root ::= ([a-b] "~~~")+', "alignment": "mask", "n": 3},
    "samples that meet": {"grammar": "root ::= [~^]+", "alignment": "mask", "n": 9, "min_new_tokens": 25},
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_large_batch_emits_while_its_next_pass_runs(on_host, on_device, monkeypatch, name):
    inputs = ["a", "bb"] if name == "samples that meet" else list("abcdefgh")
    payload = {"inputs": inputs, "max_new_tokens": 30, "seed": 2} | BATCHES[name]
    expected = [[item["generated_text"] for item in reply] for reply in on_host(payload)]
    catch_up, right = Scheduler.catch_up, []
    monkeypatch.setattr(Scheduler, "catch_up", lambda *given: right.append(catch_up(*given)) or right[-1])
    assert [[item["generated_text"] for item in reply] for reply in on_device(payload)] == expected
    assert sum(path is not None for path in right) > 10
    settled(on_device)
