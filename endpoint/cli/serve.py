"""Serve the model over HTTP."""

import argparse
import logging
import signal
import socket
import threading
from dataclasses import replace
from types import FrameType

from endpoint.cli.options import add_settings_flags, settings_from
from endpoint.errors import SetupError
from endpoint.settings import Settings

log = logging.getLogger("endpoint.server")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8080, help="0 picks a free one (default: %(default)s)")
    ray = parser.add_argument_group("replicas", "These run the server on Ray Serve, from the ray extra.")
    ray.add_argument("--replicas", type=int, metavar="N", help="how many copies of the model to run")
    ray.add_argument("--max-replicas", type=int, metavar="M", help="scale between N and M with the load")
    ray.add_argument("--gpus-per-replica", type=float, metavar="G", help="default: 1 if there are GPUs")
    ray.add_argument("--cpus-per-replica", type=float, metavar="C", help="default: an equal share")
    ray.add_argument("--ray-address", metavar="ADDRESS", help="an existing cluster (default: start one)")
    add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    path, settings = settings_from(args)
    shares = (args.max_replicas, args.gpus_per_replica, args.cpus_per_replica)
    if args.replicas is None and any(flag is not None for flag in (*shares, args.ray_address)):
        raise SetupError("--max-replicas, --ray-address and the per-replica flags need --replicas; add it")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s %(message)s")
    logging.getLogger("endpoint").setLevel(logging.INFO)
    with _listen(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        if settings.controller_url and not settings.worker_url and host not in ("0.0.0.0", "::"):
            settings = replace(settings, worker_url=url)
        log.info("listening on %s", url)
        if args.replicas is None:
            return _serve(path, settings, listener)
    # Ray's proxy takes over the port that was just freed.
    from endpoint.server.ray import Scaling, serve_replicas

    scaling = Scaling(args.replicas, *shares)
    serve_replicas(path, settings, scaling, host, port, args.ray_address, _stop_signals())
    return 0


def _stop_signals() -> list[signal.Signals]:
    signals = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP, and nohup ignores it so that the server outlives its terminal.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return signals


def _listen(host: str, port: int) -> socket.socket:
    try:
        if not 0 <= port < 65536:
            raise OSError("a port is 0 to 65535")
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot listen on {host} port {port}: {error}; change --host or --port") from None
    # asyncio turns off Nagle's delay only for a socket that names its protocol.
    return socket.socket(family, kind, protocol, listener.detach())


def _serve(path: str, settings: Settings, listener: socket.socket) -> int:
    # Imported here so that the other commands run where no web framework is installed.
    try:
        import uvicorn

        from endpoint.server import create_app
        from endpoint.server.connections import uvicorn_config
        from endpoint.server.loader import freeze_heap
    except ModuleNotFoundError as error:
        raise SetupError(f"the server needs {error.name}; install grammar-endpoint's dependencies") from None

    app = create_app(path, settings)

    class DrainingServer(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            if not self.should_exit:
                log.info(
                    "%s: running requests have %g s to end", signal.Signals(sig).name, settings.drain_time
                )
            super().handle_exit(sig, frame)

    server = DrainingServer(uvicorn_config(app, settings))
    failed = threading.Event()

    def after_loading() -> None:
        try:
            app.state.backend.wait()
        except Exception:
            failed.set()
            server.should_exit = True
            return
        freeze_heap()

    threading.Thread(target=after_loading, daemon=True).start()
    # After draining, uvicorn raises the signal again. Handling it makes a clean stop exit with 0.
    for number in _stop_signals():
        signal.signal(number, server.handle_exit)
    server.run([listener])
    return 1 if failed.is_set() or not server.started else 0
