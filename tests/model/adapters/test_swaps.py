"""Adapters that change under a handler while it serves."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from endpoint import EndpointHandler, RequestError
from endpoint.events import collect
from tests import lora, tiny
from tests.calls import plain_greedy, settled
from tests.memory import tensor_bytes
from tests.model.adapters.test_single import needs_cpu_quantization

PROMPT = "the quick brown fox jumps over the lazy dog"
TOKENS = 6
GREEDY = {"template": "raw", "temperature": 0, "max_new_tokens": TOKENS}


@pytest.fixture(scope="module")
def versions(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    return [lora.save(folder / str(seed), tiny_folder, seed) for seed in range(2)]


def own_tokens(base, adapter, count=TOKENS, **options):
    return plain_greedy(lora.reference(base, adapter, **options), PROMPT, count)


def answer(events):
    """The fingerprint that a reply states, and its tokens."""
    (reply,) = collect(events)
    return reply.started.fingerprint, [event.token.id for event in reply.samples[0].tokens]


def ask(handler, name=None):
    return answer(handler.stream({"inputs": PROMPT, "parameters": GREEDY | {"adapter_id": name}}))


def load(handler, name, path):
    handler.load_adapter(name, path)
    return handler.info()["adapter_fingerprints"][name]


def test_a_batch_gets_one_version_though_a_swap_comes_while_it_is_prepared(tiny_folder, versions):
    with EndpointHandler(tiny_folder, device="cpu") as handler:
        first = load(handler, "live", versions[0])
        prepare = handler.service.preparer.prepare

        def swapping(request):
            handler.load_adapter("live", versions[1])
            return prepare(request)

        handler.service.preparer.prepare = swapping
        replies = collect(handler.stream({"inputs": [PROMPT] * 2, "adapter_id": "live", **GREEDY}))
    assert [reply.started.fingerprint for reply in replies] == [first] * 2


def test_fifty_swaps_under_sixteen_clients(tiny_folder, versions):
    with EndpointHandler(tiny_folder, device="cpu", cache_tokens=2048) as handler:
        expected = {load(handler, "live", path): own_tokens(tiny_folder, path) for path in versions}
        assert len({tuple(tokens) for tokens in expected.values()}) == 2
        ask(handler, "live")
        before = tensor_bytes()
        done = threading.Event()

        def client():
            replies = []
            while not done.is_set():
                replies.append(ask(handler, "live"))
            return replies

        with ThreadPoolExecutor(16) as threads:
            clients = [threads.submit(client) for _ in range(16)]
            try:
                for swap in range(50):
                    assert load(handler, "live", versions[swap % 2]) == list(expected)[swap % 2]
            finally:
                done.set()
        replies = [reply for each in clients for reply in each.result()]
        assert all(tokens == expected[fingerprint] for fingerprint, tokens in replies)
        assert {fingerprint for fingerprint, _ in replies} == expected.keys()
        settled(handler)
        assert len(handler.service.call(lambda: handler.service.loaded.adapters.keys)) == 2
        # One version of the adapter is 32 kB.
        assert tensor_bytes() - before < 16_000


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"native": "off"},
        pytest.param({"quantization": "4bit"}, marks=needs_cpu_quantization),
    ],
    ids=str,
)
def test_a_running_request_ends_on_the_weights_that_it_began_with(tiny_folder, versions, settings):
    options = {"quantization": settings.get("quantization", "none")}
    with EndpointHandler(versions[0], device="cpu", cache_tokens=512, **settings) as handler:
        swapped = threading.Event()

        def slow_down(*_):
            swapped.wait(0.1)

        handler.service.loaded.model.model.norm.register_forward_hook(slow_down)
        first = handler.info()["adapter_fingerprints"]["default"]
        running = handler.stream({"inputs": PROMPT, "parameters": GREEDY | {"max_new_tokens": 60}})
        second = load(handler, "default", versions[1])
        assert handler.info()["stats"]["running"] == 1
        swapped.set()
        assert ask(handler) == (second, own_tokens(tiny_folder, versions[1], **options))
        assert answer(running) == (first, own_tokens(tiny_folder, versions[0], 60, **options))


def test_a_model_that_runs_through_generate_takes_a_new_version(tiny_folder, versions):
    with EndpointHandler(versions[0], device="cpu", engine="generate") as handler:
        running = handler.stream({"inputs": PROMPT, "parameters": GREEDY})
        handler.load_adapter("default", versions[1])
        found = [answer(running)[1], ask(handler)[1]]
    assert found == [own_tokens(tiny_folder, path) for path in versions]


def test_an_unloaded_name_is_not_found_and_tries_do_not_cross_versions(tiny_folder, versions):
    with EndpointHandler(
        tiny_folder, device="cpu", adapters={"v1": versions[0]}, cache_tokens=512
    ) as handler:
        aligned = {"inputs": PROMPT, "parameters": {"grammar": "root ::= [01]{3}", "adapter_id": "V1"}}
        for path, tries in ((versions[0], 1), (versions[1], 2)):
            handler.load_adapter("v1", path)
            handler(aligned)
            handler(aligned)
            assert handler.info()["stats"]["tries"] == tries
        handler.unload_adapter("v1")
        with pytest.raises(RequestError, match="was unloaded") as refusal:
            handler(aligned)
        assert refusal.value.code == "model_not_found"
        assert ask(handler)[1] == plain_greedy(tiny.make_model(), PROMPT, TOKENS)
