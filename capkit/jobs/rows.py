"""The row that `caption` gives for each picture, and how a model makes rows from pictures."""

import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, make_dataclass
from typing import Any, NamedTuple

from capkit.api import Caption, DecodingOptions, LoadedModel
from capkit.decoding.options import DEFAULTS
from capkit.errors import PhotoError
from capkit.jobs.inputs import Input, Picture
from capkit.media.images import PhotoLike
from capkit.utils.cache import key_of

KEYWORD_SEPARATOR = "; "  # in a CSV cell

_CHECKSUM = re.compile(r"c([0-9a-f]+)-([0-9a-f]{8})(?:-([0-9a-f]{8}))?(?:-k([0-9a-f]{8}))?")
# Stored digests hold just these options, so never add one. `key_of` keeps a dataclass's order, and would sort a dict.
_ALWAYS_DIGESTED = make_dataclass(
    "AlwaysDigested", ["ban", "prefix", "min_words", "max_words", "alternatives", "style", "as_photo"]
)
_MAX_WAITING_ERRORS = 1000


def crc_of(text: str) -> int:
    """Return the CRC-32 of a text without its outer spaces. That of an empty text is 0."""
    return zlib.crc32(text.strip().encode(errors="backslashreplace"))


class Checksum(NamedTuple):
    """What a row was made from, and what it said. `--update` compares it with the photo and the row as they are."""

    fingerprint: int  # of the photo
    caption_crc: int = 0
    controls: str = ""  # a digest of the decoding options, if any was set
    keywords_crc: int = 0

    @classmethod
    def parse(cls, text: object) -> "Checksum | None":
        match = _CHECKSUM.fullmatch(str(text).strip().lower())
        if match is None:
            return None
        return cls(int(match[1], 16), int(match[2], 16), match[3] or "", int(match[4] or "0", 16))

    def __str__(self) -> str:
        text = f"c{self.fingerprint:x}-{self.caption_crc:08x}"  # the letter keeps a spreadsheet from reading a number
        if self.controls:
            text += f"-{self.controls}"
        if self.keywords_crc:
            text += f"-k{self.keywords_crc:08x}"
        return text


def _described(decoding: DecodingOptions) -> list[object]:
    """Return the options for a digest, or nothing if none is set.

    Digests are stored, so an option beyond `_ALWAYS_DIGESTED` counts only when it is set. Otherwise adding one to
    capkit would make every stored row look outdated.
    """
    given = asdict(decoding)
    if given == DEFAULTS:
        return []
    always = _ALWAYS_DIGESTED(*(given.pop(option.name) for option in fields(_ALWAYS_DIGESTED)))
    others = [(name, value) for name, value in given.items() if value != DEFAULTS[name]]
    return [always, *others]


def digest_of_controls(decoding: DecodingOptions) -> str:
    """Return what a row's checksum records of the decoding options: nothing, if none is set."""
    described = _described(decoding)
    return key_of(*described)[:8] if described else ""


def job_key(model_key: str, fps: float, decoding: DecodingOptions) -> str:
    """Identify all that decides a caption, other than its picture."""
    return key_of(model_key, fps, *_described(decoding))


def _values_of(caption: Caption) -> dict[str, Any]:
    return {"caption": caption.text, "log_prob": round(caption.log_prob, 4), "confidence": round(caption.confidence, 4)}


@dataclass(frozen=True, slots=True)
class Row:
    """The caption of a photo or of a video's frame, or else the error that it gave.

    The fields are in the order of the columns. Programs count on that order, so a new one goes after `keywords`.
    """

    image: str
    caption: str | None = None
    log_prob: float | None = None
    start: float | None = None  # seconds, in a video
    end: float | None = None
    confidence: float | None = None  # from 0 to 1
    error: str | None = None
    review: bool | None = None  # whether a person should look at it. None without --min-confidence
    checksum: str | None = None  # a `Checksum`
    key: str | None = None  # of a sample in an archive
    alternatives: list[dict[str, Any]] | None = None  # other captions, each with `caption`, `log_prob` and `confidence`
    kind: str | None = None  # "photo", "chart" and so on, if the model tells them apart
    keywords: list[str] | None = None  # the names that the photo shows
    photo: PhotoLike | None = field(default=None, repr=False, compare=False)  # for writers that show it

    @classmethod
    def of_caption(cls, image: str, caption: Caption, controls: str, fingerprint: int | None, **more: Any) -> "Row":
        """Return a caption's row. `controls` comes from `digest_of_controls`, and `more` are other fields."""
        if fingerprint is not None:
            keywords = KEYWORD_SEPARATOR.join(caption.keywords)
            more["checksum"] = str(Checksum(fingerprint, crc_of(caption.text), controls, crc_of(keywords)))
        return cls(image, **_values_of(caption), kind=caption.kind, keywords=list(caption.keywords), **more)

    @property
    def fingerprint(self) -> int | None:
        checksum = Checksum.parse(self.checksum)
        return checksum.fingerprint if checksum else None

    @property
    def other_captions(self) -> list[str]:
        return [alternative["caption"] for alternative in self.alternatives or ()]

    def as_record(self) -> dict[str, Any]:
        """Return the values that the row has, under their keys in JSON lines and CSV."""
        return {key: value for key in KEYS if (value := getattr(self, key)) is not None}


KEYS = tuple(column.name for column in fields(Row) if column.name != "photo")


@dataclass(frozen=True)
class Layout:
    """What a writer must know before the first row."""

    names: Sequence[str]  # of all the inputs that are known beforehand, whichever shard they go to
    is_single_file: bool = False  # the user gave one file, so a line of text need not name it
    has_times: bool = False
    has_review: bool = False
    has_keys: bool = False  # the inputs may hold archives
    has_alternatives: bool = False

    @property
    def columns(self) -> list[str]:
        used = {
            "start": self.has_times,
            "end": self.has_times,
            "review": self.has_review,
            "key": self.has_keys,
            "alternatives": self.has_alternatives,
        }
        return [key for key in KEYS if used.get(key, True)]


def _until_many_errors(pictures: Iterator[Picture]) -> Iterator[Picture]:
    """Stop after a long run of unreadable pictures, which would all wait in memory for the next batch to fill."""
    errors_in_a_row = 0
    for picture in pictures:
        yield picture
        errors_in_a_row = errors_in_a_row + 1 if isinstance(picture.content, PhotoError) else 0
        if errors_in_a_row == _MAX_WAITING_ERRORS:
            return


class RowMaker:
    """Makes a row for each picture, in order, holding only a few batches at a time."""

    def __init__(self, model: LoadedModel, decoding: DecodingOptions, wants_fingerprints: bool) -> None:
        self._model = model
        self._decoding = decoding
        self._controls = digest_of_controls(decoding)
        self._wants_fingerprints = wants_fingerprints

    def pictures(self, inputs: Iterable[Input]) -> Iterator[Picture]:
        """Yield each photo, each sample of an archive and each sampled frame of a video."""
        side = self._model.pipeline.require_extractor().preprocessing.size
        for source in inputs:
            self._fingerprint(source)  # taken before decoding, so that a change in between is noticed next time
            yield from source.pictures(side)

    def rows(self, pictures: Iterator[Picture]) -> Iterator[Row]:
        """Yield each picture's caption, or its error."""
        for first in pictures:
            yield from self._run_model(itertools.chain([first], _until_many_errors(pictures)))

    def _fingerprint(self, source: Input) -> int | None:
        return source.fingerprint if self._wants_fingerprints else None

    def _run_model(self, pictures: Iterable[Picture]) -> Iterator[Row]:
        """Yield a row for each picture, in order. One that could not be read waits its turn outside the batches."""
        pictures, ahead = itertools.tee(pictures)
        readable = (picture.content for picture in ahead if not isinstance(picture.content, PhotoError))
        outcomes = self._model.stream(readable, options=self._decoding)
        for picture in pictures:
            outcome = picture.content if isinstance(picture.content, PhotoError) else next(outcomes)
            yield self._row_of(picture, outcome)

    def _row_of(self, picture: Picture, outcome: Caption | PhotoError) -> Row:
        source = picture.source
        fingerprint = self._fingerprint(source)
        more: dict[str, Any] = {"start": picture.start, "end": picture.end, "key": source.key}
        if isinstance(outcome, PhotoError):
            is_named = source.name in str(outcome) or isinstance(picture.content, PhotoError)
            more["checksum"] = None if fingerprint is None else str(Checksum(fingerprint))
            return Row(source.name, error=str(outcome) if is_named else f"{source.name}: {outcome}", **more)
        if self._decoding.alternatives:
            more["alternatives"] = [_values_of(other) for other in outcome.alternatives]
        return Row.of_caption(source.name, outcome, self._controls, fingerprint, photo=picture.content, **more)
