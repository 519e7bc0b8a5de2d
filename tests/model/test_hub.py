"""Hub ids, through the real client, from a private Hub on this machine."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

from tests import lora
from tests.model.adapters.test_single import IDS, assert_close, logits

TOKEN, SHA = "hf_right", "a" * 40
# The client reads its address and its cache folder when it is imported.
CLIENT = f"""
import json, os, torch, huggingface_hub
from endpoint.errors import SetupError
from endpoint.model.weights import load_model
from endpoint.settings import Settings

def attempt(path, **settings):
    try:
        loaded = load_model(path, Settings(device="cpu", **settings))
    except SetupError as error:
        return str(error)
    return loaded.facts | {{"logits": loaded.model(torch.tensor({IDS.tolist()})).logits.tolist()}}

found = {{"no_token": attempt("team/lora")}}
os.environ["HF_TOKEN"] = "{TOKEN}"
found["adapter"] = attempt("team/lora")
found["no_revision"] = attempt("team/base", revision="v9")
found["other_base"] = attempt("team/other", adapters={{"a": "team/lora"}})
found["confirmed"] = attempt("team/other", adapters={{"a": "team/lora"}}, base_model="team/other")
os.environ["HF_TOKEN"] = "hf_wrong"
found["cached"] = attempt("team/lora")
print(json.dumps(found))
"""


def hub_handler(repositories):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            route = r"(?:/api/models)?/(team/\w+)(?:/(?:resolve|revision|tree)/([^/]+))?(?:/(.+))?"
            name, revision, file = re.fullmatch(route, self.path.partition("?")[0]).groups()
            folder = Path(repositories[name])
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                self.answer(401, error="RepoNotFound")
            elif revision not in (None, "main", SHA):
                self.answer(404, error="RevisionNotFound")
            elif file is None:
                siblings = [{"rfilename": each.name} for each in folder.iterdir()]
                self.answer(200, json.dumps({"id": name, "sha": SHA, "siblings": siblings}).encode())
            elif (folder / file).is_file():
                self.answer(200, (folder / file).read_bytes())
            else:
                self.answer(404, error="EntryNotFound")

        def do_HEAD(self):
            self.do_GET()

        def answer(self, status, body=b"", error=""):
            self.send_response(status)
            self.send_header("X-Error-Code", error)
            self.send_header("X-Repo-Commit", SHA)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    return Hub


@pytest.fixture(scope="module")
def adapter(tiny_folder, tmp_path_factory):
    folder = lora.save(tmp_path_factory.mktemp("adapter"), tiny_folder)
    lora.edit_json(folder, base_model_name_or_path="team/base", revision="unsloth")
    return folder


@pytest.fixture(scope="module")
def found(tiny_folder, adapter, tmp_path_factory):
    repositories = {"team/base": tiny_folder, "team/other": tiny_folder, "team/lora": adapter}
    with ThreadingHTTPServer(("127.0.0.1", 0), hub_handler(repositories)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))
        }
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path_factory.mktemp("home")),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        root = Path(__file__).parents[2]
        done = subprocess.run(
            [sys.executable, "-c", CLIENT], env=environment, cwd=root, capture_output=True, text=True
        )
        server.shutdown()
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_a_private_adapter_loads_over_its_recorded_base(found, tiny_folder, adapter):
    facts = found["adapter"]
    assert (facts["base_model"], facts["tokenizer"], facts["model_sha"]) == ("team/base", "team/base", SHA)
    assert_close(torch.tensor(facts["logits"]), logits(lora.reference(tiny_folder, adapter)))


def test_the_download_cache_serves_when_the_hub_does_not(found):
    assert found["cached"] == found["adapter"]


def test_errors_name_the_remedy(found):
    assert "HF_TOKEN" in found["no_token"]
    assert "no revision 'v9'" in found["no_revision"]


def test_a_named_adapter_of_another_base_must_be_confirmed(found):
    assert "was trained on 'team/base'" in found["other_base"]
    assert found["confirmed"]["adapter_sources"] == {"a": "team/lora"}
