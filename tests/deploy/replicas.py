"""Run as a program, in a network namespace: starts `endpoint serve --replicas` and puts it to work."""

import fcntl
import http.client
import json
import os
import re
import secrets
import socket
import struct
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psutil

BITS = {"grammar": "root ::= [01]{5}", "max_new_tokens": 8}
PROMPTS = [f"prompt {number}" for number in range(24)]
LONG = {"grammar": 'root ::= "0"{5000}', "alignment": "mask", "max_new_tokens": 900, "max_time": 120}


def raise_loopback():
    """A new namespace starts with it down."""
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, seconds=120, pause=0.1):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


@contextmanager
def started(*arguments, ready):
    """Yields the process once it has printed `ready`. Afterwards it must stop and leave nothing running."""
    with tempfile.NamedTemporaryFile() as log:
        process = psutil.Popen([sys.executable, "-u", "-m", *arguments], stdout=log, stderr=log)

        def printed():
            with open(log.name, errors="replace") as file:
                return file.read()

        try:
            until(lambda: ready in printed() or process.poll() is not None, 240)
            assert process.poll() is None
            yield process
        finally:
            family = [process, *process.children(recursive=True)] if process.poll() is None else []
            with suppress(psutil.Error):
                process.terminate()
                process.wait(60)
            psutil.wait_procs(family, 15)
            left = [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
            for each in left:
                each.kill()
            print(printed()[-6000:])
        assert not left, left


def serving(folder, port, *flags):
    return started("endpoint", "serve", "--model", folder, "--port", str(port), *flags, ready="are ready")


@contextmanager
def posted(port, body, route="/", **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=90)) as connection:
        connection.request("POST", route, json.dumps(body), headers)
        yield connection.getresponse()


def stream(port, prompt, options, on_token=lambda replica: None):
    """The replica's name, and the text or None if the stream broke off. A stream that hangs raises."""
    with posted(port, {"inputs": prompt, "stream": True, **options}) as response:
        assert response.status == 200, response.read()
        replica, text = response.headers["x-replica"], ""
        with suppress(http.client.IncompleteRead, ConnectionError):
            for line in response:
                if line.startswith(b"data:"):
                    event = json.loads(line[5:])
                    text += event["token"]["text"]
                    on_token(replica)
                    if event["details"]:
                        assert text == event["generated_text"]
                        return replica, text
        return replica, None


def check_affinity(port):
    homes = {}
    for prompt in PROMPTS * 2:
        replica, text = stream(port, prompt, BITS)
        assert re.fullmatch("[01]{5}", text)
        assert homes.setdefault(prompt, replica) == replica
    assert len(set(homes.values())) == 2


def change_adapter(port, action, name, path=None):
    body = {"lora_name": name, "lora_path": path}
    with posted(port, body, f"/v1/{action}_lora_adapter", authorization="Bearer admin") as response:
        return response.status, json.load(response)


def weights_by_replica(port, model):
    """The digest of the weights that answer to `model` on both replicas, or the status of a refusal."""
    found = {}

    def both_answered():
        for prompt in PROMPTS[:8]:
            body = {"prompt": f"{prompt} {time.monotonic()}", "model": model, "max_tokens": 1}
            with posted(port, body, "/v1/completions") as response:
                weights = json.load(response).get("system_fingerprint", response.status)
                assert found.setdefault(response.headers["x-replica"], weights) == weights
        return len(found) == 2

    until(both_answered, 240, pause=1)
    return found


def check_adapter_changes(port):
    """Returns the digest of the adapter "live". The adapter "gone" has been unloaded."""
    replicas = weights_by_replica(port, "base").keys()
    for name, path in (("gone", "sql"), ("live", "poems")):
        status, reply = change_adapter(port, "load", name, path)
        assert status == 200, reply
        # The same replicas, so none was restarted for it.
        assert weights_by_replica(port, name) == dict.fromkeys(replicas, reply["fingerprint"])
    assert change_adapter(port, "load", "live", "model")[0] == 400
    assert change_adapter(port, "unload", "gone")[0] == 200
    assert weights_by_replica(port, "gone") == dict.fromkeys(replicas, 404)
    return reply["fingerprint"]


def two_replicas(folder):
    port = free_port()
    admin = ("--adapter-folder", os.path.dirname(folder), "--admin-key", "admin")
    with serving(folder, port, "--replicas", "2", *admin) as server:
        fingerprint = check_adapter_changes(port)
        check_affinity(port)
        with posted(
            port, {"messages": [{"role": "user", "content": "hi"}], **BITS}, "/v1/chat/completions"
        ) as r:
            assert re.fullmatch("[01]{5}", json.load(r)["choices"][0]["message"]["content"])
        with posted(port, {"inputs": "hi", "grammar": "root ::= ("}) as response:
            assert response.status == 422

        # Two long streams on each replica. One replica is killed once both have begun to answer.
        long = {}
        for number in range(24):
            with posted(port, {"inputs": f"long {number}", **LONG, "max_new_tokens": 1}) as response:
                long[response.headers["x-replica"]] = f"long {number}"
        replicas = [each for each in server.children(recursive=True) if is_replica(each)]
        assert len(long) == len(replicas) == 2
        begun = [threading.Event() for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            running = [
                pool.submit(stream, port, prompt, LONG, lambda _, event=event: event.set())
                for prompt, event in zip([*long.values()] * 2, begun, strict=True)
            ]
            assert all(event.wait(60) for event in begun)
            replicas[0].kill()
            results = [each.result() for each in running]
        assert sorted(text is None for _, text in results) == [False, False, True, True], results
        (dead,) = {replica for replica, text in results if text is None}
        for prompt in PROMPTS:
            replica, text = stream(port, prompt, BITS)
            assert replica != dead and re.fullmatch("[01]{5}", text)

        # The replica that takes its place starts with the changes.
        assert list(weights_by_replica(port, "live").values()) == [fingerprint] * 2
        assert list(weights_by_replica(port, "gone").values()) == [404] * 2
    assert server.returncode == 0


def existing_cluster(folder):
    port, head = free_port(), free_port()
    # Ray starts no cluster without a token, and the command needs the same one to join it.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    flags = ["--head", "--block", f"--port={head}", "--include-dashboard=false", "--disable-usage-stats"]
    with started("ray.scripts.scripts", "start", *flags, ready="--block") as cluster:
        bounds = ["--replicas", "2", "--max-replicas", "3", "--cpus-per-replica", "0.5"]
        with serving(folder, port, *bounds, "--ray-address", f"127.0.0.1:{head}"):
            check_affinity(port)
        assert cluster.poll() is None
        until(lambda: not any(map(is_replica, cluster.children(recursive=True))))


def is_replica(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline()).startswith("ray::ServeReplica")


if __name__ == "__main__":
    scenario, model, isolated = sys.argv[1:]
    if isolated == "True":
        raise_loopback()
    # Ray's socket paths must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as scratch:
        # Without a cluster's config in its home, Ray asks the clouds' metadata addresses where it runs.
        with open(os.path.join(scratch, "ray_bootstrap_config.yaml"), "w") as config:
            config.write("provider: {type: local}\n")
        os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
        os.environ.update(
            HOME=scratch,
            RAY_TMPDIR=scratch,
            RAY_worker_niceness="0",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        )
        {"two_replicas": two_replicas, "existing_cluster": existing_cluster}[scenario](model)
