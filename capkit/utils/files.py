"""Reading and writing files safely: checked outputs, atomic writes, locks, text and JSON."""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from capkit.errors import CapkitError

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]  # a path as a caller in Python may give it

TEMPORARY_SUFFIX = ".draft"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_FULL_DISK_BYTES = 2**20  # with less free than this, a failed write is put down to the disk


def as_path(path: PathLike | None) -> Path | None:
    """Return an optional argument as a Path, with `~` expanded."""
    return None if path is None else Path(path).expanduser()


def as_paths(paths: PathLike | Sequence[PathLike] | None) -> list[Path]:
    """Return an argument that may name nothing, one path or several as a list."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    return [Path(path).expanduser() for path in paths or ()]


def remove(path: Path) -> None:
    """Remove a file or a whole folder, if it exists. A link is removed, and not what it points to."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _identity(path: Path) -> object:
    """Return a value that is equal for all names of one file, links included."""
    try:
        status = path.stat()
    except OSError:
        return path.resolve()
    return status.st_dev, status.st_ino


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[Path], overwrite: bool | None) -> None:
    """Refuse outputs that would replace an input, each other, or a file that the user did not ask to replace.

    `outputs` maps each option, such as "--out", to its file. `inputs` is read only if an output exists, so it may be a
    generator over many photos. `overwrite` is None for a command that has no such option.
    """
    named: dict[object, tuple[str, Path]] = {}
    for option, path in outputs.items():
        if path is None:
            continue
        earlier_option, _ = named.setdefault(_identity(path), (option, path))
        if earlier_option != option:
            raise CapkitError(f"{earlier_option} and {option} both name {path}. Give each its own file.")

    existing = [path for _, path in named.values() if path.exists()]
    if not existing:
        return
    for source in inputs:
        clash = named.get(_identity(source))
        if clash:
            option, path = clash
            raise CapkitError(f"{path} is an input of this command. Give {option} another name.")
    for path in existing:
        if not path.is_file():
            raise CapkitError(f"{path} exists, and is not an ordinary file. Choose another name.")
        if not overwrite:
            hint = "" if overwrite is None else ", or pass --overwrite"
            raise CapkitError(f"{path} exists. Choose another name{hint}.")


def check_drawing_name(path: Path | None) -> None:
    """Refuse a name for a chart or an attention picture that gives no format to draw it in."""
    if path and path.suffix.lower() not in (".png", ".jpg", ".svg", ".pdf"):
        raise CapkitError(f"A picture's name ends in .png, .jpg, .svg or .pdf, and {path} does not.")


@contextmanager
def naming_a_full_disk(target: Path) -> Iterator[None]:
    """Say that the disk is full when that is why writing `target` fails. NumPy and HDF5 report only a short write."""
    try:
        yield
    except OSError as error:
        folder = next(parent for parent in target.absolute().parents if parent.is_dir())
        if shutil.disk_usage(folder).free >= _FULL_DISK_BYTES:
            raise
        raise CapkitError(f"Cannot write {target}: No space left on device. Free some, and run this again.") from error


def _replace_file(new: Path, old: Path) -> None:
    """Put a file in another's place, with that one's permissions and owner."""
    status = old.stat()
    try:
        if hasattr(os, "chown"):
            os.chown(new, status.st_uid, status.st_gid)
    except OSError:  # only root may give a file away, so another user's is written in place
        if status.st_uid != new.stat().st_uid and os.access(old, os.W_OK) and not old.is_symlink():
            shutil.copyfile(new, old)
            return
    shutil.copymode(old, new)
    new.replace(old)


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, which becomes `target` only if the block ends without an error.

    A file that is replaced keeps its permissions and its owner. A link is replaced, so resolve one that is to stay.
    """
    temporary = target.with_name(f".{target.name}.{os.getpid()}{TEMPORARY_SUFFIX}")
    replaces_a_file = target.is_file()
    try:
        with naming_a_full_disk(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            if replaces_a_file:
                temporary.touch(mode=0o600)  # private until it has the old file's permissions
            yield temporary
            if temporary.is_file():
                with temporary.open("r+b") as written:
                    os.fsync(written.fileno())
            if replaces_a_file:
                _replace_file(temporary, target)
            else:
                temporary.replace(target)
    finally:
        remove(temporary)


def wait_for_lock(lock_file: Path) -> AbstractContextManager[object]:
    """Take a lock, which the result releases. If another process holds it, say so, since that one may be suspended."""
    import filelock

    lock = filelock.FileLock(lock_file)
    try:
        return lock.acquire(blocking=False)
    except filelock.Timeout:
        log.info("Waiting for another capkit process, which is writing in %s.", lock_file.parent)
    return lock.acquire()


@contextmanager
def exclusive(lock_file: Path, output: Path) -> Iterator[None]:
    """Hold a lock while writing `output`, or refuse at once if another process holds it. The lock file is removed."""
    import filelock

    busy = CapkitError(f"Another capkit process is writing {output}. Wait for it, or choose another --out.")
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock_file.touch()
    opened = _identity(lock_file)
    try:
        lock = filelock.FileLock(lock_file).acquire(blocking=False)
    except filelock.Timeout:
        raise busy from None
    with lock:
        if _identity(lock_file) != opened:  # its last holder removed it meanwhile, so this lock keeps nobody out
            raise busy
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, filelock removes it
                lock_file.unlink()


def require_inside(file: Path, folder: Path) -> None:
    """Refuse a file of a model or export that is a link to somewhere outside its folder."""
    if not file.resolve().is_relative_to(folder.resolve()):
        raise CapkitError(f"{file} is a link to outside its folder, which capkit does not follow. Copy it there.")


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def not_utf8(path: Path, error: UnicodeDecodeError) -> CapkitError:
    """Return the error for a file in another encoding. Excel's plain "CSV" is such a file."""
    in_excel = ', which Excel calls "CSV UTF-8"' if path.suffix.lower() == ".csv" else ""
    return CapkitError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8{in_excel}.")


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from None


def decode_json(text: bytes | str, kind: Any = Any) -> Any:
    """Decode JSON as `kind`. Every fault in it, too deep a nesting included, raises `msgspec.DecodeError`."""
    try:
        return msgspec.json.decode(text, type=kind)
    except RecursionError:
        raise msgspec.DecodeError("it is nested hundreds of levels deep") from None
    except UnicodeError as error:
        raise msgspec.DecodeError(str(error)) from None


def write_json(path: Path, record: object) -> None:
    """Write a record as indented JSON, atomically."""
    text = msgspec.json.format(msgspec.json.encode(record))
    with atomic(path) as temporary:
        temporary.write_bytes(text + b"\n")
