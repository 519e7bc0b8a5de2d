"""`endpoint serve` and `llama-server` as child processes on loopback, behind one way to ask them."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request

from benchmarks.workers import peak_bytes

LOAD_SECONDS = 900
# A proxy from the environment must not stand between us and loopback.
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class Server:
    def __init__(self, command, threads):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)},
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def wait(self):
        deadline = time.monotonic() + LOAD_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                return _open(f"{self._url}/health").close()
            except OSError:
                time.sleep(0.2)
        self._log.seek(0)
        raise RuntimeError(f"{self._process.args[0]} did not start:\n{self._log.read()[-2000:]}")

    def chat(self, body, whole_length):
        """With `whole_length`, the reply cannot end before `max_tokens`."""
        if whole_length:
            body = body | self._unending(body["max_tokens"])
        request = urllib.request.Request(
            f"{self._url}/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        try:
            with _open(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise RuntimeError(f"{self._process.args[0]} answered {error.read().decode()}") from None

    def peak_bytes(self):
        return peak_bytes(self._process.pid)

    def close(self):
        self._process.terminate()
        self._process.wait()
        self._log.close()


class OurServer(Server):
    def __init__(self, flags, threads):
        super().__init__([sys.executable, "-m", "endpoint", "serve", "--device", "cpu", *flags], threads)

    def _unending(self, tokens):
        return {"min_tokens": tokens}


class LlamaServer(Server):
    def __init__(self, program, flags, threads):
        super().__init__([program, "--threads", threads, *flags], threads)

    def _unending(self, tokens):
        return {"ignore_eos": True}
