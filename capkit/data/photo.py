"""A photo of a data set, and how to find it by the name that another file gives it."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from capkit.media.archives.base import EmbeddedPicture
from capkit.media.folders import MEDIA_SUFFIXES, VIDEO_SUFFIXES

FRAME_MARK = "#t="  # a video's frame is named film.mp4#t=12.000

Parts = tuple[str, ...]  # a path's folders and its file's name


class Clip(NamedTuple):
    """A described stretch of a video, in seconds. Without an end, it runs to the end of the video."""

    start: float
    end: float | None
    captions: list[str]
    origin: str  # the file and line that list it


@dataclass(slots=True)
class Photo:
    """One picture of a data set. No two photos of a set share a name or an id."""

    name: str  # its path below the photos' folder, and its key in a feature store
    id: int | str  # its id in the caption file, or else its name
    split: str | None = None  # train, val or test
    captions: list[str] = field(default_factory=list)
    number: int | str | None = None  # Karpathy's `imgid`
    origin: str | None = None  # the file and line that first list it
    clips: tuple[Clip, ...] = ()  # of a video that has not been cut into frames yet
    time: float | None = None  # of a video's frame, in seconds
    embedded: EmbeddedPicture | None = None  # of a picture that is no file of its own
    drawn_by: str | None = None  # what decides its drawn split, if its name is only a position
    sample: str | None = None  # is equal for the pictures that share one text, such as a study's two views

    @property
    def file(self) -> str:
        """The name of the file that shows it, which for a frame is the video's."""
        if self.time is None:
            return self.name
        return self.name.rpartition(FRAME_MARK)[0]

    @property
    def base_name(self) -> str:
        """The file's name without its folders."""
        return self.file.rpartition("/")[2]


def path_parts(path: str) -> Parts:
    """Split a path or a web address into its names, spelled alike whichever system wrote it."""
    if "://" in path:
        path = unquote(path.partition("?")[0])
    path = path.encode(errors="backslashreplace").decode()  # as a CSV spells a name that is not UTF-8
    path = path.replace("\r\n", "\n").replace("\r", "\n")  # as a text file is read
    path = normalize("NFC", path).replace("\\", "/")
    return tuple(part for part in posixpath.normpath(path).split("/") if part not in ("", ".", ".."))


def same_file_key(name: str) -> str:
    """Return one spelling for `a.jpg` and `./a.jpg`, for either slash, and for an accent however it is encoded."""
    name = name.replace("\\", "/")
    if "./" in name or "//" in name:
        name = posixpath.normpath(name)
    return name if name.isascii() else normalize("NFC", name)


def is_video_name(name: str) -> bool:
    """Whether a name has a video's extension."""
    return name[name.rfind(".") :].lower() in VIDEO_SUFFIXES


def without_extension(name: str) -> str:
    """Return a name without its picture's or video's extension, if it has one."""
    stem, _, extension = name.rpartition(".")
    return stem if f".{extension.lower()}" in MEDIA_SUFFIXES else name


class PathIndex:
    """Finds photos by a path that may start higher up or lower down than the data set's names do."""

    def __init__(self, photos: Iterable[Photo], spell: Callable[[str], str] = str) -> None:
        """`spell` turns a photo's name into the one that is looked up."""
        self._by_whole_name: dict[Parts, list[Photo]] = defaultdict(list)
        self._by_ending: dict[Parts, list[Photo]] = defaultdict(list)  # the name without one or more of its folders
        self._depth = 0
        for photo in photos:
            parts = path_parts(spell(photo.name))
            self._by_whole_name[parts].append(photo)
            self._depth = max(self._depth, len(parts))
            for start in range(1, len(parts)):
                self._by_ending[parts[start:]].append(photo)

    def find(self, path: str) -> list[Photo]:
        """Return the photos with this name, else those whose name ends so, else those with the path's longest end."""
        parts = path_parts(path)
        found = self._by_whole_name.get(parts) or self._by_ending.get(parts)
        if found:
            return found
        for start in range(max(1, len(parts) - self._depth), len(parts)):
            if parts[start:] in self._by_whole_name:
                return self._by_whole_name[parts[start:]]
        return []

    def find_in_subfolders(self, path: str) -> list[Photo]:
        """Return the photos that this path names when it is taken to start inside one of the data set's folders."""
        if path.startswith("/"):
            return []
        return self._by_ending.get(path_parts(path), [])
