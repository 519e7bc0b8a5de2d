"""Run as a program: loads a repository the way a host does, and answers the payloads on stdin."""

import importlib.util
import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor


def load(host, folder):
    name = "handler.EndpointHandler" if host == "toolkit" else "handler"
    spec = importlib.util.spec_from_file_location(name, f"{folder}/handler.py")
    module = importlib.util.module_from_spec(spec)
    # hf-serve does neither.
    if host == "toolkit":
        sys.path.insert(0, folder)
        sys.modules[name] = module
    spec.loader.exec_module(module)
    return module.EndpointHandler(folder)


def check_serialisable(value):
    """What the toolkit's orjson would refuse or turn into null, and hf-serve's encoder would refuse."""
    if type(value) is dict:
        assert all(type(key) is str for key in value), value
        value = [*value, *value.values()]
    if type(value) is list:
        for part in value:
            check_serialisable(part)
    elif type(value) is str:
        value.encode()
    elif type(value) is int:
        assert -(2**63) <= value < 2**64, value
    else:
        assert value is None or type(value) is bool or (type(value) is float and math.isfinite(value)), value


def answer(host, handler, payload):
    try:
        # The toolkit calls on a worker thread, and hf-serve on the thread that built the handler.
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(handler, payload).result() if host == "toolkit" else handler(payload)
    except ValueError as error:
        reply = {"error": str(error)}
    check_serialisable(reply)
    return reply


if __name__ == "__main__":
    host, folder = sys.argv[1:]
    handler = load(host, folder)
    replies = {name: answer(host, handler, payload) for name, payload in json.load(sys.stdin).items()}
    print(json.dumps(replies | {"package": sys.modules["endpoint"].__file__, "modules": list(sys.modules)}))
