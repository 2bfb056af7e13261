"""The feature store: one HDF5 file, with a group per source and a row per photo.

Every array has its place in the file from the start. Rows are then written with plain file operations, so neither a
killed process nor a full disk can corrupt HDF5's own structures, and readers can map the arrays straight from disk.
"""

import errno
import logging
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import msgspec
import numpy as np

from capkit.config import ExtractorSpec, Precision, Settings, SourceSpec
from capkit.data.photo import FRAME_MARK, Photo
from capkit.data.photo_files import PhotoSet
from capkit.errors import CapkitError, some_of
from capkit.features import Features, Source, take
from capkit.media.fingerprint import FileState
from capkit.migrations import decode_stored, format_version, upgrade_store_arrays
from capkit.utils.cache import has_marker, key_of, write_marker
from capkit.utils.files import atomic, exclusive
from capkit.utils.prefetch import load_ahead, usable_cores

log = logging.getLogger(__name__)

STORE_FORMAT = format_version("store")
MAX_VALUE = float(np.finfo(np.float16).max)

_SIZES = "photo_bytes"  # [photos]: 0 where a row is not written
_VERSIONS = "photo_versions"  # [photos, 3]: the two times and the fingerprint of a file; 0 where they are not known
_SPARE_BYTES = 2**16  # for HDF5's own structures
_ROWS_AT_ONCE = 256
_BYTES_PER_NAME = 100  # for its entry in HDF5's heap, and its rows in the two arrays above

ArrayLayout = tuple[tuple[int, ...], Any]  # the shape and the dtype


class StoreHeader(Settings, frozen=True):
    """What a store says of its features, in its `capkit` attribute."""

    format_version: int
    sources: tuple[SourceSpec, ...]
    extractor: ExtractorSpec | None
    precision: Precision  # the extractor's arithmetic; tokens are always stored in float16
    origin: str | None = None  # for features copied from other tools' files, a digest of those files' names and sizes

    @property
    def identity(self) -> tuple[object, ...]:
        """All that decides the features."""
        return self.sources, self.extractor and self.extractor.identity, self.origin


class StoredFeatures(dict[str, Source]):
    """One photo's features, which remember their extractor so that a model can refuse another's."""

    def __init__(self, features: Features, extractor: ExtractorSpec | None) -> None:
        super().__init__(features)
        self.extractor = extractor


def fits_float16(array: np.ndarray) -> bool:
    """Whether every value is finite, and stays so in a store."""
    return bool((np.abs(array) <= MAX_VALUE).all())


def is_own_store(path: Path) -> bool:
    """Whether capkit wrote this file, as against another tool's HDF5 file or anything else."""
    with suppress(OSError), h5py.File(path, "r") as file:
        return "capkit" in file.attrs
    return False


def _layout(source: SourceSpec, photos: int) -> dict[str, ArrayLayout]:
    """Return the layout of each of a source's arrays."""
    layouts = {
        "tokens": ((photos, source.tokens, source.width), "<f2"),
        "mask": ((photos, source.tokens), "?"),
        "boxes": ((photos, source.tokens, 4), "<f4"),
        "labels": ((photos, source.tokens), "<i4"),
        "patches": ((photos, source.tokens, source.patches), "?"),
    }
    return {part: layouts[part] for part in source.parts}


@contextmanager
def _naming_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = " Free some space, and run this again." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        raise CapkitError(f"Cannot write {path}: {error.strerror or error}.{advice}") from None


def _require_room(path: Path, structure_bytes: int, total_bytes: int) -> None:
    """Find out with plain writes whether the store fits, since HDF5 crashes the process when one of its own fails."""
    free_bytes = shutil.disk_usage(path.parent).free
    if free_bytes < total_bytes:
        needed = f"it needs {total_bytes / 1e6:,.1f} MB, and {free_bytes / 1e6:,.1f} MB are free"
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}: {needed}")
    with path.open("wb") as file:
        file.write(bytes(structure_bytes))
        file.truncate(total_bytes)
        os.fsync(file.fileno())


def _allocate(file: h5py.File, name: str, layout: ArrayLayout, zeroed: bool = False) -> None:
    plan = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plan.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    file.create_dataset(name, *layout, dcpl=plan, fill_time="alloc" if zeroed else "never")


def create_store(path: Path, header: StoreHeader, names: Sequence[str]) -> None:
    """Write a store in which no row is filled yet."""
    encoded_header = msgspec.json.encode(header).decode()
    encoded_names = [name.encode(errors="surrogateescape") for name in names]  # a file's name need not be UTF-8
    arrays = {
        f"sources/{source.name}/{part}": layout
        for source in header.sources
        for part, layout in _layout(source, len(names)).items()
    }
    structure_bytes = _SPARE_BYTES + len(encoded_header) + sum(len(name) + _BYTES_PER_NAME for name in encoded_names)
    array_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in arrays.values())
    with _naming_write_errors(path), atomic(path) as temporary:
        _require_room(temporary, structure_bytes, structure_bytes + array_bytes)
        with h5py.File(temporary, "w") as file:
            file.attrs["capkit"] = encoded_header
            file.create_dataset("names", data=encoded_names, dtype=h5py.string_dtype())
            _allocate(file, _SIZES, ((len(names),), "<i8"), zeroed=True)
            _allocate(file, _VERSIONS, ((len(names), 3), "<i8"), zeroed=True)
            for name, layout in arrays.items():
                _allocate(file, name, layout)


def _write_arrays(path: Path, rows: Sequence[int], arrays: Mapping[str, Any]) -> None:
    """Write these rows of each array, in the order given. An array that the store does not have is passed over."""
    with h5py.File(path, "r") as file:
        stored = {name: _own_array(file, name) for name in arrays if name in file}
        places = {name: (array.id.get_offset(), array.shape[1:], array.dtype) for name, array in stored.items()}
    with _naming_write_errors(path), path.open("r+b") as raw_file:
        for name, (offset, row_shape, dtype) in places.items():
            values = np.asarray(arrays[name]).astype(dtype).reshape(len(rows), *row_shape)
            for index, row in enumerate(rows):
                row_bytes = values[index].tobytes()
                raw_file.seek(offset + int(row) * len(row_bytes))
                raw_file.write(row_bytes)


def _arrays_of(features: Features) -> dict[str, Any]:
    parts = ((name, part, array) for name, source in features.items() for part, array in source._asdict().items())
    return {f"sources/{name}/{part}": array for name, part, array in parts if array is not None}


def write_rows(
    path: Path,
    rows: Sequence[int],
    features: Features,
    photo_bytes: Sequence[int],
    versions: Sequence[Sequence[int]] = (),
) -> None:
    """Fill rows of a store. A row counts as written once it has its photo's size, which therefore goes last.

    `versions` has the modification time, change time and fingerprint of each photo's file.
    """
    for name, source in features.items():
        if not fits_float16(source.tokens):
            raise CapkitError(f"The {name} features for {path} are not finite, or do not fit float16.")
    arrays = _arrays_of(features)
    if versions:
        arrays[_VERSIONS] = versions
    arrays[_SIZES] = photo_bytes
    _write_arrays(path, rows, arrays)


def _own_array(file: h5py.File, name: str) -> h5py.Dataset:
    """Return an array that lies whole in this file. HDF5 would follow links to any file that the user can read."""
    entry = file
    for part in name.split("/"):
        if not isinstance(entry.get(part, getlink=True), h5py.HardLink):
            raise ValueError(f"{name} is missing, or is a link")
        entry = entry[part]
    if entry.external or entry.is_virtual or entry.id.get_offset() is None or entry.nbytes > file.id.get_filesize() * 2:
        raise ValueError(f"{name} is compressed, or is not all in this file")
    return entry


class _Comparison(NamedTuple):
    """The names of the photos that may not fit their rows."""

    changed: list[str]
    unverifiable: list[str]  # newer than the store, which knows only their sizes


class FeatureStore:
    """Reads a store. It keeps no HDF5 handle, so it is safe across threads and forks."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise CapkitError(f"There is no feature store at {path}. Write one with `capkit extract`.")
        try:
            with h5py.File(path, "r") as file:
                self.header = decode_stored(file.attrs["capkit"], StoreHeader, "store", path)
                self.names: list[str] = list(_own_array(file, "names").asstr(errors="surrogateescape")[:])
                arrays = {name: _own_array(file, name)[:] for name in (_SIZES, _VERSIONS) if name in file}
                upgrade_store_arrays(arrays)
                self.photo_bytes: np.ndarray = arrays[_SIZES]
                self._versions = arrays[_VERSIONS].reshape(len(self.names), 3)
                self._features = {source.name: self._map(file, source) for source in self.header.sources}
                self._rows = {name: row for row, name in enumerate(self.names) if self.photo_bytes[row]}
        except (OSError, KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
            raise CapkitError(f"{path} is damaged, or is not a store written by `capkit extract`: {error}.") from None

    def _map(self, file: h5py.File, source: SourceSpec) -> Source:
        parts = {}
        for part, (shape, dtype) in _layout(source, len(self.names)).items():
            array = _own_array(file, f"sources/{source.name}/{part}")
            if array.shape != shape or array.dtype != dtype:
                raise ValueError(f"{array.name} is not as its header says")
            parts[part] = np.memmap(self.path, dtype, "r", array.id.get_offset(), shape)
        return Source(**parts)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return FeatureStore, (self.path,)  # a spawned worker maps the file again, rather than being sent a copy

    def close(self) -> None:
        """Unmap the file. Windows cannot rename or replace a file that is mapped."""
        self._features = {}

    def has(self, names: Iterable[str]) -> bool:
        """Whether all of these photos' rows are written."""
        return all(name in self._rows for name in names)

    def rows(self, names: Sequence[str]) -> np.ndarray:
        """Return the row of each photo, or name those that have none."""
        missing = [name for name in names if name not in self._rows]
        if missing:
            raise CapkitError(f"{self.path} has no features for {some_of(missing)}. Run `capkit extract` on this set.")
        return np.array([self._rows[name] for name in names], dtype=np.int64)

    def read(self, rows: np.ndarray) -> Features:
        """Return these rows' features, as a batch."""
        return take(self._features, rows)

    def read_tokens(self, source: str, rows: np.ndarray) -> np.ndarray:
        """Return these rows' tokens of one source, without reading the others."""
        return self._features[source].tokens[rows]

    def __getitem__(self, name: str) -> Features:
        """Return one photo's features, without a batch axis."""
        return StoredFeatures(take(self._features, self.rows([name])[0]), self.header.extractor)

    def require_current(self, dataset: PhotoSet, photos: Sequence[Photo]) -> np.ndarray:
        """Return the photos' rows, and refuse those that were extracted from other pictures of the same names."""
        rows = self.rows([photo.name for photo in photos])
        changed, unverifiable = self.compare(dataset, photos)
        renew = f"capkit extract {dataset.caption_file} --out {self.path}, with the options that made it"
        if changed:
            raise CapkitError(f"{self.path} holds other versions of {some_of(changed)}. To renew them, run: {renew}.")
        if unverifiable:
            doubt = f"{self.path} knows its photos only by size, and is older than {some_of(unverifiable)}"
            log.warning("%s. If any was replaced, run: %s.", doubt, renew)
        return rows

    def compare(self, dataset: PhotoSet, photos: Sequence[Photo]) -> _Comparison:
        """Compare the written rows with the files that are there.

        Only files with new times are read. The cache remembers if all are unchanged, so a copy is read once.
        """
        if self.header.extractor is None or not dataset.has_files:
            return _Comparison([], [])
        store_time = self.path.stat().st_mtime_ns
        changed = []
        unverifiable = []
        suspects = []
        for photo in photos:
            row = self._rows.get(photo.name)
            state = dataset.file_state(photo)
            if row is None or state == FileState():
                continue
            *times, fingerprint = self._versions[row].tolist()
            if state.size != self.photo_bytes[row]:
                changed.append(photo.name)
            elif not fingerprint and state.modified_ns > store_time:
                unverifiable.append(photo.name)
            elif fingerprint and times != [state.modified_ns, state.changed_ns]:
                suspects.append((photo, state, fingerprint))

        marker = key_of("unchanged photos", [(state, fingerprint) for _, state, fingerprint in suspects])
        if suspects and not has_marker(marker):
            found = load_ahead((photo for photo, _, _ in suspects), dataset.fingerprint, 64, usable_cores())
            replaced = [photo.name for (photo, _, old), new in zip(suspects, found, strict=True) if new != old]
            changed += replaced
            if not replaced:
                write_marker(marker)
        return _Comparison(changed, unverifiable)

    def stale_names(self, dataset: PhotoSet) -> set[str]:
        """Return the names of the photos that may have been replaced."""
        changed, unverifiable = self.compare(dataset, dataset.photos)
        return {*changed, *unverifiable}

    def copy_rows(self, dataset: PhotoSet, target: Path, names: Sequence[str]) -> None:
        """Fill the rows of a new store, which has these names, for which this one has features.

        A photo is found by its name unless it has changed, or else by its content.
        """
        stale = self.stale_names(dataset)
        sources = {name: row for name, row in self._rows.items() if name not in stale}
        by_content = {int(self._versions[row, 2]): row for name, row in self._rows.items() if FRAME_MARK not in name}
        by_content.pop(0, None)
        sizes = set(self.photo_bytes.tolist())
        for photo in dataset.photos:
            is_sought = photo.name not in sources and photo.time is None and dataset.file_state(photo).size in sizes
            if is_sought and dataset.fingerprint(photo) in by_content:
                sources[photo.name] = by_content[dataset.fingerprint(photo)]

        pairs = [(row, sources[name]) for row, name in enumerate(names) if name in sources]
        for start in range(0, len(pairs), _ROWS_AT_ONCE):
            new_rows, old_rows = np.array(pairs[start : start + _ROWS_AT_ONCE]).T
            extras = {_VERSIONS: self._versions[old_rows], _SIZES: self.photo_bytes[old_rows]}
            _write_arrays(target, new_rows.tolist(), _arrays_of(self.read(old_rows)) | extras)
        log.info("Keeping the features of %d photos from %s.", len(pairs), self.path)


def store_being_filled(out: Path) -> Path:
    """Return the file that holds what has been extracted so far. It is OUT.partial until its first pass is done."""
    return out if out.exists() else out.with_name(out.name + ".partial")


@contextmanager
def filling_store(
    out: Path,
    header: StoreHeader,
    photos: Sequence[Photo],
    dataset: PhotoSet | None = None,
    earlier: Path | None = None,
) -> Iterator[tuple[Path, dict[str, int]]]:
    """Yield the file to write to, and the row of each photo that it lacks. It is named `out` once the block ends well.

    Given the photos' `dataset`, the rows of photos that have been replaced are lacking too, and a store grows to take
    new photos. A new store starts with what the `earlier` one has of them, if that has the same kind of features.
    """
    wanted = {photo.name for photo in photos}
    with exclusive(out.with_name(f".{out.name}.lock"), out):
        target = store_being_filled(out)
        if target.exists():
            old = FeatureStore(target)
            _require_same_job(old, header)
            if not wanted <= set(old.names):
                _create_from(old, target, header, sorted(wanted.union(old.names)), dataset)
            old.close()
        elif dataset and earlier and (old_store := _store_like(earlier, header)):
            _create_from(old_store, target, header, sorted(wanted), dataset)
        else:
            create_store(target, header, sorted(wanted))

        store = FeatureStore(target)
        store.close()
        stale = store.stale_names(dataset) if dataset else set()
        if stale:
            _write_arrays(target, store.rows(list(stale)).tolist(), {_SIZES: [0] * len(stale)})
        rows = {name: row for row, name in enumerate(store.names) if name in wanted}
        yield target, {name: row for name, row in rows.items() if name in stale or not store.photo_bytes[row]}
        if target != out:
            target.replace(out)


def _store_like(path: Path, header: StoreHeader) -> FeatureStore | None:
    store = FeatureStore(path) if is_own_store(path) else None
    is_alike = store and (store.header.identity, store.header.precision) == (header.identity, header.precision)
    return store if is_alike else None


def _create_from(
    old: FeatureStore, target: Path, header: StoreHeader, names: Sequence[str], dataset: PhotoSet | None
) -> None:
    if dataset is None:
        unplaced = some_of(sorted(set(names) - set(old.names)))
        raise CapkitError(f"{old.path} has no row for {unplaced}. Choose another --out, or delete it.")
    with _naming_write_errors(target), atomic(target) as temporary:
        create_store(temporary, header, names)
        old.copy_rows(dataset, temporary, names)
        old.close()


def _require_same_job(store: FeatureStore, header: StoreHeader) -> None:
    if store.header.identity != header.identity:
        raise CapkitError(f"{store.path} holds another extractor's features. Choose another --out, or delete it.")
    if store.header.precision != header.precision:
        raise CapkitError(
            f"{store.path} was begun with --precision {store.header.precision}. Use that, or another --out."
        )
