"""Atomic writes, locks, the cache folder and versioned JSON."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from capkit.errors import CapkitError

Record = TypeVar("Record")


def cache_folder() -> Path:
    if chosen := os.environ.get("CAPKIT_CACHE"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("capkit")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or folder, which becomes `target` only if the block ends well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.getpid()}.draft")
    try:
        yield draft
        if draft.is_file():
            with draft.open("r+b") as written:
                os.fsync(written.fileno())
        draft.replace(target)
    finally:
        remove(draft)


@contextmanager
def exclusive(lock: Path, what: Path) -> Iterator[None]:
    """Hold `lock`, or refuse at once if another process is writing `what`."""
    import filelock

    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise CapkitError(f"Another capkit process is writing {what}. Wait for it, or choose another --out.") from None
    with held:
        yield


@contextmanager
def cache_entry(kind: str, name: str, is_ready: Callable[[Path], bool]) -> Iterator[tuple[Path, bool]]:
    """Yield an entry's path, and whether it is ready. If it is not, other processes wait while the block makes it."""
    entry = cache_folder() / kind / name
    if is_ready(entry):
        yield entry, True
        return
    import filelock

    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        held = filelock.FileLock(entry.with_name(f".{name}.lock")).acquire()
    except OSError as error:
        raise CapkitError(
            f"Cannot write to the cache, {cache_folder()}: {error.strerror}. Set CAPKIT_CACHE to a writable folder."
        ) from None
    with held:
        for draft in entry.parent.glob(f".{name}.*.draft"):  # left by a process that was killed
            remove(draft)
        yield entry, is_ready(entry)


def mark(key: str) -> None:
    """Remember, on this machine only, that something was done. If that fails, it is merely done again."""
    with suppress(OSError):
        (cache_folder() / "marks").mkdir(parents=True, exist_ok=True)
        (cache_folder() / "marks" / key).touch()


def is_marked(key: str) -> bool:
    return (cache_folder() / "marks" / key).exists()


def require_inside(file: Path, folder: Path) -> None:
    if not file.resolve().is_relative_to(folder.resolve()):
        raise CapkitError(f"{file} is a link to outside its folder, which capkit does not follow. Copy it there.")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def key_of(*parts: object) -> str:
    """A short name that changes whenever any part does."""
    return hashlib.sha256(msgspec.json.encode(parts, order="deterministic")).hexdigest()[:20]


def write_json(path: Path, record: object) -> None:
    with atomic(path) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")


class _Versioned(msgspec.Struct):
    format_version: int


def decode_versioned(text: bytes | str, kind: type[Record], newest: int, origin: Path) -> Record:
    """Decode a stored record. The version is read first, so that a newer file is not mistaken for a damaged one."""
    try:
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version > newest:
            raise CapkitError(f"{origin} has format version {version}; this capkit reads up to {newest}. Upgrade it.")
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise CapkitError(f"{origin} is damaged, or was not written by capkit: {error}.") from None
