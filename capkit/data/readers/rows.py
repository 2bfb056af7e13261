"""Turn rows into photos. Tables, JSON records and archives share this, so that all are read by the same rules."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from capkit.data.columns import Columns, Row, file_names_in, split_flagged_by, text_of
from capkit.data.photo import Clip, Photo, is_video_name, without_extension
from capkit.data.readers.base import Contents
from capkit.data.readers.cells import captions_in, is_true, rejects, seconds_in, unpack
from capkit.data.split_names import splits_among
from capkit.errors import some_of

# Of the surrogates, only U+DC80 to U+DCFF stand for bytes of a file name.
_NOT_IN_A_FILE_NAME = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
_ENGLISH = {"en", "eng", "english"}
_MAX_NESTING = 3


def flatten(record: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """Return a record with its nested keys beside its own, as `meta.split`. A list of objects gives lists."""
    nested = {}
    for key, value in record.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = {inner: [item.get(inner) for item in value] for inner in value[0]}
        if isinstance(value, dict) and depth < _MAX_NESTING:
            nested.update({f"{key}.{inner}": cell for inner, cell in flatten(value, depth + 1).items()})
    return {**record, **nested} if nested else record


def describe(columns: Columns) -> str:
    """Say which columns give the files, captions and splits."""
    read = {
        "files": [*columns["folder"], *columns["image"]],
        "captions": columns["caption"],
        "splits": columns["split"],
    }
    return "".join(f", {what} from `{'`, `'.join(names)}`" for what, names in read.items() if names)


def read_rows(rows: Sequence[Row], columns: Columns, contents: Contents) -> Contents:
    """Add the photos that the rows name to `contents`, and return it."""
    contents.layout += describe(columns)
    reader = RowReader(rows, columns, contents)
    for row in rows:
        names = _file_names(row, columns)
        if not row.cells:
            contents.skipped.append(f"{row.origin}: it is not a JSON object")
        elif not names and any(cell not in (None, "") for cell in row.cells.values()):
            contents.skipped.append(f"{row.origin}: the file name is empty")
        for name in names:
            if _NOT_IN_A_FILE_NAME.search(name):
                contents.skipped.append(f"{row.origin}: no file can be named {name!r}")
                continue
            photo = contents.photo_named(name, row.origin)
            if len(names) > 1:
                photo.sample = photo.sample or row.origin
            reader.read(row, photo)
    return contents


def _file_names(row: Row, columns: Columns) -> list[str]:
    """Return a row's files. A record may list several views of one thing."""
    names: list[str] = []
    for column in columns["image"]:
        names = names or file_names_in(row.cells.get(column))
    folder = row.text(columns["folder"]) if columns["folder"] else ""
    return [_tidy(f"{folder}/{name}" if folder else name) for name in names]


def _tidy(name: str) -> str:
    name = name.replace("\\", "/")
    if ("./" in name or "//" in name) and "://" not in name:
        return str(PurePosixPath(name))
    return name


class RowReader:
    """Reads each row's captions, split and times, once the columns are chosen."""

    def __init__(self, rows: Sequence[Row], columns: Columns, contents: Contents) -> None:
        self._columns = columns
        self._contents = contents
        self._flags = {name: split for name in columns["split"] if (split := split_flagged_by(name))}
        self._split_columns = [name for name in columns["split"] if name not in self._flags]
        self._splits = splits_among(
            {text_of(row.cells.get(name)) for name in self._split_columns for row in rows} - {""}
        )
        self._is_english_only = bool(columns["language"] and columns["image"]) and self._has_translations(rows)

    def _has_translations(self, rows: Sequence[Row]) -> bool:
        """Whether some photo has rows in several languages. Those cannot be each other's references."""
        pairs = {(row.text(self._columns["image"]), self._language(row)) for row in rows if self._language(row)}
        if len({file for file, _ in pairs}) == len(pairs):
            return False
        languages = sorted({language for _, language in pairs})
        if _ENGLISH.isdisjoint(languages):
            self._contents.problems.append(f"The captions are in {some_of(languages)}, and none in English. Keep one.")
        self._contents.layout += ", in English"
        return True

    def _language(self, row: Row) -> str:
        """Return a row's language without its region, as `en` for `en-US`."""
        return re.split(r"[-_]", row.text(self._columns["language"]).lower())[0]

    def read(self, row: Row, photo: Photo) -> None:
        """Give a photo what one row says of it, or note what is wrong with the row."""
        try:
            if self._columns["split"]:
                self._contents.set_split(photo, self._split(row), row.origin)
            if not self._is_english_only or self._language(row) in ("", *_ENGLISH):
                self._read_captions(row, photo)
        except ValueError as error:
            self._contents.problems.append(f"{row.origin}: {error}")

    def _read_captions(self, row: Row, photo: Photo) -> None:
        columns = self._columns
        texts = []
        for name in columns["caption"]:
            texts += captions_in(unpack(row.cells.get(name)))
        if columns["rejected"] and any(rejects(name, row.cells.get(name)) for name in columns["rejected"]):
            self._contents.unusable_captions += len(texts)
            texts = []
        captions = self._contents.add_captions(photo, texts, row.origin)

        # Only a video has times. Beside a photo, `from` is where it came from.
        may_be_video = columns["start"] and columns["end"] and without_extension(photo.name) == photo.name
        if photo.embedded is None and (may_be_video or is_video_name(photo.name)):
            start = seconds_in(row.text(columns["start"]) or "0")
            end = seconds_in(row.text(columns["end"])) if row.text(columns["end"]) else None
            if end is not None and end <= start:
                raise ValueError("the end is not after the start")
            photo.clips += (Clip(start, end, captions, row.origin),)

    def _split(self, row: Row) -> str | None:
        splits = {split for name, split in self._flags.items() if is_true(row.cells.get(name))}
        for name in self._split_columns:
            spelling = text_of(row.cells.get(name))
            if spelling in self._splits:
                splits.add(self._splits[spelling])
            elif spelling:
                raise ValueError(
                    f"{spelling!r} is not a split; use train, val or test, or give {name} the --columns role `ignore`"
                )
        if len(splits) > 1:
            raise ValueError(f"its columns put it in {' and '.join(sorted(splits))}; choose one with --columns split=")
        if splits or not self._flags:
            return next(iter(splits), None)
        # A row with no flag set is in the split that has no flag.
        return next((split for split in ("train", "test") if split not in self._flags.values()), None)
