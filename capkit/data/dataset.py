"""A data set: its photos, their captions and splits, and where the files are."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from capkit.data.caption_files import Photo, read_caption_file, read_m2_folder
from capkit.errors import CapkitError

log = logging.getLogger(__name__)

_CAPTION_FILE_PATTERNS = ("dataset*.json", "captions*.json", "*.token.txt", "*.token", "*.json")
_PHOTO_FOLDERS = ("", "images", "Images", "Flicker8k_Dataset", "flickr30k-images", "flickr30k_images")
_HELD_OUT_SHARE, _HELD_OUT_MOST = 0.1, 5000


def some_of(names: Iterable[object], most: int = 5) -> str:
    listed = [str(name) for name in names]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


@dataclass
class Dataset:
    caption_file: Path
    photos: list[Photo]
    images: Path | None = None  # the photos' folder, if the user gave it
    has_splits: bool = True  # False when the splits are ours

    def split(self, name: str) -> list[Photo]:
        photos = [photo for photo in self.photos if photo.split == name]
        if not self.has_splits:
            counts = name, len(photos), len(self.photos)
            log.info(
                "%s has no splits, so a seeded split by image gives %s %d of its %d.", self.caption_file.name, *counts
            )
        return photos

    def path(self, photo: Photo) -> Path:
        return self._photo_folder / photo.name

    @cached_property
    def _photo_folder(self) -> Path:
        beside = self.caption_file.parent
        # COCO keeps the photos of annotations/captions_val2014.json in val2014/.
        coco_part = self.caption_file.stem.rpartition("_")[2]
        roots = [self.images] if self.images else [beside, beside.parent]
        for folder in (root / name for root in roots for name in (*_PHOTO_FOLDERS, coco_part)):
            if any((folder / photo.name).is_file() for photo in self.photos[:100]):
                return folder
        raise CapkitError(
            f"Cannot find the photos of {self.caption_file}, such as {self.photos[0].name}, in {roots[0]}. "
            "Give their folder with --images."
        )


def _find_caption_file(folder: Path) -> Path:
    for pattern in _CAPTION_FILE_PATTERNS:
        # Flickr8k also ships its captions reduced to lemmas, which nobody means.
        found = sorted(path for path in folder.glob(pattern) if ".lemma." not in path.name and path.name[0] != ".")
        if len(found) == 1:
            return found[0]
        if found:
            raise CapkitError(f"{folder} holds several caption files: {some_of(p.name for p in found)}. Give one.")
    raise CapkitError(
        f"{folder} holds no Karpathy JSON, COCO captions JSON or Flickr token file. Give the file itself."
    )


def _assign_splits(photos: list[Photo]) -> None:
    """Split by a hash of each name, so that the order of the file does not matter."""
    held_out = min(_HELD_OUT_MOST, int(len(photos) * _HELD_OUT_SHARE))
    for rank, photo in enumerate(sorted(photos, key=lambda photo: hashlib.sha256(photo.name.encode()).digest())):
        photo.split = "val" if rank < held_out else "test" if rank < 2 * held_out else "train"


def read_dataset(path: Path, images: Path | None = None) -> Dataset:
    """Read a caption file, or the one in a folder."""
    if not path.exists():
        raise CapkitError(f"There is no caption file or folder at {path}.")
    if (path / "coco_train_ids.npy").is_file():
        caption_file, photos = path / "coco_train_ids.npy", read_m2_folder(path)
    else:
        caption_file = _find_caption_file(path) if path.is_dir() else path
        photos = read_caption_file(caption_file)
    if not photos:
        raise CapkitError(f"{caption_file} lists no photos.")
    for keys in ((photo.name for photo in photos), (photo.id for photo in photos)):
        if repeated := [key for key, count in Counter(keys).items() if count > 1]:
            raise CapkitError(f"{caption_file} lists {some_of(repeated)} more than once. Keep each photo in one split.")
    for photo in photos:
        photo.captions = [caption.strip() for caption in photo.captions if caption.strip()]
    if not (has_splits := any(photo.split for photo in photos)):
        _assign_splits(photos)
    elif unlisted := [photo.name for photo in photos if not photo.split]:
        log.info("Leaving out what is in no split: %s.", some_of(unlisted))
    return Dataset(caption_file, [photo for photo in photos if photo.split], images, has_splits)
