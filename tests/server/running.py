"""A real server on loopback, and real clients for it."""

import json
import socket
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass

import openai
import uvicorn
from huggingface_hub import InferenceClient

from endpoint.server import create_app
from endpoint.server.connections import uvicorn_config
from endpoint.settings import load_settings

HELLO = [{"role": "user", "content": "hello"}]


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return result


@dataclass
class Answer:
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        lines = [line[6:] for line in self.body.decode().splitlines() if line.startswith("data: ")]
        return [json.loads(line) for line in lines if line != "[DONE]"]

    @property
    def frames(self):
        *frames, rest = self.body.split(b"\0")
        assert rest == b""
        return [json.loads(frame) for frame in frames]


class Server:
    def __init__(self, port, key=None, app=None):
        self.port, self.key, self.app = port, key or "none", app
        self.url = f"http://127.0.0.1:{port}"
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)

    @property
    def service(self):
        return self.app.state.backend.ready().service

    def hub(self, route=""):
        return InferenceClient(self.url + route, provider="hf-inference", token=self.key)

    def chat(self, messages=HELLO, **options):
        return self.openai.chat.completions.create(**{"model": "tgi", "messages": messages} | options)

    def complete(self, prompt="hello", **options):
        return self.openai.completions.create(**{"model": "tgi", "prompt": prompt} | options)

    def call(self, route, body=None, **headers):
        """GET without a body. Bytes and iterators are sent as they are, under urllib's form content type."""
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        headers = {"authorization": f"Bearer {self.key}"} | {
            k.replace("_", "-"): v for k, v in headers.items()
        }
        try:
            response = urllib.request.urlopen(
                urllib.request.Request(self.url + route, data, headers), timeout=60
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Answer(response.status, response.headers, response.read())

    def send(self, route, body):
        """Posts and returns the socket, unread."""
        data = json.dumps(body).encode()
        head = f"POST {route} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {self.key}\r\n"
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(f"{head}content-length: {len(data)}\r\n\r\n".encode() + data)
        return connection

    def metric(self, name):
        lines = self.call("/metrics").body.decode().splitlines()
        return next((float(line.split()[-1]) for line in lines if line.startswith(f"{name} ")), 0.0)


@contextmanager
def serve(path, loaded=True, **arguments):
    settings = load_settings(path, compile="off", **arguments)
    app = create_app(path, settings)
    server = uvicorn.Server(uvicorn_config(app, settings, port=0))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        until(lambda: server.started)
        if loaded:
            app.state.backend.wait()
        yield Server(server.servers[0].sockets[0].getsockname()[1], settings.api_key, app)
    finally:
        server.should_exit = True
        thread.join(30)
