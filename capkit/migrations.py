"""Read stored JSON of any release. This is the one module that knows older formats.

Each stored record has a `format_version`. To change a format, write a function that turns the decoded JSON of today's
version into that of the next, and append it to the format's list in `_UPGRADES`. That raises the number which capkit
writes. Files are upgraded as they are read, and never rewritten.
"""

import hashlib
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from capkit.errors import CapkitError
from capkit.utils.files import decode_json

log = logging.getLogger(__name__)

Record = TypeVar("Record")
Json = dict[str, Any]
Format = Literal["model", "export", "run", "store", "splits"]


def _model_1_to_2(config: Json) -> None:
    """Version 2 only adds settings, whose defaults leave a model as it was."""


def _export_1_to_2(manifest: Json) -> None:
    """Version 2 says whether each step reads decoding controls. Those that capkit 0.1.0 exported do not."""
    if manifest["model"]:
        _upgrade(manifest["model"], "model")
    for graphs in manifest["graphs"].values():
        step_inputs = graphs["stages"]["step"]["inputs"] if "step" in graphs["stages"] else []
        graphs["takes_controls"] = any(tensor["name"] == "memory_prefix" for tensor in step_inputs)


# The digest of the weights that capkit 0.1.0 bundled.
_FIRST_BUNDLED_MODEL = "88d500543c7a22734bd8fca724a62623a2c1cbdeccb311dba14f6c6c9f17faff"


def _run_1_to_2(record: Json) -> None:
    """Version 2 always says whether the run began from the bundled model. capkit 0.1.0 recorded only its digest."""
    record.setdefault("from_bundled", record["start"] == _FIRST_BUNDLED_MODEL)


# The first function of each list upgrades version 1, the second version 2, and so on. Each changes the JSON in place.
_UPGRADES: dict[Format, list[Callable[[Json], None]]] = {
    "model": [_model_1_to_2],
    "export": [_export_1_to_2],
    "run": [_run_1_to_2],
    "store": [],
    "splits": [],
}


def format_version(name: Format) -> int:
    """Return the version of a format that this capkit writes."""
    return len(_UPGRADES[name]) + 1


def _upgrade(record: Json, name: Format) -> None:
    for upgrade in _UPGRADES[name][record["format_version"] - 1 :]:
        upgrade(record)
        record["format_version"] += 1


class _Versioned(msgspec.Struct):
    format_version: int


def _upgraded(text: bytes | str, name: Format) -> Json:
    record: Json = decode_json(text)
    try:
        _upgrade(record, name)
    except (LookupError, TypeError, AttributeError) as error:
        raise msgspec.ValidationError(f"it lacks what its version holds ({error!r})") from None
    return record


def decode_stored(text: bytes | str, kind: type[Record], name: Format, origin: Path) -> Record:
    """Decode a stored record as today's `kind`, whichever release wrote it. `origin` is the file, for messages."""
    newest = format_version(name)
    try:
        version = decode_json(text, _Versioned).format_version
        if version > newest:
            raise CapkitError(f"{origin} has format version {version}; this capkit reads up to {newest}. Upgrade it.")
        if version < 1:
            raise msgspec.ValidationError(f"there is no format version {version}")
        if version == newest:
            return decode_json(text, kind)
        return msgspec.convert(_upgraded(text, name), kind, str_keys=True)
    except msgspec.DecodeError as error:
        if "unknown field" in str(error):
            raise CapkitError(
                f"{origin} has a setting that this capkit does not know: {error}. If a newer one wrote it, upgrade."
            ) from None
        raise CapkitError(f"{origin} is damaged, or was not written by capkit: {error}.") from None


def upgrade_store_arrays(arrays: dict[str, Any]) -> None:
    """A store of capkit 0.1.0 knows only its photos' sizes. Their times and fingerprints are 0, which means unknown."""
    arrays.setdefault("photo_versions", 0 * arrays["photo_bytes"].repeat(3))


# capkit 0.1.0 kept no record of a run's splits.

Splits = Mapping[str, str | None]  # by photo name


class UnrecordedSplits(NamedTuple):
    """The splits of a run that has no splits.json."""

    splits: Splits
    sizes: Mapping[str, int]  # of its photos, if they are known only from its store
    overrides_own_splits: bool = False


class _RunDigest(msgspec.Struct):
    captions: str


def splits_of_unrecorded_run(
    run_file: Path, own: Splits, by_folder: Splits, today: Splits, has_videos: bool, key_under: Callable[[Splits], str]
) -> UnrecordedSplits:
    """Work out a run's splits, from a set's `own`, those that its top folders name, and those that it gets `today`.

    capkit 0.1.0 knew fewer kinds of own splits. So each reading that it may have made of the set is checked against the
    digest in run.json, which `key_under` computes. If the set has changed since, the run's store still has the names.
    """
    try:
        trained_key = decode_json(run_file.read_bytes(), _RunDigest).captions
    except msgspec.DecodeError as error:
        raise CapkitError(f"{run_file} is damaged, or was not written by capkit: {error}.") from None

    has_own_splits = any(own.values())
    with_own_splits = _draw_by_rank(own, has_videos)
    readings = [with_own_splits, _draw_by_rank(dict.fromkeys(own), has_videos), _draw_by_rank(by_folder, has_videos)]
    for splits in (*readings, today):  # a new run may have stopped before it wrote its record
        if key_under(splits) == trained_key:
            return UnrecordedSplits(splits, {}, has_own_splits and splits not in (with_own_splits, today))
    log.warning(
        "%s keeps no list of its photos, and was not trained on this very data set. If this is its set, changed since, "
        "some of its training photos may now be in val or test.",
        run_file.parent,
    )
    stored = {} if has_own_splits else _sizes_in_store(run_file.with_name("features.h5"))
    if not stored:
        return UnrecordedSplits(with_own_splits, {})
    sizes = {name.partition("#t=")[0]: size for name, size in stored.items()}  # a video's frames are one file
    return UnrecordedSplits(_draw_by_rank(dict.fromkeys(sizes), has_videos=sizes.keys() != stored.keys()), sizes)


def _draw_by_rank(own: Splits, has_videos: bool) -> Splits:
    """The first tenth by the hash of the whole name was val, and in a set without splits the next was test."""
    present = set(own.values())
    if present != {None} and ("train" not in present or "val" in present):
        return own
    pool_split, held_out = (None, ["val", "test"]) if present == {None} else ("train", ["val"])
    pool = [name for name, split in own.items() if split == pool_split]
    pool.sort(key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest())
    count = min(5000, max(1 if has_videos else 2, int(len(pool) * 0.1)), len(pool) // 3)
    splits = {**own, **dict.fromkeys(pool, "train")}
    for position, split in enumerate(held_out):
        splits.update(dict.fromkeys(pool[position * count : (position + 1) * count], split))
    return splits


def _sizes_in_store(path: Path) -> dict[str, int]:
    """Return the size of each photo of a store that was extracted, and so lists a run's whole set."""
    import h5py

    try:
        with h5py.File(path, "r") as file:
            if decode_json(file.attrs["capkit"])["extractor"] is None:
                return {}
            names = file["names"].asstr(errors="surrogateescape")[:]
            return dict(zip(names, file["photo_bytes"][:].tolist(), strict=True))
    except (OSError, KeyError, ValueError, TypeError, AttributeError):
        return {}
