"""Find the ONNX graphs of a model folder: in an export that was made from it here, or else in the user's cache.

A cache entry is a small export. Its name holds a key of everything that it was made from, so it never goes out of date.
`on_demand.py` makes the entries.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import capkit_export
import capkit_kernels
from capkit.artifacts.manifest import DEFAULT_MAX_BATCH, Export
from capkit.config import CONFIG_FILE, WEIGHTS_FILE, Precision
from capkit.runtime.interface import Stage
from capkit.runtime.pipeline import CAPTIONER_STAGES, Pipeline
from capkit.utils.cache import cache_folder, has_marker, key_of, read_marker, remembered_digest, write_marker

GRAPHS_FOLDER = "graphs"
ENGINES_FOLDER = "engines"


@cache
def source_digest() -> str:
    """Return a digest of all of capkit's source files.

    Researchers edit the model's source, which a version number would not notice. A list of the files that matter would
    go stale unnoticed.
    """
    folders = [Path(__file__).parents[1], Path(capkit_kernels.__path__[0]), Path(capkit_export.__path__[0])]
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))]
    return key_of([hashlib.sha256(file.read_bytes()).digest() for file in files])


def weights_digest(pipeline: Pipeline) -> str:
    """Return the SHA-256 of the model's weights file, as a manifest records it."""
    return remembered_digest(pipeline.require_model() / WEIGHTS_FILE)


def pipeline_key(pipeline: Pipeline) -> str:
    """Return a key of all that a pipeline's graphs are made from. Where its files are kept is no part of it."""
    extractor = pipeline.extractor.identity if pipeline.extractor else None
    captioner = None
    if pipeline.model:
        captioner = (remembered_digest(pipeline.model / CONFIG_FILE), weights_digest(pipeline), pipeline.beam)
    return key_of(extractor, captioner, source_digest())


# Exports that were made on this machine.


def _traced_key(export: Export, pipeline: Pipeline, precision: Precision) -> str:
    return key_of("traced", pipeline_key(pipeline), export.manifest.graphs[precision].files)


def remember_tracing(export: Export, pipeline: Pipeline, precision: Precision) -> None:
    """Remember that the export's graphs in this precision were made from this pipeline, by this source code."""
    write_marker(_traced_key(export, pipeline, precision))
    write_marker(_traced_key(export, pipeline.only(CAPTIONER_STAGES), precision))  # for work on stored features


def was_traced_from(export: Export, pipeline: Pipeline, precision: Precision) -> bool:
    """Whether the export holds, undamaged, the graphs that `remember_tracing` was told of.

    A manifest's own claim is not enough: anybody can write one that names a model's weights.
    """
    if precision not in export.manifest.graphs:
        return False
    return has_marker(_traced_key(export, pipeline, precision)) and export.has_intact_graphs(precision)


def _export_folders(key: str) -> list[str]:
    return [folder for folder in (read_marker(key) or "").split("\0") if folder]


def remember_export(export: Export) -> None:
    """Remember where an export is, for commands that are given its model. Without a cache they do not find it."""
    key = key_of("exports", export.manifest.weights_sha256, export.manifest.beam)
    folders = dict.fromkeys([str(export.folder.resolve()), *_export_folders(key)])
    write_marker(key, "\0".join(folders))


def exports_of(pipeline: Pipeline, precision: Precision) -> Iterator[Export]:
    """Yield the exports of a model that were made here and still hold its graphs in this precision, newest first."""
    if pipeline.model is None:
        return
    for folder in _export_folders(key_of("exports", weights_digest(pipeline), pipeline.beam)):
        export = Export.read_if_valid(Path(folder))
        if export and was_traced_from(export, pipeline, precision):
            yield export


# Entries of the cache.


def entry_name(pipeline: Pipeline, precision: Precision, for_engines: bool) -> str:
    """Name the cache's export of exactly this pipeline. Those `for_engines` also have graphs with plugin nodes."""
    if for_engines:
        kind = "whole"
    elif pipeline.model:
        kind = "captioner"
    else:
        kind = "extractor"
    return f"{kind}-{pipeline_key(pipeline)}-{precision}-{source_digest()}"


def read_entry(folder: Path, precision: Precision) -> Export | None:
    """Return the export in an entry's folder, or None if it is missing or damaged."""
    export = Export.read_if_valid(folder)
    if export is None or not export.has_intact_graphs(precision):
        return None
    with suppress(OSError):
        os.utime(folder)  # so that another install of capkit sees that it is in use
    return export


def find_cached_export(pipeline: Pipeline, precision: Precision, for_engines: bool = False) -> Export | None:
    """Return the cache's export of exactly this pipeline, if there is one."""
    return read_entry(cache_folder() / GRAPHS_FOLDER / entry_name(pipeline, precision, for_engines), precision)


def find_graphs(pipeline: Pipeline, precision: Precision) -> dict[Stage, Export]:
    """Return the export that holds each stage's graph. A stage that has not been traced yet is left out."""
    whole = pipeline.export or next(exports_of(pipeline, precision), None)
    if whole:
        return dict.fromkeys(pipeline.stages, whole)
    found: dict[Stage, Export] = {}
    # The extractor has an entry of its own, so models that share an extractor share its graph.
    for part in (pipeline.only(["extractor"]), pipeline.only(CAPTIONER_STAGES)):
        entry = find_cached_export(part, precision) if part.stages else None
        if entry:
            found |= dict.fromkeys(part.stages, entry)
    return found


# Where engines may be. `engine_choice.py` decides which of them run.


def with_room_for_batch(cached: Export, batch: int | None) -> Export:
    """Graphs take any batch, so an export in the cache can stand for one with a larger `max_batch`."""
    return cached.changed(max_batch=max(batch or 1, DEFAULT_MAX_BATCH))


def exports_for_engines(pipeline: Pipeline, precision: Precision, batch: int | None) -> Iterator[Export]:
    """Yield the existing exports that a pipeline's engines could come from, the preferred one first."""
    if pipeline.export:
        yield pipeline.export
        return
    for export in exports_of(pipeline, precision):
        if (batch or 1) <= export.manifest.max_batch:
            yield export
    cached = find_cached_export(pipeline, precision, for_engines=True)
    if cached:
        yield with_room_for_batch(cached, batch)


def cached_engine_folders(export: Export, precision: Precision) -> list[Path]:
    """Return the cache entries that hold engines which were built from the export's graphs, for any target."""
    return list((cache_folder() / ENGINES_FOLDER).glob(f"{export.key_of_graphs(precision)}-*"))


def has_engines(pipeline: Pipeline, precisions: Sequence[Precision], batch: int | None) -> bool:
    """Whether there are engines that might run the pipeline. This asks nothing of the GPU."""
    return any(
        export.manifest.engines or cached_engine_folders(export, precision)
        for precision in precisions
        for export in exports_for_engines(pipeline, precision, batch)
    )
