"""Imports point one way, and the package stays easy to find one's way in."""

import ast
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "endpoint"
PLAIN = {"errors", "events", "files", "json_text", "request", "settings", "values"}
# A part may import the parts in the rows above its own.
LAYERS = [
    PLAIN,
    {"grammar", "dialects", "client", "affinity", "calibration"},
    {"decoding", "kernels"},
    {"layers"},
    {"model", "processors"},
    {"prompt"},
    {"runners", "tools", "probabilities"},
    {"engine", "reasoning"},
    {"prepare", "answer", "decisions"},
    {"service"},
    {"handler", "server"},
    {"cli"},
    {"__init__", "__main__"},
]
ROW = {part: row for row, parts in enumerate(LAYERS) for part in parts}
# These must start quickly, or run where no model does.
WITHOUT_TORCH = PLAIN | {"dialects", "client", "affinity", "grammar", "calibration"}
# A web framework would break the stock Inference Endpoints host.
WEB = {"fastapi", "starlette", "uvicorn", "pydantic", "ray"}
WITH_WEB = {"server", "cli", "affinity"}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def imports(tree):
    """Dotted names, each with what is taken from it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(name):
    top, _, rest = name.partition(".")
    return rest.partition(".")[0] if top == "endpoint" else None


def test_every_part_has_a_layer():
    assert {part_of(name) for name in MODULES} == ROW.keys()


def test_each_part_imports_only_the_layers_below_it():
    wrong = []
    for name, tree in MODULES.items():
        own = part_of(name)
        for imported in imports(tree):
            other = part_of(imported)
            if other not in ROW or other == own or {own, other} <= PLAIN:
                continue
            if ROW[other] >= ROW[own]:
                wrong.append(f"{name} imports {imported}")
    assert not wrong


def test_no_modules_import_each_other_in_a_circle():
    needs = defaultdict(set)
    for name, tree in MODULES.items():
        for imported in imports(tree):
            needs[name] |= {imported, imported.rpartition(".")[0]} & MODULES.keys()
    order = list(TopologicalSorter(needs).static_order())
    assert order.index("endpoint.service") < order.index("endpoint.handler")


@pytest.mark.parametrize(
    ("libraries", "parts"), [({"torch", "transformers"}, WITHOUT_TORCH), (WEB, ROW.keys() - WITH_WEB)]
)
def test_heavy_libraries_stay_out_of_the_parts_that_must_do_without(libraries, parts):
    wrong = [
        f"{name} imports {imported}"
        for name, tree in MODULES.items()
        for imported in imports(tree)
        if part_of(name) in parts and imported.partition(".")[0] in libraries
    ]
    assert not wrong


def test_no_folder_has_more_than_sixteen_modules():
    sizes = Counter(name.rpartition(".")[0] for name in MODULES if not name.endswith("__init__"))
    assert {folder: size for folder, size in sizes.items() if size > 16} == {}
