"""A data set: its photos, their captions and splits, and where the files are."""

import gc
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from capkit.data.columns import Columns, parse_columns
from capkit.data.discovery import read_captions
from capkit.data.frames import cut_into_frames
from capkit.data.own_splits import apply_own_splits
from capkit.data.photo import Clip, Photo, is_video_name
from capkit.data.photo_files import PhotoSet, find_files, folder_of
from capkit.data.readers.base import Contents
from capkit.data.split_record import SplitRecord, apply_records, names_without_files, read_record, rebuild_record
from capkit.data.splits import Group, draw_splits, group_copies, splits_to_draw
from capkit.errors import CapkitError, report_together, some_of
from capkit.media.video import DEFAULT_FPS

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")


@dataclass
class Dataset(PhotoSet):
    """Photos with captions and splits. Their files need not be there, where stored features or results serve."""

    choices: Columns = field(default_factory=dict)  # what --columns says
    caption_files: list[Path] = field(default_factory=list)  # every file that captions or splits came from
    has_sidecars: bool = False  # whether the captions are text files beside the pictures
    left_out: list[Photo] = field(default_factory=list)  # listed, but with no caption, no split or no picture
    skipped: list[str] = field(default_factory=list)  # what was wrong with each row that was passed over
    has_splits: bool = True  # whether the set itself says which photos are for testing
    drawn_splits: tuple[str, ...] = ()  # the held-out splits that it lacked
    too_small_to_draw: bool = False
    recorded_names: set[str] = field(default_factory=set)  # of the photos that a model's run has recorded
    _told_splits: bool = False

    def split(self, name: str) -> list[Photo]:
        """Return a split's photos. The first use of a drawn split says how it was drawn."""
        if self.drawn_splits and name in ("train", *self.drawn_splits) and not self._told_splits:
            self._told_splits = True
            self._tell_drawn_splits()
        return [photo for photo in self.photos if photo.split == name]

    def _tell_drawn_splits(self) -> None:
        counts = Counter(photo.split for photo in self.photos)
        log.info(
            "%s has no %s, so a seeded split by %s gives %d pictures to train, %d to val and %d to test.",
            self.caption_file.absolute().name,
            "splits" if "test" in self.drawn_splits else "val split",
            "video" if any(photo.time is not None for photo in self.photos) else "image",
            counts["train"],
            counts["val"],
            counts["test"],
        )
        if self.too_small_to_draw:
            empty = [split for split in self.drawn_splits if not counts[split]]
            consequence = f"{' and '.join(empty)} cannot be filled" if empty else "adding photos may change the splits"
            log.warning("The set is too small to hold out a tenth of it, so %s.", consequence)

    def input_files(self) -> Iterator[Path]:
        """Yield every file of the set, so that no command writes over one."""
        yield from self.caption_files
        if self.has_files and not self.is_in_archives:
            for photo in (*self.photos, *self.left_out):
                yield self.path(photo)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the cycle collector, whose passes over a large set's new objects would find nothing, and take long."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def read_dataset(
    path: Path,
    images: Path | None = None,
    fps: float | None = None,
    splits_of: Path | Sequence[Path] | None = None,
    *,
    columns: str | None = None,
    skip_unreadable_videos: bool = False,
) -> Dataset:
    """Read a caption file, or the captions in a folder.

    `images` is the photos' folder, if it is not a usual one. Videos are cut into `fps` frames a second, by default one.
    `splits_of` names runs or models whose recorded splits apply, so that none of their training photos is held out.
    `columns` says which column is which, as in "image=Photo,caption=Alt Text".
    """
    caption_file, contents = read_captions(path, images, columns)
    dataset = Dataset(
        caption_file,
        list(contents.photos.values()),
        images,
        choices=parse_columns(columns),
        caption_files=contents.files,
        has_sidecars=contents.has_sidecars,
        skipped=contents.skipped,
    )
    runs = [splits_of] if isinstance(splits_of, Path) else splits_of or []
    recorded = {run: read_record(run) for run in runs}
    if dataset.photos and not contents.problems and not any(photo.split for photo in dataset.photos):
        dataset.caption_files += apply_own_splits(dataset.photos, folder_of(caption_file))
    if not dataset.is_in_archives:
        _name_by_files(dataset, contents, list(filter(None, recorded.values())))
    _refuse_faulty_contents(dataset, contents)
    _refuse_unused_options(dataset, fps)
    _tell_what_was_read(dataset, contents)

    own_splits = {photo.name: photo.split for photo in dataset.photos}
    _leave_out_uncaptioned(dataset)
    groups = _draw_missing_splits(dataset)
    frames = _cut_videos(dataset, fps or DEFAULT_FPS, skip_unreadable_videos)
    rebuilt = (record or rebuild_record(run, dataset, own_splits, frames) for run, record in recorded.items())
    records = list(filter(None, rebuilt))
    if records:
        dataset.recorded_names = apply_records(dataset, records, own_splits, dataset.drawn_splits)
    _leave_out(dataset, [photo for photo in dataset.photos if not photo.split], "what is in no split")
    _keep_copies_in_one_split(dataset, groups, dataset.recorded_names)
    _replace_videos_by_frames(dataset, frames)
    return dataset


def _name_by_files(dataset: Dataset, contents: Contents, records: Sequence[SplitRecord]) -> None:
    """Give each photo the name of its file, unless a run that did without the file knows it by the listed name."""
    paths = find_files(dataset)
    for name in names_without_files(records, paths) if paths else ():
        del paths[name]
    if paths:
        contents.photos = {}
        for photo in dataset.photos:
            photo.name = paths.get(photo.name, photo.name)
            contents.add_photo(photo)
        dataset.photos = list(contents.photos.values())
    found = set(paths.values())  # only now is it known which of these are videos
    for photo in dataset.photos:
        if not is_video_name(photo.name):
            photo.clips = ()
        elif not photo.clips and photo.name in found:
            photo.clips = (Clip(0.0, None, photo.captions, photo.origin or photo.name),)


def _refuse_faulty_contents(dataset: Dataset, contents: Contents) -> None:
    """Raise one error with all that is wrong. Rows that name no photo are only logged, unless they are the majority."""
    if contents.problems or len(contents.skipped) > len(dataset.photos):
        # Missing files alone are no fault yet, since stored features need none.
        missing = dataset.missing_files(dataset.photos) if dataset.has_files else []
        report_together(contents.problems + contents.skipped + missing)
    if not dataset.photos:
        raise CapkitError(f"{dataset.caption_file} lists no photos.")
    ids = [str(photo.id) for photo in dataset.photos]
    if len(set(ids)) < len(ids):
        shared_id = Counter(ids).most_common(1)[0][0]
        names = [photo.name for photo in dataset.photos if str(photo.id) == shared_id]
        raise CapkitError(f"In {dataset.caption_file}, {some_of(names)} share the id {shared_id}. Give each its own.")
    # An archive cannot be mended as a table can, and most of a download may have failed.
    dataset.skipped += contents.unreadable.values()
    dataset.left_out += [Photo(name, name) for name in contents.unreadable]
    if dataset.skipped:
        log.error("Skipping what cannot be read:\n  %s", some_of(dataset.skipped, most=20, separator="\n  "))


def _refuse_unused_options(dataset: Dataset, fps: float | None) -> None:
    if fps is not None and not any(photo.clips for photo in dataset.photos):
        raise CapkitError(f"--fps is for videos, and {dataset.caption_file} has none. Leave it out.")
    if dataset.images:
        if dataset.is_in_archives:
            raise CapkitError(f"{dataset.caption_file} holds its own pictures. Leave out --images.")
        dataset.path(dataset.photos[0])  # raises if the photos are not in that folder


def _tell_what_was_read(dataset: Dataset, contents: Contents) -> None:
    photos = dataset.photos
    caption_count = sum(len(photo.captions) for photo in photos)
    log.info(
        "Read %d captions of %d files from %s: %s.", caption_count, len(photos), dataset.caption_file, contents.layout
    )
    if contents.unusable_captions:
        log.warning("Leaving out %d captions that are rejected, canned or null.", contents.unusable_captions)


def _leave_out(dataset: Dataset, photos: Sequence[Photo], what: str) -> None:
    if not photos:
        return
    log.warning("Leaving out %s: %s.", what, some_of(photo.name for photo in photos))
    names = {photo.name for photo in photos}
    dataset.photos = [photo for photo in dataset.photos if photo.name not in names]
    dataset.left_out += photos


def _leave_out_uncaptioned(dataset: Dataset) -> None:
    """A whole set or split without captions stays: a test server keeps those to itself."""
    captioned_splits = {photo.split for photo in dataset.photos if photo.captions}
    uncaptioned = [photo for photo in dataset.photos if not photo.captions and photo.split in captioned_splits]
    _leave_out(dataset, uncaptioned, "photos that have no caption")


def _draw_missing_splits(dataset: Dataset) -> list[Group]:
    """Draw the splits that the set lacks. Return the groups of photos that must share a split."""
    present = {photo.split for photo in dataset.photos}
    dataset.has_splits = "train" in present or "test" in present
    dataset.drawn_splits = splits_to_draw(present)
    groups = group_copies(dataset, only_across_splits=not dataset.drawn_splits)
    if dataset.drawn_splits:
        source = "train" if "train" in present else None
        pool = ([photo for photo in group if photo.split == source] for group in groups)
        dataset.too_small_to_draw = not draw_splits(list(filter(None, pool)), dataset.drawn_splits)
    return groups


def _keep_copies_in_one_split(dataset: Dataset, groups: Sequence[Group], as_recorded: set[str]) -> None:
    """Leave out the copies that the set's own splits put apart. A run keeps the splits that it has recorded."""
    extra_copies = []
    leaked = []
    for group in groups:
        splits = {photo.split for photo in group if photo.split}
        if len(splits) < 2:
            continue
        kept = [photo for photo in group if photo.name in as_recorded]
        # Without a record the last split keeps the photo, so that a benchmark's test split stays whole.
        home = min((photo.split or "" for photo in kept), key=SPLITS.index) if kept else max(splits, key=SPLITS.index)
        extra_copies += [photo for photo in group if photo.split not in (None, home) and photo.name not in as_recorded]
        leaked += [photo.name for photo in kept if photo.split != home]
    _leave_out(dataset, extra_copies, "copies of photos that are in another split")
    if leaked:
        log.warning(
            "The run holds out copies of photos that it has in another split, so its scores on these are too high: %s. "
            "A new run keeps copies together.",
            some_of(leaked),
        )


def _cut_videos(dataset: Dataset, fps: float, skip_unreadable: bool) -> dict[str, list[Photo]]:
    videos = [photo for photo in dataset.photos if photo.clips]
    unreadable: list[str] = []
    frames = cut_into_frames(videos, dataset.path, fps, unreadable if skip_unreadable else None)
    if len(unreadable) == len(dataset.photos):
        report_together(unreadable)
    for problem in unreadable:
        log.error("%s", problem)
    dataset.skipped += unreadable
    return frames


def _replace_videos_by_frames(dataset: Dataset, frames: Mapping[str, list[Photo]]) -> None:
    """A frame gets its video's split, since neighbouring frames are near copies."""
    pictures = [photo for photo in dataset.photos if not photo.clips]
    videos = [photo for photo in dataset.photos if photo.clips]
    for video in videos:
        for frame in frames.get(video.name, []):
            frame.split = video.split
            if frame.captions or not video.captions:
                pictures.append(frame)
    dataset.photos = pictures
