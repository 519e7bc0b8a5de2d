import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest

from endpoint import SetupError
from endpoint.dialects.llava import _Frames
from endpoint.events import Ended, Finished
from endpoint.server import create_app
from endpoint.server import llava_worker as controller
from endpoint.settings import Settings
from tests import pictures, vcoder
from tests.pictures import drawn
from tests.server import running

WORKER = "/worker_generate_stream"
MARKED = {"prompt": "<depth>\n<seg>\n<image>\nhello", "temperature": 0, "max_new_tokens": 12}
MARKED |= {name: [drawn("red")] for name in ("images", "segs", "depths")}


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    with running.serve(
        pictures.save_llava(tmp_path_factory.mktemp("llava")), max_image_pixels=10_000
    ) as server:
        yield server


def showing(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "hello"}]}]


def test_images_count_as_image_tokens(llava):
    url = "data:image/png;base64," + drawn("red", (90, 90))
    one, two = (llava.chat(showing(*[url] * count), max_tokens=1).usage.prompt_tokens for count in (1, 2))
    assert two - one == pictures.TOKENS_PER_IMAGE


def test_a_response_sees_the_image_that_a_chat_does(llava):
    replies = set()
    for colour in ("red", "blue"):
        url = "data:image/png;base64," + drawn(colour)
        parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "hello"}]
        options = {"model": "tgi", "temperature": 0, "max_output_tokens": 12}
        text = llava.openai.responses.create(
            input=[{"role": "user", "content": parts}], **options
        ).output_text
        assert text == llava.chat(showing(url), temperature=0, max_tokens=12).choices[0].message.content
        replies.add(text)
    assert len(replies) == 2


def test_a_text_model_refuses_an_image(tiny):
    with pytest.raises(openai.BadRequestError, match="only text"):
        tiny.chat(showing("data:image/png;base64," + "A" * 300_000), stream=True)


def test_an_image_url_is_not_fetched_by_default(llava):
    with pytest.raises(openai.BadRequestError, match="image_hosts"):
        llava.chat(showing(f"{llava.url}/health"))


def test_each_frame_holds_the_prompt_and_all_output_so_far(llava):
    frames = llava.call(WORKER, MARKED).frames
    assert {frame["error_code"] for frame in frames} == {0}
    assert all(frames[-1]["text"].startswith(frame["text"]) for frame in frames)
    same = {"inputs": MARKED["prompt"], "template": "raw"} | {
        k: v for k, v in MARKED.items() if k != "prompt"
    }
    assert frames[-1]["text"] == MARKED["prompt"] + llava.call("/", same).json[0]["generated_text"]


def test_the_worker_streams_while_it_generates_and_stops_at_1024_tokens(scripted):
    frames = scripted.call(WORKER, {"prompt": "a", "max_new_tokens": 5000, "stop": None}).frames
    assert len(frames) > 10 and frames[-1]["text"] == "a" + "x" * 1024
    assert scripted.call(WORKER, {"prompt": "\n\n", "stop": "d da"}).frames[-1]["text"] == "\n\nGoo"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"segs": [drawn("red")] * 2}, "<seg>"),
        ({"depths": []}, "<depth>"),
        ({"images": [drawn("red")[:70]]}, "corrupt"),
        ({"images": [drawn("red", (101, 100))]}, "max_image_pixels"),
        ({"prompt": MARKED["prompt"] + "7" * 1600}, "1024"),
    ],
    ids=["segs", "depths", "corrupt", "oversized", "long"],
)
def test_a_bad_request_names_its_cause_and_the_next_one_works(llava, change, cause):
    (frame,) = llava.call(WORKER, MARKED | change).frames
    assert frame["error_code"] == 1 and cause in frame["text"]
    assert llava.call(WORKER, MARKED).frames[-1]["error_code"] == 0


def test_the_last_frame_is_sent_once_however_the_events_arrive():
    stream = _Frames("a")
    finished = Finished(index=0, generated_text="", finish_reason="length", generated_tokens=0)
    assert [frame["finish_reason"] for frame in (*stream([finished]), *stream([Ended()]))] == ["length"]


def test_status_lists_the_adapters(tiny):
    status = tiny.call("/worker_get_status", b"").json
    assert {"tiny", "sql"} < set(status["model_names"]) and status.keys() > {"speed", "queue_length"}


def test_the_worker_registers_beats_and_registers_again_when_forgotten(tiny_folder, monkeypatch):
    calls = []

    class Controller(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.append((self.path, json.loads(self.rfile.read(int(self.headers["content-length"])))))
            self.send_response(500 if len(calls) == 1 else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"exist": len(calls) != 4}).encode())

    monkeypatch.setattr(controller, "_INTERVAL", 0.02)
    with HTTPServer(("127.0.0.1", 0), Controller) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.02,), daemon=True).start()
        urls = {"controller_url": f"http://127.0.0.1:{listener.server_port}", "worker_url": "http://worker"}
        with running.serve(tiny_folder, served_name="tiny", **urls):
            running.until(lambda: len(calls) >= 5)
        listener.shutdown()
    status = {"model_names": ["tiny"], "speed": 1, "queue_length": 0}
    name = {"worker_name": "http://worker"}
    register = ("/register_worker", name | {"check_heart_beat": True, "worker_status": status})
    beat = ("/receive_heart_beat", name | {"queue_length": 0})
    assert calls[:5] == [register, register, beat, beat, register]


def test_a_controller_needs_the_workers_url():
    with pytest.raises(SetupError, match="worker_url"):
        create_app("", Settings(controller_url="http://controller"))


@pytest.mark.real_model
def test_smolvlm_names_a_colour_at_low_detail():
    image = {"url": "data:image/png;base64," + drawn("blue", (256, 256)), "detail": "low"}
    question = {"type": "text", "text": "What colour is this image?"}
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": image}, question]}]
    colours = {"colour": {"enum": ["red", "green", "blue"]}}
    schema = {"type": "object", "properties": colours, "required": ["colour"], "additionalProperties": False}
    options = {"response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": schema}}}
    options |= {"temperature": 0, "max_tokens": 30, "stream_options": {"include_usage": True}}
    with running.serve(pictures.VISION_MODEL, cache_tokens=512) as server:
        *chunks, last = server.chat(messages, stream=True, **options)
    assert json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks)) == {"colour": "blue"}
    assert last.usage.prompt_tokens < 100


def test_the_original_detail_is_the_full_one(llava):
    def prompt(detail):
        part = {"type": "image_url", "image_url": {"url": pictures.drawn("red"), "detail": detail}}
        return llava.call("/chat_tokenize", {"messages": [{"role": "user", "content": [part]}]})

    assert prompt("original").status == 200 and prompt("original").json == prompt("high").json


def test_the_worker_answers_from_vcoders_own_checkpoint(tmp_path):
    folder = vcoder.save(tmp_path / "vcoder", vcoder.save_tower(tmp_path / "clip"))
    given = {"images": vcoder.picture(0), "segs": vcoder.picture(1), "depths": vcoder.picture(2)}
    reference = vcoder.Reference(folder)
    tokens, _ = reference.reply(
        "USER: ", ("mm", given["images"]), ("seg_mm", given["segs"]), "\nhi ASSISTANT:"
    )
    body = {name: [base64.b64encode(pictures.file_of(each)).decode()] for name, each in given.items()}
    body |= {"prompt": "USER: <depth>\n<seg>\n<image>\nhi ASSISTANT:", "stop": "</s>"}
    with running.serve(folder) as server:
        last = server.call(WORKER, body | {"temperature": 0, "max_new_tokens": 6}).frames[-1]
    assert last["error_code"] == 0
    assert last["text"].removeprefix(body["prompt"]).strip() == reference.pieces.decode(tokens).strip()
