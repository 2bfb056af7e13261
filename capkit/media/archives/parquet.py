"""Parquet with an image column: bytes, as img2dataset writes them, or Hugging Face's struct of `bytes` and `path`.

A sample is named by its row and then its key, as in 17/cat.jpg, since keys repeat even within one file. Columns are
streamed a few rows at a time, so memory holds one page of the file, however large a row group is.
"""

import itertools
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from capkit.errors import PhotoError
from capkit.media.archives.base import (
    MAX_SAMPLE_BYTES,
    TOO_LARGE,
    WHOLE,
    EmbeddedPicture,
    Record,
    Sample,
    Span,
    not_opened,
    unreadable,
)
from capkit.media.fingerprint import fingerprint

SUFFIXES = (".parquet", ".pq")

_PICTURE_NAME = re.compile(r"(image|img|photo|picture|jpg|jpeg|png|webp)(_?(bytes|data))?|bytes", re.IGNORECASE)
_NAME_COLUMNS = ("file_name", "filename", "path", "image_id", "id")  # of a row that has neither a key nor a path
_FAILURE_COLUMNS = ("status", "error_message")  # img2dataset's
_BUFFER_BYTES = 2**20
_PICTURES_AT_ONCE = 16
_CELLS_AT_ONCE = 1024


def _open(path: Path) -> Any:
    """Return a `pyarrow.parquet.ParquetFile` that reads only what it is asked for, or raise a `PhotoError`."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise not_opened(path, "Parquet needs a package. Run: pip install pyarrow") from None
    try:
        file = pyarrow.OSFile(os.fsencode(path))  # given a name, pyarrow could take it for a URL
    except OSError as error:
        raise not_opened(path, os.strerror(error.errno) if error.errno else error) from None
    try:
        return pyarrow.parquet.ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
    except (OSError, ValueError, pyarrow.ArrowException):
        raise not_opened(path, "it is cut off or damaged, or is no Parquet file") from None


def read_table(path: Path) -> list[dict[str, Any]]:
    """Return all the rows of a file that holds no pictures, or raise a `PhotoError`."""
    file = _open(path)
    try:
        return file.read(use_threads=False).to_pylist()
    except Exception:  # pyarrow raises errors of every kind on damage
        raise not_opened(path, "it is damaged") from None


def _picture_columns(file: Any, chosen: Sequence[str]) -> list[str]:
    """Return the columns that may hold the pictures, as `jpg` or `image.bytes`. A usual name goes before `mask`."""
    binary = [leaf for leaf in file.schema if leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"]
    names = {leaf.path: leaf.path.removesuffix(".bytes") for leaf in binary if leaf.path.count(".") < 2}
    if chosen:
        return [
            column for column, name in names.items() if {column.lower(), name.lower()} & set(map(str.lower, chosen))
        ]
    usual = [column for column, name in names.items() if _PICTURE_NAME.fullmatch(name)]
    return usual or [column for column, name in names.items() if column != name]


def holds_pictures(path: Path, pictures: Sequence[str] = ()) -> bool:
    """Whether it has an image column, or is damaged. img2dataset's file of metadata beside a tar has none."""
    try:
        return bool(_picture_columns(_open(path), pictures))
    except PhotoError:
        return not path.with_suffix(".tar").exists() and not path.with_suffix("").is_dir()


def _picture_column(path: Path, file: Any, chosen: Sequence[str]) -> str:
    candidates = _picture_columns(file, chosen)
    if not candidates:
        advice = "" if chosen else ". If one holds pictures' bytes, choose it with --columns image=NAME"
        raise not_opened(path, f"it has no image column, only {', '.join(file.schema_arrow.names[:20])}{advice}")
    if len(candidates) > 1:
        raise not_opened(path, f"its pictures may be in {' or '.join(candidates)}. Choose with --columns image=NAME")
    return candidates[0]


def _cells(file: Any, group: int, columns: Sequence[str], at_once: int) -> Iterator[dict[str, Any] | str]:
    """Yield each row's cells in those of the columns that exist. From where that fails, yield the cause for ever."""
    metadata = file.metadata.row_group(group)
    if metadata.total_byte_size > metadata.num_rows * MAX_SAMPLE_BYTES + _BUFFER_BYTES:
        yield from itertools.repeat(TOO_LARGE)
    with suppress(Exception):  # pyarrow raises errors of every kind on damage
        for batch in file.iter_batches(at_once, [group], columns, use_threads=False):
            yield from batch.to_pylist()
    yield from itertools.repeat("this part of the file is damaged")


def _value(cells: dict[str, Any] | str, column: str) -> Any:
    """Return a row's value in a column, or in a struct's field such as `image.path`. A damaged row has none."""
    if isinstance(cells, str):
        return None
    struct, _, field = column.rpartition(".")
    return cells[struct].get(field) if isinstance(cells.get(struct), dict) else cells.get(column)


def _texts(cells: dict[str, Any] | str, columns: Sequence[str]) -> list[str]:
    values = (_value(cells, column) for column in columns)
    return [str(value) for value in values if isinstance(value, str | int) and value != ""]


def _rows(
    path: Path, file: Any, column: str, span: Span, others: Sequence[str]
) -> Iterator[tuple[Sample, Any, int, int]]:
    """Yield each sample of a span, with its cells in the `others` columns, its row group, and its row in that."""
    own_path = [column.removesuffix("bytes") + "path"] if column.endswith(".bytes") else []
    present = {leaf.path for leaf in file.schema}
    key_columns = [name for name in ("key", "__key__", *own_path, *_NAME_COLUMNS) if name in present]
    columns = list(dict.fromkeys([*key_columns, *_FAILURE_COLUMNS, *others]))
    second_handle = _open(path)  # all the readers of one handle share their batch size
    wanted = span.of(file.metadata.num_rows)
    stop = 0
    for group in range(file.num_row_groups):
        start = stop
        stop += file.metadata.row_group(group).num_rows
        if max(start, wanted.start) >= min(stop, wanted.stop):
            continue
        pictures = _cells(file, group, [column], _PICTURES_AT_ONCE)
        rest = _cells(second_handle, group, columns, _CELLS_AT_ONCE)
        for row, picture, cells in zip(range(start, min(stop, wanted.stop)), pictures, rest, strict=False):
            if row not in wanted:
                continue
            key = next(iter(_texts(cells, key_columns)), None)
            name = f"{row}/{key}" if key else str(row)
            content = _value(picture, column)
            if isinstance(picture, str) or isinstance(cells, str):
                content = unreadable(path, name, picture if isinstance(picture, str) else cells)
            elif not content:
                failure = ": ".join(_texts(cells, _FAILURE_COLUMNS))[:200]
                content = unreadable(path, name, "the row holds no picture" + (failure and f" ({failure})"))
            elif len(content) > MAX_SAMPLE_BYTES:
                content = unreadable(path, name, TOO_LARGE)
            yield Sample(name, key or name, content), cells, group, row - start


def samples(path: Path, span: Span, pictures: Sequence[str] = ()) -> Iterator[Sample]:
    """Yield a span of the file's rows. The row groups outside it are not read."""
    file = _open(path)
    for sample, *_ in _rows(path, file, _picture_column(path, file, pictures), span, ()):
        yield sample


def records(path: Path, pictures: Sequence[str] = ()) -> Iterator[Record]:
    """Yield each row. This reads the pictures once, since nothing else tells their sizes, or which are missing."""
    file = _open(path)
    column = _picture_column(path, file, pictures)
    version = path.stat().st_ctime_ns
    # Other pictures and embeddings hold no captions, splits or flags.
    types = {field.name: str(field.type) for field in file.schema_arrow}
    names = [name for name, kind in types.items() if "binary" not in kind and ("string" in kind or "<" not in kind)]
    for (name, key, content), cells, group, row in _rows(path, file, column, WHOLE, names):
        if isinstance(content, PhotoError):
            yield Record(name, content, {})
            continue
        known = fingerprint(content)
        read = partial(_read_picture, path, version, column, group, row, known)
        picture = EmbeddedPicture(path, len(content), read, fingerprint=known)
        yield Record(name, picture, cells, has_key=key != name)


# Where each thread last read a picture. Parquet cannot seek to a row, so reading on from there saves a row group.
_cursor = threading.local()


def _read_picture(path: Path, version: int, column: str, group: int, row: int, known_fingerprint: int) -> bytes:
    place = (os.getpid(), path, version, column, group)  # a fork must open its own file
    if getattr(_cursor, "place", None) != place or row < _cursor.next_row:
        _cursor.pictures = _cells(_open(path), group, [column], _PICTURES_AT_ONCE)
        _cursor.place = place
        _cursor.next_row = 0
    content = _value(next(itertools.islice(_cursor.pictures, row - _cursor.next_row, None)), column)
    _cursor.next_row = row + 1
    if not isinstance(content, bytes) or fingerprint(content) != known_fingerprint:
        raise unreadable(path, "", "it has changed since the command began")
    return content
