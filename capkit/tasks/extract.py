"""`capkit extract`: fill a feature store from a data set's photos, resuming where an earlier run stopped."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from capkit.artifacts.extractor_spec import describe_extractor
from capkit.config import ExtractorSpec, Precision, VisionSettings
from capkit.data.dataset import Dataset, read_dataset
from capkit.data.photo import Photo
from capkit.data.store import (
    STORE_FORMAT,
    FeatureStore,
    StoreHeader,
    filling_store,
    fits_float16,
    is_own_store,
    store_being_filled,
    write_rows,
)
from capkit.errors import CapkitError, PhotoError, UnavailableError
from capkit.features import Features, take, with_boxes_in_pixels
from capkit.media.fingerprint import FileState, fingerprint
from capkit.media.images import LoadedPhoto, PhotoLike, load_photo
from capkit.registry import DEFAULT_EXTRACTOR, REGISTRY, vision_settings
from capkit.runtime.loading import open_runtime
from capkit.runtime.options import LoadOptions
from capkit.runtime.pipeline import Pipeline
from capkit.utils.devices import CudaLibrary, driver_problem, resolve_device
from capkit.utils.distributed import process_group
from capkit.utils.files import check_outputs
from capkit.utils.prefetch import load_batches
from capkit.utils.progress import progress

log = logging.getLogger(__name__)

_CUDA_LIBRARIES: dict[str, CudaLibrary] = {"onnx": "onnxruntime", "trt": "tensorrt"}  # the others run on torch

Extract = Callable[[np.ndarray], Features]  # from uint8 pixels [batch, size, size, 3]


@dataclass(frozen=True)
class Extraction:
    """What `extract` did."""

    store: Path
    photos: int  # in the data set
    stored: int  # of those, how many the store now holds
    failures: tuple[str, ...]  # why each of the others is missing, and why any row of the data set was skipped
    extractor: str
    runtime: str
    device: str
    precision: str


def extract(
    dataset: Path,
    out: Path,
    *,
    extractor: str | None = None,
    images: Path | None = None,
    columns: str | None = None,
    settings: Sequence[str] = (),
    fps: float | None = None,
    **load_options: Any,
) -> Extraction:
    """Write a data set's features to the store `out`. Called again, it adds only what is missing or has changed.

    `settings` are assignments such as "vision.regions=20". A photo that cannot be read costs only itself.
    The default `extractor` is the one that began the store, or else siglip2_fast. `load_options` are
    `capkit.load`'s runtime, device, precision, batch and weights.
    """
    options = LoadOptions(**load_options)
    if options.beam is not None or options.trust_engines:
        raise CapkitError("extract writes no captions and runs no export. Leave out beam and trust_engines.")
    extractor = _default_extractor(out) if extractor is None else extractor
    vision = _parse_settings(settings, extractor)
    found = read_dataset(dataset, images, fps, columns=columns, skip_unreadable_videos=True)
    found.path(found.photos[0])  # missing photos are told before the weights are fetched
    _check_store_path(out, found)
    _check_driver(options.runtime, options.device)
    spec = describe_extractor(extractor, options.weights, vision)
    return _extract_on_runtime(found, out, spec, options)


def _default_extractor(out: Path) -> str:
    store = store_being_filled(out)
    stored = FeatureStore(store).header.extractor if is_own_store(store) else None
    return stored.name if stored else DEFAULT_EXTRACTOR


def _parse_settings(assignments: Sequence[str], extractor: str) -> VisionSettings:
    """Read --set, and refuse any key that this extractor does not use."""
    if not assignments:
        return VisionSettings()
    parts = [part.strip() for part in extractor.split("+")]
    usable = sorted({f"vision.{name}" for part in parts if part in REGISTRY for name in vision_settings(part)})
    for assignment in assignments:
        key = assignment.partition("=")[0].strip()
        if key == "extractor":
            raise CapkitError(f"extract does not use --set {assignment}. Choose the extractor with --extractor.")
        if key not in usable:
            accepted = f"only {', '.join(usable)}" if usable else "no settings"
            raise CapkitError(f"extract does not use --set {key}: the {extractor} extractor takes {accepted}.")

    from capkit.training.recipe import make_recipe

    return make_recipe("lregt", None, [f"extractor={extractor}", *assignments]).vision


def _check_store_path(out: Path, dataset: Dataset) -> None:
    """Refuse an `out` that is an input, or any file but a store of capkit's."""
    target = store_being_filled(out)
    if target.exists() and not is_own_store(target):
        check_outputs({"--out": target}, dataset.input_files(), overwrite=True)
        raise CapkitError(f"{target} exists, and is not a store written by `capkit extract`. Choose another --out.")


def _check_driver(runtime: str, device: str | None) -> None:
    """Name a missing GPU or too old a driver before the weights are fetched. Refuse it if the CPU will not do."""
    if resolve_device(process_group().device(device)) == "cpu":
        return
    problem = driver_problem(_CUDA_LIBRARIES.get(runtime, "torch"))
    if problem is None:
        return
    if device not in (None, "auto") or runtime not in ("auto", "torch"):
        raise UnavailableError(problem)
    log.warning("%s", problem)


def extract_with(
    dataset: Dataset, out: Path, spec: ExtractorSpec, earlier: Path | None = None, **load_options: Any
) -> tuple[str, ...]:
    """Fill a store from a data set that has been read, and return why each photo that it lacks could not be stored.

    Features that the store `earlier` has already are copied from it.
    """
    failures = _extract_on_runtime(dataset, out, spec, LoadOptions(**load_options), earlier).failures
    return failures[len(dataset.skipped) :]


def _extract_on_runtime(
    dataset: Dataset, out: Path, spec: ExtractorSpec, options: LoadOptions, earlier: Path | None = None
) -> Extraction:
    options = replace(options, device=process_group().device(options.device), weights=None)  # `spec` has them
    chosen = open_runtime(Pipeline(spec), options, expected_photos=len(dataset.photos))

    def run_extractor(pixels: np.ndarray) -> Features:
        chosen.extract(pixels)
        return chosen.read_features(spec.sources)

    log.info("Extracting %s features with %s on %s in %s.", spec.name, chosen.name, chosen.device, chosen.precision)
    errors = extract_dataset(dataset, out, spec, chosen.precision, run_extractor, chosen.max_batch, earlier)
    return Extraction(
        store=out,
        photos=len(dataset.photos),
        stored=len(dataset.photos) - len(errors),
        failures=(*dataset.skipped, *map(str, errors)),
        extractor=spec.name,
        runtime=chosen.name,
        device=chosen.device,
        precision=chosen.precision,
    )


class _Loaded(NamedTuple):
    """A decoded photo, and the file that it was in."""

    photo: Photo
    picture: LoadedPhoto
    state: FileState
    fingerprint: int


def _load_batches(
    dataset: Dataset, photos: Sequence[Photo], spec: ExtractorSpec, size: int
) -> Iterator[list[_Loaded | PhotoError]]:
    """Yield batches of decoded photos. One thread reads the bytes in archives, so each is read once, in order."""

    def fetch(photo: Photo) -> tuple[Photo, FileState, PhotoLike | PhotoError]:
        state = dataset.file_state(photo)  # before it is read, so that a change in between is noticed next time
        try:
            return photo, state, dataset.picture(photo)
        except PhotoError as error:
            return photo, state, error

    def load(fetched: tuple[Photo, FileState, PhotoLike | PhotoError]) -> _Loaded:
        photo, state, picture = fetched
        if isinstance(picture, PhotoError):
            raise picture
        content = fingerprint(picture) if isinstance(picture, bytes) else dataset.fingerprint(photo)
        return _Loaded(photo, load_photo(picture, spec.preprocessing), state, content)

    for batch in load_batches(map(fetch, photos), load, size):
        yield [outcome for _, outcome in batch]


class _BatchResult(NamedTuple):
    """One rank's part of a step. All but `errors` have a row for each name."""

    names: list[str]
    features: Features
    sizes: list[int]
    versions: list[tuple[int, int, int]]
    errors: list[PhotoError]


def extract_dataset(
    dataset: Dataset,
    out: Path,
    spec: ExtractorSpec,
    precision: Precision,
    run_extractor: Extract,
    batch: int,
    earlier: Path | None = None,
) -> list[PhotoError]:
    """Write the store, and return an error for each photo that could not be stored. Another run tries those again.

    Under torchrun, each rank extracts a part of the photos, and rank 0 writes them all.
    """
    header = StoreHeader(STORE_FORMAT, spec.sources, spec, precision)
    group = process_group()
    failures = []

    with ExitStack() as held:
        target = out
        lacking_rows: dict[str, int] = {}
        if group.is_rank_zero:
            target, lacking_rows = held.enter_context(filling_store(out, header, dataset.photos, dataset, earlier))
        lacking_rows = group.broadcast(lacking_rows)
        lacking = [photo for photo in dataset.photos if photo.name in lacking_rows]
        if not dataset.is_in_archives:  # those are read in their own order, and files in that of the store
            lacking.sort(key=lambda photo: lacking_rows[photo.name])
        batches = _load_batches(dataset, group.shard(lacking), spec, batch)

        with progress("Extracting", len(dataset.photos), len(dataset.photos) - len(lacking)) as advance:
            for _ in range(0, len(lacking), batch * group.size):
                own_result = _extract_batch(next(batches, []), run_extractor)
                for result in group.gather(own_result):
                    if result.names and group.is_rank_zero:
                        rows = [lacking_rows[name] for name in result.names]
                        write_rows(target, rows, result.features, result.sizes, result.versions)
                    for error in result.errors:
                        log.error("%s", error)
                    failures += result.errors
                    advance(len(result.names) + len(result.errors))
    return failures


def _extract_batch(outcomes: Sequence[_Loaded | PhotoError], run_extractor: Extract) -> _BatchResult:
    """Extract the photos that were loaded, and keep those whose features a store can hold."""
    errors = [outcome for outcome in outcomes if isinstance(outcome, PhotoError)]
    loaded = [outcome for outcome in outcomes if isinstance(outcome, _Loaded)]
    if not loaded:
        return _BatchResult([], {}, [], [], errors)
    features = run_extractor(np.stack([item.picture.pixels for item in loaded]))
    features = with_boxes_in_pixels(features, [item.picture.size for item in loaded])

    kept = {}
    for index, item in enumerate(loaded):
        if all(fits_float16(source.tokens[index]) for source in features.values()):
            kept[index] = item
        else:
            cause = "its features are not finite, or do not fit float16. Try --precision fp32, or other weights"
            errors.append(PhotoError(f"Cannot store {item.photo.name}: {cause}."))
    names = [item.photo.name for item in kept.values()]
    sizes = [item.state.size for item in kept.values()]
    versions = [(item.state.modified_ns, item.state.changed_ns, item.fingerprint) for item in kept.values()]
    return _BatchResult(names, take(features, list(kept)), sizes, versions, errors)
