"""The `info` command: which parts of capkit work on this machine, and why the others do not.

A library that imports may still fail at its first launch, so each part is tried on one tiny computation. No model
is loaded, which keeps this quick.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from capkit.artifacts.engines import EnginePlan, plan_engines
from capkit.errors import CapkitError, UnavailableError
from capkit.metrics import java
from capkit.runtime.backends.cuda import CudaDevice
from capkit.runtime.backends.fused_probe import require_triton, summarize_error
from capkit.runtime.backends.graph import HostDevice
from capkit.runtime.backends.onnx import REINSTALL
from capkit.runtime.backends.onnx_probe import (
    PROBE_INPUT,
    PROBE_WEIGHT,
    require_onnx_works,
    require_probe_result,
    write_probe_graph,
)
from capkit.runtime.backends.trt import tensorrt_errors
from capkit.utils.cache import cache_folder
from capkit.utils.devices import gpu_index, gpus, require_driver_for, torch_device
from capkit.utils.system import Hardware, describe_hardware, versions
from capkit_export.engine import BuildJob, build_engine
from capkit_export.execution import Engine
from capkit_export.tensorrt_api import open_tensorrt


@dataclass(frozen=True)
class Part:
    """Whether one runtime or metric works on this machine."""

    works: bool
    problem: str | None  # why it does not, and how to fix that


@dataclass(frozen=True)
class MachineInfo:
    """What `capkit info` reports."""

    hardware: Hardware
    versions: dict[str, str]
    cache: str
    parts: dict[str, Part]


def _first_gpu() -> str:
    if not gpus():
        raise UnavailableError("This machine has no NVIDIA GPU or driver.")
    return "cuda:0"


def _try_torch(on_gpu: bool) -> None:
    device = torch_device(_first_gpu()) if on_gpu else "cpu"
    import torch

    matmul = torch.tensor(PROBE_INPUT, device=device) @ torch.tensor(PROBE_WEIGHT, device=device)
    require_probe_result("torch", (matmul + matmul.max()).tolist())


def _try_onnx(on_gpu: bool) -> None:
    if {"onnxruntime", "onnxruntime-gpu"} <= versions().keys():
        raise UnavailableError(f"onnxruntime and onnxruntime-gpu are both installed, in one folder. Run: {REINSTALL}.")
    if on_gpu:
        require_driver_for("onnxruntime")  # before the bindings' own check, whose fix would not be enough
    require_onnx_works(CudaDevice(gpu_index(_first_gpu())) if on_gpu else HostDevice())


def _try_fused() -> None:
    require_triton(torch_device(_first_gpu()))


def _build_probe_engine(folder: Path, plan: EnginePlan) -> Path:
    engine = folder / "probe.engine"
    job = BuildJob(
        library=plan.target.library,
        graph=str(write_probe_graph(folder)),
        engine=str(engine),
        max_batch=1,
        capability=plan.target.capability,
        device=plan.device,
    )
    with tensorrt_errors():
        build_engine(job)
    return engine


def _try_tensorrt(folder: Path) -> None:
    """Build an engine on the GPU, and run it there."""
    device = _first_gpu()
    plan = plan_engines(None, device)
    memory = CudaDevice(gpu_index(device))
    path = _build_probe_engine(folder, plan)
    input_address = memory.allocate(PROBE_INPUT.nbytes)
    output_address = memory.allocate(PROBE_INPUT.nbytes)
    inputs = [("pixels", "float32", (1, 2), input_address)]
    outputs = [("result", "float32", (1, 2), output_address)]
    result = np.empty_like(PROBE_INPUT)
    with tensorrt_errors():
        engine = Engine(open_tensorrt(plan.target.library), path, 1, folder / "kernels")
        enqueue = engine.bind([*inputs], [*outputs], memory.allocate(engine.scratch_size), memory.stream)
        memory.upload({input_address: PROBE_INPUT})
        enqueue()
        memory.download({output_address: result})
    require_probe_result("TensorRT", result.tolist())


def _try_building_without_a_gpu(folder: Path) -> None:
    _build_probe_engine(folder, plan_engines("sm80", "cpu"))


def _outcome_of(trial: Callable[[], None]) -> Part:
    try:
        trial()
    except CapkitError as error:
        return Part(works=False, problem=str(error))
    except Exception as error:  # a broken installation can raise anything, and finding one is this command's job
        return Part(works=False, problem=f"{type(error).__name__}: {summarize_error(error)}")
    return Part(works=True, problem=None)


def examine_machine() -> MachineInfo:
    """Describe this machine, and try each part of capkit on it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        trials: dict[str, Callable[[], None]] = {
            "torch on the CPU": partial(_try_torch, on_gpu=False),
            "onnx on the CPU": partial(_try_onnx, on_gpu=False),
            "torch on a GPU": partial(_try_torch, on_gpu=True),
            "onnx on a GPU": partial(_try_onnx, on_gpu=True),
            "fused": _try_fused,
            "trt, export --trt": partial(_try_tensorrt, folder),
            "export --trt --arch": partial(_try_building_without_a_gpu, folder),
            "METEOR": partial(java.require, "METEOR"),
            "SPICE": partial(java.require, "SPICE"),
        }
        parts = {name: _outcome_of(trial) for name, trial in trials.items()}
    return MachineInfo(describe_hardware(), versions(), str(cache_folder()), parts)
