"""Changing adapters while serving."""

import itertools
import json
import logging
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.calls import token_ids
from tests.memory import tensor_bytes
from tests.server import models, running
from tests.server.running import HELLO, until

GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("operated")


@pytest.fixture(scope="module")
def server(root):
    """The adapters sql and poems lie in its adapter_folder, and a copy of sql lies outside."""
    folder, adapters = models.with_adapters(root / "adapters")
    shutil.copytree(adapters["sql"], root / "adapters-private")
    keys = {"api_key": "user", "admin_key": "admin"}
    with running.serve(folder, adapter_folder=root / "adapters", strict_models=True, **keys) as server:
        yield server


def load(server, name, path, key="admin"):
    body = {"lora_name": name, "lora_path": str(path)}
    return server.call("/v1/load_lora_adapter", body, authorization=f"Bearer {key}")


def unload(server, name, key="admin"):
    return server.call("/v1/unload_lora_adapter", {"lora_name": name}, authorization=f"Bearer {key}")


def reply_of(server, model):
    body = server.call("/v1/chat/completions", {"model": model, "messages": HELLO, **GREEDY}).json
    return body["system_fingerprint"], body["choices"][0]["message"]["content"]


def test_an_adapter_is_loaded_replaced_and_unloaded(server, tiny, root):
    for path in ("sql", root / "adapters" / "poems"):
        fingerprint = load(server, "live", path).json["fingerprint"]
        assert reply_of(server, "live") == reply_of(tiny, str(path).rpartition("/")[2])
        assert reply_of(server, "live")[0] == fingerprint
        assert server.call("/info").json["adapter_fingerprints"]["live"] == fingerprint
    assert "live" in [model.id for model in server.openai.models.list()]
    assert unload(server, "live").status == 200
    assert "live" not in [model.id for model in server.openai.models.list()]
    assert unload(server, "live").status == 404


def test_an_unloaded_name_is_404_even_where_other_names_get_the_served_model(tiny, root, server):
    tiny.service.load_adapter("gone", str(root / "adapters" / "sql"))
    tiny.service.unload_adapter("gone")
    with pytest.raises(openai.NotFoundError, match="was unloaded") as caught:
        tiny.chat(model="Gone")
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")
    bodies = {
        "/": {"inputs": "a", "adapter_id": "gone"},
        "/v1/responses": {"input": "a", "model": "gone"},
        "/v1/engines/gone/completions": {"prompt": "a"},
    }
    assert [tiny.call(route, body).status for route, body in bodies.items()] == [404] * len(bodies)
    assert tiny.call("/", {"inputs": "a", "adapter_id": "never"}).status == 422


def test_the_served_models_name_cannot_be_loaded_as_no_request_would_reach_it(server):
    answer = load(server, server.call("/info").json["model_id"], "sql")
    assert (answer.status, answer.json["error"]["param"]) == (400, "lora_name")


def test_strict_models_refuses_a_name_that_is_not_served(server):
    with pytest.raises(openai.NotFoundError, match="'v2' is not served"):
        server.chat(model="v2")
    served = server.call("/info").json["model_id"]
    assert reply_of(server, served) == reply_of(server, None) == reply_of(server, "base")
    assert (
        server.call("/v1/engines/copilot-codex/completions", {"prompt": "a", "max_tokens": 1}).status == 200
    )


def test_the_reply_and_the_log_name_what_answered(tiny, caplog):
    caplog.set_level(logging.INFO, "endpoint")
    info = tiny.call("/info").json
    for asked, model, adapter in (("SQL", "sql", "sql"), ("tgi", "tiny", info["default_adapter"])):
        expected = (model, adapter, info["adapter_fingerprints"][adapter])
        for reply in (tiny.chat(model=asked, **GREEDY), *tiny.chat(model=asked, stream=True, **GREEDY)):
            assert (reply.model, reply.adapter, reply.system_fingerprint) == expected
        until(lambda name=adapter: f" adapter={name} " in caplog.text)
    headers = tiny.call("/", {"inputs": "a", "adapter_id": "poems", "max_new_tokens": 1}).headers
    assert (headers["x-adapter"], headers["x-fingerprint"]) == (
        "poems",
        info["adapter_fingerprints"]["poems"],
    )


def test_only_the_admin_key_opens_the_routes(server):
    for key in ("", "wrong", "user"):
        assert load(server, "intruder", "sql", key).status == unload(server, "intruder", key).status == 401
    assert "intruder" not in server.call("/info").json["adapters"]
    assert server.call("/", {"inputs": "a"}, authorization="Bearer admin").status == 401
    assert b"admin" not in server.call("/info").body


def test_the_routes_are_off_unless_both_settings_are_given(tiny, scripted):
    for answer in (load(tiny, "a", "sql"), unload(tiny, "sql"), load(scripted, "a", "sql", "sesame")):
        assert answer.status == 403 and "adapter_folder and admin_key" in answer.json["error"]["message"]


def test_nothing_outside_the_folder_is_read(server, root):
    inside = root / "adapters"
    outside = root / "adapters-private"
    (inside / "linked").symlink_to(outside)
    shutil.copytree(inside / "sql", inside / "weights-linked")
    (inside / "weights-linked" / "adapter_model.safetensors").unlink()
    (inside / "weights-linked" / "adapter_model.safetensors").symlink_to(
        outside / "adapter_model.safetensors"
    )
    (inside / "run").mkdir()
    (inside / "run" / "checkpoint-1").symlink_to(inside / "weights-linked")
    for path in (
        "../adapters-private",
        outside,
        "sql/../..",
        root / "absent",
        "linked",
        "weights-linked",
        "run",
    ):
        answer = load(server, "intruder", path)
        assert answer.status == 400 and "out of adapter_folder" in answer.json["error"]["message"], path
    (inside / "circle").symlink_to(inside / "circle")
    for path in ("org/hub-id", "circle", "a\0b", "a" * 5000):
        assert load(server, "intruder", path).json["error"]["param"] == "lora_path"
    assert "intruder" not in server.call("/info").json["adapters"]
    (inside / "current").symlink_to("sql")
    assert load(server, "linked", "current").status == 200


def test_a_damaged_adapter_leaves_the_old_one_serving(server, root):
    damaged = shutil.copytree(root / "adapters" / "poems", root / "adapters" / "damaged")
    weights = damaged / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    load(server, "kept", "sql")
    before = reply_of(server, "kept")
    assert load(server, "kept", "damaged").status == 400
    assert reply_of(server, "kept") == before


def test_an_adapter_is_replaced_50_times_under_load(server):
    def client():
        replies = []
        while not finished.is_set():
            replies.append(reply_of(server, "hot"))
        return replies

    own = set()
    for path in ("sql", "poems"):
        load(server, "hot", path)
        own.add(reply_of(server, "hot"))
    assert len({text for _, text in own}) == 2
    before = tensor_bytes()
    finished = threading.Event()
    with ThreadPoolExecutor(16) as threads:
        clients = [threads.submit(client) for _ in range(16)]
        try:
            statuses = [load(server, "hot", path).status for path in ["sql", "poems"] * 25]
        finally:
            finished.set()
    assert statuses == [200] * 50
    assert set(itertools.chain.from_iterable(each.result() for each in clients)) == own
    # One version that was never freed would show.
    one_version = 2 * 4 * server.service.loaded.model.config.hidden_size * 4
    until(lambda: tensor_bytes() < before + one_version)


def test_an_adapters_own_end_token_ends_its_replies(tiny, root, server, tmp_path):
    def reply(name):
        body = {"inputs": "a", "adapter_id": name, "temperature": 0, "max_new_tokens": 6, "details": True}
        return tiny.call("/", body).json[0]

    tokens = token_ids(reply("sql"))
    folder = shutil.copytree(root / "adapters" / "sql", tmp_path / "ends")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokens[2]]}))
    tiny.service.load_adapter("ends", str(folder))
    try:
        assert token_ids(reply("ends")) == tokens[: tokens.index(tokens[2]) + 1]
        assert token_ids(reply("sql")) == tokens
    finally:
        tiny.service.unload_adapter("ends")
