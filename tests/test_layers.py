"""Imports point one way."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "endpoint"
PLAIN = {
    "constraint",
    "defaults",
    "errors",
    "events",
    "files",
    "messages",
    "request",
    "settings",
    "tooling",
    "values",
}
MAY_IMPORT = dict.fromkeys(PLAIN, PLAIN) | {
    "dialects": PLAIN,
    "decoding": PLAIN,
    "native": set(),
    "model": PLAIN | {"decoding", "native"},
    "tools": PLAIN | {"model", "decoding"},
    "engine": PLAIN | {"model", "decoding", "native"},
    "service": PLAIN | {"model", "decoding", "tools", "engine"},
    "handler": PLAIN | {"service", "dialects"},
}
PARTS = {path.stem for path in PACKAGE.iterdir()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_each_layer_imports_only_those_below_it():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for top, *rest in imports(path) if layer in MAY_IMPORT else ():
            upward = top == "endpoint" and rest and rest[0] in PARTS - MAY_IMPORT[layer] - {layer}
            heavy = top in ("torch", "transformers") and layer in PLAIN | {"dialects"}
            if upward or heavy or top in ("fastapi", "starlette", "uvicorn"):
                wrong.append((path.name, top, *rest))
    assert not wrong
