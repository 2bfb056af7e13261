"""What this machine has, and which parts of capkit work on it."""

import importlib.metadata
import platform
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from capkit import __version__
from capkit.config import BUNDLED_MODEL
from capkit.data.prefetch import usable_cores
from capkit.errors import CapkitError, UnavailableError
from capkit.exporting.engines import plan_engines
from capkit.runtime.choice import Request, open_runtime
from capkit.runtime.gpus import gpus
from capkit.runtime.onnx import REINSTALL
from capkit.runtime.pipeline import Pipeline

_PACKAGES = (
    *("torch", "triton", "transformers", "onnxruntime", "onnxruntime-gpu"),
    *("tensorrt-cu13", "tensorrt-cu12", "tensorrt-rtx-cu13", "ctranslate2"),
)


def describe_hardware() -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError):
        if named := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            cpu = named[1]
    return {"cpu": cpu, "cores": usable_cores(), "gpus": [f"{gpu.name} (sm{gpu.capability})" for gpu in gpus()]}


def versions() -> dict[str, str]:
    found = {"capkit": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _try_runtime(name: str, device: str | None) -> None:
    if name == "onnx" and {"onnxruntime", "onnxruntime-gpu"} <= versions().keys():
        raise UnavailableError(f"onnxruntime and onnxruntime-gpu are both installed, in one folder. Run: {REINSTALL}.")
    runtime = open_runtime(Request(Pipeline(None, BUNDLED_MODEL), None, name, device))
    if runtime.device != "cpu":
        runtime.load("step")  # only loading a graph shows whether ONNX Runtime finds CUDA's libraries


def findings() -> dict[str, str | None]:
    """For each part, why it does not work, or None."""
    trials: dict[str, Callable[[], object]] = {
        "torch on the CPU": partial(_try_runtime, "torch", "cpu"),
        "onnx on the CPU": partial(_try_runtime, "onnx", "cpu"),
        "torch on a GPU": partial(_try_runtime, "torch", "cuda"),
        "onnx on a GPU": partial(_try_runtime, "onnx", "cuda"),
        "fused": partial(_try_runtime, "fused", None),
        "trt, export --trt": partial(plan_engines, None, None),
        "export --trt --arch": partial(plan_engines, "sm80", "cpu"),
    }
    found: dict[str, str | None] = {}
    for name, trial in trials.items():
        try:
            trial()
            found[name] = None
        except CapkitError as error:
            found[name] = str(error)
    return found
