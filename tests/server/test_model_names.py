"""A name that is not served never gets another adapter's answer."""

import pytest

from endpoint import RequestError
from endpoint.dialects import handler
from tests.server import running
from tests.server.running import HELLO

SHORT = {"max_new_tokens": 1}
ROUTES = {
    "/v1/chat/completions": {"messages": HELLO, **SHORT},
    "/v1/completions": {"prompt": "a", **SHORT},
    "/v1/responses": {"input": "a", **SHORT},
    "/v1/engines/codegen/completions": {"prompt": "a", **SHORT},
    "/generate": {"inputs": "a", "parameters": SHORT},
    "/generate_stream": {"inputs": "a", "parameters": SHORT},
    "/worker_generate_stream": {"prompt": "a", **SHORT},
}


@pytest.mark.parametrize("route", [*ROUTES, "/chat_tokenize"])
@pytest.mark.parametrize("name", ["sqll", "gpt-4o", "/etc", 7, ["sql"]])
def test_a_misspelt_model_is_404_with_the_known_names(tiny, route, name):
    answer = tiny.call(route, ROUTES.get(route, {"messages": HELLO}) | {"model": name})
    assert answer.status == 404 and b"tiny, sql, poems, base" in answer.body


@pytest.mark.parametrize("route", ROUTES)
def test_placeholders_mean_the_default_and_names_their_adapter(tiny, route):
    default = tiny.call("/info").json["default_adapter"]
    for name, adapter in ((None, default), ("tgi", default), ("Tiny", default), ("POEMS", "poems")):
        assert tiny.call(route, ROUTES[route] | {"model": name}).headers["x-adapter"] == adapter


def test_the_hubs_client_needs_no_model(tiny):
    assert tiny.hub().chat_completion(HELLO, max_tokens=1).model == "tiny"


def test_a_model_with_no_adapter_answers_to_any_name(thinker):
    assert thinker.chat(model="gpt-4o", max_tokens=1).adapter == "base"


@pytest.mark.parametrize("field", ["model", "adapter_id"])
def test_the_handler_refuses_a_misspelt_name(tiny, field):
    with pytest.raises(RequestError, match=field):
        tiny.service.run(handler.parse({"inputs": "a", field: "sqll"}, tiny.service.settings).requests)


def test_an_adapter_that_a_restart_lost_is_not_answered_by_the_base(tiny_folder, tmp_path):
    with running.serve(tiny_folder, adapter_folder=tmp_path, admin_key="admin") as server:
        for field in ("model", "adapter_id"):
            assert server.call("/v1/completions", {"prompt": "a", field: "triage"}).status == 404
