"""Make a model's graphs in the cache, the first time that they are needed."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from capkit.artifacts.cache import GRAPHS_FOLDER, entry_name, read_entry, source_digest
from capkit.artifacts.manifest import DEFAULT_MAX_BATCH, MANIFEST_FILE, Export
from capkit.config import Precision
from capkit.runtime.pipeline import Pipeline
from capkit.utils.cache import cache_entry, new_cache_entry
from capkit.utils.files import remove, write_json

log = logging.getLogger(__name__)

_STALE_AFTER_SECONDS = 24 * 3600


def _remove_stale_entries(graphs_folder: Path) -> None:
    """Remove entries that other source code made, unless an install that has it used them in the last day."""
    for folder in graphs_folder.iterdir():
        if folder.name.endswith(source_digest()) or not folder.name.startswith(("extractor-", "captioner-", "whole-")):
            continue
        with suppress(OSError):  # another process may be removing it too
            is_unused = time.time() - folder.stat().st_mtime > _STALE_AFTER_SECONDS
            if is_unused and Export.read_if_valid(folder):
                remove(folder)


def _export(pipeline: Pipeline, precision: Precision, for_engines: bool, folder: Path) -> Export:
    from capkit.artifacts import shipped  # it imports the ONNX libraries, which finished graphs do not need

    if shipped.needs_no_torch(pipeline, precision) and not for_engines:
        return shipped.export_without_torch(pipeline, precision, folder)
    from capkit.artifacts.graphs import Tracer

    tracer = Tracer(pipeline)
    return tracer.add_graphs(tracer.start_export(folder, DEFAULT_MAX_BATCH), precision, plugins=for_engines)


def cached_export(pipeline: Pipeline, precision: Precision, for_engines: bool = False) -> Export:
    """Return the cache's export of exactly this pipeline, and make it first if there is none.

    `for_engines` adds the graphs with plugin nodes, which only TensorRT needs.
    """

    def is_ready(folder: Path) -> bool:
        return read_entry(folder, precision) is not None

    with cache_entry(GRAPHS_FOLDER, entry_name(pipeline, precision, for_engines), is_ready) as (folder, ready):
        if not ready:
            log.info("Preparing the graphs of %s in %s. This happens once.", pipeline.name, folder.parent)
            _remove_stale_entries(folder.parent)
            with new_cache_entry(folder) as temporary:
                export = _export(pipeline, precision, for_engines, temporary)
                if not for_engines:  # every run reads the manifest, and has read the model's large config already
                    export = export.changed(model=None)
                write_json(temporary / MANIFEST_FILE, export.manifest)
    return Export.read(folder)
