"""Decide which column of a table, or key of a record, holds the photo, the captions and the split.

What `--columns` says is taken. For the rest, a column is chosen by its name, and only if no other fits as well.
"""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from capkit.data.photo import path_parts
from capkit.data.split_names import split_named, splits_among
from capkit.data.table import MEDIA_ENDINGS
from capkit.errors import CapkitError, some_of

ROLES = ("image", "caption", "split", "folder", "start", "end", "language", "rejected", "ignore")
RESULTS_ROLES = ("results.image", "results.caption")  # the columns of a results file

_PICTURE = "(image|img|photo|picture|video|film|clip)"
_TEXT = "(caption|description|sentence|text|alttext|alt)"
_ENGLISH = "(en|eng|english)?"
_LANGUAGE = (
    "(ar|bg|bn|ca|cn|cs|da|de|el|es|et|fa|fi|fr|he|hi|hr|hu|it|ja|jp|ko|lt|nl|pl|pt|ro|ru|sk|sl|sr|sv|sw|ta|te|th|tr|uk"
    "|ur|vi|zh|german|french|spanish|italian|portuguese|chinese|japanese|korean|russian|arabic|[^a-z]+)"
)
# What a column's name suggests. A name is compared in lower case, with everything but its letters removed.
_KINDS = {
    "id": "id|name",
    "image": f"{_PICTURE}?(file)?(name|path|id)?s?|imagekey",
    "caption": f"{_ENGLISH}({_PICTURE}|annotations?)?{_TEXT}s?(text|str|raw)?{_ENGLISH}",
    "translation": f"{_PICTURE}?{_TEXT}s?{_LANGUAGE}|{_LANGUAGE}{_TEXT}s?",
    "answer": "(response|answer|completion|output|reference|report|conversation|message)s?(text|str)?",
    "prompt": f"{_PICTURE}?(prompt|comment)s?(text)?",
    "question": "questions?",
    "split": ".*(split|partition).*",
    "set": "(data|image)?(set|subset|fold|phase|stage|usage)(name|type)?",
    "rejected": "(is)?(rejected|precanned|canned|spam)",
    "accepted": "(is)?(accepted|approved)",
    "status": "(review|caption|assignment)?(status|verdict)",
    "language": "(caption)?(lang|language|locale)(code)?",
    "folder": "(image|img|photo|sub)?(folder|dir|directory)(name|path)?",
    "start": "(start|begin|from)(time)?(s|sec|secs|seconds)?",
    "end": "(end|stop|to)(time)?(s|sec|secs|seconds)?",
}
IMAGE_KINDS = ("image", "id")
CAPTION_KINDS = ("caption", "translation", "answer", "prompt")
VERDICT_KINDS = ("rejected", "accepted", "status")
_SPLIT_FLAG = re.compile(r"\W*(?:is|in)[\W_]*([a-z][\w ]*)\W*", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?")
_MAX_SPLIT_SPELLINGS = 20
_MAX_COLUMNS = 1000
_SAMPLE_ROWS = 1000

Columns = Mapping[str, Sequence[str]]  # the names of the columns that have each role


class NoCaptionsError(CapkitError):
    """A file is not a caption file at all, as against a caption file with faults."""


class Row(NamedTuple):
    """One row of a table, or one record."""

    origin: str  # the file, and the line or record
    cells: dict[str, Any]  # by column. A nested key is joined to its parent's by a dot

    def text(self, names: Iterable[str]) -> str:
        """Return the first text that it has in these columns."""
        return next(filter(None, (text_of(self.cells.get(name)) for name in names)), "")


def parse_columns(option: str | None) -> Columns:
    """Read `--columns`, as in `image=Photo,caption=Alt Text`. A role that is repeated has several columns."""
    choices: dict[str, list[str]] = {}
    for assignment in re.split(r",(?=\s*[\w.]+\s*=)", option) if option else ():
        role, _, name = (part.strip() for part in assignment.partition("="))
        if role not in (*ROLES, *RESULTS_ROLES) or not name:
            raise CapkitError(
                f"--columns takes ROLE=NAME pairs, as in image=Photo,caption=Text, and not {assignment!r}. "
                f"The roles are {', '.join((*ROLES, *RESULTS_ROLES))}."
            )
        choices.setdefault(role, []).append(name.strip("\"'"))
    return choices


def columns_option(choices: Columns, role: str, name: str) -> str:
    """Return the option that adds one column to the user's choices, ready to be pasted into a shell."""
    pairs = [(given_role, given) for given_role, names in choices.items() for given in names]
    return "--columns " + ",".join(f"{role}={shlex.quote(name)}" for role, name in [*pairs, (role, name)])


def letters_of(name: str) -> str:
    """Return what two spellings of a column's name share, such as `filename` for "File Name" and `file_name_2`."""
    return "".join(filter(str.isalpha, name.lower()))


@lru_cache(maxsize=1024)
def kind_of(name: str) -> str | None:
    """Return what a column's name suggests that it holds, such as "image" or "caption"."""
    letters = letters_of(name)
    return next((kind for kind, pattern in _KINDS.items() if letters and re.fullmatch(pattern, letters)), None)


def split_flagged_by(name: str) -> str | None:
    """Return the split that a column such as `is_test` marks."""
    match = _SPLIT_FLAG.fullmatch(name.rpartition(".")[2])
    return split_named(match[1]) if match and name.lower() != "invalid" else None


def text_of(value: Any) -> str:
    """Return a plain value as text. One that is missing, a list or an object gives none."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        return "" if value != value else str(value).removesuffix(".0")
    return str(value) if isinstance(value, int) else ""


def file_names_in(value: Any) -> list[str]:
    """Return the names in a cell: its text, a list's items, or the `path` of Hugging Face's picture."""
    if isinstance(value, str):
        return [value.strip()] if value.strip() else []
    items = value if isinstance(value, list) else [value]
    names = [text_of(item.get("path") if isinstance(item, dict) else item) for item in items]
    return [name for name in names if name]


class ColumnChooser:
    """Chooses one table's columns. Where that needs the user, its error lists them and prints the option."""

    def __init__(self, path: Path, rows: Sequence[Row], choices: Columns, roles: Sequence[str] = ROLES) -> None:
        """Of the user's `choices`, those with one of the `roles` are about this table."""
        if not rows:
            raise NoCaptionsError(f"{path} lists no photos.")
        self._path = path
        self._rows = rows
        self._choices = choices
        self.names = list(dict.fromkeys(name for row in rows for name in row.cells if name))[:_MAX_COLUMNS]
        self.given = {role: sorted(map(self._find, choices.get(role, ())), key=self.names.index) for role in roles}
        self._free = [name for name in self.names if not any(name in given for given in self.given.values())]

    def choose(self, needs_caption: bool = True) -> Columns:
        """Return the columns of each role."""
        given = self.given
        images = (given["image"] or self._image_columns()) if "image" in given else []
        return given | {
            "image": images,
            "caption": given["caption"] or (self._caption_columns(images) if needs_caption else []),
            "split": given["split"] or self._split_columns(),
            "folder": given["folder"] or [name for name in self.of_kind("folder") if self._tells_apart(name, images)],
            "start": given["start"] or self.of_kind("start"),
            "end": given["end"] or self.of_kind("end"),
            "language": given["language"] or self.of_kind("language"),
            "rejected": given["rejected"] or self.of_kind(*VERDICT_KINDS),
        }

    def question(self, problem: str, role: str, likely: Sequence[str]) -> str:
        """Return a message with the option, whose example is the likely column that has the most words."""
        example = max(likely, key=lambda name: str(set(map(str, self._sample(name)))).count(" "), default="NAME")
        option = columns_option(self._choices, role, example)
        listing = some_of(self.names, most=30) or "none"
        return f"In {self._path}, {problem}. Its columns are {listing}. Say which to read, as in: {option}"

    def of_kind(self, *kinds: str) -> list[str]:
        """Return the columns that have no role yet, and whose names suggest one of these kinds."""
        return [name for name in self._free if kind_of(name) in kinds]

    def _find(self, wanted: str) -> str:
        """Return the column that the user means by a name, which may be in another letter case."""
        fitting = [name for name in self.names if name.casefold() == wanted.casefold()]
        if not fitting:
            raise NoCaptionsError(f"{self._path} has no column {wanted!r}. It has {some_of(self.names, most=30)}.")
        return wanted if wanted in fitting else fitting[0]

    def _sample(self, name: str) -> list[Any]:
        return [row.cells.get(name) for row in self._rows[:_SAMPLE_ROWS]]

    def _texts(self, name: str) -> set[str]:
        return {text_of(row.cells.get(name)) for row in self._rows} - {""}

    def _image_columns(self) -> list[str]:
        """A column of file names goes before a row's `id`. Several columns may name the photo if they agree."""
        with_files = [name for name in self._free if kind_of(name) != "caption" and self._holds_files(name)]
        named = [name for name in with_files if kind_of(name) in IMAGE_KINDS]
        filled = [name for name in self.of_kind("image") if any(self._sample(name))]
        candidates = named or filled or with_files or self.of_kind("image") or self.of_kind("id")
        if not candidates:
            raise NoCaptionsError(self.question("no column is known to name the photo", "image", []))
        for row in self._rows if len(candidates) > 1 else ():
            files = (file for name in candidates for file in file_names_in(row.cells.get(name))[:1])
            if len({path_parts(file.lower())[-1:] for file in files}) > 1:
                raise CapkitError(self.question(f"the photo may be in {' or '.join(candidates)}", "image", candidates))
        # Of `file_name` and `path`, only the path may tell two folders' photos apart.
        return sorted(candidates, key=lambda name: -len(self._texts(name)))

    def _holds_files(self, name: str) -> bool:
        files = (file.lower() for value in self._sample(name) for file in file_names_in(value))
        return any(file.endswith(MEDIA_ENDINGS) or file.partition("?")[0].endswith(MEDIA_ENDINGS) for file in files)

    def _tells_apart(self, folder: str, images: Sequence[str]) -> bool:
        """Whether one file name is listed in two folders."""
        places = {(row.text([folder]), row.text(images)) for row in self._rows}
        files = [file for place, file in places if place and file]
        return len(set(files)) < len(files)

    def _caption_columns(self, images: Sequence[str]) -> list[str]:
        """Numbered columns count as one. An answer is a caption only if every photo was asked the same."""
        is_quiz = any(len(set(map(str, self._sample(name)))) > 1 for name in self.of_kind("question"))
        answers = self.of_kind("answer")
        named = self.of_kind("caption") or self.of_kind("translation") or ([] if is_quiz else answers)
        named = [name for name in named if name.rpartition(".")[0] not in self.of_kind(*CAPTION_KINDS)]
        named = named or [name for name in self._free if kind_of(name.rpartition(".")[2]) == "caption"]
        named = named or self._lone_prompt(images)
        if not named:
            parents = {name.rpartition(".")[0] for name in self._free}
            others = [name for name in self._free if name not in images and name not in parents]
            raise NoCaptionsError(self.question("no column is known to hold the captions", "caption", others))
        filled = list(filter(self._holds_text, named))
        if not any("caption" in name.lower() for name in filled):  # `text` may be the question of an `answer`
            filled += [name for name in answers if name not in named and "." not in name and self._holds_text(name)]
        if len(set(map(letters_of, filled))) > 1:
            raise CapkitError(self.question(f"the captions may be in {' or '.join(filled)}", "caption", filled))
        return filled or named[:1]

    def _lone_prompt(self, images: Sequence[str]) -> list[str]:
        """Return `prompt` or `comment`, if no other column has several words, and it is no question or stock phrase."""
        named = list(filter(self._holds_text, self.of_kind("prompt")))
        others = [name for name in self._free if name not in (*images, *named)]
        if any(" " in text_of(cell) for name in others for cell in self._sample(name)):
            return []
        texts = [str(cell).strip() for name in named for cell in self._sample(name) if cell]
        statements = {text for text in texts if not text.endswith("?")}
        return named if 2 * len(statements) > len(texts) else []

    def _holds_text(self, name: str) -> bool:
        cells = (row.cells.get(name) for row in self._rows)
        filled = (cell for cell in cells if text_of(cell) or (cell and isinstance(cell, list | dict)))
        return not all(_NUMBER.fullmatch(text_of(cell)) for cell in filled)

    def _split_columns(self) -> list[str]:
        """Return the columns that are named as splits, or else one that holds splits, or else flags like `is_test`."""
        named = [name for name in self.of_kind("split") if not split_flagged_by(name) and self._texts(name)]
        if named:
            return [name for name in named if name.lower() == "split"] or named
        for name in self._free:
            if kind_of(name) in (None, "set", "status", "folder") and self._holds_splits(name):
                return [name]
        flags = [name for name in self._free if split_flagged_by(name)]
        flags = [name for name in flags if len({row.text([name]) for row in self._rows}) > 1]
        for name in flags:
            if name.lower().endswith("valid"):
                problem = f"{name} may mark the val split, or usable captions, for which its role is `ignore`"
                raise CapkitError(self.question(problem, "split", [name]))
        return flags

    def _holds_splits(self, name: str) -> bool:
        """Whether most of a column's values are splits. Its other values are then refused."""
        texts = self._texts(name)
        if len(texts) > _MAX_SPLIT_SPELLINGS:
            return False
        if kind_of(name.rpartition(".")[2]) == "set":
            return 2 * len(splits_among(texts)) >= max(1, len(texts))
        splits = [split for split in map(split_named, texts) if split]
        return len(set(splits)) > 1 and 2 * len(splits) > len(texts)
