"""Takes an adapter change to every replica, as a new `user_config` of the deployment.

The replica that is asked tries the change itself, so a bad adapter goes no further. It then leaves the
change in the mailbox. The command that started the replicas takes it from there and deploys the new config,
which Ray gives to each running replica and to any that starts later.
"""

import asyncio
import hashlib
import logging
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import ray

from endpoint.errors import GenerationError, RequestError
from endpoint.server.admin import confined
from endpoint.server.loader import Loader

log = logging.getLogger("endpoint.server")


class AdapterChange(TypedDict):
    # Makes a repeated request a new config, so that a replica that failed tries again.
    id: str
    # None for an adapter that was unloaded.
    path: str | None
    digest: str


# The latest change of every name that has had one.
Changes = dict[str, AdapterChange]


class Mailbox:
    """A Ray actor. It hands changes from the replicas to the command, one at a time."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._waiting: asyncio.Queue[Changes] = asyncio.Queue()
        self._deployed = asyncio.Event()
        self._failures: list[str] = []

    async def submit(self, changes: Changes) -> list[str]:
        """Returns once every replica has been given the changes, with the reasons of those that failed."""
        async with self._turn:
            self._failures = []
            self._deployed.clear()
            self._waiting.put_nowait(changes)
            await self._deployed.wait()
            return self._failures

    async def take(self) -> Changes:
        return await self._waiting.get()

    async def report(self, failure: str) -> None:
        self._failures.append(failure)

    async def finish(self) -> None:
        self._deployed.set()


def deploy_changes(mailbox: Any, deploy: Callable[[Changes], None]) -> None:
    """The command's part. It never returns."""
    changes: Changes = {}
    while True:
        changes = changes | ray.get(mailbox.take.remote())
        try:
            deploy(changes)
        except RuntimeError as error:
            ray.get(mailbox.report.remote(str(error)))
        ray.get(mailbox.finish.remote())


class ReplicaAdapters:
    """A replica's part."""

    def __init__(self, loader: Loader, mailbox: Any) -> None:
        self._loader = loader
        self._mailbox = mailbox
        self._lock = threading.Lock()
        self._applied: Changes = {}
        # The config that Ray gave last. None until it has given one.
        self._configured: Changes | None = None

    def load_adapter(self, name: str, path: str) -> str:
        change = AdapterChange(id=uuid.uuid4().hex, path=path, digest=_digest(Path(path)))
        with self._lock:
            fingerprint = self._loader.load_adapter(name, path)
            name = self._loader.ready().deployment.adapters.find(name) or name
            self._applied[name] = change
        self._publish({name: change})
        return fingerprint

    def unload_adapter(self, name: str) -> None:
        change = AdapterChange(id=uuid.uuid4().hex, path=None, digest="")
        with self._lock:
            name = self._loader.ready().deployment.adapters.find(name) or name
            self._loader.unload_adapter(name)
            self._applied[name] = change
        self._publish({name: change})

    def reconfigure(self, changes: Changes) -> None:
        """A new replica that cannot follow the config does not start. A running one keeps what it had."""
        with self._lock:
            previous = self._configured
            self._configured = changes
            for name, change in changes.items():
                if previous is not None and previous.get(name) == change:
                    continue
                try:
                    self._apply(name, change)
                except RequestError as error:
                    if previous is None:
                        raise
                    log.error("the adapter %r was not changed on this replica: %s", name, error)
                    ray.get(self._mailbox.report.remote(str(error)))

    def _apply(self, name: str, change: AdapterChange) -> None:
        if self._applied.get(name) == change:
            return
        if change["path"] is None:
            # A replica that started later has never had it.
            if name in self._loader.ready().deployment.adapters.names:
                self._loader.unload_adapter(name)
        else:
            folder = confined(change["path"], self._loader.settings)
            if _digest(folder) != change["digest"]:
                reason = (
                    f"{change['path']} no longer holds the files that {name!r} was loaded from; load it again"
                )
                raise RequestError("lora_path", reason)
            self._loader.load_adapter(name, str(folder))
        self._applied[name] = change

    def _publish(self, changes: Changes) -> None:
        failures = ray.get(self._mailbox.submit.remote(changes))
        if failures:
            raise GenerationError(
                f"some replicas were not changed ({failures[0]}); mend that and send the request again"
            )


def _digest(folder: Path) -> str:
    """Of the files, because the digest of the weights also depends on a replica's precision."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("adapter_*")):
        if path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
