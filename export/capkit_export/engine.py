"""Build a TensorRT engine from an ONNX graph, in a process of its own, because the builder can crash."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from capkit_export.tensorrt_api import TensorRTError


@dataclass(frozen=True)
class BuildJob:
    library: str
    graph: str
    engine: str
    max_batch: int
    device: int | None = None  # the GPU to build on
    capability: int | None = None  # without a GPU, the one to build for, such as 80. Only TensorRT-RTX can
    timing_cache: str | None = None


def build_engine(job: BuildJob) -> None:
    # The child finds modules where this process does, and not in whichever folder the user happens to be.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", "capkit_export.builder", json.dumps(asdict(job))]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    if child.returncode:
        ending = "failed" if child.returncode == 1 else f"crashed (status {child.returncode})"
        log = "\n".join(child.stderr.strip().splitlines()[-15:])
        raise TensorRTError(f"TensorRT's builder {ending} on {Path(job.graph).name}. {log}".strip())
