"""Write an export folder, which may also hold the user's own files.

New files are made and checked in a temporary folder, then moved into place, and the manifest is replaced last. Graphs
are published before any engine is built, so a failed engine costs nothing else. Only files that a manifest lists are
ever replaced or removed.
"""

import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from capkit.artifacts import engine_trial
from capkit.artifacts.cache import (
    find_cached_export,
    remember_export,
    remember_tracing,
    was_traced_from,
    weights_digest,
)
from capkit.artifacts.engines import EnginePlan, Engines, build_engines
from capkit.artifacts.manifest import (
    DEFAULT_MAX_BATCH,
    MANIFEST_FILE,
    REFERENCE_FILE,
    EngineSet,
    Export,
    Graph,
    Manifest,
    StoredFile,
    is_export,
    portable_config,
)
from capkit.config import Precision, read_config
from capkit.errors import CapkitError, OutOfMemoryError, UnavailableError, some_of
from capkit.runtime.interface import Stage
from capkit.runtime.pipeline import Pipeline
from capkit.utils.devices import torch_device
from capkit.utils.files import decode_json, exclusive, naming_a_full_disk, remove, require_inside, write_json

log = logging.getLogger(__name__)

_TEMPORARY_FOLDER = ".draft"  # inside the export, which may be a mounted volume
_LOCK_FILE = ".lock"
# It lists the old and the new files while they are being swapped, so that the next run can tidy up after a killed one.
_JOURNAL_FILE = ".replacing"


@dataclass(frozen=True)
class ExportJob:
    """What to write into the folder `out`."""

    pipeline: Pipeline
    out: Path
    precisions: Sequence[Precision]  # of the graphs
    max_batch: int | None = None  # None keeps an existing export's
    overwrite: bool = False
    is_model_named: bool = True  # False if the user named none, and so got the bundled one
    attachments: Sequence[Path] = ()  # files to copy into the export
    plan: EnginePlan | None = None
    engine_precisions: Sequence[Precision] = ()

    @property
    def source(self) -> Export | None:
        """The export to copy graphs from. With None, the pipeline's model is traced."""
        return self.pipeline.export

    @property
    def is_in_place(self) -> bool:
        return self.source is not None and self.source.folder.resolve() == self.out.resolve()


# The folder's files.


@contextmanager
def _writing(out: Path) -> Iterator[Path]:
    """Lock `out`, and yield an empty temporary folder in it. If `out` is new and stays empty, it is removed again."""
    temporary = out / _TEMPORARY_FOLDER
    is_new = not out.exists()
    try:
        with exclusive(out / _LOCK_FILE, out):
            try:
                with naming_a_full_disk(out / MANIFEST_FILE):
                    remove(temporary)
                    temporary.mkdir()
                    yield temporary
            finally:
                remove(temporary)
    finally:
        if is_new and out.is_dir() and not any(out.iterdir()):
            out.rmdir()


def _holds_the_jobs_model(job: ExportJob, manifest: Manifest) -> bool:
    if job.source:
        config = job.source.manifest.model
        weights = job.source.manifest.weights_sha256
    else:
        config = read_config(job.pipeline.require_model())
        weights = weights_digest(job.pipeline)
    if manifest.weights_sha256 != weights or manifest.model is None or config is None:
        return False
    return portable_config(manifest.model) == portable_config(config)


def _why_not_replaced(job: ExportJob) -> str:
    """Say what the export in `out` is, and what the user may do. --overwrite is advised only where it is safe."""
    existing = Export.read_if_valid(job.out)
    if existing and _holds_the_jobs_model(job, existing.manifest):
        return "holds an export with other settings. Pass --overwrite, or choose another --out."
    cause = f"holds an export of another model than {job.pipeline.name}"
    if job.is_model_named:
        return f"{cause}. Choose another --out, or pass --overwrite to replace it."
    return f"{cause}. Name the model that you mean with --model, or choose another --out."


def _refuse_to_overwrite(job: ExportJob) -> None:
    """Raise unless a new export may go into `out`."""
    out = job.out
    if is_export(out) and (out / REFERENCE_FILE).is_file():
        if not job.overwrite:
            raise CapkitError(f"{out} {_why_not_replaced(job)}")
    elif not (out / _JOURNAL_FILE).exists():
        names = sorted(entry.name for entry in out.iterdir() if not entry.name.startswith("."))
        if names:
            raise CapkitError(f"{out} is not an export, and holds {some_of(names)}. Choose another --out.")


def _read_journal(out: Path) -> list[StoredFile]:
    try:
        return list(decode_json((out / _JOURNAL_FILE).read_bytes(), list[StoredFile]))
    except (OSError, msgspec.DecodeError):
        return []


def _remove_with_empty_folders(file: Path, out: Path) -> None:
    with suppress(OSError, CapkitError):  # it is gone or behind a link, or its folder holds more
        require_inside(file.parent, out)
        file.unlink(missing_ok=True)
        folder = file.parent
        while folder != out:
            folder.rmdir()
            folder = folder.parent


def _publish(new: Export, temporary: Path, out: Path) -> Export:
    """Make `out` the export that `new` describes. Each of its files is in `temporary`, or already in `out`."""
    old = Export.read_if_valid(out)
    old_files = _read_journal(out) + (old.manifest.files if old else [])
    old_paths = {file.path for file in old_files}
    arriving = [file for file in new.manifest.files if (temporary / file.path).exists()]
    for file in arriving:
        destination = out / file.path
        require_inside(destination.parent, out)
        # Without a readable manifest, a file with exactly one of an export's names is taken to be an export's.
        if old and file.path not in old_paths and os.path.lexists(destination):
            raise CapkitError(f"{destination} is in the way, and is no file of the export. Move it, and export again.")

    write_json(out / _JOURNAL_FILE, old_files + arriving)
    for file in arriving:
        (out / file.path).parent.mkdir(parents=True, exist_ok=True)
        (temporary / file.path).replace(out / file.path)
    write_json(out / MANIFEST_FILE, new.manifest)
    for path in old_paths - {file.path for file in new.manifest.files}:
        _remove_with_empty_folders(out / path, out)
    (out / _JOURNAL_FILE).unlink()

    for file in arriving:
        file.inside(out)  # hashes it in its new place now, rather than in the first caption
    published = Export(out, new.manifest)
    remember_export(published)
    return published


def _copy_file(file: StoredFile, export: Export, folder: Path) -> None:
    destination = folder / file.path
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file.inside(export.folder, verify=True), destination)


# Graphs.


def _export_to_extend(job: ExportJob) -> Export | None:
    """Return the export in `out` if it has the job's model and settings, without its damaged graphs and engines."""
    existing = Export.read_if_valid(job.out)
    if existing is None or (job.overwrite and not job.is_in_place):
        return None
    manifest = existing.manifest
    has_same_settings = manifest.beam == job.pipeline.beam and job.max_batch in (None, manifest.max_batch)
    if not (has_same_settings and _holds_the_jobs_model(job, manifest)):
        return None
    if not manifest.reference.is_intact(job.out):
        return None

    graphs = {}
    for precision, graph_set in manifest.graphs.items():
        if existing.has_intact_graphs(precision):
            graphs[precision] = graph_set
        else:
            log.warning("The %s graphs in %s are damaged, so they are not kept.", precision, job.out)
    engines = tuple(
        record
        for record in manifest.engines
        if record.precision in graphs and all(file.is_intact(job.out) for file in record.files.values())
    )
    return existing.changed(graphs=graphs, engines=engines)


def _copy_graphs(job: ExportJob, source: Export, existing: Export | None, temporary: Path) -> Export:
    """Copy the wanted graphs that `out` lacks, with their engines, from the source into `temporary`."""
    if existing:
        export = existing
    else:
        _copy_file(source.manifest.reference, source, temporary)
        max_batch = job.max_batch or source.manifest.max_batch
        export = source.changed(graphs={}, engines=(), attachments=(), max_batch=max_batch)
    for precision in job.precisions:
        if precision in export.manifest.graphs:
            continue
        graph_set = source.manifest.graphs[precision]
        engines = []
        if export.manifest.max_batch == source.manifest.max_batch:  # engines are built for one largest batch
            engines = [record for record in source.manifest.engines if record.precision == precision]
        engine_files = [file for record in engines for file in record.files.values()]
        for file in graph_set.files + engine_files:
            _copy_file(file, source, temporary)
        export = export.changed(
            graphs=export.manifest.graphs | {precision: graph_set}, engines=(*export.manifest.engines, *engines)
        )
    return export


def _copy_cached_graphs(pipeline: Pipeline, precision: Precision, temporary: Path) -> dict[Stage, Graph]:
    """Copy the graphs that captioning has left in the cache into `temporary`, and return them."""
    graphs = {}
    for stage in pipeline.stages:
        cached = find_cached_export(pipeline.only([stage]), precision)
        if cached:
            log.info("Copying the %s in %s from the cache.", stage, precision)
            graphs[stage] = cached.manifest.graphs[precision].stages[stage]
            for file in graphs[stage].files:
                _copy_file(file, cached, temporary)
    return graphs


def _trace_graphs(job: ExportJob, existing: Export | None, temporary: Path) -> Export:
    """Trace the wanted graphs into `temporary`, unless this source code has already written them into `out`."""
    missing = list(job.precisions)
    if existing:
        missing = [precision for precision in missing if not was_traced_from(existing, job.pipeline, precision)]
        if not missing:
            return existing
    from capkit.artifacts.graphs import Tracer

    tracer = Tracer(job.pipeline)
    export = tracer.start_export(temporary, job.max_batch or DEFAULT_MAX_BATCH)
    if existing:  # it takes the new reference, since an older one may not cover all that the new graphs do
        kept = existing.manifest
        engines = tuple(record for record in kept.engines if record.precision not in missing)
        export = export.changed(
            max_batch=kept.max_batch, graphs=kept.graphs, engines=engines, attachments=kept.attachments
        )
    for precision in missing:
        export = tracer.add_graphs(export, precision, copied=_copy_cached_graphs(job.pipeline, precision, temporary))
        remember_tracing(export, job.pipeline, precision)
    return export


def _attach(export: Export, files: Sequence[Path], temporary: Path) -> Export:
    attachments = {file.path: file for file in export.manifest.attachments}
    for file in files:
        require_inside(file, file.parent)
        shutil.copyfile(file, temporary / file.name)
        attachments[file.name] = StoredFile.of(temporary / file.name, temporary)
    return export.changed(attachments=tuple(attachments.values()))


# Engines.


def _time_torch(pipeline: Pipeline, gpu: int) -> float | None:
    """Time eager torch's captioner at batch 1, for comparison. None if torch cannot use the GPU."""
    try:
        device = torch_device(f"cuda:{gpu}")
        from capkit.runtime.backends.eager import TorchRuntime
        from capkit.runtime.stages import StageModules

        runtime = TorchRuntime(StageModules(pipeline, "fp32", device), device, "fp32", 1)
        config = read_config(pipeline.require_model())
        return engine_trial.time_captioner(runtime, config, 1, engine_trial.TIMED_RUNS)
    except (UnavailableError, OutOfMemoryError):
        return None


def _with_engines(export: Export, built: Sequence[EngineSet]) -> Export:
    """Return the export with these engines in place of any for the same target and precision."""
    replaced = [(record.target, record.precision) for record in built]
    kept = [record for record in export.manifest.engines if (record.target, record.precision) not in replaced]
    return export.changed(engines=(*kept, *built))


def _add_engines(job: ExportJob, plan: EnginePlan, export: Export, temporary: Path) -> Export:
    """Build and publish each precision's engines. If any fail, raise once the others are in place."""
    built = []
    failures = []
    for precision in job.engine_precisions:
        try:
            built.append(build_engines(export, precision, plan, temporary))
        except CapkitError as error:
            failures.append(f"The {precision} engines were not kept. {error}")
        else:
            Engines(export, built[-1], temporary).remember_building()
            export = _publish(_with_engines(export, built), temporary, job.out)

    # This comes last because torch holds on to the GPU, which the child processes may need to themselves.
    if built and job.source is None and plan.device is not None:
        torch_ms = _time_torch(job.pipeline, plan.device)
        if torch_ms is not None:
            compared = [replace(record, captioner_ms={"torch": torch_ms} | record.captioner_ms) for record in built]
            export = _publish(_with_engines(export, compared), temporary, job.out)
    if failures:
        kept = f"{job.out} keeps its checked ONNX graphs, and works as --model."
        raise UnavailableError("\n".join([*failures, kept]))
    return export


def write_export(job: ExportJob) -> Export:
    """Write an export, adding to what `job.out` already holds of the same model, and return it."""
    if job.out.exists() and not job.out.is_dir():
        raise CapkitError(f"{job.out} is a file, and an export is a folder. Choose another --out.")
    with _writing(job.out) as temporary:
        existing = _export_to_extend(job)
        if existing is None:
            _refuse_to_overwrite(job)
        if job.source:
            export = _copy_graphs(job, job.source, existing, temporary)
        else:
            export = _trace_graphs(job, existing, temporary)
        export = _attach(export, job.attachments, temporary)
        export = _publish(export, temporary, job.out)
        if job.plan:
            export = _add_engines(job, job.plan, export, temporary)
    return export
