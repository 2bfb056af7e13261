"""Find the captions that a path stands for, and read them with the right reader.

A file that the user names is always read. In a folder, capkit reads the one candidate that holds people's captions,
and refuses to choose between two.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath

from capkit.data.columns import ROLES, ColumnChooser, Columns, NoCaptionsError, parse_columns
from capkit.data.own_splits import is_a_sets_test_part
from capkit.data.photo import without_extension
from capkit.data.photo_files import NAMES_TO_TRY, find_photo_folder, is_file, media_stems
from capkit.data.readers import coco, records, sidecar, tables
from capkit.data.readers.archives import read_archives
from capkit.data.readers.base import JSON_SUFFIXES, CaptionFile, Contents
from capkit.data.readers.rows import read_rows
from capkit.data.split_names import parse_split_name, split_named, splits_among
from capkit.data.table import is_own_output
from capkit.errors import CapkitError, some_of
from capkit.media.archives import archive_kind, archives_among
from capkit.media.folders import list_folder
from capkit.utils.files import WORKBOOK_SUFFIXES

# Layouts whose columns are fixed. Each reader returns None for a file in another layout, and should tell that quickly.
READERS = (coco.read_karpathy, coco.read_coco, records.read_textcaps, tables.read_flickr_tokens)

_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".tab", ".txt", ".token", *WORKBOOK_SUFFIXES)  # tried in a folder
_METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
_CAPTION_FOLDERS = ("annotations", "captions")
# Flickr8k's captions reduced to lemmas, which nobody means, and COCO's other annotations, which are large.
_NEVER_MEANT = ("*.lemma.*", "instances_*.json", "person_keypoints_*.json", "panoptic_*.json", "stuff_*.json")

Found = dict[Path, Contents]  # the files of a folder that hold captions


def read_captions(path: Path, images: Path | None = None, columns: str | None = None) -> tuple[Path, Contents]:
    """Return the caption file that was read, or the folder if there were several, and its contents."""
    choices = parse_columns(columns)
    if not path.exists():
        fitting = sorted(path.parent.glob(path.name.replace("**", "*"))) if archive_kind(path) else []
        if archives := archives_among(fitting, choices.get("image", ())):  # a pattern, such as shards/0000*.tar
            return path, read_archives(path.parent, archives, choices)
        raise CapkitError(f"There is no caption file, folder or archive with pictures at {path}.")
    try:
        if is_file(path / "coco_train_ids.npy") and choices.keys().isdisjoint(ROLES):
            return path, coco.read_m2(path)
        if path.is_dir():
            return _search_folder(path, images, choices)
        contents = _read_file(path, choices)
    except OSError as error:
        raise CapkitError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    if is_a_sets_test_part(path):
        for photo in contents.photos.values():
            photo.split = photo.split or "test"
    return path, contents


def _read_file(path: Path, choices: Columns) -> Contents:
    """Read one file. Raise `NoCaptionsError` if it is no caption file at all."""
    if archives_among([path], choices.get("image", ())):
        return read_archives(path.parent, [path], choices)
    if archive_kind(path):
        rows = tables.parquet_rows(path)
        return read_rows(rows, ColumnChooser(path, rows, choices).choose(), Contents("Parquet table", [path]))
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise NoCaptionsError(f"{path} is a workbook. Save its sheet as CSV UTF-8, and give that.")
    file = CaptionFile(path, choices)
    if "\0" in file.head[:100]:
        raise NoCaptionsError(f"{path} is not UTF-8 text. Save it as UTF-8, in CSV or JSON.")
    contents = next(filter(None, (reader(file) for reader in READERS)), None)
    if contents and not choices.keys().isdisjoint(ROLES):
        raise NoCaptionsError(f"{path} is {contents.layout}, whose columns are fixed. Leave out --columns.")
    return contents or (records.read_json(file) if file.is_json else tables.read_csv(file))


def _read_found_file(path: Path, choices: Columns) -> Contents:
    """Read a file that the user has not named. Raise `NoCaptionsError` if it holds no captions that people wrote."""
    contents = None if is_own_output(path) else _read_file(path, choices)
    if contents is None or contents.may_be_results:
        raise NoCaptionsError(f"{path} may hold a model's captions. If people wrote them, give that file itself.")
    if not contents.photos and not contents.problems:
        raise NoCaptionsError(f"{path} lists no photos. {some_of(contents.skipped, separator='; ')}".strip())
    return contents


def _files_to_try(folder: Path, images: Path | None = None) -> list[Path]:
    """Return a folder's own text files, but for those that belong to one picture."""
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES)
    stems = {stem for place in {folder, images or folder} for stem in media_stems(place)} if paths else set()
    return [
        path
        for path in paths
        if path.suffix.lower() in (".csv", ".tsv", ".jsonl") or without_extension(path.stem) not in stems
        if not any(Path(path.name.lower()).match(pattern) for pattern in _NEVER_MEANT)
        if not path.name.startswith(".") and path.is_file()
    ]


def _metadata_files(folder: Path, depth: int) -> list[Path]:
    """Return Hugging Face's metadata files that are this many folders down."""
    return sorted(path for name in _METADATA_NAMES for path in folder.glob("[!.]*/" * depth + name))


def _search_folder(folder: Path, images: Path | None, choices: Columns) -> tuple[Path, Contents]:
    """Look for a caption file, then for side-cars, then for caption files in subfolders, and last for archives."""
    reasons: list[object] = []
    sidecar_reason = ""

    def try_files(paths: Iterable[Path]) -> Found:
        found = {}
        for path in paths:
            try:
                found[path] = _read_found_file(path, choices)
            except (NoCaptionsError, OSError) as error:
                reasons.append(error)
        return found

    found = try_files(_files_to_try(folder, images) + _metadata_files(folder, depth=1))
    found = found or try_files(_metadata_files(folder, depth=2))
    likely = {path: contents for path, contents in found.items() if _is_about_photos(path, contents, images)}
    if not likely:
        try:
            return folder, sidecar.read_sidecars(folder, choices, images)
        except NoCaptionsError as error:
            sidecar_reason = str(error)
    if found:
        caption_file, contents = _join(folder, likely or found, images)
        if choices.keys().isdisjoint(ROLES):  # or else only the file fits them
            _refuse_rival_sidecars(caption_file, contents, images)
        return caption_file, contents

    subfolders = sorted(path for path in folder.iterdir() if path.is_dir())
    for subfolder in subfolders:
        if subfolder.name.lower() in _CAPTION_FOLDERS and (found := try_files(_files_to_try(subfolder))):
            return _join(subfolder, found, images)
    if found := try_files(path for child in subfolders if split_named(child.name) for path in _files_to_try(child)):
        return _join(folder, found, images)

    listing = list_folder(folder)  # archives come last, since a tar beside captions is usually what the photos came in
    archives = archives_among(listing.files, choices.get("image", ()))
    if not archives:
        lines = [
            f"Found no captions to read in {folder}.",
            some_of(reasons, most=8, separator="\n  ") or "It has no table, such as a CSV of `image,caption` rows.",
            sidecar_reason,
            "A Parquet table of names, or a file with an unusual ending, is read only if you give that file itself.",
        ]
        raise CapkitError("\n  ".join(lines))
    contents = read_archives(folder, archives, choices)
    for path, problem in listing.problems.items():
        if path.is_dir() or archive_kind(path):
            contents.unreadable[path.relative_to(folder).as_posix()] = problem
    return folder, contents


def _is_about_photos(path: Path, contents: Contents, images: Path | None) -> bool:
    """Whether a file plainly lists photos. A list of classes has names and descriptions too."""
    photos = contents.photos.values()
    if contents.problems or parse_split_name(path.stem):
        return True
    has_extensions = any(without_extension(photo.name) != photo.name for photo in photos)
    return has_extensions or find_photo_folder(path, images, photos) is not None


def _join(folder: Path, found: Found, images: Path | None) -> tuple[Path, Contents]:
    """Return the one file, or join the parts of one set: a file in each subfolder, or a file for each split."""
    parents = {path.parent for path in found}
    if parents == {folder} and len(found) == 1:
        return found.popitem()
    names = some_of(path.relative_to(folder) for path in found)
    is_one_per_folder = folder not in parents and len(parents) == len(found)
    splits = {} if is_one_per_folder else splits_among(path.stem for path in found)
    # The files of splits are named alike, as train.csv and test.csv are.
    patterns = {(path.suffix.lower(), (parsed := parse_split_name(path.stem)) and parsed.rest) for path in found}
    is_one_per_split = parents == {folder} and len(patterns) == 1 and len(set(splits.values())) > 1
    if not is_one_per_folder and not is_one_per_split:
        raise CapkitError(f"{folder} holds several caption files: {names}. Give one.")

    joined = Contents("", list(found))
    for path, part in found.items():
        prefix = path.parent.relative_to(folder).as_posix() if is_one_per_folder else _split_folder(path, part, images)
        for photo in part.photos.values():
            if prefix:
                name = str(PurePosixPath(prefix, photo.name))
                photo.id = name if photo.id == photo.name else photo.id
                photo.name = name
            photo.split = photo.split or splits.get(path.stem)
            joined.add_photo(photo)
        joined.problems += part.problems
        joined.skipped += part.skipped
        joined.unusable_captions += part.unusable_captions
        joined.layout = f"{part.layout}, in {names}"

    # Files that each count their photos from 1 leave only the names to tell them apart.
    if len({str(photo.id) for photo in joined.photos.values()}) < len(joined.photos):
        for photo in joined.photos.values():
            photo.id = photo.name
    return folder, joined


def _split_folder(path: Path, contents: Contents, images: Path | None) -> str:
    """Return the name of the folder that has only this file's photos, as COCO's val2014 has, if there is one."""
    found = find_photo_folder(path, images, contents.photos.values())
    return found.name if found and found not in (images, path.parent) and split_named(found.name) else ""


def _refuse_rival_sidecars(caption_file: Path, contents: Contents, images: Path | None) -> None:
    """Refuse a folder in which most photos also have people's side-cars, unless those say the same as the file."""
    folder = find_photo_folder(caption_file, images, contents.photos.values())
    sample = [folder / photo.name for photo in islice(contents.photos.values(), NAMES_TO_TRY)] if folder else []
    with_sidecars = [path for path in sample if is_file(path) and any(map(is_file, sidecar.possible_sidecars(path)))]
    if folder is None or 2 * len(with_sidecars) <= sum(map(is_file, sample)):
        return
    with suppress(NoCaptionsError):
        for name, photo in sidecar.read_sidecars(folder, {"caption": ["lines"]}).photos.items():
            listed = contents.photos.get(name)
            if photo.captions and (listed is None or sorted(listed.captions) != sorted(photo.captions)):
                raise CapkitError(
                    f"There are both {some_of(contents.files)} and side-car files, which differ for {name}. "
                    "Give that file itself, or move it out of the folder."
                )
