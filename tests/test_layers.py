import ast

from tests.support import ROOT

# Each may import only those before it. docs/architecture.md describes them.
LAYERS = [
    *("capkit_kernels", "capkit_export"),
    *(f"capkit.{name}" for name in ("errors", "files", "checkpoints", "config", "progress", "gpus", "team", "data")),
    *(f"capkit.{name}" for name in ("machine", "metrics", "models", "vision", "decoding", "runtime", "exporting")),
    *(f"capkit.{name}" for name in ("choice", "extraction", "api", "environment", "pictures", "evaluation")),
    *(f"capkit.{name}" for name in ("training", "bench", "cli")),
]


def layer_of(module):
    return next((index for index, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}.")), -1)


def test_imports_run_one_way():
    backward = []
    for home, package in ((ROOT, "capkit"), (ROOT / "kernels", "capkit_kernels"), (ROOT / "export", "capkit_export")):
        for path in set((home / package).rglob("*.py")) - set((ROOT / "capkit").glob("__*__.py")):
            own = layer_of(".".join(path.relative_to(home).with_suffix("").parts))
            assert own >= 0, f"{path} is in no layer"
            imports = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom))
            backward += [(path.name, node.module) for node in imports if layer_of(node.module) > own]
    assert backward == []
