"""Readers for the feature files that other captioning tools write. docs/data.md lists the layouts."""

import base64
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from capkit.errors import CapkitError

REGIONS = "regions"  # the one source whose number of tokens varies
GRID = "grid"
_TEXTS_PER_CROP = 12
_KEY_ENDINGS = {REGIONS: "_features", GRID: "_grids"}
_NPZ_NAMES = ("feat", "z", "features")
_FLOAT32_BYTES = 4

Tokens = tuple[str, np.ndarray]  # the name of a source, and its array [..., width]


class Layout(NamedTuple):
    """A file or folder with one source's features, under a key for each photo."""

    path: Path
    keys: Collection[str]
    read: Callable[[str], Tokens]  # gives one photo's features
    hdf5: Mapping[str, Any] = {}  # the file's other entries, such as the regions' classes


def _source_by_rank(array: np.ndarray) -> Tokens:
    """Name an array by its axes: [width] is pooled, [regions, width] is regions, and [side, side, width] a grid."""
    return {1: "pooled", 2: REGIONS}.get(array.ndim, GRID), array


def _open_hdf5(path: Path, kind: str | None) -> Layout:
    """M², DLCT and RSTNet name their arrays <id>_<kind>. Xmodal-Ctx has an array or a group at <id>."""
    file = h5py.File(path, "r")
    names = list(file)
    kinds = [kind for kind, ending in _KEY_ENDINGS.items() if any(name.endswith(ending) for name in names)]
    if kind not in kinds if kind else len(kinds) > 1:
        choices = " or ".join(f"{path}:{candidate}" for candidate in kinds) or str(path)
        raise CapkitError(f"Choose which features of {path.name} to use: --features {choices}")
    if not kinds:
        return Layout(path, set(names), lambda key: _read_xmodal_ctx(file[key]), file)
    source = kind or kinds[0]
    ending = _KEY_ENDINGS[source]
    keys = {name.removesuffix(ending) for name in names if name.endswith(ending)}
    return Layout(path, keys, lambda key: (source, file[key + ending][()]), file)


def _read_xmodal_ctx(entry: h5py.Dataset | h5py.Group) -> Tokens:
    """Each text is joined to a one-hot index of its crop, which once projected is a learned position."""
    if isinstance(entry, h5py.Dataset):
        return _source_by_rank(entry[()])
    if "obj_features" in entry:
        return REGIONS, entry["obj_features"][()]
    parts = [entry["whole/features"][()][None], entry["five/features"][()], entry["nine/features"][()]]
    texts = np.concatenate(parts)[:, :_TEXTS_PER_CROP]  # [crops, texts, width]
    crop_indices = np.eye(len(texts), dtype=texts.dtype)[:, None].repeat(texts.shape[1], axis=1)
    return "text", np.concatenate([texts, crop_indices], axis=-1)


def _read_npz(folder: Path, key: str) -> Tokens:
    """Read <id>.npz, as ImageCaptioning.pytorch and X-modaler write it."""
    with np.load(folder / f"{key}.npz", allow_pickle=False) as arrays:
        for name in _NPZ_NAMES:
            if name in arrays:
                return _source_by_rank(arrays[name])
    raise ValueError("it has no array named feat, z or features")


def _open_tsv(path: Path) -> Layout:
    """Bottom-up attention's rows: image_id, image_w, image_h, num_boxes, boxes, features, the last two in base64."""
    places = {}  # of each row's features: their offset, their length, and the number of regions
    width = 0
    offset = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            *fields, features = line.rstrip().split(b"\t")
            offset += len(line)
            if not fields and not features:
                continue
            regions = int(fields[3]) if len(fields) == 5 and re.fullmatch(rb"\d{1,9}", fields[3]) else 0
            size = len(features) * 3 // 4 - features[-2:].count(b"=")
            width = width or size // (_FLOAT32_BYTES * max(1, regions))
            if len(features) % 4 or not size or size != _FLOAT32_BYTES * regions * width:
                raise CapkitError(f"{path}, line {number}, is cut off or is no bottom-up row. Download it again.")
            start = offset - len(line) + sum(len(field) + 1 for field in fields)
            places[fields[0].decode(errors="replace")] = (start, len(features), regions)

    def read(key: str) -> Tokens:
        start, length, regions = places[key]
        with path.open("rb") as file:
            file.seek(start)
            decoded = base64.b64decode(file.read(length), validate=True)
        return REGIONS, np.frombuffer(decoded, np.float32).reshape(regions, -1)

    return Layout(path, places, read)


def open_layouts(name: str) -> list[Layout]:
    """Open what --features names: a file, a folder, the common start of TSV shards, or FILE:regions or FILE:grid."""
    path = Path(name)
    kind = None
    picked = re.fullmatch(r"(.+):(regions?|grids?)", name)
    if picked:
        path = Path(picked[1])
        kind = GRID if picked[2].startswith(GRID) else REGIONS

    if path.is_file() and ".tsv" not in path.suffixes:
        try:
            return [_open_hdf5(path, kind)]
        except OSError as error:
            raise CapkitError(f"{path} is damaged, or is neither HDF5 nor a bottom-up .tsv file: {error}.") from None
    if path.is_dir() and any(path.glob("*.npz")):
        return [Layout(path, {file.stem for file in path.glob("*.npz")}, partial(_read_npz, path))]
    shards = sorted(path.glob("*.tsv*") if path.is_dir() else path.parent.glob(f"{path.name}.[0-9]*"))
    if path.is_file():
        shards = [path]
    if not shards:
        raise CapkitError(f"There are no features at {path}: no HDF5 file, .tsv file or folder of .npz files.")
    return [_open_tsv(shard) for shard in shards]
