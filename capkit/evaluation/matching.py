"""Decide which photo each id in a results file stands for. No other code does.

Tools name a photo in different ways, each of which is a *reading* here. A reading fits if it finds exactly one photo
for every id in the file. The file is refused if no reading fits, or if two fit and disagree.
"""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from capkit.data.columns import columns_option
from capkit.data.dataset import Dataset
from capkit.data.photo import PathIndex, Photo, path_parts, without_extension
from capkit.errors import CapkitError, some_of
from capkit.jobs.writers.text import coco_number
from capkit.media.fingerprint import fingerprint

_BY_ID = "the data set's own id"
_BY_STEM = "a file name without its extension"

Reading = Callable[[str], list[Photo]]  # from an id to all the photos that it may stand for


def _stem_number(photo: Photo) -> str | None:
    stem = posixpath.basename(without_extension(photo.name))
    return (stem.lstrip("0") or "0") if stem.isdecimal() else None


def _by_key(photos: Iterable[Photo], key_of: Callable[[Photo], object]) -> Reading:
    index = defaultdict(list)
    for photo in photos:
        key = key_of(photo)
        if key is not None:
            index[str(key)].append(photo)
    return lambda result_id: index.get(result_id, [])


def _first_of(*readings: Reading) -> Reading:
    """Return the reading that tries these in turn, for each id."""

    def find(result_id: str) -> list[Photo]:
        return next(filter(None, (reading(result_id) for reading in readings)), [])

    return find


def _readings(dataset: Dataset) -> dict[str, Reading]:
    photos = [*dataset.photos, *dataset.left_out]
    by_id = _by_key(photos, lambda photo: photo.id)
    by_coco_number = _by_key(photos, lambda photo: coco_number(photo.name))
    names = PathIndex(photos)
    stems = PathIndex(photos, without_extension)
    lower_names = cache(lambda: PathIndex(photos, str.casefold))

    def by_bare_name(result_id: str) -> list[Photo]:
        """Find a photo that the set names without an extension, or by its COCO id."""
        return names.find(without_extension(result_id)) or names.find(str(coco_number(result_id)))

    def by_any_case(result_id: str) -> list[Photo]:
        return lower_names().find(result_id.casefold())

    return {
        _BY_ID: by_id,
        # `capkit caption` mixes these two in one file.
        "a path, or the number in a COCO name": _first_of(names.find, by_coco_number, by_bare_name, by_any_case),
        "a path inside one of the data set's folders": names.find_in_subfolders,
        _BY_STEM: _first_of(stems.find, _by_key(photos, _stem_number)),
        "Karpathy's imgid": _by_key(photos, lambda photo: photo.number),
    }


def _explain_misfit(ids: Sequence[str], candidates: list[list[Photo]], origin: Path, dataset: Dataset) -> CapkitError:
    unknown = [result_id for result_id, photos in zip(ids, candidates, strict=True) if not photos]
    if unknown:
        return CapkitError(f"{origin} has captions for {some_of(unknown)}, which {dataset.caption_file} does not list.")
    result_id, photos = next(pair for pair in zip(ids, candidates, strict=True) if len(pair[1]) > 1)
    return CapkitError(
        f"In {origin}, {result_id} fits several photos: {some_of(photo.name for photo in photos)}. Name each photo "
        "by its path, as `capkit caption` does when it is given the whole data set's folder."
    )


def _require_agreement(ids: Sequence[str], fitting: dict[str, list[Photo]], origin: Path) -> None:
    (first_reading, first_photos), *others = fitting.items()
    for reading, photos in others:
        for result_id, first, other in zip(ids, first_photos, photos, strict=True):
            if first is not other:
                raise CapkitError(
                    f"The ids in {origin} fit two readings: {result_id} is {first.name} as {first_reading}, and "
                    f"{other.name} as {reading}. Name each photo by its path, with its folder and extension."
                )


def _require_same_files(ids: Sequence[str], photos: Sequence[Photo], origin: Path, dataset: Dataset) -> None:
    """Refuse a path that ends like a photo's name but leads to another picture, as `tuesday/1.jpg` does for Monday."""
    if dataset.is_in_archives or not dataset.has_files:
        return
    for result_id, photo in zip(ids, photos, strict=True):
        if len(path_parts(result_id)) <= len(path_parts(photo.name)):
            continue
        try:
            path = dataset.path(photo)
            is_same = path.samefile(result_id) or fingerprint(Path(result_id)) == dataset.fingerprint(photo)
        except (OSError, ValueError):  # the results were made somewhere else
            continue
        if not is_same:
            raise CapkitError(
                f"{origin} has a caption for {result_id}, which is not the same file as the data set's "
                f"{path}. Caption the data set's own photos, or give their folder with --images."
            )


def match_ids(ids: Sequence[str], dataset: Dataset, origin: Path) -> list[Photo]:
    """Return the photo for each id of the results file `origin`. It may be one that the data set leaves out."""
    readings = _readings(dataset)
    candidates = {name: [reading(result_id) for result_id in ids] for name, reading in readings.items()}
    fitting = {
        name: [photos[0] for photos in found]
        for name, found in candidates.items()
        if all(len(photos) == 1 for photos in found)
    }
    if not fitting:
        nearest = max(candidates.values(), key=lambda found: sum(map(bool, found)))
        raise _explain_misfit(ids, nearest, origin, dataset)
    if _BY_ID in fitting:
        # COCO's format defines `image_id` as the id, so files that happen to be called 1.jpg, 2.jpg raise no doubt.
        fitting.pop(_BY_STEM, None)
    _require_agreement(ids, fitting, origin)

    photos = next(iter(fitting.values()))
    repeated = [name for name, count in Counter(photo.name for photo in photos).items() if count > 1]
    if repeated:
        raise CapkitError(f"{origin} has several captions for {some_of(repeated)}. Keep one for each photo.")
    _require_same_files(ids, photos, origin, dataset)
    return photos


def require_same_photos(
    other_names: Sequence[Sequence[str]], photos: Sequence[Photo], dataset: Dataset, origin: Path
) -> None:
    """Refuse results whose id leads to one photo, and whose file name leads to another."""
    if not any(other_names):
        return
    listed = [*dataset.photos, *dataset.left_out]
    find = _first_of(PathIndex(listed).find, PathIndex(listed, without_extension).find)
    for names, photo in zip(other_names, photos, strict=True):
        for name in names:
            named = find(name)
            if named and not any(other is photo for other in named):
                option = columns_option(dataset.choices, "results.image", "NAME")
                raise CapkitError(
                    f"In {origin}, the entry for {name} has the id of {photo.name}. Say which key names the photo, "
                    f"such as file_name or image_id, with {option}"
                )


def ids_for_results(photos: Sequence[Photo], dataset: Dataset) -> list[int | str]:
    """Return ids that `match_ids` reads back as these photos: their own, or paths where those would be ambiguous."""
    try:
        match_ids([str(photo.id) for photo in photos], dataset, dataset.caption_file)
    except CapkitError:
        return [f"/{photo.name}" for photo in photos]  # the slash says that the path starts at the top
    return [photo.id for photo in photos]
