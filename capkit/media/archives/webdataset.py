"""WebDataset: a tar file in which the members that share a key, such as 0001.jpg and 0001.txt, are one sample.

A key is a member's path up to the first dot of its base name, and the rest is its ending. A plain tar of photos is read
too. Members are read from their offsets: nothing is unpacked, and no link is followed.
"""

import json
import os
import posixpath
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from capkit.media.archives.base import (
    MAX_SAMPLE_BYTES,
    TOO_LARGE,
    EmbeddedPicture,
    Record,
    Sample,
    Span,
    not_opened,
    unreadable,
)
from capkit.media.folders import MEDIA_SUFFIXES, PHOTO_SUFFIXES, SIDECAR_RECORD_FILE, UNSUPPORTED_SUFFIXES

_COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
SUFFIXES = (".tar", *_COMPRESSED_SUFFIXES)

_PICTURE_SUFFIXES = MEDIA_SUFFIXES | UNSUPPORTED_SUFFIXES
_CAPTION_SUFFIXES = (".txt", ".caption")
_TEXT_SUFFIXES = (*_CAPTION_SUFFIXES, ".json")
_MAX_TEXT_BYTES = 2**24
_MAX_VIEWS = 10  # more pictures of one key, each with its own text, are loose photos such as trip.001.jpg
_TYPE_OFFSET = 156  # of the byte in a header that says what kind of member it is


class _Member(NamedTuple):
    """A file in the tar, or a fault in the place of one."""

    name: str
    key: str | None  # None for a fault between the members
    suffix: str
    offset: int  # of its content
    size: int
    fault: str | None = None  # why it cannot be read

    @property
    def ending(self) -> str:
        """What follows the key, such as `jpg` or `left.png`."""
        return posixpath.basename(self.name).partition(".")[2].lower()


def is_compressed(path: Path) -> bool:
    """Whether a file's name is that of a compressed tar."""
    return path.name.lower().endswith(_COMPRESSED_SUFFIXES)


@contextmanager
def _open(path: Path) -> Iterator[BinaryIO]:
    if is_compressed(path):
        raise not_opened(path, "a compressed tar cannot be read in place. Decompress it to a .tar file")
    try:
        file = path.open("rb")
    except OSError as error:
        raise not_opened(path, error) from None
    try:
        with file:
            yield file
    except OSError as error:
        raise unreadable(path, "", error) from None


def _is_blank(file: BinaryIO, start: int, end: int) -> bool:
    """Whether these bytes are all zero, as those are that end a tar."""
    file.seek(start)
    for position in range(start, end, tarfile.RECORDSIZE):
        if file.read(min(tarfile.RECORDSIZE, end - position)).strip(b"\0"):
            return False
    return True


def _fault_at(name: str, offset: int, fault: str) -> _Member:
    return _Member(name, None, "", offset, 0, fault)


def _member_of(header: tarfile.TarInfo, file_size: int) -> _Member:
    name = posixpath.normpath(header.name).lstrip("/")
    folder, slash, base_name = name.rpartition("/")
    suffix = "." + base_name.rpartition(".")[2].lower()
    fault = None
    if not header.isreg() or header.issparse():
        fault = "it is a link, or no ordinary file"
    elif header.offset_data + header.size > file_size:
        fault = "the tar is cut off inside it"
    elif header.size > MAX_SAMPLE_BYTES:
        fault = TOO_LARGE
    elif suffix in _PICTURE_SUFFIXES and suffix not in PHOTO_SUFFIXES:
        fault = f"capkit does not decode {suffix} files inside a tar"
    elif suffix in PHOTO_SUFFIXES and not header.size:
        fault = "it is empty"
    key = folder + slash + base_name.partition(".")[0]
    return _Member(name, key, suffix, header.offset_data, header.size, fault)


def _members(file: BinaryIO) -> Iterator[_Member]:
    """Yield a tar's files, and its faults. `tarfile` alone would take damage or a cut for the end of the archive."""
    file_size = os.fstat(file.fileno()).st_size
    expected_offset = 0
    try:
        # With `ignore_zeros` it searches on after a bad header, and after the end of the first of two joined tars.
        archive = tarfile.TarFile(fileobj=file, ignore_zeros=True, encoding="utf-8")
        while header := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            if header.size < 0 or header.offset < expected_offset:
                break
            if header.offset > expected_offset and not _is_harmless_gap(file, expected_offset, header.offset):
                fault = "the tar is damaged here, and a sample may be lost"
                yield _fault_at(f"@{expected_offset}", expected_offset, fault)
            expected_offset = archive.offset
            if not header.isdir():
                yield _member_of(header, file_size)
            file.seek(expected_offset)  # the caller may have read a member meanwhile
    except Exception:  # tarfile raises errors of every kind on damage, which the check below reports
        pass
    if file_size < expected_offset + tarfile.BLOCKSIZE or not _is_blank(file, expected_offset, file_size):
        fault = f"it is cut off or damaged after {min(expected_offset, file_size):,} bytes. Copy it again"
        yield _fault_at("", file_size, fault if expected_offset else "it is no tar file, or it is cut off")


def _is_harmless_gap(file: BinaryIO, start: int, end: int) -> bool:
    """Whether the bytes between two members end a joined tar, or are the header that `git archive` puts first."""
    file.seek(start + _TYPE_OFFSET)
    return (start == 0 and file.read(1) == tarfile.XGLTYPE) or _is_blank(file, start, end)


def _is_hidden(member: _Member) -> bool:
    return "/." in "/" + member.name.replace("../", "")


def _pictures(members: Iterable[_Member], file_size: int, endings: Sequence[str]) -> Iterator[_Member]:
    """Yield the pictures that have one of the endings, if any are given, and each fault of the tar.

    A name that repeats gets its offset in front. What concerns the whole tar comes at its end.
    """
    chosen = {ending.lower().lstrip(".") for ending in endings}
    names = set()
    picture_keys = set()
    text_keys: dict[str, dict[str, None]] = defaultdict(dict)  # by the texts' suffix, in order
    has_faults = False
    for member in members:
        if member.key is None:
            has_faults = True
            yield member
        elif _is_hidden(member):
            continue
        elif member.suffix in _TEXT_SUFFIXES:
            text_keys[member.suffix][member.key] = None
        elif member.suffix in _PICTURE_SUFFIXES and (not chosen or member.ending in chosen):
            yield member._replace(name=f"@{member.offset}/{member.name}") if member.name in names else member
            names.add(member.name)
            picture_keys.add(member.key)

    # Where no picture has such a text, it is something else, like a README.
    used = [keys for keys in text_keys.values() if not picture_keys.isdisjoint(keys)]
    for key in dict.fromkeys(key for keys in used for key in keys if key not in picture_keys):
        yield _Member(key, key, "", file_size, 0, "the sample has no picture")
    if not names and not has_faults:
        yield _fault_at("", file_size, f"it holds no KEY.{min(chosen)}" if chosen else "it holds no photos")


def _read(file: BinaryIO, member: _Member) -> bytes:
    file.seek(member.offset)
    return file.read(member.size)


def samples(path: Path, span: Span, pictures: Sequence[str] = ()) -> Iterator[Sample]:
    """Yield the samples that start in a span of the file's bytes. Of those before it, only the headers are read."""
    with _open(path) as file:
        file_size = os.fstat(file.fileno()).st_size
        offsets = span.of(file_size + 1)  # the faults of the whole tar are at `file_size`
        for picture in _pictures(_members(file), file_size, pictures):
            if picture.offset >= offsets.stop:
                return
            if picture.offset in offsets:
                content = unreadable(path, picture.name, picture.fault) if picture.fault else _read(file, picture)
                yield Sample(picture.name, picture.key, content)


def _read_picture(path: Path, offset: int, size: int) -> bytes:
    with _open(path) as file:
        file.seek(offset)
        return file.read(size)


def _texts_by_picture(members: Sequence[_Member], pictures: Sequence[_Member]) -> dict[_Member, dict[str, _Member]]:
    """Return each picture's text files by ending: its own as `txt` and `json`, and its key's such as `outputs.txt`.

    Its own is a.b.jpg.txt, or else a.b.txt, or else a.txt. Of texts with one name the last is a correction, but where
    the picture's name repeats too, each picture has the nearest.
    """
    counts = Counter(member.name for member in members if member.suffix in _PICTURE_SUFFIXES)
    picture_stems = {stem for name in counts for stem in (name, name.rpartition(".")[0])}
    versions = defaultdict(list)
    names_by_key: dict[str | None, dict[str, list[str]]] = defaultdict(dict)
    for member in members:
        stem = member.name.rpartition(".")[0]
        if member.suffix in _TEXT_SUFFIXES:
            versions[stem + member.suffix].append(member)
        if member.suffix in _CAPTION_SUFFIXES and stem != member.key and stem not in picture_stems:
            names_by_key[member.key][member.ending] = [stem + member.suffix]

    texts: dict[_Member, dict[str, _Member]] = {picture: {} for picture in pictures}
    for picture in pictures:
        name = picture.name.removeprefix(f"@{picture.offset}/")
        stems = (name, name.rpartition(".")[0], picture.key)
        own_names = {"txt": [f"{stem}{suffix}" for stem in stems for suffix in _CAPTION_SUFFIXES]}
        own_names["json"] = [f"{stem}.json" for stem in stems]
        for ending, names in (own_names | names_by_key.get(picture.key, {})).items():
            if found := next(filter(None, map(versions.get, names)), None):
                texts[picture][ending] = found[-1] if counts[name] == 1 else min(found, key=partial(_gap, picture))
    return texts


def _gap(first: _Member, second: _Member) -> int:
    """Count the headers' worth of bytes between two members."""
    gap = max(first.offset - (second.offset + second.size), second.offset - (first.offset + first.size))
    return gap // tarfile.BLOCKSIZE


def records(path: Path, pictures: Sequence[str] = ()) -> Iterator[Record]:
    """Yield each sample with the fields of its JSON and its text files.

    Where KEY.jpg shares its text with KEY.mask.png or KEY.thumb.jpg, it alone is the picture, unless others are chosen.
    """
    with _open(path) as file:
        members = list(_members(file))
        texts = _texts_by_picture(members, list(_pictures(members, os.fstat(file.fileno()).st_size, pictures)))
        listed = (member for member in members if member.suffix == SIDECAR_RECORD_FILE and not member.fault)
        sidecar_records = b"\n".join(_read(file, member) for member in listed)

        described = defaultdict(list)  # the pictures, by the first text that they share
        for picture, own_texts in texts.items():
            described[next(iter(own_texts.values()), picture)].append(picture)
        for text, sharing in described.items():
            described[text] = [picture for picture in sharing if "." not in picture.ending and not pictures] or sharing
        endings = {(picture.key, picture.ending) for sharing in described.values() for picture in sharing}
        views = Counter(key for key, _ in endings)

        for sharing in described.values():
            for picture in sharing:
                try:
                    record = _record_of(path, file, picture, texts[picture])
                except (ValueError, RecursionError) as error:
                    record = Record(picture.name, unreadable(path, picture.name, error), {})
                if len(sharing) > 1 or 1 < views[picture.key] <= _MAX_VIEWS:
                    record.sample = picture.key
                record.sidecar_records = sidecar_records
                yield record


def _record_of(path: Path, file: BinaryIO, picture: _Member, texts: dict[str, _Member]) -> Record:
    if picture.fault:
        raise ValueError(picture.fault)
    embedded = EmbeddedPicture(
        path, picture.size, partial(_read_picture, path, picture.offset, picture.size), picture.offset
    )
    record = Record(picture.name, embedded, {})
    for ending, member in texts.items():
        if member.fault or member.size > _MAX_TEXT_BYTES:
            raise ValueError(f"its text, {member.name}, is cut off, too large or a link")
        try:
            text = _read(file, member).decode("utf-8-sig")
            if ending != "json":
                record.texts[ending] = (posixpath.basename(member.name), text)
            elif isinstance(fields := json.loads(text), dict):  # img2dataset writes NaN, which msgspec refuses
                record.fields = fields
        except ValueError:
            raise ValueError(f"{member.name} is not UTF-8 {'JSON' if ending == 'json' else 'text'}") from None
    return record
