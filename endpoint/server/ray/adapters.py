"""Takes an adapter change to every replica.

The replica that is asked tries the change itself, so a bad adapter goes no further. It then enters the change
in a ledger, which every replica follows from its start. Serve's own `user_config` would not do: the public
ways to change it restart the replicas, or need the dashboard.
"""

import asyncio
import hashlib
import logging
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

import ray
from ray.exceptions import RayActorError

from endpoint.errors import GenerationError, RequestError, SetupError
from endpoint.server.admin import confined
from endpoint.server.loader import Loader

log = logging.getLogger("endpoint.server")

# Seconds after which a replica counts as gone, and is no longer waited for.
_LONGEST_SILENCE = 15


class AdapterChange(TypedDict):
    # Makes a repeated request a new change, so that a replica that failed tries again.
    id: str
    # None for an adapter that was unloaded.
    path: str | None
    digest: str


# The latest change of every name that has had one.
Changes = dict[str, AdapterChange]


class Ledger:
    """A Ray actor, which lives as long as the command that started the replicas."""

    def __init__(self) -> None:
        self._changes: Changes = {}
        self._version = 0
        self._turn = asyncio.Lock()
        self._changed = asyncio.Condition()
        self._failures: list[str] = []
        # For each replica: the version that it has applied, and when it was last heard from.
        self._applied: dict[str, int] = {}
        self._heard: dict[str, float] = {}

    async def submit(self, changes: Changes) -> list[str]:
        """Returns once every live replica has tried the changes, with the reasons of those that failed."""
        async with self._turn:
            async with self._changed:
                self._changes = self._changes | changes
                self._version += 1
                self._failures = []
                self._changed.notify_all()
            while any(self._is_behind(replica) for replica in self._applied):
                await asyncio.sleep(0.02)
            return self._failures

    async def follow(self, replica: str, applied: int, failures: list[str]) -> tuple[int, Changes]:
        """Notes how far a replica has come, and waits for a later version."""
        await self.beat(replica)
        self._applied[replica] = applied
        self._failures += failures
        async with self._changed:
            await self._changed.wait_for(lambda: self._version > applied)
            return self._version, self._changes

    async def beat(self, replica: str) -> None:
        self._heard[replica] = time.monotonic()

    def _is_behind(self, replica: str) -> bool:
        is_alive = time.monotonic() - self._heard[replica] < _LONGEST_SILENCE
        return is_alive and self._applied[replica] < self._version


class ReplicaAdapters:
    """A replica's part."""

    def __init__(self, loader: Loader, ledger: Any, name: str) -> None:
        self._loader = loader
        self._ledger = ledger
        self._name = name
        self._lock = threading.Lock()
        self._applied: Changes = {}
        # The ledger's changes when this replica last tried them.
        self._tried: Changes = {}

    def join(self) -> None:
        """A new replica that cannot apply the ledger does not start. A running one keeps what it had."""
        version, changes = ray.get(self._ledger.follow.remote(self._name, -1, []))
        threading.Thread(target=self._beat, name="endpoint-beat", daemon=True).start()
        if failures := self._catch_up(changes):
            raise SetupError(failures[0])
        threading.Thread(target=self._follow, args=(version,), name="endpoint-follow", daemon=True).start()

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

    def _beat(self) -> None:
        with suppress(RayActorError):
            while True:
                ray.get(self._ledger.beat.remote(self._name))
                time.sleep(1)

    def _follow(self, version: int) -> None:
        failures: list[str] = []
        with suppress(RayActorError):
            while True:
                version, changes = ray.get(self._ledger.follow.remote(self._name, version, failures))
                failures = self._catch_up(changes)

    def _catch_up(self, changes: Changes) -> list[str]:
        failures = []
        with self._lock:
            for name, change in changes.items():
                try:
                    if self._tried.get(name) != change:
                        self._apply(name, change)
                # Whatever went wrong, the ledger waits to hear of it.
                except Exception as error:
                    log.error("the adapter %r was not changed on this replica: %s", name, error)
                    failures.append(str(error))
            self._tried = changes
        return failures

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
        failures = ray.get(self._ledger.submit.remote(changes))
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
