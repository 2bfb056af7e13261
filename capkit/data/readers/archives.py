"""WebDataset and Parquet files that hold their own pictures.

The formats themselves are in `capkit.media.archives`. What is written beside a picture is read as a table's row is.
"""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from capkit.data.columns import ROLES, ColumnChooser, Columns, NoCaptionsError, Row, columns_option, kind_of
from capkit.data.own_splits import splits_of_folders
from capkit.data.photo import Photo
from capkit.data.readers.base import Contents
from capkit.data.readers.cells import Lines
from capkit.data.readers.rows import RowReader, describe, flatten
from capkit.data.readers.sidecar import captions_of_text
from capkit.data.sidecars import is_recorded
from capkit.data.split_names import split_named
from capkit.errors import CapkitError, PhotoError, some_of
from capkit.media.archives import archive_kind, format_of
from capkit.media.archives.base import Record

log = logging.getLogger(__name__)

_EXTENSION = re.compile(r"(\.tar)?\.\w+$", re.IGNORECASE)
# As in train-00000-of-00002, which Hugging Face may follow with a hash, and in train-0007.
_SHARD_NUMBER = re.compile(r"[-_.]\d+-of-\d+(-[0-9a-f]+)?$|[-_.]\d{3,}$")


def read_archives(folder: Path, paths: Sequence[Path], choices: Columns) -> Contents:
    """Read these archives. Their samples are named by their paths below `folder`."""
    contents = Contents("", list(paths))
    names = [path.relative_to(folder).as_posix() for path in paths]
    splits = _splits_of_archives(names)
    layouts = []
    for path, name in zip(paths, names, strict=True):
        try:
            layouts.append(_add_archive(path, name, splits.get(name), choices, contents))
        except PhotoError as error:
            contents.unreadable[name] = str(error)
    if not contents.photos:
        raise CapkitError(some_of(contents.unreadable.values(), separator="\n  ") or f"{paths[0]} has no rows.")
    contents.layout = some_of(dict.fromkeys(layouts), separator="; ")

    shared = [photo.name for photo in contents.photos.values() if photo.sample]
    if shared and "image" not in choices:
        option = columns_option(choices, "image", shared[0].rpartition("/")[2].partition(".")[2])
        log.warning("The pictures of a sample share a split: %s. To read one of each, give %s", some_of(shared), option)
    return contents


def _splits_of_archives(names: Sequence[str]) -> dict[str, str]:
    """Return the splits that the archives' names or folders give. Without its number, a name counts as a folder's."""
    stems = {name: _EXTENSION.sub("", name) for name in names}
    groups = {name: _SHARD_NUMBER.sub("", stem) for name, stem in stems.items()}
    splits = splits_of_folders(Counter(groups.values()))
    # A lone test.tar may only mean a trial, but test-00000-of-00001.parquet is a set's split.
    named = {group: split for group in groups.values() if (split := split_named(PurePosixPath(group).name))}
    if not splits and all(groups[name] != stems[name] and groups[name] in named for name in names):
        splits = named
    return {name: splits[group] for name, group in groups.items() if group in splits}


def _cells_of(record: Record, origin: str, choices: Columns) -> dict[str, Any]:
    """Return a sample's fields and text files. Unless the user chooses, KEY.txt or its only text has the captions."""
    cells = flatten(record.fields)
    texts = {
        ending: text
        for ending, (name, text) in record.texts.items()
        if not is_recorded(name, text, record.sidecar_records)
    }
    cells |= {ending: Lines(text.split("\n")) for ending, text in texts.items()}
    captions = [cell for name, cell in record.fields.items() if kind_of(name) == "caption"]
    text = texts.get("txt")
    if text is None and len(texts) == 1 and not captions:
        [text] = texts.values()
    if text is None:
        return cells
    # img2dataset writes a caption to both files, with any line breaks that it has.
    lines = Lines([text] if text in captions else captions_of_text(text, origin, choices))
    if "caption" in choices:
        return {"lines": lines, "whole": lines} | cells
    others = {name: cell for name, cell in cells.items() if kind_of(name) not in ("caption", "answer")}
    return others | {"caption": lines}


def _add_archive(path: Path, archive_name: str, split: str | None, choices: Columns, contents: Contents) -> str:
    """Add an archive's samples, and return what was read of it."""
    photos = []
    rows = []
    for record in format_of(path).records(path, choices.get("image", ())):
        name = f"{archive_name}/{record.name}" if record.name else archive_name
        if isinstance(record.picture, PhotoError):
            contents.unreadable[name] = str(record.picture)
            continue
        origin = f"{path}/{record.name}"
        photo = Photo(name, name, origin=origin, embedded=record.picture)
        if not record.has_key:  # its row would change with the other photos
            photo.drawn_by = f"{record.picture.fingerprint:x}"
        if record.sample:
            photo.sample = f"{archive_name}/{record.sample}"
        contents.photos[name] = photo
        contents.has_sidecars = contents.has_sidecars or bool(record.texts)
        photos.append(photo)
        rows.append(Row(origin, _cells_of(record, origin, choices)))
    if not photos:
        return f"nothing in {archive_name}"

    chooser = ColumnChooser(path, rows, choices, [role for role in ROLES if role != "image"])
    try:
        columns = chooser.choose()
    except NoCaptionsError as error:  # the pictures still serve, for `extract` and for a test server
        log.warning("%s", error)
        columns = chooser.choose(needs_caption=False)
    reader = RowReader(rows, columns, contents)
    for photo, row in zip(photos, rows, strict=True):
        reader.read(row, photo)
        photo.split = photo.split or split
    layout = f"{archive_kind(path)}{describe(columns)}"
    return layout.replace("`caption`", "text files") if contents.has_sidecars and "caption" not in choices else layout
