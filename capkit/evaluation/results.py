"""Read a results file: one caption for each photo, as `capkit caption` or another tool wrote it."""

import re
from dataclasses import dataclass
from pathlib import Path

from capkit.data.columns import RESULTS_ROLES, ColumnChooser, Columns, Row, letters_of
from capkit.data.photo import FRAME_MARK
from capkit.data.readers.base import CAPTION_LIMIT, CaptionFile, is_too_long, without_markers
from capkit.data.readers.coco import whole_id
from capkit.data.readers.records import json_rows
from capkit.data.readers.tables import find_table, parquet_rows, table_rows, uncut_rows
from capkit.errors import CapkitError, report_together
from capkit.jobs.writers.tables import from_cell
from capkit.media.archives import archive_kind

_ID_NAMES = ("imageid", "image", "filename")  # the first of these that an entry has names its photo
# Beside a column of such a name, `caption` is likely to hold the references.
_PREDICTION = re.compile(
    r"(model|generated|predicted|pred)(caption|text|output)s?|pred(iction)?s?|generated|hypothesis"
)


@dataclass(frozen=True, slots=True)
class Result:
    """One entry of a results file."""

    id: str  # what the file calls the photo. A number is in decimal digits, and a frame is <video>#t=<seconds>.
    caption: str | None  # None where `capkit caption` recorded an error instead
    other_names: tuple[str, ...] = ()  # the files that its other keys name


def _choose_columns(path: Path, rows: list[Row], choices: Columns) -> Columns:
    """Return the columns of each role. Those of the photo and the caption have COCO's names, or the user's."""
    chooser = ColumnChooser(path, rows, choices, RESULTS_ROLES)

    def named(*wanted: str) -> list[str]:
        return [name for letters in wanted for name in chooser.names if letters_of(name) == letters]

    images = chooser.given["results.image"]
    if not images:
        others = [name for name in chooser.of_kind("image") if name not in named(*_ID_NAMES)]
        if not named(*_ID_NAMES) and len(others) != 1:
            raise CapkitError(chooser.question("no column is known to name the photo", "results.image", others))
        images = named(*_ID_NAMES) + others
    predictions = [name for name in chooser.names if _PREDICTION.fullmatch(letters_of(name))]
    predictions = [name for name in predictions if any(isinstance(row.cells.get(name), str | list) for row in rows)]
    captions = chooser.given["results.caption"] or named("caption") + predictions
    if len(captions) != 1 or not (chooser.given["results.caption"] or named("caption")):
        problem = f"the results may be in {' or '.join(captions) or 'any column'}"
        raise CapkitError(chooser.question(problem, "results.caption", predictions or captions))
    return {"image": images, "caption": captions, "start": named("start"), "error": named("error")}


def _result_of(row: Row, columns: Columns) -> Result:
    """Check one entry. A fault raises a ValueError."""
    start = row.text(columns["start"])
    frame = f"{FRAME_MARK}{float(start):.3f}" if start else ""
    names = [f"{whole_id(row.text([name]))}{frame}" for name in columns["image"] if row.text([name])]
    if not names:
        raise ValueError(f"it has no `{columns['image'][0]}`")
    caption = row.cells.get(columns["caption"][0])
    if row.text(columns["error"]) and not caption:
        return Result(names[0], None)
    if isinstance(caption, list) and len(caption) == 1:
        [caption] = caption
    if not isinstance(caption, str):
        raise ValueError(f"{names[0]} has no caption that is one piece of text")
    if is_too_long(caption):
        raise ValueError(f"{names[0]} has a caption of more than {CAPTION_LIMIT}")
    return Result(names[0], without_markers(caption), tuple(names[1:]))


def read_results(path: Path, choices: Columns) -> list[Result]:
    """Read a results file in any of the layouts of a data set's rows. All faulty entries are reported together."""
    if not path.exists() or path.is_dir():
        raise CapkitError(f"There is no results file at {path}.")
    file = CaptionFile(
        path, {role.removeprefix("results."): choices[role] for role in RESULTS_ROLES if role in choices}
    )
    problems: list[str] = []
    if archive_kind(path) or file.is_json:
        rows = parquet_rows(path) if archive_kind(path) else json_rows(file)
        columns = _choose_columns(path, rows, choices)
    else:
        table = find_table(file, file.text)
        rows = table_rows(path, table)
        columns = _choose_columns(path, rows, choices)
        rows = uncut_rows(path, table, rows, columns, problems)
        rows = [Row(origin, {name: from_cell(cell.strip()) for name, cell in cells.items()}) for origin, cells in rows]

    results = []
    for row in rows:
        try:
            results.append(_result_of(row, columns))
        except ValueError as error:
            problems.append(f"{row.origin}: {error}.")
    report_together(problems)
    return results
