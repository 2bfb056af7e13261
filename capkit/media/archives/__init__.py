"""Files that hold many pictures, which are read in place.

The module of each kind has `samples`, for captioning, and `records`, for a data set. Their `pictures` is what
`--columns image=` names, if anything: a column, or the ending of a tar's members.
"""

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from capkit.media.archives import parquet, webdataset
from capkit.media.folders import is_photo


def archive_kind(path: Path) -> str | None:
    """Return the kind of archive that a file's name suggests, if it suggests one."""
    name = path.name.lower()
    if name.endswith(webdataset.SUFFIXES):
        return "WebDataset"
    return "Parquet" if name.endswith(parquet.SUFFIXES) else None


def format_of(path: Path) -> ModuleType:
    """Return the module that reads an archive."""
    return parquet if archive_kind(path) == "Parquet" else webdataset


def archives_among(paths: Sequence[Path], pictures: Sequence[str] = ()) -> list[Path]:
    """Return those of a folder's files that hold pictures, and so not the metadata that lies beside them.

    A compressed tar counts, so that it is reported, unless it is the backup of loose photos or of a tar beside it.
    """
    archives = [path for path in paths if archive_kind(path)]
    archives = [path for path in archives if format_of(path) is webdataset or parquet.holds_pictures(path, pictures)]
    compressed = {path for path in archives if webdataset.is_compressed(path)}
    if len(compressed) == len(archives) and compressed and any(map(is_photo, paths)):
        return []
    backups = {path for path in compressed if path.with_suffix("").with_suffix(".tar") in archives}
    return [path for path in archives if path not in backups]
