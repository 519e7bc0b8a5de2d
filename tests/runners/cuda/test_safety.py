"""Whatever goes wrong with the fast path at load leaves the model served, and says why."""

import sys

import pytest
import torch

pytest.importorskip("triton")

from endpoint import EndpointHandler, SetupError
from endpoint.engine import build
from endpoint.errors import UnavailableError
from endpoint.runners.cuda import own_forward
from endpoint.runners.cuda.pool_attention import NARROW_TILINGS, WIDE_TILINGS, Heads, PoolAttention
from endpoint.runners.cuda.products import Product, ProductShape, ProductTiling
from endpoint.runners.cuda.runner import CudaRunner
from endpoint.runners.cuda.tuning import choice, tilings, timing
from endpoint.runners.stock import graphs
from tests import tiny
from tests.calls import greedy_ids, plain_greedy
from tests.runners.cuda.devices import DEVICE, ON_GPU

pytestmark = [pytest.mark.gpu] if ON_GPU else []
SHAPE = tiny.SHAPE | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
PRODUCT = ProductShape(64, (32,), "nf4", 64, False)
NEEDS = choice.KernelNeeds(DEVICE, torch.float16, Heads(2, 1, 16), False, False, (PRODUCT,), True, True)
SETTINGS = choice.KernelSettings(
    NARROW_TILINGS[1], WIDE_TILINGS[2], [{1: "module", 16: ProductTiling(64, 64, 4, 2)}]
)


def no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)


def no_compiler(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(Product, "parts", refuse)


def lost_window(monkeypatch):
    attend = PoolAttention.__call__
    monkeypatch.setattr(
        PoolAttention, "__call__", lambda *args: attend(*args[:-1], args[-1]._replace(window=None))
    )


def window_only_in_mask(monkeypatch):
    scoring = own_forward._scoring
    monkeypatch.setattr(own_forward, "_scoring", lambda *args: scoring(*args)._replace(window=None))


def one_dead_graph(monkeypatch):
    """One graph replays nothing, as if its kernels had gone to another stream."""
    capture = CudaRunner.capture

    def spoiled(runner):
        capture(runner)
        runner._bodies[runner.kinds[-2]] = lambda: None

    monkeypatch.setattr(CudaRunner, "capture", spoiled)


def failed_capture(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    monkeypatch.setattr(graphs.Recorder, "record", refuse)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    model = tiny.make_model("starcoder2", shape=SHAPE, sliding_window=40)
    return tiny.save(tmp_path_factory.mktemp("windowed"), model), model


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (no_triton, "Triton is not installed"),
        (no_compiler, "RuntimeError: Failed to find C compiler"),
        (lost_window, "differ from the model's own"),
        (window_only_in_mask, "sliding window"),
        (one_dead_graph, "in a pass of"),
        (failed_capture, "when stream is capturing"),
    ],
)
def test_a_fault_leaves_the_model_served_by_torch(spoil, reason, windowed, captures, monkeypatch):
    folder, model = windowed
    spoil(monkeypatch)
    settings = {"device": str(DEVICE), "dtype": "float32", "triton": "on", "compile": "off"}
    # A CPU tries Triton only when told to insist on it. This carries on as `auto` does on a GPU.
    monkeypatch.setattr(build, "_without_triton", lambda settings, reason: f"off: {reason}")
    with EndpointHandler(folder, **settings) as handler:
        assert handler.info()["triton"].startswith("off: ")
        assert reason in handler.info()["triton"]
        assert greedy_ids(handler, ["hello world"]) == [plain_greedy(model, "hello world")]


def test_insisting_on_triton_for_a_model_that_cannot_have_it_is_an_error(tmp_path):
    model = tiny.make_model("bloom", shape={"hidden_size": 64, "n_layer": 1, "n_head": 2})
    with pytest.raises(SetupError, match="triton is on, but its forward pass takes no positions"):
        EndpointHandler(tiny.save(tmp_path, model), device=str(DEVICE), triton="on")


def test_running_out_of_memory_is_tried_again_with_half_the_pool(windowed, captures, monkeypatch):
    capture = CudaRunner.capture
    capacities = []

    def tight(runner):
        capacities.append(runner.capacity)
        if len(capacities) == 1:
            raise torch.OutOfMemoryError
        capture(runner)

    monkeypatch.setattr(CudaRunner, "capture", tight)
    with EndpointHandler(windowed[0], device=str(DEVICE), triton="on") as handler:
        assert handler.info()["cache_tokens"] == capacities[1] == capacities[0] // 2


def test_the_child_process_answers(monkeypatch):
    if not ON_GPU:
        # The child needs the same mended interpreter as this process, or Triton 3.1 loads only zeros.
        mend = "import runpy; from tests.runners.cuda import interpreter; interpreter.speed_up()"
        run = f"runpy.run_module({choice._CHILD[-1]!r}, run_name='__main__')"
        monkeypatch.setattr(choice, "_CHILD", ("-c", f"{mend}; {run}"))
    needs = NEEDS._replace(shapes=(PRODUCT._replace(storage="other", scale_block=0),), heads=Heads(1, 1, 16))
    answer = choice.ask_child(needs)
    assert (answer.narrow, answer.methods) == (NARROW_TILINGS[0], [{}])


@pytest.fixture
def as_on_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(choice, "INTERPRETED", False)
    monkeypatch.setattr(choice, "_card", lambda device: "a card")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_a_child_that_aborts_or_hangs_costs_only_the_fast_path(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(
        choice, "_CHILD", ("-c", "import os, sys; print('LLVM ERROR', file=sys.stderr); os.abort()")
    )
    with pytest.raises(UnavailableError, match="status -6: LLVM ERROR"):
        choice.choose(NEEDS)
    monkeypatch.setattr(choice, "_CHILD", ("-c", "import time; time.sleep(60)"))
    monkeypatch.setattr(choice, "_PATIENCE_SECONDS", 0.2)
    with pytest.raises(UnavailableError, match="took over"):
        choice.choose(NEEDS)


def test_an_answer_is_cached_unless_it_was_a_second_try(as_on_a_gpu, monkeypatch, tmp_path):
    asked = []

    def child(needs):
        asked.append(needs.libraries_only)
        if len(asked) == 1:
            raise UnavailableError("it aborted")
        return SETTINGS

    monkeypatch.setattr(choice, "ask_child", child)
    assert [choice.choose(NEEDS) for _ in range(3)] == [SETTINGS] * 3
    assert asked == [False, True, False]
    (file,) = tmp_path.rglob("*.json")
    file.write_text(file.read_text()[:20])
    assert choice.choose(NEEDS) == choice.choose(NEEDS._replace(dtype=torch.bfloat16)) == SETTINGS
    assert len(asked) == 5


def test_the_fastest_method_that_is_right_is_chosen(monkeypatch):
    wrong, slow = ProductTiling(64, 64, 4, 2), ProductTiling(64, 128, 4, 2)
    fused = Product._fused
    monkeypatch.setattr(Product, "_fused", lambda *args: fused(*args) * (1.1 if args[-1] == wrong else 1))
    monkeypatch.setattr(timing, "FOUR_BIT_TILINGS", (wrong, slow))
    monkeypatch.setattr(timing, "TOKEN_CLASSES", (1, 16))

    class Scripted:
        def seconds(self, run):
            x, _, method = run.args
            return {wrong: 1, slow: 3, "cublas": 4 if len(x) == 1 else 2, "module": 5}[method]

    assert timing.choose_methods(NEEDS, PRODUCT, Scripted()) == {1: slow, 16: "cublas"}


def test_a_tiling_that_does_not_fit_the_card_is_passed_over(monkeypatch):
    attend = PoolAttention.__call__

    def on_a_small_card(attention, queries, *arguments):
        if attention._narrow.keys > 32 or attention._wide.rows > 64:
            raise RuntimeError("out of resource: shared memory")
        return attend(attention, queries, *arguments)

    monkeypatch.setattr(PoolAttention, "__call__", on_a_small_card)
    monkeypatch.setattr(tilings, "_NARROW_TRIALS", [(16, [(40, 2)])])
    monkeypatch.setattr(tilings, "_WIDE_TRIALS", [(80, [(3, 40)])])
    assert tilings.choose_tilings(NEEDS) == (NARROW_TILINGS[1], WIDE_TILINGS[1])
