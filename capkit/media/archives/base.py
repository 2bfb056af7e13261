"""What every kind of archive has in common."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from capkit.errors import PhotoError

MAX_SAMPLE_BYTES = 2**28  # a sample's picture is held in memory, as a file's is not
TOO_LARGE = f"it has more than {MAX_SAMPLE_BYTES >> 20} MB, which is the limit inside an archive"


class NotOpenedError(PhotoError):
    """An archive cannot be read at all, whichever span of it is wanted."""


class Span(NamedTuple):
    """A stretch of an archive, in shares of its length. Spans that meet end to start hold each sample once."""

    start: Fraction = Fraction(0)
    end: Fraction = Fraction(1)

    def of(self, length: int) -> range:
        """Return the positions that it covers, out of so many bytes or rows."""
        return range(int(self.start * length), int(self.end * length))

    def piece(self, index: int, count: int) -> "Span":
        """Return one of `count` equal pieces of it."""
        step = (self.end - self.start) / count
        return Span(self.start + index * step, self.start + (index + 1) * step)


WHOLE = Span()


class Sample(NamedTuple):
    """One picture of an archive, or the reason why it has none. A fault of the archive itself has no key."""

    name: str  # no other sample of the archive has it
    key: str | None  # what the data set calls it. Keys may repeat
    content: bytes | PhotoError


class EmbeddedPicture(NamedTuple):
    """A picture whose bytes are inside an archive."""

    container: Path
    size: int
    read: Callable[[], bytes]  # or raises a `PhotoError`. Several threads may call it at once
    offset: int = 0  # of its bytes, in a tar
    fingerprint: int = 0  # if listing the archive has read it already, as in Parquet


@dataclass(slots=True)
class Record:
    """A sample as a data set needs it: where its picture is, and what is written beside it."""

    name: str  # as in `Sample`
    picture: EmbeddedPicture | PhotoError
    fields: dict[str, Any]
    has_key: bool = True  # false if only its position names it
    texts: dict[str, tuple[str, str]] = field(default_factory=dict)  # by ending, as `txt`: the base name and the text
    sample: str | None = None  # is equal for the pictures of a sample that has several
    sidecar_records: bytes = b""  # the archive's lists of the text files that capkit wrote


def unreadable(path: Path, name: str, cause: object) -> PhotoError:
    """Return the error of a sample, or with no `name`, of the archive."""
    place = f"{path}/{name}" if name else path
    reason = getattr(cause, "strerror", None) or str(cause).strip().partition("\n")[0].rstrip(".") or "it is damaged"
    return PhotoError(f"Cannot read {place}: {reason}.")


def not_opened(path: Path, cause: object) -> NotOpenedError:
    """Return the error of an archive that cannot be read at all."""
    return NotOpenedError(str(unreadable(path, "", cause)))
