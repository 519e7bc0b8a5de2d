"""Compiling must really happen, and must not change the answers."""

import statistics
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch._dynamo.utils import counters

from endpoint import EndpointHandler, GenerationError
from endpoint.engine.loop import Engine
from endpoint.model import compat
from tests import lora, tiny
from tests.calls import greedy_ids, plain_greedy, settled, token_ids
from tests.device import HostReads

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
needs_cpu_quantization = pytest.mark.skipif(not compat.QUANTIZES_ON_CPU, reason="needs transformers 5")


@pytest.fixture
def traced_only(monkeypatch):
    """Runs each graph as it was traced, which saves the C++ compiler's time."""
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph.forward)


@pytest.fixture(scope="module")
def adapters(tiny_folder, tmp_path_factory):
    options = {
        "a": {"target_modules": ["q_proj", "down_proj"]},
        "b": {"r": 8, "target_modules": ["q_proj", "v_proj", "lm_head"]},
        "own_head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    }
    return {
        name: lora.save(tmp_path_factory.mktemp(name), tiny_folder, seed, **options[name])
        for seed, name in enumerate(options)
    }


def greedy_together(handler, names, monkeypatch):
    """One row for each adapter, in one batch."""
    waiting, submit = [], Engine.submit

    def submit_with_the_last(engine, jobs):
        waiting.extend(jobs)
        if len(waiting) == len(names):
            submit(engine, waiting)

    def ask(name):
        options = {"template": "raw", "temperature": 0, "min_new_tokens": 8, "max_new_tokens": 8}
        return token_ids(handler({"inputs": "hello", "adapter_id": name, "details": True} | options)[0])

    with monkeypatch.context() as patch, ThreadPoolExecutor(len(names)) as threads:
        patch.setattr(Engine, "submit", submit_with_the_last)
        return list(threads.map(ask, names))


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_step_runs_and_new_lengths_do_not_recompile(half_precision, device):
    folder, model = half_precision
    with EndpointHandler(folder, compile="on", device=device, dtype="float32") as handler:
        assert handler.info()["compile"] == "on"
        count = handler.info()["stats"]["compiled_graphs"]
        assert count == 2, "one for a lone token and one for more, whatever the number of layers"
        calls = [
            (["~" * 5], 4),
            (["~" * 37], 9),
            (["~" * 200], 6),
            (["~", "~" * 9, "ab" * 300], 5),
            (["a"] * 9, 3),
        ]
        for prompts, budget in calls:
            # The hosts never call on the thread that built the handler.
            with ThreadPoolExecutor(1) as thread:
                tokens = thread.submit(greedy_ids, handler, prompts, budget).result()
            assert tokens == [plain_greedy(model, prompt, budget) for prompt in prompts]
        stats = settled(handler)
        assert (handler.info()["compile"], stats["compiled_graphs"]) == ("on", count)
        assert stats["compiled_steps"] >= sum(budget - 1 for _, budget in calls)
        assert bool(stats["cuda_graphs"]) == (device == "cuda")

    # The pool's size differs from one start to the next, as the free memory does.
    before = counters["inductor"].copy()
    with EndpointHandler(folder, compile="on", device=device, dtype="float32", cache_tokens=777) as handler:
        assert greedy_ids(handler, ["hello"]) == [plain_greedy(model, "hello")]
    since = counters["inductor"] - before
    assert (since["fxgraph_cache_hit"], since["fxgraph_cache_miss"]) == (count, 0)


@pytest.mark.parametrize(
    ("route", "quantization"),
    [
        ("traced_only", "none"),
        pytest.param("traced_only", "4bit", marks=needs_cpu_quantization),
        pytest.param("cuda", "none", marks=pytest.mark.gpu),
        pytest.param("cuda", "4bit", marks=pytest.mark.gpu),
    ],
)
def test_the_same_graphs_serve_named_and_mixed_adapters(
    tiny_folder, adapters, route, quantization, request, monkeypatch
):
    if route != "cuda":
        request.getfixturevalue(route)
    device = "cuda" if route == "cuda" else "cpu"
    options = {"adapters": adapters, "quantization": quantization, "device": device, "dtype": "float32"}
    options["triton"] = "off"
    with EndpointHandler(tiny_folder, compile="off", native="off", **options) as handler:
        eager = {name: greedy_together(handler, [name], monkeypatch)[0] for name in (*adapters, "base")}
    assert len({tuple(tokens) for tokens in eager.values()}) == len(eager)
    batches = [
        ["a"],
        ["b"],
        ["base"],
        ["a", "b"],
        ["b", "b"],
        ["b", "base", "a", "a", "b"],
        ["a", "own_head"],
    ]
    with EndpointHandler(tiny_folder, compile="on", **options) as handler:
        for names in batches:
            before = settled(handler)["compiled_steps"]
            assert greedy_together(handler, names, monkeypatch) == [eager[name] for name in names]
            steps = settled(handler)["compiled_steps"] - before
            assert steps >= 7
        stats = settled(handler)
        assert (handler.info()["compile"], stats["compiled_graphs"]) == ("on", 2)


def test_an_adapter_that_peft_runs_is_compiled_when_it_is_the_default(tiny_folder, tmp_path, traced_only):
    folder = lora.save(tmp_path, tiny_folder, target_modules=["q_proj"], use_dora=True)
    with EndpointHandler(folder, compile="on", device="cpu") as handler:
        on_base = handler(
            {
                "inputs": "hello",
                "template": "raw",
                "temperature": 0,
                "max_new_tokens": 12,
                "adapter_id": "base",
                "details": True,
            }
        )
        assert token_ids(on_base[0]) == plain_greedy(tiny.make_model(), "hello")
        assert settled(handler)["compiled_steps"] == 0
        assert greedy_ids(handler, ["hello"]) == [plain_greedy(lora.reference(tiny_folder, folder), "hello")]
        assert settled(handler)["compiled_steps"] >= 11


def test_adapters_come_and_go_with_nothing_compiled_again(
    tiny_folder, adapters, tmp_path, traced_only, monkeypatch
):
    retrained = lora.save(tmp_path, tiny_folder, seed=9, target_modules=["q_proj", "down_proj"])

    def compiled_steps(name, folder):
        model = lora.reference(tiny_folder, folder)
        before = settled(handler)["compiled_steps"]
        assert greedy_together(handler, [name], monkeypatch) == [
            plain_greedy(model, "hello", 8, min_new_tokens=8)
        ]
        return settled(handler)["compiled_steps"] - before

    with EndpointHandler(tiny_folder, adapters={"a": adapters["a"]}, compile="on", device="cpu") as handler:
        # This one is on layers that had no LoRA when the blocks were compiled.
        handler.load_adapter("b", adapters["b"])
        assert compiled_steps("b", adapters["b"]) >= 7
        assert compiled_steps("a", adapters["a"]) >= 7
        handler.load_adapter("a", retrained)
        assert compiled_steps("a", retrained) >= 7
        handler.unload_adapter("b")
        assert compiled_steps("a", retrained) >= 7
        assert settled(handler)["compiled_graphs"] == 2


def test_a_fault_in_a_compiled_step_stays_with_its_request(half_precision, traced_only, caplog):
    folder, model = half_precision
    poison = tiny.make_tokenizer().encode("~")[0]

    def refuse_poison(module, inputs):
        if (inputs[0] == poison).any():
            raise RuntimeError("injected")

    with EndpointHandler(folder, compile="on", device="cpu") as handler:
        assert "no blocks are fused in C" in caplog.text
        served = handler.service.loaded.model
        served.get_input_embeddings().register_forward_pre_hook(refuse_poison)
        with pytest.raises(GenerationError, match="injected"):
            greedy_ids(handler, ["~"])
        assert greedy_ids(handler, ["hello"]) == [plain_greedy(model, "hello")]
        assert handler.info()["compile"] == "on"
        assert settled(handler)["compiled_steps"] >= 11


def test_a_graph_that_gives_wrong_logits_is_caught_while_loading(half_precision, monkeypatch):
    def compile_wrongly(graph, *_, **__):
        return lambda *inputs: [each + 1 for each in graph.forward(*inputs)]

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_wrongly)
    with EndpointHandler(half_precision[0], compile="on", device="cpu") as handler:
        assert "differ from the model's own" in handler.info()["compile"]
        assert handler.info()["attention"] == "c"
        assert greedy_ids(handler, ["hello"]) == [plain_greedy(half_precision[1], "hello")]


def test_a_failed_compile_is_reported_and_decoding_goes_on(half_precision, monkeypatch):
    def no_compiler(*args, **kwargs):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", no_compiler)
    with EndpointHandler(half_precision[0], compile="on", dtype="float32") as handler:
        assert handler.info()["compile"].startswith("failed")
        assert greedy_ids(handler, ["hello"]) == [plain_greedy(half_precision[1], "hello")]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"quantization": "4bit"}, {"quantization": "8bit"}]
)
def test_a_gpu_batches_at_each_precision(half_precision, options):
    with EndpointHandler(half_precision[0], triton="off", **options) as handler:
        assert handler.info()["device"].startswith("cuda")
        assert handler.info()["engine"] == "batching"
        replies = handler({"inputs": ["a", "b c d"], "n": 4, "grammar": 'root ::= "car" | "bus"'})
        assert all(item["valid"] for reply in replies for item in reply)
        assert not handler.info()["compile"].startswith("failed")


@contextmanager
def counting_waits(device, counts):
    if device == "cpu":
        with HostReads() as reads:
            yield
        counts.append(reads.count)
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    counts.append(sum("called a synchronizing" in str(each.message) for each in caught))


@pytest.mark.parametrize("compiling", ["off", "on"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_step_waits_on_the_device_as_often_for_any_number_of_rows(
    tiny_folder, adapters, device, compiling, request, monkeypatch
):
    if device == "cpu":
        request.getfixturevalue("traced_only")
    step, counts, usual = Engine._step, [], {}

    def counted(engine, backend):
        with counting_waits(device, counts):
            step(engine, backend)

    options = {
        "adapters": adapters,
        "device": device,
        "compile": compiling,
        "native": "off",
        "triton": "off",
        "draft_tokens": 0,
    }
    with EndpointHandler(tiny_folder, **options) as handler:
        monkeypatch.setattr(Engine, "_step", counted)
        for rows in (2, 24):
            payload = {"inputs": [f"{row:02}" for row in range(rows)], "adapter_id": "a", "details": True}
            payload |= {
                "temperature": 1,
                "top_p": 0.9,
                "seed": 0,
                "alignment": "mask",
                "grammar": "root ::= [a-z]{200}",
                "max_new_tokens": 8,
            }
            # The first call records the graphs.
            for _ in range(2):
                counts.clear()
                handler(payload)
                settled(handler)
            usual[rows] = statistics.median(counts)
        assert handler.info()["compile"] == compiling
    assert 1 <= usual[2] == usual[24] <= 3
