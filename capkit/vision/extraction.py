"""Fill a feature store from a data set's photos, resuming where an earlier run stopped."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from capkit.config import ExtractorSpec, Precision
from capkit.data.dataset import Dataset
from capkit.data.features import Features
from capkit.data.images import load_pixels
from capkit.data.prefetch import load_batches
from capkit.data.store import STORE_FORMAT, FeatureStore, StoreHeader, create_store, write_rows
from capkit.errors import CapkitError, PhotoError
from capkit.files import exclusive
from capkit.progress import progress
from capkit.runtime.choice import Request, open_runtime
from capkit.runtime.pipeline import Pipeline

log = logging.getLogger(__name__)


def _rows_to_extract(path: Path, header: StoreHeader, names: list[str], sizes: list[int]) -> list[int]:
    """Rows never written, and rows whose photo has since been replaced by one of another size."""
    store = FeatureStore(path)
    made_by = store.header.extractor
    if not made_by or not header.extractor or made_by.identity != header.extractor.identity:
        raise CapkitError(f"{path} holds another extractor's features. Choose another --out, or delete it.")
    if store.header.precision != header.precision:
        raise CapkitError(f"{path} was begun with --precision {store.header.precision}. Use that, or another --out.")
    if store.names != names:
        raise CapkitError(f"{path} holds the features of other photos. Choose another --out, or delete it.")
    return [row for row, stored in enumerate(store.photo_bytes) if not stored or sizes[row] not in (0, stored)]


def extract_dataset(
    dataset: Dataset,
    out: Path,
    spec: ExtractorSpec,
    precision: Precision,
    extract: Callable[[np.ndarray], Features],
    batch: int,
) -> list[PhotoError]:
    """Write the store, and return the photos that could not be read. Another run tries those again."""
    header = StoreHeader(STORE_FORMAT, spec.sources, spec, precision)
    photos = sorted(dataset.photos, key=lambda photo: photo.name)
    names, paths = [photo.name for photo in photos], [dataset.path(photo) for photo in photos]
    sizes = [path.stat().st_size if path.is_file() else 0 for path in paths]
    partial = out.with_name(out.name + ".partial")
    failures = []
    with exclusive(out.with_name(f".{out.name}.lock"), out):
        target = out if out.exists() else partial
        if not target.exists():
            create_store(target, header, names)
        rows = _rows_to_extract(target, header, names, sizes)
        with progress("Extracting", len(names), len(names) - len(rows)) as advance:
            for loaded in load_batches(rows, lambda row: load_pixels(paths[row], spec.preprocessing), batch):
                good = {}
                for row, pixels in loaded:
                    if isinstance(pixels, PhotoError):
                        log.error("%s", pixels)
                        failures.append(pixels)
                    else:
                        good[row] = pixels
                if good:
                    write_rows(target, list(good), extract(np.stack(list(good.values()))), [sizes[row] for row in good])
                advance(len(loaded))
        target.replace(out)
    return failures


def extract_with(
    dataset: Dataset,
    out: Path,
    extractor: str,
    weights: str | None = None,
    runtime: str = "auto",
    device: str | None = None,
    precision: str | None = None,
    batch: int | None = None,
) -> list[PhotoError]:
    """`extract_dataset` with an extractor and a runtime chosen by name."""
    from capkit.vision.weights import new_extractor

    dataset.path(dataset.photos[0])  # a wrong --images is told before the weights are fetched
    spec = new_extractor(extractor, weights)[0]
    chosen = open_runtime(Request(Pipeline(spec), None, runtime, device, precision, batch))

    def extract(pixels: np.ndarray) -> Features:
        chosen.extract(pixels)
        return chosen.read_features(spec.sources)

    log.info("Extracting with %s on %s in %s.", chosen.name, chosen.device, chosen.precision)
    return extract_dataset(dataset, out, spec, chosen.precision, extract, chosen.max_batch)
