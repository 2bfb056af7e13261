"""Check and time TensorRT engines in a process of their own.

After an illegal memory access, every CUDA call in that process fails until it ends. So engines that have not passed
never run in the user's process, which can then go on with other engines or another runtime. That process also
leaves the GPU alone until the engines are ready, since a GPU in exclusive mode admits one process at a time.
"""

import os
import sys
import time
from pathlib import Path
from statistics import median

import msgspec

from capkit.artifacts.manifest import Agreement, EngineSet, Export, Manifest
from capkit.artifacts.verify import batches_to_check, check_runtime, reference_of
from capkit.config import ModelConfig
from capkit.decoding.search import run_search
from capkit.errors import CapkitError, DisagreementError, OutOfMemoryError, UnavailableError
from capkit.features import random_features
from capkit.runtime.backends.cuda import CudaDevice
from capkit.runtime.backends.trt import TrtRuntime, tensorrt_errors
from capkit.runtime.interface import Runtime
from capkit.utils.display import printable_lines
from capkit_export.engine import run_module
from capkit_export.tensorrt_api import open_tensorrt

TIMED_RUNS = 21

_TIMEOUT_SECONDS = 900  # a kernel that hangs would otherwise hang the command
_ANSWER_PREFIX = "capkit trial: "  # libraries may print to standard output too


class _StartJob(msgspec.Struct, tag=True):
    library: str
    device: int


class _CheckJob(msgspec.Struct, tag=True):
    export_folder: bytes  # paths are bytes, since they need not be UTF-8
    manifest: Manifest
    engines: EngineSet
    engines_folder: bytes
    device: int
    timed_runs: int  # 0 only checks


class Trial(msgspec.Struct, tag=True):
    """What engines that passed their check showed."""

    agreement: Agreement
    captioner_ms: dict[int, float]  # for batch 1 and the largest batch, if they were timed


class _Failure(msgspec.Struct, tag=True):
    error_type: str
    message: str


def time_captioner(runtime: Runtime, config: ModelConfig, batch: int, runs: int) -> float:
    """Return the median milliseconds from a batch's features to its last token on the host, with every step forced."""
    runtime.give_features(random_features(config.sources, batch), config.sources)
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        run_search(runtime, config.architecture.max_length, forced=True)
        runtime.read("tokens")
        times.append(1000 * (time.perf_counter() - start))
    return round(median(times), 3)


# In the child process.


def _start(job: _StartJob) -> None:
    CudaDevice(job.device)
    with tensorrt_errors():
        open_tensorrt(job.library).start_runtime()


def _check(job: _CheckJob) -> Trial:
    manifest = job.manifest
    export = Export(Path(os.fsdecode(job.export_folder)), manifest)
    engines_folder = Path(os.fsdecode(job.engines_folder))
    runtime = TrtRuntime(export, job.engines, engines_folder, job.device, manifest.max_batch)
    batches = batches_to_check(manifest.max_batch)
    reference = reference_of(export, job.engines.precision)
    agreement = check_runtime(runtime, reference, manifest.extractor, manifest.model, batches)
    times = {}
    if manifest.model and job.timed_runs:
        for batch in sorted({1, manifest.max_batch}):
            times[batch] = time_captioner(runtime, manifest.model, batch, job.timed_runs)
    return Trial(agreement, times)


def _main() -> None:
    job = msgspec.json.decode(sys.stdin.read(), type=_StartJob | _CheckJob)
    answer: Trial | _Failure | None = None
    try:
        if isinstance(job, _StartJob):
            _start(job)
        else:
            answer = _check(job)
    except CapkitError as error:
        answer = _Failure(type(error).__name__, printable_lines(error))
    print(_ANSWER_PREFIX + msgspec.json.encode(answer).decode())


# In the user's process.


def _run_in_child(job: _StartJob | _CheckJob, name: str) -> Trial | None:
    """Return the child's answer, or raise its error here."""
    with tensorrt_errors():
        output = run_module(__name__, msgspec.json.encode(job).decode(), name, timeout=_TIMEOUT_SECONDS)
    answer_line = output.rpartition(_ANSWER_PREFIX)[2].partition("\n")[0]
    answer: Trial | _Failure | None = msgspec.json.decode(answer_line, type=Trial | _Failure | None)
    if not isinstance(answer, _Failure):
        return answer
    if answer.error_type == OutOfMemoryError.__name__:
        raise OutOfMemoryError(f"cuda:{job.device}")
    if answer.error_type == DisagreementError.__name__:
        raise DisagreementError(answer.message)
    raise UnavailableError(answer.message)


def try_starting(library: str, device: int) -> None:
    """Raise unless CUDA and a TensorRT library really start on GPU `device`."""
    _run_in_child(_StartJob(library, device), "Starting TensorRT")


def try_engines(export: Export, engines: EngineSet, folder: Path, device: int, timed: bool) -> Trial:
    """Check the engines below `folder` against the export's reference on GPU `device`, and raise unless they pass."""
    timed_runs = TIMED_RUNS if timed else 0
    job = _CheckJob(os.fsencode(export.folder), export.manifest, engines, os.fsencode(folder), device, timed_runs)
    trial = _run_in_child(job, "The engines' check")
    assert trial is not None
    return trial


if __name__ == "__main__":
    _main()
