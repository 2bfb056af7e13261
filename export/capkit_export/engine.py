"""Build a TensorRT engine from an ONNX graph, in a process of its own, because the builder can crash."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from capkit_export.tensorrt_api import TensorRTError

_SMALL_BATCHES = 8


@dataclass(frozen=True)
class BuildJob:
    library: str
    graph: str
    engine: str
    max_batch: int
    capability: int  # 80 for an A100
    device: int | None  # the GPU to build on. Only TensorRT-RTX can do without one
    timing_cache: str | None = None
    plugins: bool = False


def profiles(max_batch: int) -> list[tuple[int, int, int]]:
    """The least, the favoured and the largest batch of each profile. TensorRT tunes for the favoured one alone."""
    small = (1, 1, min(max_batch, _SMALL_BATCHES))
    return [small] if max_batch <= _SMALL_BATCHES else [small, (_SMALL_BATCHES + 1, max_batch, max_batch)]


def build_engine(job: BuildJob) -> None:
    # The child finds modules where this process does, and not in whichever folder the user happens to be.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "TRITON_INTERPRET": "0"}
    if job.device is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[job.device] if visible else str(job.device)
    command = [sys.executable, "-P", "-m", "capkit_export.builder", json.dumps(asdict(job))]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    if child.returncode:
        ending = "failed" if child.returncode == 1 else f"crashed (status {child.returncode})"
        log = "\n".join(child.stderr.strip().splitlines()[-15:])
        raise TensorRTError(f"TensorRT's builder {ending} on {Path(job.graph).name}. {log}".strip())
