"""What every reader is given, and what it returns."""

import io
import re
from codecs import BOM_UTF8
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from capkit.data.columns import Columns, NoCaptionsError
from capkit.data.photo import Photo, same_file_key
from capkit.errors import CapkitError
from capkit.utils.files import decode_json, read_text

MAX_CAPTION_WORDS = 1_000
MAX_CAPTION_CHARACTERS = 10_000
CAPTION_LIMIT = f"{MAX_CAPTION_WORDS:,} words or {MAX_CAPTION_CHARACTERS:,} characters"

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines")
_HEAD_CHARACTERS = 2**17

# In lower case: how data frames, databases, spreadsheets and people write a missing value, or a formula that failed.
_MISSING = frozenset(
    {"nan", "none", "null", "undefined", "na", "n/a", "<na>", r"\n", "-", "--", "\N{EM DASH}", "?", "..."}
    | {"#n/a", "#name?", "#value!", "#ref!", "#null!", "#div/0!", "#error!"}
)
# What VizWiz's annotators chose for a photo too poor to describe. Converted copies have it without its flag.
_CANNED = "quality issues are too severe to recognize visual content"
# What other trainers put around a caption.
_START_MARKERS = ("<start>", "<sos>", "<bos>", "<s>", "[cls]", "[start]", "[bos]", "<|startoftext|>", "startseq")
_END_MARKERS = ("<end>", "<eos>", "</s>", "[sep]", "[end]", "[eos]", "<|endoftext|>", "endseq")


class CaptionFile:
    """A file that may hold captions. Each view of it is made on first use, and shared by all readers."""

    def __init__(self, path: Path, choices: Columns) -> None:
        self.path = path
        self.choices = choices
        # A pipe can be read only once.
        with path.open(encoding="utf-8-sig", errors="replace") if path.is_file() else io.StringIO(self.text) as file:
            self.head = file.read(_HEAD_CHARACTERS).lstrip()  # for recognising it
        is_named_as_lines = path.suffix.lower() in JSON_SUFFIXES[1:] and not self.head.startswith("[")
        self.is_json_lines = is_named_as_lines or bool(re.match(r"\{[^\n]*\}[ \r]*\n\s*\{", self.head))
        self.is_json = path.suffix.lower() in JSON_SUFFIXES or bool(re.match(r'(\[\s*)?\{\s*"', self.head))

    @cached_property
    def text(self) -> str:
        """The whole file, with every line ending as a line feed."""
        return read_text(self.path)

    @cached_property
    def json_object(self) -> dict[str, msgspec.Raw]:
        """The undecoded values of a file that is one JSON object. Anything else has none."""
        if not self.is_json or self.is_json_lines or not self.head.startswith("{"):
            return {}
        try:  # as bytes, since turning a large file into text takes as long as decoding it
            return decode_json(self.path.read_bytes().removeprefix(BOM_UTF8), dict[str, msgspec.Raw])
        except msgspec.DecodeError as error:
            read_text(self.path)  # which says so, if the cause is the encoding
            raise NoCaptionsError(f"{self.path} cannot be read as JSON: {error}.") from None

    def decode(self, text: Any, kind: Any) -> Any:
        """Decode a part of this file's JSON as `kind`."""
        try:
            return decode_json(text, kind)
        except msgspec.DecodeError as error:
            read_text(self.path)  # which says so, if the cause is the encoding
            raise CapkitError(f"{self.path} has a value that does not fit its layout: {error}.") from None

    def first_item(self, key: str) -> dict[str, msgspec.Raw]:
        """Return the undecoded values of the object that starts the list under this key, if there is one."""
        try:
            items = decode_json(self.json_object.get(key, b"[]"), list[msgspec.Raw])
            return decode_json(items[0], dict[str, msgspec.Raw]) if items else {}
        except msgspec.DecodeError:
            return {}


@dataclass
class Contents:
    """What a reader found. Faults are collected, so that a user can mend a file in one go."""

    layout: str  # what was read, for a message
    files: list[Path]  # all that were read
    photos: dict[str, Photo] = field(default_factory=dict)  # by `same_file_key`
    problems: list[str] = field(default_factory=list)  # faults that would change a photo's captions or split
    skipped: list[str] = field(default_factory=list)  # rows that name no photo, and cost only themselves
    unreadable: dict[str, str] = field(default_factory=dict)  # archives and samples with no picture, by name: why
    unusable_captions: int = 0  # how many were rejected, canned or null
    has_sidecars: bool = False  # whether the captions are text files beside the pictures
    may_be_results: bool = False  # whether a model's captions have this layout too

    def add_photo(self, photo: Photo) -> Photo:
        """Add a photo, or give its captions and split to the one that has its name. Return the one that is kept."""
        kept = self.photos.setdefault(same_file_key(photo.name), photo)
        if kept is not photo:
            self.set_split(kept, photo.split, photo.origin)
            kept.captions += photo.captions
            kept.clips += photo.clips
        return kept

    def photo_named(self, name: str, origin: str | None) -> Photo:
        """Return the photo of this name, adding it if it is new."""
        return self.photos.get(name) or self.add_photo(Photo(name, name, origin=origin))

    def add_captions(self, photo: Photo, texts: Iterable[str], origin: object) -> list[str]:
        """Give a photo those of the texts that are captions, and return them. `origin` is where they stand."""
        captions = []
        for caption in map(without_markers, texts):
            if len(caption) > MAX_CAPTION_WORDS and is_too_long(caption):
                self.problems.append(f"{origin}: a caption of {photo.name} has more than {CAPTION_LIMIT}; shorten it")
            elif is_placeholder(caption):
                self.unusable_captions += 1
            elif caption:
                captions.append(caption)
        photo.captions += captions
        return captions

    def set_split(self, photo: Photo, split: str | None, origin: object) -> None:
        """Put a photo in a split, unless it is in another."""
        if split and photo.split not in (None, split):
            self.problems.append(
                f"{origin}: {photo.name} is in {split} here, and in {photo.split} at {photo.origin}; keep it in one"
            )
        photo.split = photo.split or split


def without_markers(text: str) -> str:
    """Return a caption without outer spaces, and without markers such as <start> and <end> around it."""
    caption = text.strip()
    if caption[:1] not in "<[s" and caption[-1:] not in ">]q":  # as for nearly all, so this is worth its speed
        return caption
    lower = caption.lower()
    if lower.endswith(_END_MARKERS):
        caption = caption[: -next(len(marker) for marker in _END_MARKERS if lower.endswith(marker))].rstrip()
    if lower.startswith(_START_MARKERS):
        caption = caption[next(len(marker) for marker in _START_MARKERS if lower.startswith(marker)) :].lstrip()
    return caption


def is_placeholder(text: str) -> bool:
    """Whether a text marks a missing value, or is a stock sentence for a photo that could not be described."""
    plain = text.strip().lower()
    return plain in _MISSING or plain.rstrip(" .") == _CANNED


def is_too_long(caption: str) -> bool:
    """Whether a caption is past the limit. Scoring it would take time and memory by the square of its length."""
    return len(caption) > MAX_CAPTION_CHARACTERS or len(re.findall(r"\w+", caption)) > MAX_CAPTION_WORDS
