"""Read the rows of a CSV or JSON lines file that people may have edited, and write back only what has changed."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from capkit.config import KINDS
from capkit.data.table import parse_table
from capkit.errors import CapkitError, report_together
from capkit.jobs.rows import KEYS, KEYWORD_SEPARATOR, Checksum, crc_of
from capkit.jobs.writers.tables import csv_line, from_cell, to_cell
from capkit.media.folders import is_video
from capkit.utils.files import atomic, not_utf8

_BYTE_ORDER_MARK = "\ufeff"
_KEYS_OF_EVERY_TABLE = ("image", "caption", "log_prob", "confidence", "error", "checksum")


@dataclass(eq=False)
class Record:
    """One row of the file."""

    values: dict[Any, Any]  # by key. A CSV column of the user's own is keyed by its position
    line: str = ""  # as it was read, with its line end
    cells: dict[Any, str] = field(default_factory=dict)  # as they were read from CSV

    def __post_init__(self) -> None:
        self._values_as_read = dict(self.values)

    @property
    def is_as_read(self) -> bool:
        return bool(self.line) and self.values == self._values_as_read

    def text(self, key: Any) -> str:
        value = self.values.get(key)
        if key == "keywords" and isinstance(value, list):
            return KEYWORD_SEPARATOR.join(map(str, value))
        return "" if value is None else str(value)

    def number(self, key: str) -> float | None:
        """Read a number, which a spreadsheet may have given a decimal comma."""
        try:
            return float(self.text(key).replace(",", "."))
        except ValueError:
            return None

    @property
    def checksum(self) -> Checksum | None:
        return Checksum.parse(self.text("checksum"))

    @property
    def start(self) -> float | None:
        """The time of a video's frame. In a photo's row, a column of that name is the user's."""
        return self.number("start") if is_video(Path(self.text("image"))) else None

    @property
    def has_failed(self) -> bool:
        return bool(self.text("error").strip()) and not self.text("caption").strip()

    @property
    def is_edited(self) -> bool:
        """Whether a person wrote, changed or emptied the caption."""
        if self.has_failed:
            return False
        checksum = self.checksum
        caption = self.text("caption").strip()
        return checksum is None or not caption or checksum.caption_crc != crc_of(caption)

    def is_typed(self, key: Any) -> bool:
        """Whether a cell holds something that capkit would not have written there, whatever its column is called."""
        text = self.text(key).strip()
        if key == "caption":
            return self.is_edited
        if key == "keywords" and key in self.values:
            return crc_of(text) != (self.checksum or Checksum(0)).keywords_crc
        if not text or key in ("image", "checksum"):
            return False
        match key:
            case "log_prob" | "confidence":
                return self.number(key) is None
            case "start" | "end":
                return self.start is None
            case "error":
                return not self.has_failed
            case "review":
                return text.lower() not in ("true", "false")
            case "kind":
                return text not in KINDS
            case "alternatives":
                return not text.startswith("[")
        return True

    @property
    def typed(self) -> tuple[tuple[Any, str], ...]:
        """All that a person has put into the row."""
        return tuple((key, self.text(key)) for key in self.values if self.is_typed(key))


def _is_own(keys: set[Any]) -> bool:
    """Whether these are the columns of `caption`. Another file's captions must not be mixed with a model's."""
    return {"image", "caption"} <= keys and not keys.isdisjoint({"checksum", "log_prob"})


class TableFile:
    """A file's records. It is saved with the line ends and the byte-order mark that it had."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._content = path.read_bytes().decode()  # with its line ends as they are
        except UnicodeDecodeError as error:
            raise not_utf8(path, error) from None
        self._line_end = "\r\n" if self._content.partition("\n")[0].endswith("\r") else "\n"
        self.records = self._read(self._content.removeprefix(_BYTE_ORDER_MARK))

    def _read(self, text: str) -> list[Record]:
        raise NotImplementedError

    def _lines(self) -> list[str]:
        raise NotImplementedError

    def _not_own(self) -> CapkitError:
        return CapkitError(
            "--update needs a file that `capkit caption` wrote, with its image, caption and checksum columns. "
            f"{self.path} lacks them. Choose another --out."
        )

    def save(self) -> None:
        """Replace the file in one step, if anything has changed."""
        content = "".join(line if line.endswith(("\n", "\r")) else line + self._line_end for line in self._lines())
        if self._content.startswith(_BYTE_ORDER_MARK):
            content = _BYTE_ORDER_MARK + content
        if content != self._content:
            with atomic(self.path.resolve()) as temporary:  # a link stays a link
                temporary.write_bytes(content.encode(errors="backslashreplace"))


class JsonLinesFile(TableFile):
    """A JSON object on each line."""

    def _read(self, text: str) -> list[Record]:
        records = []
        for number, line in enumerate(text.split("\n"), start=1):
            if not line.strip():
                continue
            try:
                values = json.loads(line)  # msgspec would refuse a name that is not UTF-8
            except (ValueError, RecursionError):
                values = None
            if not isinstance(values, dict):
                raise CapkitError(f"{self.path}, line {number}, is not a JSON object. Mend it, and run this again.")
            records.append(Record(values, line.removesuffix("\r")))
        keys = {key for record in records for key in record.values}
        has_only_errors = all(record.has_failed and "image" in record.values for record in records)
        if not (_is_own(keys) or has_only_errors):
            raise self._not_own()
        return records

    def _lines(self) -> list[str]:
        return [record.line if record.is_as_read else json.dumps(record.values) for record in self.records]


def _keys_of(header: list[str]) -> list[str | int]:
    """Return each column's key, or its position if it is the user's.

    The whole header may have changed its letter case, but `Review` beside `image` is a column of the user's.
    """
    keys: list[str | int] = list(range(len(header)))
    is_lower_case = "image" in header
    for key in KEYS:
        if key in header:
            keys[header.index(key)] = key
        elif key in _KEYS_OF_EVERY_TABLE or not is_lower_case:
            position = next((position for position, title in enumerate(header) if title.lower() == key), None)
            if position is not None:
                keys[position] = key
    return keys


class CsvFile(TableFile):
    """A table, which may have a title above it, notes beside it, and another delimiter."""

    def _read(self, text: str) -> list[Record]:
        if not text.strip():
            text = ",".join(_KEYS_OF_EVERY_TABLE)
        table = parse_table(text, lambda header: _is_own({title.lower() for title in header}))
        if table is None:
            raise self._not_own()
        self._top = table.top
        self._delimiter = table.delimiter
        self._header_width = len(table.header)
        width = max([len(table.header), *(len(row.cells) for row in table.rows)])
        self._keys = [*_keys_of(table.header), *range(len(table.header), width)]

        records = []
        filled_lines = {row.line for row in table.filled_rows()}
        for row in table.rows:
            cells = dict(zip(self._keys, row.cells, strict=False)) if row.line in filled_lines else {}
            record = Record({key: from_cell(cell) for key, cell in cells.items()}, row.text, cells)
            if not record.checksum and any(map(Checksum.parse, cells.values())):
                table.problems.append(
                    f"line {row.line}: its checksum is in another column; "
                    f"if its caption holds a {table.delimiter!r}, put the caption in quotation marks"
                )
            records.append(record)
        report_together([f"{self.path}, {problem}." for problem in table.problems])
        return records

    def _lines(self) -> list[str]:
        filled = {key for record in self.records for key in record.values if record.text(key)}
        added = [key for key in KEYS if key in filled and key not in self._keys]
        lines = [self._top]
        if added:
            above_notes = [""] * (len(self._keys) - self._header_width)
            lines = [self._delimiter.join([self._top.rstrip("\r\n"), *above_notes, *added])]
        for record in self.records:
            if not record.values or (record.is_as_read and not added):
                lines.append(record.line)
            else:
                lines.append(csv_line([self._cell(record, key) for key in [*self._keys, *added]], self._delimiter))
        return lines

    @staticmethod
    def _cell(record: Record, key: str | int) -> str:
        """Return a cell just as it was read, which may be a formula of the user's, unless its value has changed."""
        cell = record.cells.get(key)
        value = record.values.get(key)
        return cell if cell is not None and from_cell(cell) == value else to_cell(value, key)
