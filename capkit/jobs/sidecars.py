"""Write each caption to a file beside its photo: what all side-cars have in common, and those of plain text."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from capkit.data.sidecars import SidecarRecords
from capkit.errors import PhotoError, some_of
from capkit.jobs.inputs import FailedInput, Input
from capkit.jobs.rows import Checksum, Row
from capkit.media.folders import is_photo
from capkit.utils.display import printable

log = logging.getLogger(__name__)


def _origin(fingerprint: int | None, job_key: str) -> str:
    """Identify the photo, the model and the settings that gave a caption."""
    return f"{fingerprint}-{job_key}"


class Sidecars(ABC):
    """One kind of side-car. A subclass raises PhotoError for a photo that can have none."""

    def __init__(self) -> None:
        self._names_by_stem: dict[Path, dict[str, list[str]]] = {}  # for each folder

    @abstractmethod
    def _path_for(self, photo: Path) -> Path:
        """Return a photo's side-car, which need not exist."""

    @abstractmethod
    def _is_done(self, photo: Path, origin: str | None) -> bool:
        """Whether the side-car was made from `origin`, or is not capkit's to write."""

    @abstractmethod
    def _write(self, photo: Path, row: Row, origin: str) -> None:
        """Write a row's side-car, and keep what a person has written."""

    def _files_with_stem(self, folder: Path, stem: str) -> list[Path]:
        """Return the files of a folder whose names are `stem` and one extension. Each folder is listed once."""
        if folder not in self._names_by_stem:
            by_stem = defaultdict(list)
            for path in sorted(folder.iterdir()):
                by_stem[path.stem].append(path.name)
            self._names_by_stem[folder] = by_stem
        return [folder / name for name in self._names_by_stem[folder].get(stem, ())]

    def check(self, inputs: Sequence[Input]) -> list[Input]:
        """Return the inputs, with a failure in place of each that can have no side-car."""
        return list(inputs)

    def is_done(self, source: Input, job_key: str | None) -> bool:
        """Whether a photo needs no caption. Without `job_key`, no side-car of capkit's counts as up to date."""
        if isinstance(source, FailedInput):
            return False
        return self._is_done(Path(source.name), _origin(source.fingerprint, job_key) if job_key else None)

    def write(self, rows: Iterable[Row], job_key: str) -> Iterator[Row]:
        """Write each row's side-car, and pass the row on, or an error in its place if that fails."""
        for row in rows:
            photo = Path(row.image)
            try:
                if row.caption is not None:
                    self._write(photo, row, _origin(row.fingerprint, job_key))
            except (OSError, PhotoError) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                message = f"Cannot write {self._path_for(photo)}: {cause}."
                row = Row(row.image, error=message, checksum=str(Checksum(row.fingerprint or 0)))
            yield row


class TextSidecars(Sidecars):
    """Writes photo.txt beside photo.jpg, unless a person has written or edited that file."""

    def __init__(self, suffix: str) -> None:
        super().__init__()
        self._suffix = suffix
        self._records = SidecarRecords()

    def _path_for(self, photo: Path) -> Path:
        return photo.with_name(photo.stem + self._suffix)

    def _belongs_to_a_person(self, sidecar: Path) -> bool:
        return sidecar.is_symlink() or (sidecar.exists() and not self._records.is_unedited(sidecar))

    def check(self, inputs: Sequence[Input]) -> list[Input]:
        """Fail the photos that would share a side-car with another, given or not, and name those left to people."""
        checked: list[Input] = []
        left_alone = []
        for source in inputs:
            if isinstance(source, FailedInput):
                checked.append(source)
                continue
            photo = Path(source.name)
            sidecar = self._path_for(photo)
            siblings = filter(is_photo, self._files_with_stem(photo.parent, photo.stem))
            sharing = sorted({photo.name, *(sibling.name for sibling in siblings)})
            if self._belongs_to_a_person(sidecar):
                left_alone.append(printable(sidecar))
            elif len(sharing) > 1:
                message = f"Cannot write {sidecar}: it would describe both {' and '.join(sharing)}. Rename one."
                source = FailedInput(source.name, message)
            checked.append(source)
        if left_alone:
            log.warning(
                "Leaving alone the side-cars that a person wrote or edited (%d): %s.",
                len(left_alone),
                some_of(left_alone),
            )
        return checked

    def _is_done(self, photo: Path, origin: str | None) -> bool:
        sidecar = self._path_for(photo)
        entry = self._records.entry_for(sidecar)
        return entry.origin == origin if entry else self._belongs_to_a_person(sidecar)

    def _write(self, photo: Path, row: Row, origin: str) -> None:
        sidecar = self._path_for(photo)
        if not self._belongs_to_a_person(sidecar):  # they may have written it during the job
            self._records.write(sidecar, row.caption or "", origin)
