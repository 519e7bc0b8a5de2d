"""Uses everything that a release offers, and lists the names that it saw.

tests/data/released.json is this program's output in a checkout of the last release:
python -m tests.deploy.released FOLDER
"""

import contextlib
import dataclasses
import inspect
import io
import json
import pkgutil
import re
import sys
from pathlib import Path

import endpoint
from endpoint.cli import main
from endpoint.request.options import OPTIONS
from endpoint.settings import Settings
from tests import tiny
from tests.server import running

MODULES = ("handler", "endpoint.handler", "endpoint.events", "endpoint.client", "endpoint.settings")
NAMES = ("endpoint.server.create_app", "endpoint.affinity.proxy_middleware")
COMMANDS = ("generate", "serve", "check", "pack", "eval", "bench")
CHAT = [{"role": "system", "content": "red"}, {"role": "user", "content": "hello"}]
BITS = "root ::= [01] [01] [01]?"
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
FLAG_GRAMMAR = {"type": "json", "value": FLAG | {"additionalProperties": False}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": FLAG_GRAMMAR["value"]}}
# Between them, their replies have every field.
PAYLOADS = [
    {"inputs": ["red", CHAT], "num_return_sequences": 2},
    {"inputs": "red", "details": True, "top_n_tokens": 2, "decoder_input_details": True},
    {"inputs": "red", "temperature": 1, "best_of": 3, "details": True},
    {"inputs": "red", "response_style": "prediction"},
    {"inputs": "red", "grammar": BITS, "alignment": "exact"},
    {"inputs": "red", "grammar": {"type": "choice", "value": ["car", "bus"]}, "probabilities": True},
    {"inputs": "red", "grammar": FLAG_GRAMMAR, "probabilities": True, "max_new_tokens": 100},
    {"inputs": "red", "tools": [TOOL], "tool_choice": "required", "max_new_tokens": 200},
]
SHORT = {"max_new_tokens": 4, "seed": 1}
COMPLETION = {"model": "any", "prompt": "red car", "max_tokens": 4, "seed": 1}
# None stands for a GET.
ROUTES = {
    **{route: {"inputs": "red", "parameters": SHORT} for route in ("/predict", "/invocations", "/v1", "/")},
    "/generate": {"inputs": "red", "parameters": SHORT | {"details": True}},
    "/generate_stream": {"inputs": "red", "parameters": SHORT},
    "/tokenize": {"inputs": "red car"},
    "/chat_tokenize": {"model": "any", "messages": CHAT},
    "/v1/chat/completions": {"model": "any", "messages": CHAT, "max_tokens": 4, "seed": 1, "logprobs": True},
    "/v1/responses": {"model": "any", "input": "red", "max_output_tokens": 4, "seed": 1},
    "/v1/completions": COMPLETION | {"echo": True, "logprobs": 1},
    "/v1/engines/codegen/completions": COMPLETION,
    "/worker_generate_stream": {"prompt": "red", "temperature": 0, "max_new_tokens": 4},
    "/worker_get_status": {},
    "/alignment/reset": {},
    **dict.fromkeys(["/v1/models", "/copilot_internal/v2/token", "/health", "/ping", "/info"]),
    **dict.fromkeys(["/metrics", "/docs", "/openapi.json", "/playground"]),
}


def signature(function):
    """Each parameter's place, if it may be given by place, and its default."""
    found = {}
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        by_place = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        found[parameter.name] = {"place": place} if by_place else {}
        if parameter.default is not parameter.empty:
            found[parameter.name]["default"] = repr(parameter.default)
    return found


def outline(thing):
    if not inspect.isclass(thing):
        return signature(thing)
    methods = inspect.getmembers(thing, inspect.isfunction)
    return {name: signature(method) for name, method in methods if name[0] != "_" or name == "__init__"}


def python_names():
    names = [*NAMES, *(f"endpoint.{name}" for name in endpoint.__all__), "handler.EndpointHandler"]
    for module in MODULES:
        members = vars(pkgutil.resolve_name(module)).items()
        own = [name for name, member in members if getattr(member, "__module__", None) == module]
        names += [f"{module}.{name}" for name in own if name[0] != "_"]
    return {name: outline(pkgutil.resolve_name(name)) for name in names}


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return dict.fromkeys(re.findall(r"^  (--?[a-z][\w-]*)", printed.getvalue(), re.MULTILINE), True)


def fields(value, place=""):
    """The path to every key, whatever the values are and however long the lists."""
    if isinstance(value, list):
        return {path: True for part in value for path in fields(part, f"{place}[]")}
    found = {}
    # The keys of these are tokens or adapters, and warnings come and go with the sample.
    if isinstance(value, dict) and not place.endswith(("top_logprobs[]", "adapter_fingerprints")):
        for name in sorted(value.keys() - {"warnings"}):
            found |= {f"{place}.{name}": True} | fields(value[name], f"{place}.{name}")
    return found


def through_the_handler(folder):
    with endpoint.EndpointHandler(folder, device="cpu") as handler:
        replies = [fields(handler(SHORT | payload)) for payload in PAYLOADS]
        return {"replies": replies, "info": fields(handler.info())}


def through_the_server(folder):
    found = {}
    with running.serve(folder, device="cpu") as server:
        paths = server.app.openapi()["paths"]
        found["routes"] = {path: dict.fromkeys(methods, True) for path, methods in paths.items()}
        for route, body in ROUTES.items():
            answer = server.call(route, body)
            found[route] = {"status": answer.status}
            if route == "/metrics":
                names = re.findall(r"^# TYPE (\w+(?<!_created)) (\w+)", answer.body.decode(), re.MULTILINE)
                found[route]["metrics"] = dict(names)
            elif route == "/generate_stream":
                found[route]["body"] = fields(answer.events)
            elif route == "/worker_generate_stream":
                found[route]["body"] = fields(answer.frames)
            elif answer.body[:1] in (b"{", b"[") and route != "/openapi.json":
                found[route]["body"] = fields(answer.json)
    return found


def options():
    found = {}
    for option in OPTIONS:
        for dialect in option.dialects:
            found.setdefault(dialect, {}).update(dict.fromkeys((option.name, *option.aliases), True))
    return found


def describe(folder):
    model = tiny.save(folder)
    return {
        "python": python_names(),
        "settings": json.loads(json.dumps(dataclasses.asdict(Settings()))),
        "flags": {command: flags(command) for command in COMMANDS},
        "options": options(),
        "handler": through_the_handler(model),
        "server": through_the_server(model),
    }


if __name__ == "__main__":
    print(json.dumps(describe(Path(sys.argv[1])), separators=(",", ":")))
