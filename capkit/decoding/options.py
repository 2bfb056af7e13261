"""The one record of what a user wants captions to be like."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Literal, get_args

from capkit.errors import CapkitError

Style = Literal["plain", "sentence"]

MAX_ALTERNATIVES = 10
MAX_PREFIX_LENGTH = 1000  # characters
MAX_NAMES = 20_000
MAX_NAME_LENGTH = 200  # characters, with the description

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def _require_count(option: str, value: object) -> None:
    is_count = isinstance(value, int) and not isinstance(value, bool) and value >= 1
    if value is not None and not is_count:
        raise CapkitError(f"{option} must be a whole number from 1 up, not {value!r}.")


def _tidy_list(option: str, given: object) -> tuple[str, ...]:
    """Return one text, or several, in order and without repeats."""
    entries = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for entry in entries:
        if not isinstance(entry, str):
            raise CapkitError(f"{option} takes words, not {entry!r}.")
    return tuple(sorted({entry.strip() for entry in entries}))


def _check_names(entries: tuple[str, ...]) -> None:
    if len(entries) > MAX_NAMES:
        raise CapkitError(f"--names takes up to {MAX_NAMES:,} names, not {len(entries):,}.")
    for entry in entries:
        if not entry.partition("=")[0] or len(entry) > MAX_NAME_LENGTH or _CONTROL_CHARACTER.search(entry):
            raise CapkitError(
                f"--names takes NAME or NAME = DESCRIPTION, as one line of up to {MAX_NAME_LENGTH} characters, "
                f"and not {entry[:MAX_NAME_LENGTH]!r}."
            )


def _tidy_prefix(prefix: object) -> str:
    if not isinstance(prefix, str):
        raise CapkitError(f"--prefix takes text, not {prefix!r}.")
    if len(prefix) > MAX_PREFIX_LENGTH:
        raise CapkitError(f"--prefix takes up to {MAX_PREFIX_LENGTH} characters, not {len(prefix)}.")
    if _CONTROL_CHARACTER.search(prefix.strip()):
        raise CapkitError("--prefix must be one line of UTF-8 text, with no control characters.")
    return prefix.strip()


@dataclass(frozen=True, slots=True)
class DecodingOptions:
    """What a caption must be like. Options that no model could honour raise CapkitError here."""

    ban: tuple[str, ...] = ()  # words that are never written, in any case, nor their plurals
    prefix: str = ""  # the caption's start, which is written as it is given
    min_words: int | None = None  # the prefix's words count too
    max_words: int | None = None
    alternatives: int | None = None  # how many captions in all, each really different from the others
    style: Style = "plain"  # "sentence" adds capitals and a full stop
    as_photo: bool = False  # describe even a chart or a logo as a scene, rather than say what it is
    names: tuple[str, ...] = ()  # further things to name, each as "NAME" or "NAME = DESCRIPTION"

    def __post_init__(self) -> None:
        for name in LIST_OPTIONS:
            object.__setattr__(self, name, _tidy_list(f"--{name.replace('_', '-')}", getattr(self, name)))
        _check_names(self.names)
        object.__setattr__(self, "prefix", _tidy_prefix(self.prefix))
        _require_count("--min-words", self.min_words)
        _require_count("--max-words", self.max_words)
        _require_count("--alternatives", self.alternatives)
        if self.alternatives and self.alternatives > MAX_ALTERNATIVES:
            raise CapkitError(f"--alternatives gives up to {MAX_ALTERNATIVES} captions, not {self.alternatives}.")
        if self.style not in get_args(Style):
            raise CapkitError(f"There is no style named {self.style!r}. Choose from: {', '.join(get_args(Style))}.")
        if not isinstance(self.as_photo, bool):
            raise CapkitError(f"as_photo takes True or False, not {self.as_photo!r}.")
        if self.max_words is None:
            return
        if self.min_words and self.min_words > self.max_words:
            raise CapkitError(f"--min-words {self.min_words} is more than --max-words {self.max_words}.")
        prefix_words = len(self.prefix.split())
        if prefix_words >= self.max_words:
            raise CapkitError(
                f"--max-words {self.max_words} counts the words of --prefix too, and so leaves none for the model. "
                f"Allow at least {prefix_words + 1}."
            )

    @property
    def needs_controls(self) -> bool:
        """Whether they need a step that reads `Controls`, as any option does that the host cannot apply alone."""
        by_the_host = {"style", "as_photo", "names"}
        if self.alternatives == 1:
            by_the_host.add("alternatives")
        return any(getattr(self, name) != default for name, default in DEFAULTS.items() if name not in by_the_host)


DEFAULTS = {field.name: field.default for field in fields(DecodingOptions)}
LIST_OPTIONS = tuple(name for name, default in DEFAULTS.items() if default == ())  # each takes one text, or several
