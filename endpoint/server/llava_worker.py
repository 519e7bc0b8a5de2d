"""Keeps this worker registered with a LLaVA controller."""

import json
import logging
import threading
import urllib.request
from http.client import HTTPException

from endpoint.dialects import llava
from endpoint.dialects.exchange import Json
from endpoint.errors import SetupError
from endpoint.server.faults import Refusal
from endpoint.server.loader import Loader

log = logging.getLogger("endpoint.server")

# The controller forgets a worker after 30 seconds.
_INTERVAL = 15.0


def worker_status(loader: Loader) -> Json:
    stats = loader.stats()
    return llava.status(loader.ready().deployment, stats.get("running", 0) + stats.get("queued", 0))


class Heartbeat:
    def __init__(self, loader: Loader) -> None:
        settings = loader.settings
        for name, url in (("controller_url", settings.controller_url), ("worker_url", settings.worker_url)):
            if not (url or "").startswith(("http://", "https://")):
                raise SetupError(f"{name} must be an http or https URL for this worker to join a controller")
        self._loader = loader
        self._controller = str(settings.controller_url).rstrip("/")
        self._name = str(settings.worker_url).rstrip("/")
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="endpoint-heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        registered = False
        while not self._stopped.is_set():
            pause = _INTERVAL
            try:
                status = worker_status(self._loader)
                if registered:
                    answer = self._post("receive_heart_beat", queue_length=status["queue_length"])
                    registered = isinstance(answer, dict) and bool(answer.get("exist"))
                if not registered:
                    self._post("register_worker", check_heart_beat=True, worker_status=status)
                    registered = True
            except Refusal:
                # Still loading, or broken: either way the controller should send us nothing.
                pause = min(pause, 0.5)
            except (OSError, ValueError, HTTPException) as error:
                log.warning("the controller did not answer (%s); trying again", type(error).__name__)
                pause /= 3
            self._stopped.wait(pause)

    def _post(self, route: str, **fields: object) -> object:
        body = json.dumps({"worker_name": self._name} | fields).encode()
        request = urllib.request.Request(
            f"{self._controller}/{route}", body, {"content-type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=5) as response:
            return json.loads(response.read() or b"null")
