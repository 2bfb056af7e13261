"""From a folder and the user's options to a runtime that is ready to run: `locate`, then `open_runtime`.

A runtime, device or precision that was named is used, or refused with the reason. `auto` tries several, and says why it
passes one over. Quick checks come before long work, and a runtime's libraries are imported only when it is opened.
"""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from capkit.artifacts.cache import find_graphs, has_engines
from capkit.artifacts.manifest import DEFAULT_MAX_BATCH, MANIFEST_FILE, Export, GraphFile, is_export
from capkit.config import (
    BUNDLED_MODEL,
    CONFIG_FILE,
    HUB_PREFIX,
    WEIGHTS_FILE,
    ExtractorSpec,
    ModelConfig,
    Precision,
    read_config,
)
from capkit.errors import CapkitError, UnavailableError
from capkit.runtime.backends.onnx import OnnxCpuRuntime, OnnxRuntime
from capkit.runtime.interface import Runtime, Stage
from capkit.runtime.options import LoadOptions
from capkit.runtime.pipeline import Pipeline
from capkit.utils.devices import (
    driver_cuda_version,
    gpu_index,
    gpus,
    has_fast_int8,
    require_driver_for,
    resolve_device,
    torch_device,
)
from capkit.utils.files import PathLike
from capkit.utils.prefetch import usable_cores

if TYPE_CHECKING:
    from capkit.artifacts.engine_choice import EngineFinder
    from capkit.artifacts.engines import Engines
    from capkit.artifacts.first_use import GpuPath

log = logging.getLogger(__name__)

# An estimate of the photos that a CPU captions in the seconds that torch, or ONNX Runtime's CUDA, takes to start.
FEW_PHOTOS = 16
CPU_BATCH = 8
# On `onnx` each core takes whole photos, and waits for the others at the end of a batch.
_PHOTOS_PER_CORE = 4

# What each runtime can do on each kind of device, the default first. `is_made_for_int8` names the exception.
_PRECISIONS: dict[tuple[str, str], tuple[Precision, ...]] = {
    ("torch", "cpu"): ("fp32", "bf16", "fp16"),
    ("torch", "cuda"): ("fp32", "fp16", "bf16"),
    ("onnx", "cpu"): ("fp32", "int8", "fp16"),
    ("onnx", "cuda"): ("fp16", "fp32"),
    ("trt", "cuda"): ("fp16", "bf16", "fp32"),
    ("fused", "cuda"): ("fp16", "bf16", "fp32"),
}

# What training writes beside a model. docs/formats.md describes them.
_RUN_FILES = ("run.json", "log.jsonl", "checkpoint.safetensors", "features.h5", "splits.json")


# Finding the model.


def resolve_model(model: PathLike | None) -> Path:
    """Return the folder to use: `model`, else the one in CAPKIT_MODEL, else the bundled model's.

    The name `bundled` means the bundled model, unless a model or export of that name is in the current folder. A
    name such as `hf:OWNER/NAME` is downloaded, unless a folder has that very name.
    """
    if model is None:
        model = os.environ.get("CAPKIT_MODEL") or BUNDLED_MODEL
    folder = Path(model).expanduser()
    if folder == Path("bundled") and not is_export(folder) and not (folder / CONFIG_FILE).is_file():
        return BUNDLED_MODEL
    if folder.as_posix().startswith(HUB_PREFIX) and not folder.is_dir():
        from capkit.hub import download_model

        return download_model(folder.as_posix())
    return folder


def locate(model: PathLike | None, beam: int | None = None, weights: str | None = None) -> tuple[ModelConfig, Pipeline]:
    """Read a model, run or export folder, and return its config and its pipeline. No weights are loaded."""
    folder = resolve_model(model)
    if model is None and not folder.is_dir():
        raise CapkitError(f"CAPKIT_MODEL names {folder}, and there is no such folder. Correct it, or unset it.")
    if not is_export(folder):
        config = read_config(folder)
        return config, Pipeline.of_model(folder, config, beam, weights)

    export = Export.read(folder)
    manifest = export.manifest
    if manifest.model is None:
        raise CapkitError(f"{folder} holds only an extractor. Give a folder written by `capkit export`.")
    if weights is not None:
        raise CapkitError(f"{folder} is an export, which holds all the weights that it needs. Leave out --weights.")
    if beam not in (None, manifest.beam):
        raise CapkitError(
            f"{folder} was exported with beam {manifest.beam}. For {beam}, run: "
            f"capkit export --model MODEL --out NEW --beam {beam}"
        )
    return manifest.model, Pipeline(manifest.extractor, folder, manifest.beam, export=export)


def model_files(folder: Path, weights: str | None = None) -> Iterator[Path]:
    """Yield the files that capkit wrote in a model, run or export folder, and those of its extractor's weights.

    These are a command's inputs, which none of its outputs may replace.
    """
    _, pipeline = locate(folder, weights=weights)
    folder = pipeline.require_model()
    names = [CONFIG_FILE, WEIGHTS_FILE, *_RUN_FILES]
    if pipeline.export:
        names = [MANIFEST_FILE, *(file.path for file in pipeline.export.manifest.files)]
    yield from (folder / name for name in names if (folder / name).is_file())
    if pipeline.export is None and pipeline.extractor:
        for part in pipeline.extractor.parts:
            place = Path(part.checkpoint).expanduser()  # a folder, a file or a hub name
            yield from (file for file in (place, *place.glob("*")) if file.is_file())


# The precision and the batch size, once the runtime and the device are known.


def is_made_for_int8(extractor: ExtractorSpec | None) -> bool:
    """Whether a model runs in int8 on a CPU by default. Those on other extractors lose more, and stay in fp32."""
    return extractor is not None and extractor.name in ("siglip2_fast", "siglip2")


def _supported_precisions(pipeline: Pipeline, runtime: str, device: str) -> tuple[Precision, ...]:
    precisions = _PRECISIONS[runtime, device.partition(":")[0]]
    if "int8" in precisions and is_made_for_int8(pipeline.extractor) and has_fast_int8():
        return ("int8", *(name for name in precisions if name != "int8"))
    return precisions


def allowed_precisions(pipeline: Pipeline, options: LoadOptions, device: str) -> list[Precision]:
    """Return the precisions that suit the runtime, the device, the user and the export, the default first."""
    supported = _supported_precisions(pipeline, options.runtime, device)
    allowed = [name for name in supported if options.precision in (None, name)]
    if pipeline.export:
        return [name for name in allowed if name in pipeline.export.manifest.graphs]
    return allowed


def choose_precision(pipeline: Pipeline, options: LoadOptions, device: str) -> Precision:
    """Return the precision to run in, or raise if there is none."""
    allowed = allowed_precisions(pipeline, options, device)
    if allowed:
        return allowed[0]
    supported = _supported_precisions(pipeline, options.runtime, device)
    needed = options.precision or supported[0]
    export = pipeline.export
    if export is None or needed not in supported:
        raise UnavailableError(f"{options.runtime} on {device} runs {', '.join(supported)}, not {needed}.")
    raise UnavailableError(
        f"{export.folder} holds {', '.join(export.manifest.graphs)} graphs, and {options.runtime} on {device} needs "
        f"{needed} here. Add them: capkit export --model MODEL --out {export.folder} --precision {needed}"
    )


def choose_batch(export: Export | None, options: LoadOptions, device: str) -> int:
    """Return the most photos that will run together."""
    largest = export.manifest.max_batch if export else DEFAULT_MAX_BATCH
    if options.batch is None and device == "cpu":
        batch = max(CPU_BATCH, _PHOTOS_PER_CORE * usable_cores()) if options.runtime == "onnx" else CPU_BATCH
        return min(batch, largest) if export else batch
    if options.batch is None:
        return largest
    if export and options.batch > largest:
        raise CapkitError(
            f"{export.folder} takes batches of up to {largest}. For {options.batch}, run: "
            f"capkit export --model MODEL --out NEW --max-batch {options.batch}"
        )
    return options.batch


# Opening a runtime that was named.


def _require_model_folder(pipeline: Pipeline, options: LoadOptions) -> None:
    if pipeline.export:
        raise UnavailableError(
            f"{pipeline.export.folder} is an export, which {options.runtime} cannot run. Use --runtime onnx or trt, or "
            "give the model that it was made from."
        )


def _require_gpu(options: LoadOptions) -> str:
    device = resolve_device(options.device)
    if device == "cpu":
        cause = "not on the CPU" if gpus() else "and this machine has none"
        raise UnavailableError(f"The {options.runtime} runtime runs on an NVIDIA GPU, {cause}. Use --runtime onnx.")
    return device


def _with_stages_loaded(runtime: Runtime, pipeline: Pipeline) -> Runtime:
    """Load a GPU runtime's stages now, since only that shows whether they work there."""
    for stage in pipeline.stages:
        runtime.load(stage)
    return runtime


def _open_torch(pipeline: Pipeline, options: LoadOptions) -> Runtime:
    _require_model_folder(pipeline, options)
    device = torch_device(options.device)
    precision = choose_precision(pipeline, options, device)
    from capkit.runtime.backends.eager import TorchRuntime
    from capkit.runtime.stages import StageModules

    modules = StageModules(pipeline, precision, device)
    return TorchRuntime(modules, device, precision, choose_batch(None, options, device))


def _open_onnx(pipeline: Pipeline, options: LoadOptions) -> Runtime:
    device = resolve_device(options.device)
    precision = choose_precision(pipeline, options, device)
    batch = choose_batch(pipeline.export, options, device)
    exports = find_graphs(pipeline, precision)

    def graph_of(stage: Stage) -> GraphFile:
        return exports[stage].graph(precision, stage)

    runtime: OnnxRuntime
    if device == "cpu":
        runtime = OnnxCpuRuntime(graph_of, precision, batch)
    else:
        require_driver_for("onnxruntime")
        from capkit.runtime.backends.cuda import CudaDevice

        runtime = OnnxRuntime(graph_of, CudaDevice(gpu_index(device)), precision, batch)

    missing = [stage for stage in pipeline.stages if stage not in exports]
    if missing:
        from capkit.artifacts.on_demand import cached_export
        from capkit.runtime.backends.onnx_probe import require_onnx_works

        if device != "cpu":
            require_onnx_works(runtime.memory)  # a missing CUDA library shows only when a graph runs
        for stage in missing:
            exports[stage] = cached_export(pipeline.only([stage]), precision)
    return runtime if device == "cpu" else _with_stages_loaded(runtime, pipeline)


def _open_fused(pipeline: Pipeline, options: LoadOptions) -> Runtime:
    from capkit.runtime.backends.fused_probe import require_triton

    _require_model_folder(pipeline, options)
    device = _require_gpu(options)
    precision = choose_precision(pipeline, options, device)
    require_triton(torch_device(device))
    from capkit.runtime.backends.fused import open_fused

    return _with_stages_loaded(open_fused(pipeline, precision, device, choose_batch(None, options, device)), pipeline)


def _engine_finder(pipeline: Pipeline, options: LoadOptions, device: str) -> "EngineFinder":
    from capkit.artifacts.engine_choice import EngineFinder

    choose_batch(pipeline.export, options, device)  # refuses a batch that is too large
    return EngineFinder(pipeline, options, allowed_precisions(pipeline, options, device), gpu_index(device))


def _run_engines(engines: "Engines", pipeline: Pipeline, options: LoadOptions, device: str) -> Runtime:
    runtime = engines.runtime(gpu_index(device), choose_batch(engines.export, options, device))
    return _with_stages_loaded(runtime, pipeline)


def _open_trt(pipeline: Pipeline, options: LoadOptions) -> Runtime:
    device = _require_gpu(options)
    finder = _engine_finder(pipeline, options, device)
    engines = finder.ready()
    if engines is None:
        precision = finder.exported_precision(any_gpu=True) or choose_precision(pipeline, options, device)
        engines = finder.check_or_build(precision)
    return _run_engines(engines, pipeline, options, device)


_OPENERS = {"torch": _open_torch, "onnx": _open_onnx, "fused": _open_fused, "trt": _open_trt}


# What `auto` does.


def _first_use(pipeline: Pipeline, options: LoadOptions, device: str, precision: Precision) -> "GpuPath":
    from capkit.artifacts.first_use import GpuPath

    return GpuPath(options.runtime, device, precision, choose_batch(pipeline.export, options, device), pipeline)


def _try_engines(pipeline: Pipeline, options: LoadOptions, device: str, may_prepare: bool) -> Runtime | None:
    """Open engines that are ready. With `may_prepare`, also check or rebuild those that were exported for this GPU."""
    options = replace(options, runtime="trt")
    finder = _engine_finder(pipeline, options, device)
    try:
        engines = finder.ready()
        precision = finder.exported_precision() if engines is None and may_prepare else None
        if precision:
            path = _first_use(pipeline, options, device, precision)
            if not options.trust_engines:  # with it, other engines are tried than those that failed
                path.require_no_recent_failure()
            with path.remembering_failure():
                engines = finder.check_or_build(precision)
        if engines:
            return _run_engines(engines, pipeline, options, device)
    except UnavailableError as error:
        log.warning("Not using trt on %s: %s", device, error)
    return None


def _open_checked(pipeline: Pipeline, options: LoadOptions, device: str) -> Runtime:
    """Open `fused` or `onnx` on a GPU, and check it against torch if it has not run there before."""
    path = _first_use(pipeline, options, device, choose_precision(pipeline, options, device))
    path.require_no_recent_failure()
    runtime = _OPENERS[options.runtime](pipeline, options)
    path.check_once(runtime)
    return runtime


def _open_fastest(pipeline: Pipeline, options: LoadOptions, expected_photos: int | None) -> Runtime:
    """Open what will finish the work soonest: engines, another GPU runtime that passes its check, or the CPU."""
    needs_torch = options.precision == "bf16" and pipeline.export is None
    on_cpu = replace(options, runtime="torch" if needs_torch else "onnx", device="cpu")
    open_on_cpu = partial(_OPENERS[on_cpu.runtime], pipeline, on_cpu)
    can_use_cpu = options.device in (None, "auto") and bool(allowed_precisions(pipeline, on_cpu, "cpu"))
    has_few_photos = expected_photos is not None and expected_photos <= FEW_PHOTOS

    if has_few_photos and can_use_cpu and not options.trust_engines:
        # Listing the GPUs starts CUDA, which only engines that may be ready justify.
        precisions = allowed_precisions(pipeline, replace(options, runtime="trt"), "cuda")
        if has_engines(pipeline, precisions, options.batch) and gpus():
            runtime = _try_engines(pipeline, options, resolve_device(options.device), may_prepare=False)
            if runtime:
                return runtime
        if driver_cuda_version():
            log.info("So few photos are done sooner on the CPU. After `capkit export --trt` here, they use the GPU.")
        return open_on_cpu()

    device = resolve_device(options.device)
    if device == "cpu":
        if options.trust_engines:
            log.warning("Not running the engines: this machine has no NVIDIA GPU.")
        return open_on_cpu()
    runtime = _try_engines(pipeline, options, device, may_prepare=True)
    if runtime:
        return runtime

    if pipeline.export:
        names = ["onnx"]
    elif can_use_cpu and find_spec("torch") is None:  # a small install can neither trace nor check for a GPU
        names = []
    elif has_few_photos:  # `fused` runs faster, but loads torch every time
        names = ["onnx", "fused"]
    else:
        names = ["fused", "onnx"]
    for name in names:
        candidate = replace(options, runtime=name, device=device)
        if can_use_cpu and not allowed_precisions(pipeline, candidate, device):  # int8, say
            continue
        try:
            return _open_checked(pipeline, candidate, device)
        except UnavailableError as error:
            if name == names[-1] and not can_use_cpu:
                raise
            log.warning("Not using %s on %s: %s", name, device, error)
    return open_on_cpu()


def _require_engines_to_trust(pipeline: Pipeline, options: LoadOptions) -> None:
    if pipeline.export is None or not pipeline.export.manifest.engines:
        cause = f"{pipeline.name} is not an export with engines"
    elif options.runtime not in ("auto", "trt"):
        cause = f"--runtime {options.runtime} runs no engines"
    elif options.device == "cpu":
        cause = "engines do not run with --device cpu"
    else:
        return
    raise CapkitError(f"--trust-engines has no use here: {cause}. Leave it out.")


def open_runtime(pipeline: Pipeline, options: LoadOptions, expected_photos: int | None = None) -> Runtime:
    """Open a runtime for the pipeline's stages. Any export, build or check is done before this returns.

    For a few `expected_photos`, `auto` avoids anything that is slow to start.
    """
    if options.trust_engines:
        _require_engines_to_trust(pipeline, options)
    if pipeline.ensemble_members:
        if options.runtime not in ("auto", "torch"):
            raise UnavailableError(f"An ensemble runs on torch only, not on {options.runtime}.")
        options = replace(options, runtime="torch")
    if options.runtime == "auto":
        runtime = _open_fastest(pipeline, options, expected_photos)
    else:
        runtime = _OPENERS[options.runtime](pipeline, options)
    if expected_photos and isinstance(runtime, OnnxCpuRuntime):
        runtime.load_in_background(pipeline.stages, expected_photos)
    return runtime
