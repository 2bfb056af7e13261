"""Features that other tools extracted: matched to a data set's photos, and copied into a store for training."""

import logging
import re
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from capkit.config import SourceSpec
from capkit.data.external_features.layouts import REGIONS, Layout, Tokens, open_layouts
from capkit.data.photo import Photo
from capkit.data.store import STORE_FORMAT, StoreHeader, filling_store, fits_float16, write_rows
from capkit.errors import CapkitError, some_of
from capkit.features import Features, Source, padded_to, stack
from capkit.utils.cache import key_of
from capkit.utils.files import read_text
from capkit.utils.progress import progress

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256
_COCO_STEM = re.compile(r"COCO_[a-z]+\d{4}_0*(\d+)|0+(\d+)")

KeyScheme = Callable[[Photo], str]  # gives the key under which a tool keeps a photo's features


def _read_tokens(layout: Layout, key: str) -> Tokens:
    """Return a source's name, and one photo's features [tokens, width]."""
    try:
        name, array = layout.read(key)
        array = array.reshape(-1, array.shape[-1])
    except (OSError, EOFError, LookupError, ValueError, zipfile.BadZipFile) as error:
        raise CapkitError(f"Cannot read the features of {key} in {layout.path}: {error}.") from None
    if not fits_float16(array):
        raise CapkitError(f"The features of {key} in {layout.path} are not finite, or do not fit float16.")
    return name, array


def read_classes(path: Path) -> list[str]:
    """Read one class name from each line. A first line for the background may be there or not."""
    names = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    if names and names[0].strip("_").lower() == "background":
        return names[1:]
    return names


def _read_labels(layout: Layout, key: str, class_count: int) -> np.ndarray:
    """Return each region's likeliest class, the background aside."""
    if f"{key}_cls_prob" not in layout.hdf5:
        raise CapkitError(f"{layout.path} has no {key}_cls_prob, so its regions have no classes.")
    probabilities = layout.hdf5[f"{key}_cls_prob"][:, 1:]
    if probabilities.shape[1] != class_count:
        raise CapkitError(
            f"{layout.path} has {probabilities.shape[1]} classes besides the background, and the list {class_count}."
        )
    return probabilities.argmax(1)


def _by_stem(photo: Photo) -> str:
    return PurePosixPath(photo.name).stem


def _by_coco_id_in_name(photo: Photo) -> str:
    match = _COCO_STEM.fullmatch(_by_stem(photo))
    return (match[1] or match[2]) if match else _by_stem(photo)


def _choose_key_scheme(layouts: Sequence[Layout], photos: Sequence[Photo]) -> KeyScheme:
    """Find how these files name photos: by COCO id or, for Flickr, by the file's stem or Karpathy's running number."""
    schemes: list[KeyScheme] = [lambda photo: str(photo.id), _by_stem]
    if not isinstance(photos[0].id, int):  # a running number must never be taken for a COCO id
        schemes += [_by_coco_id_in_name, lambda photo: str(photo.number)]

    def photos_missed_by(scheme: KeyScheme) -> list[Photo]:
        return [photo for photo in photos if not any(scheme(photo) in layout.keys for layout in layouts)]

    best = min(schemes, key=lambda scheme: len(photos_missed_by(scheme)))
    missed = photos_missed_by(best)
    if missed:
        raise CapkitError(f"{layouts[0].path} has no features for {some_of(photo.id for photo in missed)}.")
    photos_by_key: dict[str, Photo] = {}
    for photo in photos:
        namesake = photos_by_key.setdefault(best(photo), photo)
        if namesake is not photo:
            raise CapkitError(
                f"{layouts[0].path} has one entry, {best(photo)}, for both {namesake.name} and {photo.name}. "
                "Give each photo its own file name or id."
            )
    return best


def _source_of(layout: Layout, max_regions: int, classes: Sequence[str]) -> SourceSpec:
    """Describe the one source that a file holds, going by its first entry."""
    if not layout.keys:
        raise CapkitError(f"{layout.path} holds no features.")
    name, array = _read_tokens(layout, min(layout.keys))
    tokens, width = array.shape
    if name == REGIONS:
        return SourceSpec(name, max_regions, width, varying=True, classes=tuple(classes))
    return SourceSpec(name, tokens, width)


class ForeignFeatures:
    """Gives each photo's features from other tools' files.

    Files that hold different sources are joined, and files that hold the same one are shards of it.
    """

    def __init__(
        self, names: Sequence[str], photos: Sequence[Photo], max_regions: int, classes: Sequence[str] = ()
    ) -> None:
        self._shards: dict[SourceSpec, list[Layout]] = {}
        for name in names:
            for layout in open_layouts(name):
                self._shards.setdefault(_source_of(layout, max_regions, classes), []).append(layout)
        self.sources = tuple(sorted(self._shards, key=lambda source: source.name))
        if len({source.name for source in self.sources}) < len(self.sources):
            raise CapkitError(f"{some_of(names)} hold the same kind of feature at different sizes. Give one of them.")
        self._key_schemes = {source: _choose_key_scheme(shards, photos) for source, shards in self._shards.items()}
        paths = [layout.path for shards in self._shards.values() for layout in shards]
        self.origin = key_of(sorted((path.name, path.is_file() and path.stat().st_size) for path in paths))
        self.photos_cut = 0  # how many had more regions than are kept

    def __getitem__(self, photo: Photo) -> Features:
        return {source.name: self._read_source(source, photo) for source in self._shards}

    def _read_source(self, source: SourceSpec, photo: Photo) -> Source:
        key = self._key_schemes[source](photo)
        layout, *others = [shard for shard in self._shards[source] if key in shard.keys]
        if others:
            raise CapkitError(f"Both {layout.path} and {others[0].path} hold {source.name} of {photo.id}. Give one.")
        name, array = _read_tokens(layout, key)
        tokens, width = array.shape
        has_fitting_tokens = tokens > 0 if source.varying else tokens == source.tokens
        if (name, width) != (source.name, source.width) or not has_fitting_tokens:
            raise CapkitError(f"In {layout.path}, {photo.id} has {list(array.shape)} {source.name}, unlike the rest.")
        if tokens > source.tokens:
            self.photos_cut += 1
        labels = _read_labels(layout, key, len(source.classes)) if source.classes else None
        whole = Source(array.astype(np.float16), np.ones(tokens, bool), labels=labels)
        return padded_to(whole, source.tokens)


def import_features(
    photos: Sequence[Photo], names: Sequence[str], out: Path, max_regions: int, classes: Path | None
) -> None:
    """Copy these photos' features into a store, resuming where an earlier run stopped."""
    photos = sorted(photos, key=lambda photo: photo.name)
    foreign = ForeignFeatures(names, photos, max_regions, read_classes(classes) if classes else ())
    header = StoreHeader(STORE_FORMAT, foreign.sources, None, "fp32", foreign.origin)
    with filling_store(out, header, photos) as (target, lacking_rows):
        lacking = [photo for photo in photos if photo.name in lacking_rows]
        with progress("Copying features", len(photos), len(photos) - len(lacking)) as advance:
            for start in range(0, len(lacking), _ROWS_AT_ONCE):
                batch = lacking[start : start + _ROWS_AT_ONCE]
                rows = [lacking_rows[photo.name] for photo in batch]
                # There is no photo file whose size could mark a row as written, so 1 does.
                write_rows(target, rows, stack([foreign[photo] for photo in batch]), photo_bytes=[1] * len(batch))
                advance(len(batch))
    if foreign.photos_cut:
        log.info("%d photos have more than %d regions, and keep their first ones.", foreign.photos_cut, max_regions)
