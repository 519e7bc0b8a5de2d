"""The server's own app as replicas on Ray Serve, which does the routing, queueing and restarting."""

import asyncio
import logging
import math
import os
import secrets
import signal
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endpoint.errors import SetupError
from endpoint.server import admin, create_app
from endpoint.server.loader import freeze_heap
from endpoint.settings import Settings

log = logging.getLogger("endpoint.server")

_APP = "grammar-endpoint"
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_AFFINITY = {
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "endpoint.affinity.proxy_middleware",
    # A replica that is slower than this to report its queue is passed over, and a busy one needs time.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
}
_LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray's own ports on loopback on any system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # By default Ray's workers yield to every other process on the machine.
    "RAY_worker_niceness": "0",
}


@dataclass(frozen=True)
class Scaling:
    replicas: int
    # With this, Ray scales between `replicas` and `max_replicas`.
    max_replicas: int | None = None
    gpus_per_replica: float | None = None
    cpus_per_replica: float | None = None

    def __post_init__(self) -> None:
        if self.replicas < 0 or self.most < max(self.replicas, 1):
            raise SetupError("--replicas must be 1 or more, or from 0 up to --max-replicas")
        for kind, amount in (("gpus", self.gpus_per_replica), ("cpus", self.cpus_per_replica)):
            if amount is not None and not (0 <= amount <= 1 or (amount > 1 and amount % 1 == 0)):
                raise SetupError(f"--{kind}-per-replica must be a whole number or a fraction of one")

    @property
    def most(self) -> int:
        return self.replicas if self.max_replicas is None else self.max_replicas


def _deployment(path: str, settings: Settings, scaling: Scaling, ledger: Any) -> Any:
    """Every node needs this package, and `path` must be a Hub id or a folder on each."""
    from ray import serve
    from ray.serve.config import RequestRouterConfig

    from endpoint.server.ray.adapters import ReplicaAdapters

    @serve.ingress()
    class Replica:
        def __serve_build_asgi_app__(self) -> ASGIApp:
            logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s %(message)s")
            logging.getLogger("endpoint").setLevel(logging.INFO)
            self._app = create_app(path, settings, wait=True)
            name = serve.get_replica_context().replica_id.unique_id
            self._app.add_middleware(_Named, name=name)
            self._adapters = ReplicaAdapters(self._app.state.backend, ledger, name)
            self._app.state.adapter_host = self._adapters
            return self._app

        async def reconfigure(self, config: dict[str, Any]) -> None:
            """Serve calls this once: after the app's startup has loaded the model, and before any request."""
            freeze_heap()
            if config["follows_ledger"]:
                await asyncio.to_thread(self._adapters.join)

        def check_health(self) -> None:
            self._app.state.backend.ready()

    count: dict[str, Any] = {"num_replicas": scaling.replicas}
    if scaling.max_replicas is not None:
        bounds = {"min_replicas": scaling.replicas, "max_replicas": scaling.max_replicas}
        # One to begin with even when it may scale to none, so that a model that cannot load shows at once.
        start = {"initial_replicas": max(scaling.replicas, 1)}
        count = {
            "autoscaling_config": bounds | start | {"target_ongoing_requests": settings.max_batch_size / 2}
        }
    cpus = 1 if scaling.cpus_per_replica is None else scaling.cpus_per_replica
    deployment: Any = serve.deployment(
        ray_actor_options={"num_cpus": cpus, "num_gpus": scaling.gpus_per_replica or 0},
        request_router_config=RequestRouterConfig.model_validate({"request_router_class": _ROUTER}),
        # Past a full batch, waiting for the cached prefix costs more than another replica's prefill.
        max_ongoing_requests=settings.max_batch_size,
        max_queued_requests=settings.max_queue,
        graceful_shutdown_timeout_s=settings.drain_time,
        max_constructor_retry_count=2,
        logging_config={"enable_access_log": False},
        user_config={"follows_ledger": ledger is not None},
        **count,
    )
    return deployment(Replica)


def _run(path: str, settings: Settings, scaling: Scaling) -> None:
    """Starts the replicas, and waits for ever."""
    import ray
    from ray import serve

    from endpoint.server.ray.adapters import Ledger

    ledger = None
    if admin.is_enabled(settings):
        # Each replica always has a call waiting in it.
        ledger = ray.remote(Ledger).options(num_cpus=0, max_concurrency=1_000_000).remote()
    try:
        serve.run(_deployment(path, settings, scaling, ledger).bind(), name=_APP)
    except RuntimeError as error:
        raise SetupError(f"the replicas did not start, for the reason logged above ({error})") from None
    log.info("the replicas are ready")
    threading.Event().wait()


def serve_replicas(
    path: str,
    settings: Settings,
    scaling: Scaling,
    host: str,
    port: int,
    address: str | None,
    stop_signals: Sequence[int],
) -> None:
    """Serves until a stop signal, on the cluster at `address` or else on a private one here."""
    if address is None:
        # Each replica also opens a port on every interface, which only a token protects.
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        os.environ.update(_AFFINITY | token | dict(os.environ) | _LOCAL)
    try:
        import ray
        from ray import serve
    except ModuleNotFoundError:
        raise SetupError("--replicas needs Ray; install the ray extra, as in pip install '.[ray]'") from None
    if os.path.isdir(folder := os.path.expanduser(path)):
        path = os.path.abspath(folder)
    if settings.adapter_folder:
        settings = replace(
            settings, adapter_folder=os.path.abspath(os.path.expanduser(settings.adapter_folder))
        )
    try:
        if address is None:
            ray.init("local", include_dashboard=False)
        else:
            ray.init(address, runtime_env={"env_vars": _AFFINITY})
    except (ConnectionError, ValueError) as error:
        raise SetupError(f"Ray cannot be reached at {address or 'this machine'}: {error}") from None
    # After `ray.init`, which sets a handler of its own.
    for number in stop_signals:
        signal.signal(number, signal.default_int_handler)
    try:
        scaling = _fitted(scaling, settings, ray.cluster_resources(), can_grow=address is not None)
        if address is not None and serve.status().proxies:
            log.warning("Serve already runs on this cluster, with its own host, port and proxy settings")
        serve.start(proxy_location="EveryNode", http_options={"host": host, "port": port})
        try:
            _run(path, settings, scaling)
        finally:
            serve.delete(_APP)
    except KeyboardInterrupt:
        log.info("stopped")
    finally:
        ray.shutdown()


def _fitted(scaling: Scaling, settings: Settings, cluster: dict[str, float], can_grow: bool) -> Scaling:
    """Fills in each replica's share. Ray would wait for ever for resources that one machine cannot gain."""
    gpus = scaling.gpus_per_replica
    cpus = scaling.cpus_per_replica
    if gpus is None:
        gpus = int(cluster.get("GPU", 0) > 0 and settings.device != "cpu")
    if cpus is None:
        share = 1 if can_grow else cluster["CPU"] / scaling.most
        cpus = math.floor(share) or math.floor(share * 100) / 100
    for kind, each in (("GPU", gpus), ("CPU", cpus)):
        if not can_grow and each * max(scaling.replicas, 1) > cluster.get(kind, 0):
            raise SetupError(
                f"{max(scaling.replicas, 1)} replicas of {each:g} {kind} each do not fit this machine's "
                f"{cluster.get(kind, 0):g}; lower --replicas or --{kind.lower()}s-per-replica"
            )
    return replace(scaling, gpus_per_replica=gpus, cpus_per_replica=cpus)


class _Named:
    """Says in `x-replica` which replica answered."""

    def __init__(self, app: ASGIApp, name: str) -> None:
        self._app = app
        self._header = (b"x-replica", name.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def named(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), self._header]
            await send(message)

        await self._app(scope, receive, named)
