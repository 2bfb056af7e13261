"""Imports follow the layers of docs/architecture.md, and torch loads only where it is needed."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# From the lowest to the highest. A module belongs to the longest name here that starts its own, and imports only from
# its own layer and lower ones. Choosing a runtime needs exports, which need the runtimes, so it sits above both.
LAYERS = [
    "capkit_kernels",
    "capkit_export",
    "capkit.errors",
    "capkit.utils",
    "capkit.registry",
    "capkit.migrations",
    "capkit.config",
    "capkit.features",
    "capkit.text",
    "capkit.media",
    "capkit.data",
    "capkit.hub",
    "capkit.metrics",
    "capkit.models",
    "capkit.extractors",
    "capkit.decoding",
    "capkit.runtime.interface",
    "capkit.artifacts.manifest",
    "capkit.runtime",
    "capkit.artifacts",
    "capkit.runtime.loading",
    "capkit.api",
    "capkit.visualization",
    "capkit.jobs",
    "capkit.evaluation",
    "capkit.training",
    "capkit.bench",
    "capkit.tasks",
    "capkit.serve",
    "capkit.cli",
    "capkit",  # the package's own __init__ and __main__
]

# Only these may load torch when they are imported. All other code imports them inside functions.
NEEDS_TORCH = (
    *("capkit_kernels.", "capkit_export.onnx_graph.tracing", "capkit_export.plugins."),
    *("capkit.models.", "capkit.extractors.", "capkit.decoding.step", "capkit.training."),
    *("capkit.bench.training", "capkit.bench.workload"),
    *("capkit.artifacts.graphs", "capkit.runtime.stages", "capkit.runtime.backends.eager"),
    *("capkit.runtime.backends.fused", "capkit.runtime.backends.capture"),
)


def find_modules():
    """Map each module's name to its file."""
    modules = {}
    for home, package in ((ROOT, "capkit"), (ROOT / "kernels", "capkit_kernels"), (ROOT / "export", "capkit_export")):
        for file in (home / package).rglob("*.py"):
            parts = file.relative_to(home).with_suffix("").parts
            modules[".".join(parts).removesuffix(".__init__")] = file
    return modules


MODULES = find_modules()


def layer_of(module):
    return max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len)


def is_import_call(node):
    if not isinstance(node, ast.Call) or not ast.unparse(node.func).endswith(("import_module", "__import__")):
        return False
    return isinstance(node.args[0], ast.Constant)


def imports_in(node, package, lazy=False):
    """Yield each module that the code imports, and whether that waits for a call or is only for type checkers."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, lazy) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        parent = resolve_name("." * node.level + (node.module or ""), package)
        for alias in node.names:
            child = f"{parent}.{alias.name}"
            if child != "capkit.__version__":
                yield (child if child in MODULES else parent), lazy
    elif is_import_call(node):
        yield resolve_name(node.args[0].value, package), lazy
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    lazy = lazy or is_for_types or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    for child in ast.iter_child_nodes(node):
        yield from imports_in(child, package, lazy)


def imports_of(module):
    file = MODULES[module]
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    return list(imports_in(ast.parse(file.read_bytes()), package))


IMPORTS = {module: imports_of(module) for module in MODULES}


@pytest.mark.parametrize(
    "source",
    [
        "import capkit.cli",
        "import os, capkit.cli as command",
        "from capkit import cli",
        "from capkit.cli.main import main",
        "from .. import cli",
        "from ..cli.main import main",
        "def later():\n    import capkit.cli",
        "importlib.import_module('capkit.cli')",
        "__import__('capkit.cli')",
    ],
)
def test_every_form_of_import_is_seen(source):
    imported = [module for module, _ in imports_in(ast.parse(source), "capkit.text") if module != "os"]
    assert "capkit.cli" in map(layer_of, imported)


def test_every_module_is_in_a_layer():
    assert {module for module in MODULES if layer_of(module) == "capkit"} == {"capkit", "capkit.__main__"}


def test_no_module_imports_from_a_higher_layer():
    wrong = [
        f"{module} imports {imported}"
        for module in MODULES
        for imported, _ in IMPORTS[module]
        if imported in MODULES and LAYERS.index(layer_of(imported)) > LAYERS.index(layer_of(module))
    ]
    assert wrong == []


def test_no_imports_run_in_a_circle():
    """Imports inside functions count too. A package's own __init__ may list its parts."""
    graph = {
        module: {imported for imported, _ in imports if imported in MODULES and not module.startswith(f"{imported}.")}
        for module, imports in IMPORTS.items()
    }
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def modules_that_load_torch():
    """Start from torch and its relatives, and add each module that imports one of those found at once."""
    eager = {
        module: {
            imported if imported in MODULES else imported.partition(".")[0] for imported, lazy in imports if not lazy
        }
        for module, imports in IMPORTS.items()
    }
    found = {"torch", "torchvision", "triton", "transformers"}
    while more := {module for module in MODULES.keys() - found if eager[module] & found}:
        found |= more
    return found & MODULES.keys()


def test_only_the_marked_code_loads_torch_when_imported():
    found = modules_that_load_torch()
    assert "capkit.models.captioner" in found
    assert sorted(module for module in found if not module.startswith(NEEDS_TORCH)) == []
