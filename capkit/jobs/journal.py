"""The work that a job has finished, kept in <out>.partial so that the same command can go on after an interruption.

The first line identifies the model and its settings. Each other line is a piece of finished work: the row of one
picture, or all the rows of a part that one of Ray's workers made. A line that a kill has cut short is made again.
"""

import itertools
import json
import logging
import os
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from capkit.errors import CapkitError, PhotoError
from capkit.jobs.inputs import Picture
from capkit.jobs.rows import Row
from capkit.utils.files import atomic

log = logging.getLogger(__name__)

_HEADER = re.compile(rb'\{"format_version": 1, "model": "\w+"\}\n')
_MAX_HEADER_BYTES = 200


def _picture_key(name: str, start: float | None, fingerprint: int | None) -> str:
    return ascii((name, start, fingerprint))


def _parse(line: bytes) -> tuple[str, list[Row]]:
    """Return a line's key and rows. A damaged line has no rows."""
    try:
        record = json.loads(line)
        if "part" in record:
            return record["part"], [Row(**values) for values in record["rows"]]
        row = Row(**record)
    except (ValueError, TypeError, KeyError, RecursionError):
        return "", []
    return _picture_key(row.image, row.start, row.fingerprint), [row]


class Journal:
    """An open journal. Where each line starts is kept in `index`, an empty database, so millions take no memory."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO, index: sqlite3.Connection) -> None:
        self._reader = reader
        self._writer = writer
        self._index = index
        index.execute("CREATE TABLE lines (key TEXT PRIMARY KEY, position INTEGER)")
        self._earlier_rows = 0
        position = len(reader.readline())
        for line in reader:
            if not line.endswith(b"\n"):
                break
            key, rows = _parse(line)
            index.execute("REPLACE INTO lines VALUES (?, ?)", (key, position))
            self._earlier_rows += len(rows)
            position += len(line)
        writer.truncate(position)
        if self._earlier_rows:
            log.info("Resuming after %d captions.", self._earlier_rows)

    def _position(self, key: str) -> int | None:
        found = self._index.execute("SELECT position FROM lines WHERE key = ?", (key,)).fetchone()
        return found[0] if found else None

    def _append(self, line: str) -> None:
        self._writer.write(line.encode() + b"\n")
        self._writer.flush()

    def has(self, key: str) -> bool:
        """Whether a part is finished."""
        return self._position(key) is not None

    def rows(self, key: str) -> list[Row]:
        """Return the rows that are saved under a key, if there are any."""
        position = self._position(key)
        if position is None:
            return []
        self._reader.seek(position)
        return _parse(self._reader.readline())[1]

    def add_part(self, key: str, encoded_rows: str) -> None:
        """Save a part's rows, which are a JSON list of their records."""
        self._index.execute("REPLACE INTO lines VALUES (?, ?)", (key, self._writer.seek(0, os.SEEK_END)))
        self._append(f'{{"part": "{key}", "rows": {encoded_rows}}}')

    def resume(
        self, pictures: Iterable[Picture], make_rows: Callable[[Iterator[Picture]], Iterator[Row]]
    ) -> Iterator[Row]:
        """Yield each picture's row: the one that an earlier run made from this very content, or else a new one."""
        lookups = ((picture, self._earlier_row(picture)) for picture in pictures)
        for is_done, group in itertools.groupby(lookups, lambda lookup: lookup[1] is not None):
            if is_done:
                yield from (row for _, row in group if row)
                continue
            for row in make_rows(picture for picture, _ in group):
                if row.caption is not None:  # an error is not saved, so that the next run tries again
                    self._append(json.dumps(row.as_record()))
                yield row

    def _earlier_row(self, picture: Picture) -> Row | None:
        source = picture.source
        if not self._earlier_rows or isinstance(picture.content, PhotoError) or source.fingerprint is None:
            return None
        rows = self.rows(_picture_key(source.name, picture.start, source.fingerprint))
        return replace(rows[0], photo=picture.content) if rows else None


def _first_line(path: Path) -> bytes:
    """Return the header of a journal that exists, and refuse any other file of that name."""
    line = b""
    if path.is_file() and not path.is_symlink():
        with path.open("rb") as file:
            line = file.readline(_MAX_HEADER_BYTES)
    if os.path.lexists(path) and not _HEADER.fullmatch(line):
        raise CapkitError(f"{path} is in the way, and capkit did not write it. Move it, or choose another --out.")
    return line


@contextmanager
def open_journal(out: Path, job_key: str, overwrite: bool) -> Iterator[Journal]:
    """Open the journal of `out`, and remove it once the block has ended without an error.

    `job_key` identifies the model and its settings. With `overwrite`, the work of another job is dropped. The caller
    holds the lock on `out`.
    """
    if out.is_symlink():
        out = out.resolve()
    path = out.with_name(out.name + ".partial")
    header = json.dumps({"format_version": 1, "model": job_key}).encode() + b"\n"
    found = _first_line(path)
    if found != header:
        if found and not overwrite:
            raise CapkitError(f"{path} was begun with another model or settings. Repeat that command, or delete it.")
        with atomic(path) as temporary:
            temporary.write_bytes(header)
            if out.is_file():
                temporary.chmod(out.stat().st_mode | 0o600)  # it is as private as the file that it will replace
    try:
        # A database without a name is in memory until it grows, and then in a temporary file that has none either.
        with path.open("rb") as reader, path.open("ab") as writer, closing(sqlite3.connect("")) as index:
            yield Journal(reader, writer, index)
    except BaseException:
        if path.stat().st_size == len(header):  # there is nothing to resume
            path.unlink()
        raise
    path.unlink()  # only now that it is closed, as Windows requires
