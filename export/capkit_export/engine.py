"""Build a TensorRT engine from an ONNX graph, in a process of its own."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from capkit_export.tensorrt_api import TensorRTError

_MAX_SMALL_BATCH = 8
_ERROR_LINES_SHOWN = 15


@dataclass(frozen=True)
class BuildJob:
    """All that the builder's process is told."""

    library: str  # "tensorrt" or "tensorrt_rtx"
    graph: str  # the ONNX file to read
    engine: str  # the file to write
    max_batch: int
    capability: int  # 80 for an A100
    device: int | None  # the GPU to build on. Only TensorRT-RTX can do without one
    timing_cache: str | None = None  # a file in which TensorRT keeps its timings between builds
    plugins: bool = False  # whether the graph has plugin nodes


class Profile(NamedTuple):
    """A range of batch sizes that an engine accepts. TensorRT tunes it for the optimal size alone."""

    smallest: int
    optimal: int
    largest: int


def profiles(max_batch: int) -> list[Profile]:
    """Return an engine's optimization profiles: one tuned for a single photo, and one for the largest batch."""
    if max_batch <= _MAX_SMALL_BATCH:
        return [Profile(1, 1, max_batch)]
    return [Profile(1, 1, _MAX_SMALL_BATCH), Profile(_MAX_SMALL_BATCH + 1, max_batch, max_batch)]


def run_module(module: str, job: str, name: str, only_gpu: int | None = None, timeout: float | None = None) -> str:
    """Run `python -m module` with `job` as its standard input, and return its standard output.

    `name` describes the work in the error that is raised if the process fails. With `only_gpu`, the process sees that
    GPU alone, as its GPU 0. It is killed after `timeout` seconds.
    """
    environment = dict(os.environ)
    # With `python -P`, the child then finds modules where this process does, and not in the user's folder.
    environment["PYTHONPATH"] = os.pathsep.join(folder for folder in sys.path if folder)
    environment["TRITON_INTERPRET"] = "0"  # plugins are compiled, never interpreted
    if only_gpu is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[only_gpu] if visible else str(only_gpu)

    command = [sys.executable, "-P", "-m", module]
    try:
        child = subprocess.run(
            command, input=job, capture_output=True, text=True, errors="replace", env=environment, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise TensorRTError(f"{name} did not end within {timeout:g} seconds.") from None
    if child.returncode == 0:
        return child.stdout
    ending = "failed" if child.returncode == 1 else f"crashed (status {child.returncode})"
    last_lines = child.stderr.strip().splitlines()[-_ERROR_LINES_SHOWN:]
    raise TensorRTError("\n".join([f"{name} {ending}.", *last_lines]))


def build_engine(job: BuildJob) -> None:
    """Write `job.engine`, or raise TensorRTError. The builder can crash, so it runs in a process of its own."""
    name = f"On {Path(job.graph).name}, TensorRT's builder"
    run_module("capkit_export.builder", json.dumps(asdict(job)), name, only_gpu=job.device)
