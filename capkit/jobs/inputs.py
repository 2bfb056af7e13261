"""Turn the paths that `caption` is given into inputs, and each input into pictures."""

import itertools
import logging
import os
import shlex
import stat
import sys
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path, PurePath
from typing import BinaryIO

from capkit.errors import CapkitError, PhotoError
from capkit.media.archives import archive_kind, archives_among, format_of
from capkit.media.archives.base import WHOLE, NotOpenedError, Span
from capkit.media.fingerprint import file_state, fingerprint
from capkit.media.folders import is_photo, is_video, list_folder, listing_order
from capkit.media.images import NamedBytes, PhotoLike
from capkit.media.video import DEFAULT_FPS, sample_frames

log = logging.getLogger(__name__)

STANDARD_INPUT = "-"

_MAX_LINE_BYTES = 2**15  # of a list of paths. No system's paths are longer
_MAX_FOLLOWED_BYTES = 2**22  # of a file that cannot be captioned. Reading a library's RAW files would take long


@dataclass(frozen=True, slots=True)
class Picture:
    """One thing to caption: a photo, or a frame of a video. Where reading failed, it holds the error instead."""

    source: "Input"
    content: PhotoLike | PhotoError
    start: float | None = None  # seconds, in a video
    end: float | None = None


@dataclass
class Input:
    """A photo's file. Each other kind of input is a subclass."""

    name: str  # as the user gave it, or below the folder that they gave
    folder: Path | None = field(default=None, kw_only=True, compare=False)  # that folder
    key: str | None = field(default=None, kw_only=True)  # of an archive's sample

    @property
    def portable_name(self) -> str:
        """The part of the name that is the same wherever the data is mounted."""
        path = PurePath(self.name)
        return path.relative_to(self.folder).as_posix() if self.folder else path.name

    @cached_property
    def fingerprint(self) -> int | None:
        """A number that changes when the content does, or None if the content cannot be read."""
        try:
            return fingerprint(Path(self.name))
        except OSError:
            return None

    def pictures(self, side: int) -> Iterator[Picture]:
        """Yield the input's pictures, which will be resized to a square of `side`. It raises no PhotoError."""
        yield Picture(self, self.name)


@dataclass
class BytesInput(Input):
    """A photo that has been read already, such as an archive's sample, which is named after the archive and itself."""

    content: bytes | PhotoError = field(repr=False)

    @cached_property
    def fingerprint(self) -> int | None:
        return fingerprint(self.content) if isinstance(self.content, bytes) else None


class StreamInput(Input):
    """A photo on standard input or in a pipe, which can be read only once."""

    fingerprint = None  # its picture's source has one

    def pictures(self, side: int) -> Iterator[Picture]:
        try:
            content = sys.stdin.buffer.read() if self.name == STANDARD_INPUT else Path(self.name).read_bytes()
        except OSError as error:
            yield Picture(self, PhotoError(f"Cannot read {self.name}: {error.strerror}."))
        else:
            yield Picture(BytesInput(self.name, content), content)


@dataclass
class VideoInput(Input):
    """A video, of which `fps` frames a second are captioned."""

    fps: float

    @cached_property
    def fingerprint(self) -> int | None:
        of_content = super().fingerprint
        if of_content is None:
            return None
        return of_content ^ zlib.crc32(str(float(self.fps)).encode())  # another rate gives other frames

    def pictures(self, side: int) -> Iterator[Picture]:
        try:
            for sample in sample_frames(Path(self.name), self.fps, side):
                yield Picture(self, sample.frame, round(sample.start, 3), round(sample.end, 3))
        except PhotoError as error:
            yield Picture(self, error)


@dataclass
class FailedInput(Input):
    """Something that is already known to give no caption, such as a missing file or an unreadable folder."""

    message: str

    @cached_property
    def fingerprint(self) -> int | None:
        """That of a small file, such as an SVG logo, so that text which a person typed for it can follow it."""
        return super().fingerprint if 0 < file_state(self.name).size <= _MAX_FOLLOWED_BYTES else None

    def pictures(self, side: int) -> Iterator[Picture]:
        yield Picture(self, PhotoError(self.message))


@dataclass
class ArchiveInput(Input):
    """A tar or Parquet file of photos, or a span of it. Each of its pictures has a `BytesInput` as its source."""

    span: Span = WHOLE
    columns: Sequence[str] = ()  # those that hold the pictures, if the user chose them

    fingerprint = None  # each sample has its own

    def pictures(self, side: int) -> Iterator[Picture]:
        path = Path(self.name)
        try:
            for sample in format_of(path).samples(path, self.span, self.columns):
                name = f"{self.name}/{sample.name}" if sample.name else self.name
                content = NamedBytes(sample.content, name) if isinstance(sample.content, bytes) else sample.content
                yield Picture(BytesInput(name, content, key=sample.key), content)
        except PhotoError as error:
            is_told_by_another_span = isinstance(error, NotOpenedError) and self.span.end != 1
            if not is_told_by_another_span:
                yield Picture(self, error)


@dataclass(frozen=True)
class Inputs:
    """All that one job captions."""

    known: list[Input]
    listed: Iterator[Input] | None = None  # those of a list that is read as the job runs. They come last

    @property
    def all_fail(self) -> bool:
        if self.listed or not self.known:
            return False
        return all(isinstance(source, FailedInput) for source in self.known)

    @property
    def picture_count(self) -> int | None:
        """How many pictures they hold, if that is known without reading them."""
        if self.listed or any(isinstance(source, ArchiveInput | VideoInput) for source in self.known):
            return None
        return len(self.known)

    def __iter__(self) -> Iterator[Input]:
        return itertools.chain(self.known, self.listed or ())


def _file_input(name: str, fps: float | None, columns: Sequence[str], folder: Path | None = None) -> Input:
    path = Path(name)
    if archive_kind(path):
        return ArchiveInput(name, columns=columns, folder=folder)
    if is_video(path):
        return VideoInput(name, fps or DEFAULT_FPS, folder=folder)
    return Input(name, folder=folder)


def _folder_inputs(folder: Path, fps: float | None, columns: Sequence[str]) -> list[Input]:
    listing = list_folder(folder)
    inputs: dict[Path, Input] = {}
    for path, message in listing.problems.items():
        inputs[path] = FailedInput(str(path), message, folder=folder)
    media = [path for path in listing.files if is_photo(path) or (fps and is_video(path))]
    for path in media + archives_among(listing.files, columns):
        inputs[path] = _file_input(str(path), fps, columns, folder)
    if not fps and any(is_video(path) for path in listing.files):
        command = shlex.join(["capkit", "caption", str(folder), "--fps", "1"])  # this job's options may not suit videos
        log.warning("Leaving out the videos in %s. To caption them, run: %s", folder, command)
    if not inputs:
        return [FailedInput(str(folder), f"{folder} holds no photos.")]
    return [inputs[path] for path in sorted(inputs, key=listing_order)]


def _inputs_of(name: str, fps: float | None, columns: Sequence[str]) -> list[Input]:
    if name == STANDARD_INPUT:
        return [StreamInput(name)]
    try:
        mode = os.stat(name).st_mode  # noqa: PTH116 (Path would take an empty name for the current folder)
    except OSError as error:
        return [FailedInput(name, f"Cannot read {name}: {error.strerror}.")]
    if stat.S_ISDIR(mode):
        return _folder_inputs(Path(name), fps, columns)
    if stat.S_ISREG(mode):
        return [_file_input(name, fps, columns)]
    return [StreamInput(name)]


def find_inputs(paths: Sequence[str], fps: float | None, columns: Sequence[str] = ()) -> list[Input]:
    """Return an input for each file, and for each photo and archive in each folder. Its videos count with `fps`."""
    if paths.count(STANDARD_INPUT) > 1:
        raise CapkitError(f"Standard input holds one photo, so give {STANDARD_INPUT} once.")
    return [found for name in paths for found in _inputs_of(name, fps, columns)]


def stream_inputs(paths: Iterable[str], fps: float | None, columns: Sequence[str] = ()) -> Iterator[Input]:
    """Yield the inputs of a list that may not fit in memory. Videos count only with `fps`, which gives rows times."""
    for name in paths:
        for source in _inputs_of(name, fps, columns):
            if isinstance(source, VideoInput) and not fps:
                source = FailedInput(name, f"{name} is a video. To caption the videos in a list, pass --fps.")
            yield source


def _paths_in(file: BinaryIO, origin: str) -> Iterator[str]:
    lines = iter(partial(file.readline, _MAX_LINE_BYTES), b"")
    is_empty = True
    for number, line in enumerate(lines, start=1):
        if b"\0" in line or len(line) == _MAX_LINE_BYTES:
            raise CapkitError(f"{origin}, line {number}, is no path. Give UTF-8 text with one path on each line.")
        name = os.fsdecode(line.removeprefix(BOM_UTF8).rstrip(b"\r\n"))
        if name.strip():
            is_empty = False
            yield f"./{name}" if name == STANDARD_INPUT else name  # in a list, - is a file's name
    if is_empty:
        raise CapkitError(f"{origin} lists no paths. Give one on each line.")


@contextmanager
def open_path_list(name: str) -> Iterator[Iterator[str]]:
    """Yield an iterator over the paths that a file lists, or for "-", standard input. Blank lines are skipped."""
    if name == STANDARD_INPUT:
        yield _paths_in(sys.stdin.buffer, "Standard input")
        return
    try:
        file = Path(name).open("rb")  # noqa: SIM115 (the block below closes it)
    except OSError as error:
        raise CapkitError(f"Cannot read the list {name}: {error.strerror}.") from None
    with file:
        yield _paths_in(file, name)


class PhotoKeys:
    """Gives one key for all the ways to write a file's path. A link to a file stays a name of its own."""

    def __init__(self) -> None:
        self._real_path = cache(os.path.realpath)  # each folder is looked up once

    def __call__(self, name: str, start: Path | str = "") -> str:
        folder, file = os.path.split(os.path.join(start, name.replace("\0", "")))  # noqa: PTH118 (Path is far slower)
        path = os.path.join(self._real_path(folder), file)  # noqa: PTH118
        return path.encode(errors="backslashreplace").decode()  # as CSV spells out the bytes that are not UTF-8
