"""COCO's captions in their three usual layouts: COCO's own JSON, Karpathy's, and the Meshed-Memory Transformer's.

VizWiz and nocaps use the first too, and Flickr8k and Flickr30k the second.
"""

import re
from collections import defaultdict
from pathlib import Path
from tokenize import TokenError
from typing import Any

import msgspec
import numpy as np

from capkit.data.columns import NoCaptionsError
from capkit.data.photo import Photo, same_file_key
from capkit.data.readers.base import CaptionFile, Contents
from capkit.data.readers.cells import is_true
from capkit.data.split_names import split_named
from capkit.errors import CapkitError

_M2_LISTS = {"train2014": ("train",), "val2014": ("restval", "dev", "test")}  # by the captions that they refer to

Id = int | float | str
Flag = bool | int | float | str | None


class _Listed(msgspec.Struct, gc=False, kw_only=True):
    """The keys under which a photo's entry may give its split."""

    split: str | None = None
    data_split: str | None = None
    subset: str | int | None = None  # a split only if it is named as one
    meta: Any = None
    metadata: Any = None

    def split_spelling(self) -> str | None:
        nested = (part.get("split") for part in (self.meta, self.metadata) if isinstance(part, dict))
        spelling = self.split or self.data_split or next(filter(None, nested), None)
        if spelling:
            return str(spelling)
        return split_named(str(self.subset)) if self.subset else None


class _Image(_Listed, gc=False):
    id: Id
    file_name: str | None = None
    filename: str | None = None  # as some converters spell it


class _Flagged(msgspec.Struct, gc=False, kw_only=True):
    """The keys under which a caption may be marked as unusable."""

    is_rejected: Flag = False  # VizWiz: spam
    is_precanned: Flag = False  # VizWiz: a stock sentence for a photo too poor to describe
    rejected: Flag = False

    def is_flagged(self) -> bool:
        flags = (self.is_rejected, self.is_precanned, self.rejected)
        try:
            return any(flags) and any(map(is_true, flags))
        except ValueError as error:
            raise CapkitError(f"A caption's flag `is_rejected` or `is_precanned` cannot be read: {error}.") from None


class _Annotation(_Flagged, gc=False):
    image_id: Id
    caption: str | msgspec.UnsetType | None = msgspec.UNSET
    id: Id | None = None


class _Sentence(_Flagged, gc=False):
    raw: str | None = None
    tokens: msgspec.Raw = msgspec.Raw(b"[]")  # most of the file, and needed only where `raw` is missing


class _KarpathyImage(_Listed, gc=False):
    filename: str
    sentences: list[_Sentence]
    filepath: str = ""
    cocoid: int | float | None = None
    imgid: Id | None = None


def whole_id(image_id: Id) -> int | str:
    """Return an id as it was before a data frame turned 42 into 42.0."""
    if isinstance(image_id, float):
        return int(image_id) if image_id.is_integer() else str(image_id)
    if isinstance(image_id, str) and re.fullmatch(r"[0-9]+\.0", image_id):
        return image_id.removesuffix(".0")
    return image_id


def _add_listed(photo: Photo, entry: _Listed, contents: Contents) -> Photo:
    """Add a photo with its entry's split, and return the one that is kept. Some converters repeat an entry."""
    kept = contents.photos.setdefault(same_file_key(photo.name), photo)
    if str(kept.id) != str(photo.id):
        contents.problems.append(f"{photo.origin} lists {photo.name} with the ids {kept.id} and {photo.id}. Keep one.")
    spelling = entry.split_spelling()
    if spelling and not split_named(spelling):
        contents.problems.append(f"{photo.origin}: {photo.name} is in split {spelling!r}. Use train, val or test.")
    elif spelling:
        contents.set_split(kept, split_named(spelling), photo.origin)
    return kept


def _decode_coco(file: CaptionFile) -> tuple[list[_Image], list[_Annotation]]:
    """Return the file's images and annotations. A file made only for scoring may list no images."""
    annotations = file.decode(file.json_object.get("annotations", b"[]"), list[_Annotation])
    if "images" not in file.json_object:
        image_ids = dict.fromkeys(annotation.image_id for annotation in annotations)
        return [_Image(image_id) for image_id in image_ids], annotations
    return file.decode(file.json_object["images"], list[_Image]), annotations


def read_coco(file: CaptionFile) -> Contents | None:
    """Read `images`, and `annotations` that refer to them by id. A test server's photos have no annotations."""
    has_both = file.json_object.keys() >= {"images", "annotations"}
    if not (has_both or "image_id" in file.first_item("annotations") or "file_name" in file.first_item("images")):
        return None
    images, annotations = _decode_coco(file)
    if annotations and all(annotation.caption is msgspec.UNSET for annotation in annotations):
        raise NoCaptionsError(
            f"{file.path} has annotations without a `caption`. Give captions_*.json, not instances_*.json."
        )
    contents = Contents("COCO captions JSON", [file.path])
    origin = str(file.path)
    photos: dict[str, Photo] = {}
    for image in images:
        image_id = whole_id(image.id)
        photo = Photo(image.file_name or image.filename or str(image_id), image_id, origin=origin)
        photo = _add_listed(photo, image, contents)
        first = photos.setdefault(str(image_id), photo)
        if first is not photo:
            contents.problems.append(f"In {origin}, {first.name} and {photo.name} share the id {image_id}. Change one.")

    texts: dict[Id, list[str]] = defaultdict(list)
    for annotation in annotations:
        if isinstance(annotation.caption, str) and not annotation.is_flagged():
            texts[annotation.image_id].append(annotation.caption)
        else:
            contents.unusable_captions += 1
    for listed_id, captions in texts.items():
        if listed := photos.get(str(whole_id(listed_id))):
            contents.add_captions(listed, captions, origin)
        else:
            contents.problems.append(f"{origin} has a caption for image {listed_id!r}, which `images` does not list.")
    return contents


def read_karpathy(file: CaptionFile) -> Contents | None:
    """Read a file such as dataset_coco.json: a list of `images`, each with its split and its `sentences`."""
    if "annotations" in file.json_object or "sentences" not in file.first_item("images"):
        return None
    contents = Contents("Karpathy JSON", [file.path])
    origin = str(file.path)
    for image in file.decode(file.json_object["images"], list[_KarpathyImage]):
        name = f"{image.filepath}/{image.filename}" if image.filepath else image.filename
        photo_id = image.filename if image.cocoid is None else whole_id(image.cocoid)
        photo = Photo(name, photo_id, number=None if image.imgid is None else whole_id(image.imgid), origin=origin)
        if _add_listed(photo, image, contents) is not photo:
            contents.problems.append(f"{origin} lists {name} more than once. Keep one.")
        usable = [sentence for sentence in image.sentences if not sentence.is_flagged()]
        contents.unusable_captions += len(image.sentences) - len(usable)
        texts = [sentence.raw or " ".join(file.decode(sentence.tokens, list[str])) for sentence in usable]
        contents.add_captions(photo, texts, origin)

    # Without a `cocoid` the id is the file's name, and with its folder if files in two folders have one name.
    without_cocoid = [photo for photo in contents.photos.values() if isinstance(photo.id, str)]
    if len({photo.id for photo in without_cocoid}) < len(without_cocoid):
        for photo in without_cocoid:
            photo.id = photo.name
    return contents


def read_m2(folder: Path) -> Contents:
    """Read M²'s folder: COCO's two caption files, and for each split an array that lists annotations, not photos."""
    contents = Contents("M² annotations", [])
    try:
        for part in _M2_LISTS:
            _read_m2_part(folder, part, contents)
    except (KeyError, ValueError, TypeError, EOFError, SyntaxError, TokenError) as error:
        raise CapkitError(f"In {folder}, the coco_*_ids.npy lists do not fit the captions: {error}.") from None
    return contents


def _read_m2_part(folder: Path, part: str, contents: Contents) -> None:
    caption_file = folder / f"captions_{part}.json"
    contents.files.append(caption_file)
    images, annotations = _decode_coco(CaptionFile(caption_file, {}))
    names = {image.id: f"{part}/{image.file_name}" for image in images}
    annotations_by_id = {annotation.id: annotation for annotation in annotations}
    for list_name in _M2_LISTS[part]:
        list_file = folder / f"coco_{list_name}_ids.npy"
        contents.files.append(list_file)
        origin = str(list_file)
        split = split_named(list_name)
        for annotation_id in np.load(list_file).tolist():
            annotation = annotations_by_id[annotation_id]
            photo = contents.photo_named(names[annotation.image_id], origin)
            photo.id = whole_id(annotation.image_id)
            contents.set_split(photo, split, origin)
            if isinstance(annotation.caption, str):
                contents.add_captions(photo, [annotation.caption], caption_file)
