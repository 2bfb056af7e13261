"""Side-car files: photo.txt, photo.jpg.txt or kohya's photo.caption holds photo.jpg's captions, one on each line.

With `--columns caption=whole`, each file is one caption.
"""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from capkit.data.columns import ROLES, Columns, NoCaptionsError, columns_option
from capkit.data.readers.base import Contents
from capkit.data.sidecars import SidecarRecords
from capkit.errors import CapkitError, some_of
from capkit.media.folders import list_folder
from capkit.utils.files import read_text

log = logging.getLogger(__name__)

SUFFIXES = (".txt", ".caption")
_JSON_OR_MARKDOWN = re.compile(r'\A\{\s*"|(\A(?=.*\n)|\n)[ \t]*(#{1,6} |[-*•] |\*\*|```)')


def captions_of_text(text: str, origin: object, choices: Columns) -> list[str]:
    """Return a text file's captions. Refuse one that is plainly no list of captions, unless the user has chosen."""
    if "whole" in choices.get("caption", ()):
        return [text]
    if "caption" not in choices and _JSON_OR_MARKDOWN.search(text.strip()):
        raise CapkitError(
            f"{origin} is JSON or Markdown, so its lines may not be captions. To read one caption from each file, give "
            f"{columns_option(choices, 'caption', 'whole')}. For one from each line, give caption=lines in its place."
        )
    return text.split("\n")


def possible_sidecars(photo: Path, suffixes: Sequence[str] = SUFFIXES) -> list[Path]:
    """Return the names that a photo's side-car may have. The first that exists counts."""
    endings = [spelling for suffix in suffixes for spelling in (suffix, suffix.upper())]
    return [photo.with_name(stem + ending) for stem in (photo.name, photo.stem) for ending in endings]


def read_sidecars(folder: Path, choices: Columns, images: Path | None = None) -> Contents:
    """Read a folder's side-cars. Their photos are beside them, or at the same places below `images`."""
    photo_folder = images or folder
    listing = list_folder(photo_folder)
    files = list_folder(folder).files if images else listing.files
    texts = {path for path in files if path.suffix.lower() in SUFFIXES}
    records = SidecarRecords()
    contents = Contents("side-car files", [], has_sidecars=True)
    own_output = []

    def sidecars_of(photo: Path) -> list[Path]:
        """Return the photo's side-car with each suffix, where it has one."""
        place = folder / photo.relative_to(photo_folder) if images else photo
        found = ([path for path in possible_sidecars(place, [suffix]) if path in texts] for suffix in SUFFIXES)
        return [paths[0] for paths in found if paths]

    for path in listing.photos if texts else []:
        photo = contents.photo_named(path.relative_to(photo_folder).as_posix(), None)
        sidecars = sidecars_of(path)
        by_people = [sidecar for sidecar in sidecars if not records.is_unedited(sidecar)]
        own_output += [sidecar.name for sidecar in sidecars if sidecar not in by_people]
        if by_people:
            text = _text_of(by_people, contents)
            contents.add_captions(photo, captions_of_text(text, by_people[0], choices), by_people[0])

    if not contents.files:
        cause = f" capkit wrote {some_of(own_output)}, and its own captions are no references." if own_output else ""
        if texts and not own_output and not images:
            cause = f" If the texts are in a folder of their own, such as {min(texts).parent}, give that and --images."
        raise NoCaptionsError(f"No photo in {folder} has a .txt or .caption file that a person wrote.{cause}")
    if [choices[role] for role in ROLES if role in choices] not in ([], [["whole"]], [["lines"]]):
        raise NoCaptionsError(f"For the side-cars in {folder}, --columns takes only caption=whole or caption=lines.")
    if own_output:
        log.warning("Passing over side-cars that capkit wrote and nobody edited: %s.", some_of(own_output))
    # A camera's raw file beside its JPEG is no loss. One that alone has a caption is, and so is a folder.
    used = set(contents.files)
    for path, problem in listing.problems.items():
        if path.is_dir() or path.is_symlink() or set(sidecars_of(path)) - used:
            contents.skipped.append(problem)
    return contents


def _text_of(sidecars: list[Path], contents: Contents) -> str:
    contents.files += sidecars
    try:
        texts = [read_text(sidecar) for sidecar in sidecars]
    except (CapkitError, OSError) as error:
        contents.problems.append(str(error))
        return ""
    if len({text.strip() for text in texts}) > 1:
        contents.problems.append(f"{some_of(sidecars, separator=' and ')} differ. Keep one kind of side-car.")
    return texts[0]
