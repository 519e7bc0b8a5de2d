"""Uses everything that a release offered, and describes what it saw.

tests/data/released-8a04faa.json is this program's output in a checkout of that commit:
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

import numpy as np
import torch

import endpoint
from endpoint.cli import main
from endpoint.settings import Settings
from tests import tiny
from tests.server import running

MODULES = ("handler", "endpoint.handler", "endpoint.events", "endpoint.client", "endpoint.settings")
NAMES = ("endpoint.server.create_app", "endpoint.affinity.proxy_middleware")
COMMANDS = ("generate", "serve", "check", "pack")
CHAT = [{"role": "system", "content": "red"}, {"role": "user", "content": "hello"}]
BITS = "root ::= [01] [01] [01]?"
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
FLAG_GRAMMAR = {"type": "json", "value": FLAG | {"additionalProperties": False}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": FLAG_GRAMMAR["value"]}}
# Between them they give every option of the payload but those for images.
PAYLOADS = [
    {"inputs": "hello"},
    {"inputs": CHAT, "do_sample": False, "repetition_penalty": 1.3, "max_time": 60},
    {"inputs": ["red", CHAT], "temperature": 0.7, "top_k": 20, "top_p": 0.9, "num_return_sequences": 2},
    {"inputs": "red car", "template": "raw", "min_p": 0.05, "typical_p": 0.9, "return_full_text": True},
    {"inputs": "red", "temperature": 1, "frequency_penalty": 1, "presence_penalty": 1, "min_new_tokens": 4},
    {"inputs": "red", "temperature": 1, "logit_bias": {"70": 6}, "stop": ["dd"], "truncate": 3},
    {"inputs": "red", "temperature": 1, "details": True, "top_n_tokens": 2, "decoder_input_details": True},
    {"inputs": "red", "temperature": 1, "best_of": 3, "adapter_id": "base"},
    {"inputs": "red", "n": 2, "response_style": "strings"},
    {"inputs": "red", "response_style": "prediction"},
    {"inputs": "red", "grammar": BITS, "n": 6},
    {"inputs": "red", "grammar": BITS, "n": 6, "alignment": "mask"},
    {"inputs": "red", "grammar": BITS, "n": 6, "alignment": "exact", "max_attempts": 5000},
    {"inputs": "red", "grammar": BITS, "n": 6, "alignment": "smc", "particles": 16},
    {
        "inputs": "red",
        "grammar": {"type": "choice", "value": ["car", "cart", "bus"]},
        "n": 5,
        "distinct": True,
    },
    {"inputs": "red", "grammar": {"type": "regex", "value": "[a-z]{3,5}"}, "temperature": 1},
    {"inputs": "red", "grammar": FLAG_GRAMMAR, "temperature": 1, "max_new_tokens": 100},
    {"inputs": "red", "tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    | {"max_new_tokens": 200},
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
    "/v1/completions": COMPLETION | {"echo": True, "logprobs": 1},
    "/v1/engines/codegen/completions": COMPLETION,
    "/worker_generate_stream": {"prompt": "red", "temperature": 0, "max_new_tokens": 4},
    "/worker_get_status": {},
    "/alignment/reset": {},
    **dict.fromkeys(["/v1/models", "/copilot_internal/v2/token", "/health", "/ping", "/info"]),
    **dict.fromkeys(["/metrics", "/docs", "/openapi.json", "/playground"]),
}
# These differ from one run to the next, so only their presence is recorded.
PASSING = {"id", "created", "expires_at", "model", "model_id", "model_names", "system_fingerprint"}


def save_model(folder):
    """Its weights come from NumPy, as a library may change how it draws them."""
    model, rng = tiny.make_model(), np.random.default_rng(0)
    for name, weight in sorted(model.named_parameters()):
        if "norm" not in name:
            weight.data = torch.from_numpy(rng.normal(0, 0.2, weight.shape)).float()
    return tiny.save(folder, model)


def signature(function):
    """Each parameter's place, if it may be given by place, and its default."""
    found = {}
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        by_place = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        found[parameter.name] = {"default": repr(parameter.default)} | ({"place": place} if by_place else {})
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


def steady(value):
    if isinstance(value, dict):
        passing = {name for name in PASSING & value.keys() if name != "id" or isinstance(value[name], str)}
        return {name: True if name in passing else steady(part) for name, part in value.items()}
    return [steady(part) for part in value] if isinstance(value, list | tuple) else value


def keys(value):
    return {name: keys(part) for name, part in value.items()} if isinstance(value, dict) else True


def through_the_handler(folder):
    with endpoint.EndpointHandler(folder, device="cpu") as handler:
        replies = [handler({"max_new_tokens": 8, "seed": 1} | payload) for payload in PAYLOADS]
        events = list(handler.stream({"inputs": "red", "temperature": 1} | SHORT))
        handler.reset_alignment()
        described = [[type(event).__name__, getattr(event, "text", None)] for event in events]
        return {"replies": steady(replies), "events": described, "info": keys(handler.info())}


def through_generate(folder):
    model, tokenizer = tiny.AutoModelForCausalLM.from_pretrained(folder), tiny.make_tokenizer()
    found = {}
    for kind in (endpoint.GrammarLogitsProcessor, endpoint.AlignedLogitsProcessor):
        processor, inputs = kind(BITS, tokenizer), tokenizer("red", return_tensors="pt")
        output = model.generate(**inputs, logits_processor=[processor], max_new_tokens=6, do_sample=False)
        processor.reset()
        found[kind.__name__] = output[0].tolist()
    return found


def through_the_server(folder):
    found = {}
    with running.serve(folder, device="cpu") as server:
        for route, body in ROUTES.items():
            answer = server.call(route, body)
            found[route] = {"status": answer.status}
            if route == "/metrics":
                names = re.findall(
                    r"^# TYPE ((?:tgi|endpoint)_\w+) (\w+)", answer.body.decode(), re.MULTILINE
                )
                found[route]["metrics"] = dict(names)
            elif route == "/info":
                found[route]["keys"] = keys(answer.json)
            elif route == "/generate_stream":
                found[route]["body"] = steady(answer.events)
            elif route == "/worker_generate_stream":
                found[route]["body"] = answer.frames[-1]
            elif answer.body[:1] in (b"{", b"[") and route != "/openapi.json":
                found[route]["body"] = steady(answer.json)
    return found


def describe(folder):
    model = save_model(folder)
    return {
        "python": python_names(),
        "settings": json.loads(json.dumps(dataclasses.asdict(Settings()))),
        "flags": {command: flags(command) for command in COMMANDS},
        "handler": through_the_handler(model),
        "generate": through_generate(model),
        "server": through_the_server(model),
    }


if __name__ == "__main__":
    print(json.dumps(describe(Path(sys.argv[1])), separators=(",", ":")))
