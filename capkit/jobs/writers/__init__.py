"""The formats that `caption` writes, and the choice among them.

A writer is a function `(rows, file, layout)`. `rows` yields each `Row` of jobs/rows.py as it is made, and `file` is
open for text. `FORMATS` names it in a string, so that it is imported only when it is used.
"""

from pathlib import Path
from typing import Literal, NamedTuple

from capkit.errors import CapkitError
from capkit.media.folders import MEDIA_SUFFIXES, UNSUPPORTED_SUFFIXES
from capkit.utils.files import WORKBOOK_SUFFIXES


class Format(NamedTuple):
    """An output format, and what it can hold."""

    writer: str  # "module:function", in this package
    suffixes: tuple[str, ...]  # the names of files that suggest it
    takes: Literal["anything", "photos", "one video"] = "anything"
    holds_extras: bool = True  # the mark for review, and alternatives
    has_checksums: bool = False
    is_binary: bool = False  # it writes to `file.buffer`


FORMATS = {
    "text": Format("text:write_text", (".txt", ".text", ".tsv", ".log", ".out", "")),
    "jsonl": Format("tables:write_json_lines", (".jsonl", ".ndjson"), has_checksums=True),
    "csv": Format("tables:write_csv", (".csv",), has_checksums=True),
    "parquet": Format("tables:write_parquet", (".parquet", ".pq"), has_checksums=True, is_binary=True),
    "coco": Format("text:write_coco", (".json",), takes="photos", holds_extras=False),
    "vtt": Format("text:write_vtt", (".vtt",), takes="one video", holds_extras=False),
    "html": Format("contact_sheet:write_contact_sheet", (".html", ".htm")),
}

_ANY_FORMAT_SUFFIXES = frozenset({".txt", ".log", ".out", ""})  # these promise no more than text
# Names that promise something other than plain text. An entry in `FORMATS` goes before this list.
OTHER_SUFFIXES = frozenset(
    {
        *(".arrow", ".feather", ".avro", ".orc", ".h5", ".hdf5", ".npy", ".npz", ".pkl", ".pickle"),
        *(".db", ".sqlite", ".sqlite3", ".sql", ".xml", ".yaml", ".yml", ".toml", ".srt", ".ass", ".ssa", ".ttml"),
        *(".md", ".tex", ".rtf", ".pdf", ".doc", ".docx", ".odt", ".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".tgz"),
        *(".xmp", ".aae", ".pp3", ".dop", ".cos", ".on1"),  # the side-cars of photo managers
        *WORKBOOK_SUFFIXES,
        *MEDIA_SUFFIXES,
        *UNSUPPORTED_SUFFIXES,
    }
)


def choose_format(requested: str | None, out: Path | None) -> str:
    """Return the name of the format to write, and refuse a file whose name says that it holds another."""
    if requested is not None and requested not in FORMATS:
        raise CapkitError(f"There is no format named {requested!r}. Choose from {', '.join(FORMATS)}.")
    if out is None:
        return requested or "text"
    suffix = out.suffix.lower()
    suggested = next((name for name, entry in FORMATS.items() if suffix in entry.suffixes), None)
    if suggested is None and (requested is None or suffix in OTHER_SUFFIXES):
        known = ", ".join(entry.suffixes[0] for entry in FORMATS.values())
        raise CapkitError(f"capkit does not write {suffix} files. Give --out a name that ends in one of {known}.")
    if requested and suggested not in (None, requested) and suffix not in _ANY_FORMAT_SUFFIXES:
        raise CapkitError(f"--format is {requested}, but the name {out} suggests {suggested}. Change one of them.")
    return requested or suggested or "text"
