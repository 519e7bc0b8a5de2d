"""Whatever goes wrong with the fast path at load leaves the model served, and says why."""

import sys

import pytest
import torch

pytest.importorskip("triton")


from endpoint import EndpointHandler, SetupError
from endpoint.kernels.cuda.attention import PagedAttention
from endpoint.kernels.cuda.linear import TritonLinear
from endpoint.runners import build, survey
from endpoint.runners.cuda import recorder
from endpoint.runners.cuda.graphs import GraphedForward
from tests import tiny
from tests.calls import greedy_ids, plain_greedy
from tests.runners.cuda.devices import ON, ON_GPU

pytestmark = [pytest.mark.gpu] if ON_GPU else []
SHAPE = tiny.SHAPE | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


def no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)


def no_compiler(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(TritonLinear, "parts", refuse)


def lost_window(monkeypatch):
    attend = PagedAttention.__call__
    monkeypatch.setattr(PagedAttention, "__call__", lambda *args: attend(*args[:5]))


def one_dead_graph(monkeypatch):
    """One graph replays nothing, as if its kernels had gone to another stream."""
    record = GraphedForward._record

    def spoiled(forward, capture, layout, with_lora):
        graph = record(forward, capture, layout, with_lora)
        return graph._replace(replay=lambda: None) if layout.size == 1 else graph

    monkeypatch.setattr(GraphedForward, "_record", spoiled)


def failed_capture(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    monkeypatch.setattr(recorder.Recorder, "record", refuse)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    model = tiny.make_model("starcoder2", shape=SHAPE, sliding_window=20)
    return tiny.save(tmp_path_factory.mktemp("windowed"), model), model


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (no_triton, "Triton is not installed"),
        (no_compiler, "RuntimeError: Failed to find C compiler"),
        (lost_window, "differ from the model's own"),
        (one_dead_graph, "differ from the model's own"),
        (failed_capture, "when stream is capturing"),
    ],
)
def test_a_fault_leaves_the_model_served_by_torch(spoil, reason, windowed, captures, monkeypatch):
    folder, model = windowed
    spoil(monkeypatch)
    # A CPU tries Triton only when told to insist on it. This carries on as `auto` does on a GPU.
    monkeypatch.setattr(build, "without_triton", lambda settings, reason: f"off: {reason}")
    with EndpointHandler(folder, **ON) as handler:
        assert handler.info()["triton"].startswith("off: ")
        assert reason in handler.info()["triton"]
        assert greedy_ids(handler, ["hello world"]) == [plain_greedy(model, "hello world")]


def test_insisting_on_triton_that_fails_is_an_error(windowed, monkeypatch):
    no_compiler(monkeypatch)
    with pytest.raises(SetupError, match="triton is on, but it raised RuntimeError: Failed to find"):
        EndpointHandler(windowed[0], **ON)


def test_a_model_that_keeps_its_window_in_its_mask_keeps_its_own_attention(windowed, monkeypatch):
    attention = survey.Attention
    monkeypatch.setattr(
        survey, "Attention", lambda *args, **kwargs: attention(*args, **kwargs | {"window": None})
    )
    with EndpointHandler(windowed[0], **ON) as handler:
        assert "sliding window" in handler.info()["attention"]
        assert greedy_ids(handler, ["hello world"], 3) == [plain_greedy(windowed[1], "hello world", 3)]


def test_running_out_of_memory_is_tried_again_with_half_the_pool(windowed, captures, monkeypatch):
    record = GraphedForward._record
    capacities = []

    def tight(forward, *arguments):
        capacities.append(forward.pool.capacity)
        if len(capacities) == 1:
            raise torch.OutOfMemoryError
        return record(forward, *arguments)

    monkeypatch.setattr(GraphedForward, "_record", tight)
    with EndpointHandler(windowed[0], **ON | {"cache_tokens": None, "max_total_tokens": 60}) as handler:
        assert handler.info()["cache_tokens"] == capacities[1] == capacities[0] // 2
