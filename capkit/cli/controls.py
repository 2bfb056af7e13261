"""The options that control decoding, for any command that writes captions."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from capkit.cli.options import Command, one_of, with_options
from capkit.decoding.options import DEFAULTS, DecodingOptions
from capkit.errors import CapkitError
from capkit.utils.files import read_text

_PANEL = "What the captions say"


def _option(help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=_PANEL, **settings)


Names = Annotated[
    Path | None, _option("A file of your own names, such as species or goods, one a line.", metavar="FILE")
]

# The option for each field of `DecodingOptions`, in the order of the help.
_OPTIONS = {
    "names": Names,
    "ban": Annotated[
        list[str] | None,
        _option("Never write this word or its plural. Repeat it, or name a file of words.", metavar="WORD|FILE"),
    ],
    "prefix": Annotated[str | None, _option('Start each caption with this text, such as "a photo of".')],
    "min_words": Annotated[int | None, _option("The fewest words in a caption, its prefix included.")],
    "max_words": Annotated[int | None, _option("The most words in a caption, its prefix included.")],
    "alternatives": Annotated[int | None, _option("Give this many captions of each photo, which really differ.")],
    "style": Annotated[str, one_of("plain", "sentence", more="A sentence has capitals and a full stop.", panel=_PANEL)],
    "as_photo": Annotated[
        bool, _option("Describe every picture as a scene, even what seems a chart or a logo.", "--as-photo")
    ],
}

_FILE_NAME = re.compile(r"(.*/.*|.*\.[A-Za-z]{2,4})(?<!,)")  # "words.txt" and "lists/words", but not "t.v."


def _split_words(text: str) -> list[str]:
    """Return the entries of a list that has one on each line, or several with commas, semicolons or tabs between."""
    entries = (entry.strip().strip('"') for entry in re.split(r"[,;\t\r\n]", text))
    return [entry for entry in entries if entry]


def _is_readable_path(value: str) -> bool:
    """Whether a value names a file or a pipe. `Path` would raise on a long list of words."""
    return os.path.exists(value) and not os.path.isdir(value)  # noqa: PTH110, PTH112


def _read_ban(value: str) -> list[str]:
    """Return the words that one --ban gives. A file is told by its name, so a mistyped one is not banned as a word."""
    if _FILE_NAME.fullmatch(value):
        if not _is_readable_path(value):
            raise CapkitError(f"--ban {value}: there is no such file. If it is a word, put a comma after it.")
        lines = read_text(Path(value)).splitlines()
        words = _split_words("\n".join(line.partition("#")[0] for line in lines))
    elif _is_readable_path(value):
        raise CapkitError(
            f"--ban {value} could be a word or a file. Write ./{value} for the file, or {value}, for the word."
        )
    else:
        words = _split_words(value)
    if not words:
        raise CapkitError(f"--ban {value!r} holds no word.")
    return words


def read_names(file: Path | None) -> tuple[str, ...]:
    """Return the entries of a --names file: one on each line, where a line that starts with # is a comment.

    A spreadsheet saves a list of one column with empty cells after it, and puts some cells in quotation marks.
    """
    if file is None:
        return ()
    if not file.exists():
        raise CapkitError(f"--names takes a file with one name on each line, and there is no file {file}.")
    names = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        entry = line.strip().rstrip(",;").strip()
        if not entry or entry.startswith("#"):
            continue
        if re.fullmatch(r'"([^"]|"")*"', entry):
            entry = entry[1:-1].replace('""', '"')
        elif re.search(r"[,;\t]", entry.partition("=")[0]):
            raise CapkitError(
                f"{file}, line {number}, has several cells. Write one NAME or NAME = DESCRIPTION on each line, "
                "and put the line in quotation marks if the name has a comma."
            )
        names.append(" ".join(entry.split()))
    if not names:
        raise CapkitError(f"{file} holds no name.")
    return tuple(names)


class GivenControls(NamedTuple):
    """What the command line says that captions must be like."""

    decoding: DecodingOptions
    files: list[Path]  # those that were read for it. They are inputs, which no output may replace


def read_controls(ban: list[str] | None = None, names: Path | None = None, **others: Any) -> GivenControls:
    """Gather the options' values, of which None means the default, and read the files of --ban and --names."""
    files = [Path(value) for value in ban or () if _FILE_NAME.fullmatch(value)]
    if names:
        files.append(names)
    words = tuple(word for value in ban or () for word in _read_ban(value))
    given = {name: value for name, value in others.items() if value is not None}
    return GivenControls(DecodingOptions(ban=words, names=read_names(names), **given), files)


def with_controls(before: str) -> Callable[[Command], Command]:
    """Give a command all these options, `before` one of its own, and their `GivenControls` as `controls`."""
    options = {name: (annotation, DEFAULTS[name] or None) for name, annotation in _OPTIONS.items()}
    return with_options("controls", options, read_controls, before)
