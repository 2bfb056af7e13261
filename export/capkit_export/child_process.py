"""Run work that can crash in a Python process of its own."""

import os
import subprocess
import sys

from capkit_export.tensorrt_api import TensorRTError

_ERROR_LINES_SHOWN = 15


def child_environment() -> dict[str, str]:
    """Return an environment in which `python -P` finds modules where this process does, not in the user's folder."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(folder for folder in sys.path if folder)}


def run_module(module: str, job: str, name: str, only_gpu: int | None = None, timeout: float | None = None) -> str:
    """Run `python -m module` with `job` as its standard input, and return its standard output.

    `name` describes the work in the error that is raised if the process fails. With `only_gpu`, the process sees that
    GPU alone, as its GPU 0. It is killed after `timeout` seconds.
    """
    environment = child_environment()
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
