"""Export a model as ONNX graphs, and perhaps TensorRT engines."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from capkit.artifacts.engines import plan_engines
from capkit.artifacts.folder import ExportJob, write_export
from capkit.artifacts.manifest import MAX_BATCH_LIMIT, Export, Manifest
from capkit.config import BUNDLED_MODEL, Precision, parse_precision
from capkit.data.split_record import SPLITS_FILE
from capkit.errors import CapkitError
from capkit.runtime.loading import is_made_for_int8, locate
from capkit.tasks import next_commands
from capkit.utils.files import PathLike

log = logging.getLogger(__name__)

_CPU_PRECISION: Precision = "fp32"
_ENGINE_PRECISIONS: tuple[Precision, ...] = ("fp16", "bf16", "fp32")  # the default first


@dataclass(frozen=True)
class ExportResult:
    """An export that has been written."""

    model: Path  # the folder that it was made from
    folder: Path
    manifest: Manifest  # its graphs and engines, with the results of their checks
    next_command: str  # a command that uses it, quoted for a shell


def _refuse_unused_options(trt: bool, arch: str | None, device: str | None, max_batch: int | None) -> None:
    if arch is not None and not trt:
        raise CapkitError("--arch says which GPU to build engines for. Add --trt.")
    if device is not None and not trt:
        raise CapkitError("--device says which GPU to build engines on. Add --trt, or leave it out.")
    if max_batch is not None and not 1 <= max_batch <= MAX_BATCH_LIMIT:
        raise CapkitError(f"The largest batch must be from 1 to {MAX_BATCH_LIMIT}, not {max_batch}.")


def _engine_precisions(named: list[Precision], source: Export | None) -> list[Precision]:
    if "int8" in named:
        raise CapkitError("Engines are built in fp16, bf16 or fp32. Add int8 graphs with another run, without --trt.")
    if named:
        return named
    if source:
        for precision in _ENGINE_PRECISIONS:
            if precision in source.manifest.graphs:
                return [precision]
    return [_ENGINE_PRECISIONS[0]]


def _graph_precisions(needed: list[Precision], trt: bool, source: Export | None, copy_all: bool) -> list[Precision]:
    """Return the precisions whose graphs the export gets. With engines it also gets those that a CPU runs well."""
    if source is None:
        precisions = [*needed, _CPU_PRECISION] if trt or not needed else needed
        return list(dict.fromkeys(precisions))
    stored = source.manifest.graphs
    for precision in needed:
        if precision not in stored:
            raise CapkitError(
                f"{source.folder} has no {precision} graphs. Export them from the model that it came from."
            )
    return [name for name in stored if copy_all or name in needed or (trt and name == _CPU_PRECISION)]


def _next_command(model: Path, export: Export) -> str:
    manifest = export.manifest
    photo = next_commands.remembered_photo(model)
    if photo:
        next_commands.remember_photo(export.folder, photo)
    if set(manifest.graphs) == {"bf16"} and not manifest.engines:  # only TensorRT runs these
        return next_commands.engines_command(export.folder)
    if manifest.extractor is None:
        return next_commands.bench_command(export.folder)
    return next_commands.caption_command(export.folder)


def export(
    model: PathLike | None = None,
    out: PathLike = "exported",
    *,
    trt: bool = False,
    arch: str | None = None,
    precisions: str | Sequence[str] = (),
    beam: int | None = None,
    max_batch: int | None = None,
    device: str | None = None,
    weights: str | None = None,
    overwrite: bool = False,
) -> ExportResult:
    """Write a model's ONNX graphs into the folder `out`, and check them against torch.

    If `out` holds an export of the same model, this adds to it. If engines fail to build or to pass their check, the
    graphs are kept, and an UnavailableError is raised.

    Args:
        model: A model, run or export folder. By default CAPKIT_MODEL, or else the bundled model.
        out: The folder to write.
        trt: Also build TensorRT engines, and with them the default graphs for machines that have no GPU.
        arch: The GPU to build for, such as "sm80". By default the one that is here, or else an A100.
        precisions: Any of fp32, fp16, bf16 and int8. By default fp32, and for a model on SigLIP 2 also int8. With
            `trt`, by default fp16.
        beam: The width of the beam search, which is fixed in the graphs. By default 5.
        max_batch: The largest batch. By default 64.
        device: The GPU to build engines on, or "cpu" to build without one.
        weights: Where the extractor's weights are, if not where they were in training.
        overwrite: Replace another export in `out`.
    """
    _refuse_unused_options(trt, arch, device, max_batch)
    names = [precisions] if isinstance(precisions, str) else precisions
    named_precisions = [parse_precision(name) for name in dict.fromkeys(names)]
    _, pipeline = locate(model, beam, weights)
    source = pipeline.export
    model_folder = pipeline.require_model()
    out_folder = Path(out).expanduser()

    engine_precisions = _engine_precisions(named_precisions, source) if trt else []
    copy_all = not named_precisions or model_folder.resolve() == out_folder.resolve()
    graph_precisions = _graph_precisions(engine_precisions or named_precisions, trt, source, copy_all)
    has_default_cpu_graphs = source is None and (trt or not named_precisions)
    if has_default_cpu_graphs and is_made_for_int8(pipeline.extractor) and "int8" not in graph_precisions:
        graph_precisions.append("int8")  # so that the export captions as its model does
    splits_file = model_folder / SPLITS_FILE  # it lets `eval` of the export tell which photos were trained on
    job = ExportJob(
        pipeline=pipeline,
        out=out_folder,
        precisions=graph_precisions,
        max_batch=max_batch,
        overwrite=overwrite,
        is_model_named=model is not None or model_folder != BUNDLED_MODEL,
        attachments=[splits_file] if splits_file.is_file() else [],
        plan=plan_engines(arch, device) if trt else None,
        engine_precisions=engine_precisions,
    )
    log.info("Exporting %s to %s.", pipeline.name, out_folder)
    written = write_export(job)
    return ExportResult(model_folder, out_folder, written.manifest, _next_command(model_folder, written))
