"""Split a CSV or TSV file into its header and rows. Data sets, results files and `caption --update` all use this.

A row is read as it stands, or refused with its line. What its cells mean is the caller's business.
"""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from capkit.media.folders import MEDIA_SUFFIXES

DELIMITERS = ",;\t|"
MEDIA_ENDINGS = tuple(MEDIA_SUFFIXES)
_MAX_TITLE_LINES = 30
_MAX_HEADER_CHARACTERS = 16_384
_JSON_KEY = re.compile(r'(?<!\\)"(\w+)"\s*:')
# What capkit writes for a caption, for a photo that failed, and with `eval --per-image`.
_OWN_KEYS = ({"image", "caption", "log_prob"}, {"image", "error", "checksum"}, {"image_id", "caption", "scores"})


class TableRow(NamedTuple):
    """A row below the header."""

    line: int  # the first of its lines, counted from 1
    cells: list[str]  # one for each of the header's, or more if the row has text beyond them
    text: str  # as it stands in the file, with its line end


@dataclass
class Table:
    """A table's parts. `top`, followed by each row's text, is the whole file."""

    top: str  # any title, and the header's line
    delimiter: str
    header: list[str]  # the columns' names. A spreadsheet leaves those above its notes empty
    rows: list[TableRow] = field(default_factory=list)  # empty ones too
    problems: list[str] = field(default_factory=list)  # each starts with its line, as in "line 3: ..."

    def filled_rows(self) -> Iterator[TableRow]:
        """Yield the rows that have text in a named column, without the headers of tables that were pasted together."""
        named = [index for index, name in enumerate(self.header) if name]
        names = [self.header[index] for index in named]
        for row in self.rows:
            texts = [row.cells[index].strip() for index in named]
            if any(texts) and texts != names:
                yield row


def find_header(text: str, is_header: Callable[[list[str]], bool]) -> Table | None:
    """Return a table without rows, whose header is the first line that `is_header` accepts with some delimiter."""
    top = ""
    for line, _ in zip(io.StringIO(text, newline=""), range(_MAX_TITLE_LINES), strict=False):
        top += line
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            if is_header(names):
                return Table(top, delimiter, names)
    return None


def parse_table(text: str, is_header: Callable[[list[str]], bool]) -> Table | None:
    """Split a text that has no byte-order mark. Return None if `is_header` accepts none of its first lines."""
    table = find_header(text, is_header)
    if table is None:
        return None
    lines = io.StringIO(text, newline="").readlines()
    start = len(io.StringIO(table.top, newline="").readlines())
    width = len(table.header)
    for end, cells in _split_lines(lines, start, table.delimiter):
        row = TableRow(start + 1, cells, "".join(lines[start:end]))
        if end > start + 1 and _may_hold_rows(row, table.delimiter):
            table.problems.append(
                f"line {row.line}: a quotation mark joins lines {row.line} to {end}, which may be separate rows; "
                "take it out, put the cell on one line, or save the table with another delimiter"
            )
        while len(cells) > width and not cells[-1].strip():
            cells.pop()
        cells += [""] * (width - len(cells))
        table.rows.append(row)
        start = end
    return table


def _split_lines(lines: Sequence[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's cells, after the index of the line that follows it.

    People and many programs do not quote. So a line whose quotation marks are not those of CSV keeps them as text.
    """
    while start < len(lines):
        first = start
        remaining = (lines[index] for index in range(first, len(lines)))
        reader = csv.reader(remaining, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                start = first + reader.line_num
                yield start, cells
        except csv.Error:
            typed = lines[start].rstrip("\r\n").split(delimiter)
            start += 1
            yield start, [re.sub(r'^\s*"([^"]*)"\s*$', r"\1", cell).lstrip(" ") for cell in typed]


def _may_hold_rows(row: TableRow, delimiter: str) -> bool:
    """Whether a cell with both line breaks and delimiters may be rows that two stray quotation marks have joined.

    Only file names can rule that out. The row must name a file with its extension, and the cell must name none. It
    must also be prose as a program saves it, with a space after each delimiter but none before its quotation mark.
    """

    def names_a_file(texts: Sequence[str]) -> bool:
        return any(text.strip(' "').lower().endswith(MEDIA_ENDINGS) for text in texts)

    for cell in row.cells:
        pieces = re.split(f"[\r\n{delimiter}]", cell)
        if delimiter in cell and re.search("[\r\n]", cell):
            is_prose = not re.search(rf"[{delimiter}](?!\s|\d{{3}}\b)", cell)
            is_typed = f'{delimiter} "{cell[0]}' in row.text
            if names_a_file(pieces) or not names_a_file(row.cells) or not is_prose or is_typed:
                return True
    return False


def is_own_output(path: Path) -> bool:
    """Whether a file is a table or JSON lines of a model's captions, as `caption` and `eval` write them.

    Only its start is read. A table still counts after people have edited its rows and moved its columns.
    """
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            head = file.read(_MAX_HEADER_CHARACTERS)
    except OSError:
        return False
    if head.lstrip().startswith("{"):
        return any(keys <= set(_JSON_KEY.findall(line)) for line in head.split("\n") for keys in _OWN_KEYS)
    return find_header(head, lambda names: _OWN_KEYS[0] <= set(map(str.lower, names))) is not None
