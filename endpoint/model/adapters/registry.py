"""Adapters by name: which version answers, who still uses an older one, and changes while serving."""

import itertools
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from endpoint.errors import RequestError, SetupError
from endpoint.model.adapters import BASE
from endpoint.model.adapters.installed import InstalledAdapters
from endpoint.model.adapters.saved import AdapterWeights, SavedAdapter
from endpoint.model.decision_config import DecisionConfig, read_decision_config
from endpoint.model.sources import explained

log = logging.getLogger(__name__)

_LONGEST_NAME = 200
# Runs a function on the model thread, between two steps.
ModelThread = Callable[[Callable[[], None]], Future[Any]]


class AdapterRefusedError(RequestError, SetupError):
    """An adapter failed the checks of a load while serving. Nothing was changed."""


@dataclass(eq=False)
class _Version:
    name: str
    key: str
    fingerprint: str
    # Where it was read from; None for the base.
    location: str | None
    decision_config: DecisionConfig | None = None
    stop_tokens: tuple[int, ...] = ()
    leases: int = 0


class Lease:
    """Keeps one version of an adapter in the model until it is released."""

    def __init__(self, version: _Version, release: Callable[[], None]) -> None:
        self.name = version.name
        self.key = version.key
        self.fingerprint = version.fingerprint
        self.is_adapter = version.location is not None
        self.decision_config = version.decision_config
        self.stop_tokens = version.stop_tokens
        self._release = release
        self._unreleased = threading.Lock()

    def release(self) -> None:
        """Any thread may call this, and more than once."""
        if self._unreleased.acquire(blocking=False):
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()


class AdapterRegistry(InstalledAdapters):
    """What it adds to `InstalledAdapters` is safe to call from any thread."""

    def __init__(
        self,
        model: Any,
        adapters: Mapping[str, AdapterWeights],
        default: str,
        *,
        takes_images: bool,
        fingerprint: Callable[[str], str],
        read: Callable[[str, str], SavedAdapter],
    ) -> None:
        """`fingerprint` takes an adapter's digest, and `read` a name and a location."""
        super().__init__(model, adapters, default, takes_images)
        self.default_name = default
        self._fingerprint = fingerprint
        self._read = read
        # At the start, each key is the name.
        self._serving = {name: self._version(name, name, adapters.get(name)) for name in self.keys}
        # Versions that were replaced or unloaded, and are still in the model.
        self._retired: list[_Version] = []
        self._unloaded: set[str] = set()
        self._new_keys = itertools.count(2)
        self._first_keys = frozenset(self.keys)
        # Reentrant, because the garbage collector may close a request, and so release, at any point.
        self._lock = threading.RLock()
        self._changing = threading.Lock()
        self.disconnect()

    def connect(
        self,
        on_model_thread: ModelThread,
        changed: Callable[[], None],
        freed: Callable[[str], None] = lambda key: None,
    ) -> None:
        """From now on the model is changed only on its thread, which then calls `changed`.

        `freed` is called there with the key of each version that has left the model.
        """
        self._on_model_thread = on_model_thread
        self._changed = changed
        self._freed = freed

    def disconnect(self) -> None:
        """An engine and its model hold each other, so only a garbage collection would free the weights."""
        self.connect(_call_now, changed=lambda: None)

    @property
    def names(self) -> tuple[str, ...]:
        """Every name that a request may give. `BASE` is last, unless an adapter changed its weights."""
        return tuple(sorted(self._serving, key=lambda name: name == BASE))

    @property
    def fingerprints(self) -> dict[str, str]:
        """For each name, a digest that changes with the weights, their precision and the tokenizer."""
        return {name: version.fingerprint for name, version in self._serving.items()}

    def info(self) -> dict[str, Any]:
        with self._lock:
            sources = {name: each.location for name, each in self._serving.items() if each.location}
            return {
                "adapters": list(self.names),
                "default_adapter": self.default_name,
                "adapter_sources": sources,
                "adapter_fingerprints": self.fingerprints,
            }

    def find(self, name: str) -> str | None:
        """The served name that `name` means. Letter case matters only where it tells two names apart."""
        serving = self._serving
        if name in serving:
            return name
        if name in self._unloaded:
            return None
        alike = [each for each in serving if each.casefold() == name.casefold()]
        return alike[0] if len(alike) == 1 else None

    def was_unloaded(self, name: str) -> bool:
        with self._lock:
            is_known = any(each.casefold() == name.casefold() for each in self._unloaded)
            return is_known and self.find(name) is None

    def resolve(self, name: str | None, field: str = "adapter_id") -> str:
        """The served name. Raises `RequestError`, listing the known names, for an unknown one."""
        if name is None:
            return self.default_name
        if (found := self.find(name)) is not None:
            return found
        cause = "is not known"
        if self.was_unloaded(name):
            cause = "was unloaded"
        elif name == BASE:
            cause = "cannot be served, as the adapter changed its weights"
        reason = f"{name[:100]!r} {cause}; use one of: {', '.join(self.names)}"
        raise RequestError(field, reason, code="model_not_found")

    def lease(self, name: str | None) -> Lease:
        with self._lock:
            version = self._serving[self.resolve(name)]
            version.leases += 1
        return Lease(version, partial(self._release, version))

    def lease_all(self, names: Sequence[str | None]) -> list[Lease]:
        """All or none, and of one moment, so that a batch never mixes two versions of an adapter."""
        with self._lock:
            served = [self.resolve(name) for name in names]
            return [self.lease(name) for name in served]

    def load(self, name: str, location: str) -> str:
        """Adds or replaces an adapter, and returns its fingerprint. New requests get it from then on."""
        _check_name(name)
        with self._changing:
            name = self.find(name) or name
            try:
                version = explained(
                    f"the adapter {location!r} cannot be loaded", partial(self._load, name, location)
                )
            except SetupError as error:
                raise AdapterRefusedError("lora_path", str(error)) from None
        log.info("the adapter %r is now %s, from %s", name, version.fingerprint[:16], version.location)
        return version.fingerprint

    def unload(self, name: str) -> None:
        """New requests are refused at once. Running ones end as they would have."""
        _check_name(name)
        with self._changing:
            with self._lock:
                name = self.resolve(name, "lora_name")
                if name == self.default_name:
                    raise RequestError("lora_name", f"{name!r} is the default, which can only be replaced")
                self._retired.append(self._serving[name])
                self._serving = {each: version for each, version in self._serving.items() if each != name}
                self._unloaded.add(name)
            self._on_model_thread(self._free_unused).result()
        log.info("the adapter %r is unloaded", name)

    def _load(self, name: str, location: str) -> _Version:
        def prepare() -> tuple[AdapterWeights, Any]:
            weights = self._read(name, location).read()
            return weights, self._switch.match(weights)

        # OpenMP keeps workers for each thread that has used it, and idle ones slow the model thread.
        with ThreadPoolExecutor(1, thread_name_prefix="read-adapter") as passing_thread:
            weights, matched = passing_thread.submit(prepare).result()
        keys = (f"{name}@{number}" for number in self._new_keys)
        version = self._version(name, next(key for key in keys if key not in self._first_keys), weights)
        self._on_model_thread(partial(self._install, version, weights, matched)).result()
        return version

    def _version(self, name: str, key: str, weights: AdapterWeights | None) -> _Version:
        if weights is None:
            return _Version(name, key, self._fingerprint(""), None)
        source = weights.saved.source
        return _Version(
            name,
            key,
            self._fingerprint(weights.digest),
            source.location,
            read_decision_config(source),
            weights.saved.stop_tokens,
        )

    def _install(self, version: _Version, weights: AdapterWeights, matched: Any) -> None:
        try:
            self._add(version.key, weights, matched)
            self._changed()
        except BaseException:
            self._remove(version.key)
            self._changed()
            raise
        with self._lock:
            if version.name in self._serving:
                self._retired.append(self._serving[version.name])
            # A new dict, so that readers need no lock.
            self._serving = self._serving | {version.name: version}
            self._unloaded.discard(version.name)
        if version.name == self.default_name:
            self.default = version.key
            self._settle()
        self._free_unused()

    def _release(self, version: _Version) -> None:
        with self._lock:
            version.leases -= 1
            is_unused = not version.leases and version in self._retired
        if is_unused:
            self._on_model_thread(self._free_unused)

    def _free_unused(self) -> None:
        with self._lock:
            unused = [version for version in self._retired if not version.leases]
            self._retired = [version for version in self._retired if version not in unused]
        if not unused:
            return
        try:
            for version in unused:
                self._remove(version.key)
                self._freed(version.key)
            self._changed()
        except Exception:
            # Nobody waits for this, and the load that may have led here has succeeded.
            log.exception("an adapter that is no longer used could not be freed")


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or len(name) > _LONGEST_NAME:
        raise RequestError("lora_name", f"must be 1 to {_LONGEST_NAME} printable characters")
    if name.casefold() == BASE:
        raise RequestError("lora_name", f"{BASE!r} is the model without an adapter; choose another name")


def _call_now(function: Callable[[], None]) -> Future[None]:
    """Until an engine runs the model, the caller's thread is the model's."""
    function()
    done: Future[None] = Future()
    done.set_result(None)
    return done
