"""Find the file that each of a data set's names stands for, and read what identifies it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from unicodedata import normalize

from capkit.data.photo import Parts, Photo, path_parts, without_extension
from capkit.errors import CapkitError, PhotoError, report_together, some_of
from capkit.media.fingerprint import FileState, excerpt, file_state, fingerprint
from capkit.media.folders import MEDIA_SUFFIXES
from capkit.media.images import NamedBytes
from capkit.media.video import Frame

_USUAL_FOLDERS = ("images", "Images", "photos", "videos", "Flicker8k_Dataset", "flickr30k-images", "flickr30k_images")
NAMES_TO_TRY = 100  # a folder that has none of a set's first so many photos is not their folder
_FROM_ELSEWHERE = re.compile(r"[/\\~]|\w+:[/\\]")  # starts an absolute path, on any system, or a web address


def is_file(path: Path | str) -> bool:
    """Whether a file is there. Unlike `Path.is_file`, this takes a name that no file could have, however long."""
    return file_state(path) != FileState()


def _stored_name(folder: Path, name: str) -> str:
    """Return a name as the disk spells it: macOS stores é as e and an accent, and keyboards type one sign."""
    if not name.isascii():
        for spelling in (name, normalize("NFD", name), normalize("NFC", name)):
            if is_file(folder / spelling):
                return spelling
    return name


def _entries(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208 (a Path for each of many photos is slow)
    except (OSError, ValueError):
        return []


def media_stems(folder: Path) -> set[str]:
    """Return the names of a folder's photos and videos, without their extensions."""
    return {without_extension(name) for name in _entries(folder) if without_extension(name) != name}


def folder_of(caption_file: Path) -> Path:
    """Return the folder that a caption file is in, or the data set's folder itself."""
    return caption_file if caption_file.is_dir() else caption_file.parent


class _FileFinder:
    """Finds the files below a folder that a name fits, without its extension or in another letter case."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._listings: dict[Parts, dict[str, list[str]]] = {}

    def _listing(self, folder: Parts) -> dict[str, list[str]]:
        """Return a subfolder's entries, by each name that they answer to."""
        if folder not in self._listings:
            listing = defaultdict(list)
            for entry in _entries(self._folder.joinpath(*folder)):
                name = normalize("NFC", entry).casefold()
                for spelling in {name, without_extension(name)}:
                    listing[spelling].append(entry)
            self._listings[folder] = listing
        return self._listings[folder]

    def find(self, name: str, may_shorten: bool) -> list[str]:
        """Return the paths that fit a name, or if it `may_shorten`, those that fit its longest end."""
        parts = path_parts(name)
        for start in range(len(parts) if may_shorten else 1):
            found: list[Parts] = [()]
            for part in parts[start:]:
                found = [(*path, entry) for path in found for entry in self._listing(path).get(part.casefold(), ())]
            paths = ["/".join(path) for path in found if path and Path(path[-1]).suffix.lower() in MEDIA_SUFFIXES]
            if paths:
                return paths
        return []


def _likely_folders(caption_file: Path, images: Path | None) -> Iterator[Path]:
    """Yield the folders in which a caption file's photos may be, the likeliest first."""
    beside = folder_of(caption_file)
    roots = [images] if images else [beside, beside.absolute().parent]
    # COCO keeps the photos of annotations/captions_val2014.json in val2014/, and TextCaps val's in train_images/.
    part = caption_file.stem.rpartition("_")[2]
    for root in roots:
        for name in ("", *_USUAL_FOLDERS, part, f"images/{part}", f"{part}_images", "train_images"):
            yield root / name


def find_photo_folder(caption_file: Path, images: Path | None, photos: Iterable[Photo]) -> Path | None:
    """Return the folder below which some of these photos are. One that has their very names goes before any other."""
    names = [photo.name for photo in islice(photos, NAMES_TO_TRY)]
    folders = list(_likely_folders(caption_file, images))
    for folder in folders:
        if any(is_file(folder / _stored_name(folder, name)) for name in names):
            return folder
    for folder in folders:
        finder = _FileFinder(folder)
        if any(finder.find(name, _may_shorten(name, images)) for name in names):
            return folder
    return None


def _may_shorten(name: str, images: Path | None) -> bool:
    """Whether a name may be found by its end. Beside the caption file, only a path from another machine may."""
    return images is not None or _FROM_ELSEWHERE.match(name) is not None


@dataclass
class PhotoSet:
    """Photos, and their files."""

    caption_file: Path  # or the folder, where the captions are spread over several files
    photos: list[Photo]
    images: Path | None = None  # the photos' folder, if the user gave it
    photo_folder: Path | None = None  # the one in which they were found
    overrides_own_splits: bool = False  # the splits are those that an old run drew, though the set has its own
    _sizes: dict[str, int] = field(default_factory=dict)
    _fingerprints: dict[tuple[str, FileState], int] = field(default_factory=dict)

    @property
    def is_in_archives(self) -> bool:
        """Whether the caption files hold the pictures too."""
        return any(photo.embedded for photo in self.photos[:1])

    @property
    def has_files(self) -> bool:
        """Whether the pictures can be found."""
        return self.is_in_archives or self.photo_folder is not None

    def path(self, photo: Photo) -> Path:
        """Return the file that holds a photo, whether or not it is there."""
        if photo.embedded:
            return photo.embedded.container
        if self.photo_folder is None:
            raise CapkitError(self._why_not_found())
        return self.photo_folder / _stored_name(self.photo_folder, photo.file)

    def _why_not_found(self) -> str:
        example = self.photos[0].file
        advice = "Give their folder with --images."
        if "://" in example:
            advice = "capkit does not fetch web addresses. Download them into one folder, and give that with --images."
        if self.images:
            names = [name for name in _entries(self.images) if not name.startswith(".")]
            advice = f"That folder holds {some_of(names) or 'nothing'}."
        if without_extension(example) == example and "://" not in example:
            advice += " If another column of a table names the files, choose it with --columns image=NAME."
        place = self.images or folder_of(self.caption_file).absolute()
        return f"Cannot find the photos of {self.caption_file}, such as {example}, in {place}. {advice}"

    def picture(self, photo: Photo) -> Path | Frame | bytes:
        """Return what `load_photo` needs to decode a photo."""
        if photo.embedded:
            return NamedBytes(photo.embedded.read(), photo.origin or photo.name)
        if photo.time is not None:
            return Frame(self.path(photo), photo.time)
        return self.path(photo)

    def size(self, photo: Photo) -> int:
        """Return the size that a photo's bytes had when the set was read, or 0 if it was not found."""
        if photo.embedded:
            return photo.embedded.size
        if photo.name not in self._sizes:
            self._sizes[photo.name] = self.file_state(photo).size
        return self._sizes[photo.name]

    def _file(self, photo: Photo) -> str:
        """Return what `path` does, as text. Making a Path would take longer than looking at the file."""
        assert self.photo_folder
        name = _stored_name(self.photo_folder, photo.file)
        return name if os.path.isabs(name) else f"{self.photo_folder}/{name}"  # noqa: PTH117

    def file_state(self, photo: Photo) -> FileState:
        """Return the size and times of a photo's file, which are all 0 if it cannot be found."""
        if photo.embedded:
            return file_state(photo.embedded.container)._replace(size=photo.embedded.size)
        return file_state(self._file(photo)) if self.photo_folder else FileState()

    def excerpt(self, photo: Photo) -> object:
        """Return something that is quick to get, and differs for nearly all different photos of one size."""
        if photo.embedded:
            container, size, _, offset, known_fingerprint = photo.embedded
            return known_fingerprint or excerpt(container, offset, size)
        return excerpt(self._file(photo), 0, self.size(photo))

    def fingerprint(self, photo: Photo) -> int:
        """Return the fingerprint of a photo's file, or 0 if it cannot be read. An unchanged file is read once."""
        if photo.embedded and photo.embedded.fingerprint:
            return photo.embedded.fingerprint
        key = (photo.file, self.file_state(photo))
        if key not in self._fingerprints and key[1].size:
            try:
                self._fingerprints[key] = fingerprint(photo.embedded.read() if photo.embedded else self.path(photo))
            except (OSError, PhotoError):
                return 0
        return self._fingerprints.get(key, 0)

    def missing_files(self, photos: Iterable[Photo]) -> list[str]:
        """Describe each photo that is not there, pointing out files that differ only in their extension."""
        finder = _FileFinder(self.photo_folder or Path())
        problems = []
        for photo in photos:
            if not is_file(self.path(photo)):
                near_names = finder.find(without_extension(photo.file), _may_shorten(photo.file, None))
                hint = f", but there is {' and '.join(near_names)}" if near_names else ""
                problems.append(f"{photo.origin or self.caption_file}: {photo.file} is not there{hint}")
        return problems

    def require_files(self, photos: Iterable[Photo]) -> None:
        """Raise one error that names all of these photos that are not there."""
        report_together(self.missing_files(photos))


def find_files(photo_set: PhotoSet) -> dict[str, str]:
    """Find the photos' folder. Return the path below it of each name that is not a file's, but fits exactly one."""
    photos = photo_set.photos
    photo_set.photo_folder = find_photo_folder(photo_set.caption_file, photo_set.images, photos)
    if photo_set.photo_folder is None:
        return {}
    missing = [photo.name for photo in photos if not photo_set.size(photo)]
    # Where other names are right as they stand, monday/1.jpg is lost, and is not the 1.jpg at the top.
    images = photo_set.images if len(missing) == len(photos) else None
    finder = _FileFinder(photo_set.photo_folder)
    found = {name: finder.find(name, _may_shorten(name, images)) for name in missing}
    paths = {name: fitting[0] for name, fitting in found.items() if len(fitting) == 1}

    claims: dict[str, str] = {}
    for photo in photos if paths else ():
        path = paths.get(photo.name, photo.name)
        rival = claims.setdefault(path, photo.name)
        if rival != photo.name and path_parts(rival.casefold())[:-1] != path_parts(photo.name.casefold())[:-1]:
            raise CapkitError(
                f"{photo_set.caption_file} lists {rival} and {photo.name}, and {photo_set.photo_folder / path} fits "
                "both. Put the photos in folders like those that it names."
            )
    return paths
