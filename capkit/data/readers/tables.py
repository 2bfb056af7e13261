"""Captions in a table: a spreadsheet's CSV or TSV, a Parquet file of names, or one of the Flickr sets' files."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from capkit.data.columns import CAPTION_KINDS, IMAGE_KINDS, ColumnChooser, Columns, NoCaptionsError, Row, kind_of
from capkit.data.readers.base import CaptionFile, Contents
from capkit.data.readers.rows import flatten, read_rows
from capkit.data.table import MEDIA_ENDINGS, Table, TableRow, parse_table
from capkit.media.archives.parquet import read_table

# Flickr8k has a tab after `photo.jpg#0`. Its translations have a tag too, and a space: `photo.jpg#zh#0 caption`.
_TOKEN_LINE = re.compile(r'"?(?P<name>[^\t]+?)(#\d+"? *\t|(?<=\.\w{3})(#\w+)?#\d+[ \t])(?P<caption>.*)')
_KAGGLE_HEADER = {"image_name", "comment_number", "comment"}
_LINES_TO_TRY = 30
# A piece of a sentence in one of these columns is refused when it is read, or the user has said that there is none.
_CHECKED_ROLES = ("image", "split", "start", "end", "rejected", "ignore")


def parquet_rows(path: Path) -> list[Row]:
    """Return the rows of a Parquet file that holds no pictures."""
    return [Row(f"{path}, row {number}", flatten(record)) for number, record in enumerate(read_table(path))]


def read_flickr_tokens(file: CaptionFile) -> Contents | None:
    """Read Flickr8k's or Flickr30k's token file, whose lines are `photo.jpg#0`, a tab and a caption."""
    if file.is_json or not any(map(_TOKEN_LINE.match, file.head.splitlines()[:_LINES_TO_TRY])):
        return None
    contents = Contents("Flickr token file", [file.path])
    path = str(file.path)
    for number, line in enumerate(file.text.split("\n"), 1):  # not splitlines: U+2028 in a caption ends no line
        origin = f"{path}, line {number}"
        match = _TOKEN_LINE.fullmatch(line)
        if match and "\t" not in match["caption"].strip():
            caption = match["caption"]
            is_from_a_spreadsheet = line.startswith('"') or '""' in caption  # other marks are the caption's own
            if is_from_a_spreadsheet and re.fullmatch('"([^"]|"")*+"', caption):
                caption = caption[1:-1].replace('""', '"')
            contents.add_captions(contents.photo_named(match["name"].strip(), origin), [caption], origin)
        elif line.strip():
            contents.problems.append(f"{origin}: expected `photo.jpg#0`, one tab and a caption, not {line[:60]!r}.")
    return contents


def read_csv(file: CaptionFile) -> Contents:
    """Read a table with commas, semicolons, tabs or bars."""
    choices = file.choices
    start = find_table(file, file.head)
    is_kaggle_flickr30k = set(map(str.lower, start.header)) >= _KAGGLE_HEADER
    if is_kaggle_flickr30k:
        choices = {"caption": ["comment"], **choices}
    elif _count_roles(start.header, choices) < 2:  # this raises for most such files, before a large one is read
        ColumnChooser(file.path, table_rows(file.path, start), choices).choose()
    table = find_table(file, file.text)
    if is_kaggle_flickr30k:  # one of its rows lacks the bar between its number and its caption
        number, comment = map([name.lower() for name in table.header].index, ("comment_number", "comment"))
        for _, cells, _ in table.rows:
            if not cells[comment] and " " in cells[number].strip():
                cells[number], cells[comment] = cells[number].split(maxsplit=1)
    rows = table_rows(file.path, table)
    columns = ColumnChooser(file.path, rows, choices).choose()
    contents = Contents("table", [file.path])
    return read_rows(uncut_rows(file.path, table, rows, columns, contents.problems), columns, contents)


def _count_roles(names: Sequence[str], choices: Columns) -> int:
    """Count how many of two things a line names, as a header does: the photo's column, and the captions'."""
    count = 0
    for role, kinds in (("image", IMAGE_KINDS), ("caption", CAPTION_KINDS)):
        chosen = set(map(str.casefold, choices.get(role, ())))
        count += any(name.casefold() in chosen if chosen else kind_of(name) in kinds for name in names)
    return count


def find_table(file: CaptionFile, text: str) -> Table:
    """Return the filled rows below the header: the first line that names both roles, or else one, or else none."""
    for role_count in (2, 1, 0):

        def is_header(names: list[str], role_count: int = role_count) -> bool:
            return len(list(filter(None, names))) > 1 and _count_roles(names, file.choices) >= role_count

        table = parse_table(text, is_header)
        if table and not any(name.lower().endswith(MEDIA_ENDINGS) for name in table.header):
            table.rows = list(table.filled_rows())
            return table
    first_line = file.head[:80].partition("\n")[0]
    raise NoCaptionsError(
        f"{file.path} has no header row, such as `image,caption`, and its lines are not like `photo.jpg#0`, a tab and "
        f"a caption. It starts with {first_line!r}."
    )


def _distinct(header: Sequence[str]) -> list[str]:
    """Number the names that repeat, so that each column can be told from the others."""
    names: list[str] = []
    for index, name in enumerate(header):
        names.append(f"{name} {header[: index + 1].count(name)}" if name and name in names else name)
    return names


def table_rows(path: Path, table: Table) -> list[Row]:
    """Return a table's rows, with their cells by name."""
    names = _distinct(table.header)
    file = str(path)
    return [Row(f"{file}, line {row.line}", dict(zip(names, row.cells, strict=False))) for row in table.rows]


def uncut_rows(path: Path, table: Table, rows: Sequence[Row], columns: Columns, problems: list[str]) -> list[Row]:
    """Return the `table_rows` whose captions are surely whole, and add the table's faults to `problems`."""
    problems += [f"{path}, {problem}" for problem in table.problems]
    names = _distinct(table.header)
    checked = {name for role in _CHECKED_ROLES for name in columns.get(role, ())}
    uncut = []
    for row, typed in zip(rows, table.rows, strict=True):
        try:
            _check_unquoted_caption(row, typed, table.delimiter, names, columns, checked)
            uncut.append(row)
        except ValueError as error:
            problems.append(f"{row.origin}: {error}")
    return uncut


def _check_unquoted_caption(
    row: Row, typed: TableRow, delimiter: str, names: list[str], columns: Columns, checked: set[str]
) -> None:
    """Raise a ValueError if a caption without quotation marks may go on in the next cell or line.

    People type `b.jpg,A cat, asleep`. A caption that is the last column and the only text is the rest of the line.
    """
    cells = typed.cells
    is_lone_text = delimiter not in typed.text and not typed.text.strip().lower().endswith(MEDIA_ENDINGS)
    if is_lone_text and " " in cells[0].strip() and cells[0][:1].islower():  # a heading starts with a capital
        raise ValueError(f"{cells[0][:40]!r} may be the rest of the caption above; join the lines, or delete it")
    if len(cells) > len(names):
        rest = typed.text.strip().split(delimiter, len(names) - 1)[-1]
        is_a_sentence = rest.count(f"{delimiter} ") == len(cells) - len(names) and not rest.lstrip().startswith('"')
        before = [cell for name, cell in zip(names[:-1], cells, strict=False) if name not in checked]
        is_only_text = list(columns["caption"]) == names[-1:] and not any(map(str.isalpha, "".join(before)))
        if not is_a_sentence or not is_only_text:
            raise ValueError(f"it has {len(cells)} cells for {len(names)} columns; quote any {delimiter!r} in a cell")
        row.cells[names[-1]] = rest.rstrip(delimiter)
    if delimiter not in ",;" or f"{delimiter} " not in typed.text:
        return
    for index in map(names.index, columns["caption"]):
        after_space = typed.text.partition(f"{cells[index]}{delimiter} ")[2].lstrip(' "')
        if not after_space or index + 1 == len(names) or names[index + 1] in checked or not cells[index].strip():
            continue
        next_cell = cells[index + 1].strip(' "')
        if next_cell and after_space[0] == next_cell[0]:
            advice = "put the caption in quotation marks"
            if "ignore" in columns and names[index + 1] not in ("", *columns["caption"]):
                advice += f", or add --columns ignore={shlex.quote(names[index + 1])} if no caption is cut"
            raise ValueError(f"{next_cell[:40]!r} may be the rest of the caption; {advice}")
