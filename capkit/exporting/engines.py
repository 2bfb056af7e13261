"""Add TensorRT engines to an export."""

import logging
import re
from dataclasses import dataclass

from capkit.config import Precision
from capkit.errors import CapkitError, UnavailableError
from capkit.exporting.manifest import EngineSet, EngineTarget, Export, StoredFile
from capkit.files import remove
from capkit.runtime.choice import resolve_device
from capkit.runtime.gpus import gpus
from capkit_export.engine import BuildJob, build_engine
from capkit_export.tensorrt_api import TensorRT, TensorRTError, host_platform, installed_libraries

log = logging.getLogger(__name__)

ENGINES_FOLDER = "engines"


@dataclass(frozen=True)
class EnginePlan:
    target: EngineTarget
    device: int | None  # None builds without a GPU


def plan_engines(arch: str | None, device: str | None) -> EnginePlan:
    """Settle what will build the engines, and for which GPU, before any long work."""
    if arch and not re.fullmatch(r"sm_?\d{2,3}", arch.lower()):
        raise CapkitError(f"--arch takes a GPU architecture, such as sm80 for an A100, not {arch!r}.")
    place, libraries = resolve_device(device), installed_libraries()
    index = None if place == "cpu" else int(place.partition(":")[2])
    capability = int(arch[2:].lstrip("_")) if arch else None
    if index is not None and capability in (None, gpus()[index].capability):
        if not libraries:
            raise UnavailableError("TensorRT is not installed. In capkit's folder, run: pip install '.[trt]'")
        library, capability = libraries[0], gpus()[index].capability
    elif capability is None:
        raise UnavailableError("There is no GPU to build for. Build on the target, or name it: --arch sm80 is an A100.")
    elif "tensorrt_rtx" not in libraries:
        raise UnavailableError(
            f"Only TensorRT-RTX builds for {arch} without that GPU. In capkit's folder, run: pip install '.[trt-rtx]'"
        )
    else:
        library, index = "tensorrt_rtx", None
    try:
        return EnginePlan(EngineTarget(library, TensorRT(library).version, capability, host_platform()), index)
    except TensorRTError as error:
        raise UnavailableError(str(error)) from None


def add_engines(export: Export, precision: Precision, plan: EnginePlan) -> Export:
    target, files = plan.target, {}
    name = f"{precision}-sm{target.capability}-{target.library}-{target.version}-{target.platform}"
    folder = export.folder / ENGINES_FOLDER / name
    remove(folder)
    folder.mkdir(parents=True)
    for stage in export.manifest.graphs[precision].stages:
        log.info("Building the %s's engine with %s.", stage, target)
        engine = folder / f"{stage}.engine"
        graph = export.graph(precision, stage).path
        aim = target.capability if plan.device is None else None
        try:
            build_engine(BuildJob(target.library, str(graph), str(engine), export.manifest.max_batch, plan.device, aim))
        except TensorRTError as error:
            raise UnavailableError(str(error)) from None
        files[stage] = StoredFile.of(engine, export.folder)
    others = (each for each in export.manifest.engines if (each.target, each.precision) != (target, precision))
    built = EngineSet(target, precision, export.key_of_graphs(precision), files, None)
    return export.changed(engines=(*others, built))
