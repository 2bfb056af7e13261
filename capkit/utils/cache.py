"""What capkit remembers between commands: the cache, and apart from it, what the user trusts.

Deleting any part of the cache only costs time. It holds entries, which are folders that are made once, and markers,
which are small files that say what was already done or checked on this machine.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from capkit.errors import CapkitError
from capkit.utils.files import TEMPORARY_SUFFIX, atomic, file_digest, remove, wait_for_lock

# Where each library would otherwise keep files of its own, under the home or the temporary folder.
_CACHE_VARIABLES = {
    "torch": "TORCHINDUCTOR_CACHE_DIR",
    "triton": "TRITON_CACHE_DIR",
    "cuda": "CUDA_CACHE_PATH",
    "matplotlib": "MPLCONFIGDIR",
}


def cache_folder() -> Path:
    """Return the folder that CAPKIT_CACHE names, or else the user's usual one."""
    chosen = os.environ.get("CAPKIT_CACHE")
    if chosen:
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("capkit")


def library_folder(library: str) -> Path:
    """Return the folder in the cache for a library's own files, such as compiled kernels."""
    return cache_folder().absolute() / "libraries" / library


def keep_in_cache(*libraries: str) -> None:
    """Have these libraries keep their own files in capkit's cache, so that capkit writes nowhere else.

    A library is left alone if the user chose its folder or has already imported it, or if the cache is not writable.
    """
    folder = library_folder("")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        return
    for library in libraries:
        if library not in sys.modules:
            os.environ.setdefault(_CACHE_VARIABLES[library], str(library_folder(library)))


def key_of(*parts: object) -> str:
    """Return a short name that changes whenever any part does."""
    try:
        encoded = msgspec.json.encode(parts, order="deterministic")
    except UnicodeEncodeError:  # a file's name that is not UTF-8
        encoded = ascii(msgspec.to_builtins(parts, order="deterministic")).encode()
    return hashlib.sha256(encoded).hexdigest()[:20]


def fingerprint_of_arrays(weights: Iterable[Any]) -> str:
    """Return a digest of a network's weights, as contiguous NumPy arrays.

    It leaves out their names and their order, which change with transformers' version.
    """
    digests = [hashlib.sha256(array.data).digest() for array in weights]
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


@contextmanager
def cache_entry(kind: str, name: str, is_ready: Callable[[Path], bool]) -> Iterator[tuple[Path, bool]]:
    """Yield an entry's path, and whether it is ready. If it is not, other processes wait while the block makes it."""
    entry = cache_folder() / kind / name
    if is_ready(entry):
        yield entry, True
        return
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock = wait_for_lock(entry.with_name(f".{name}.lock"))
    except OSError as error:
        raise CapkitError(
            f"Cannot write to the cache, {cache_folder()}: {error.strerror}. Set CAPKIT_CACHE to a writable folder."
        ) from None
    with lock:
        for leftover in entry.parent.glob(f".{name}.*{TEMPORARY_SUFFIX}"):  # of a process that was killed
            remove(leftover)
        yield entry, is_ready(entry)


@contextmanager
def new_cache_entry(folder: Path) -> Iterator[Path]:
    """Yield an empty temporary folder, which replaces the entry `folder` if the block ends without an error."""
    remove(folder)
    try:
        with atomic(folder) as temporary:
            temporary.mkdir()
            yield temporary
    except CapkitError as error:
        if not isinstance(error.__cause__, OSError):  # `atomic` reports a full disk from the OSError
            raise
        raise CapkitError(f"{error} That is capkit's cache: CAPKIT_CACHE moves it to another disk.") from error


def marker_file(key: str) -> Path:
    """Return the file in which `write_marker` keeps this key."""
    return cache_folder() / "marks" / key


def write_marker(key: str, text: str = "") -> None:
    """Remember, on this machine only, that something was done, and any result. If that fails, it is done again."""
    marker = marker_file(key)
    with suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.write_bytes(os.fsencode(text))


def read_marker(key: str) -> str | None:
    """Return the text that `write_marker` was given with this key, or None if it never was."""
    try:
        return os.fsdecode(marker_file(key).read_bytes())
    except OSError:
        return None


def has_marker(key: str) -> bool:
    """Whether `write_marker` was called with this key on this machine."""
    return marker_file(key).exists()


def remembered_digest(file: Path) -> str:
    """Return a file's SHA-256. Hashing weights costs more than loading them, so it is done again only after a write."""
    status = file.stat()
    key = key_of("sha256", status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    digest = read_marker(key)
    if not digest:
        digest = file_digest(file)
        write_marker(key, digest)
    return digest


# Trust. It cannot be worked out again, so it is no part of the cache.


def trust_file() -> Path:
    """Return the file that lists what the user trusts: the one that CAPKIT_TRUST names, or else their usual one."""
    chosen = os.environ.get("CAPKIT_TRUST")
    if chosen:
        return Path(chosen)
    import platformdirs

    return platformdirs.user_state_path("capkit") / "trusted.txt"


def is_trusted(kind: Literal["weights", "engines"], name: str) -> bool:
    """Whether `trust` was called with these arguments on this machine."""
    try:
        return f"{kind} {name}" in os.fsdecode(trust_file().read_bytes()).splitlines()
    except OSError:
        return False


def trust(kind: Literal["weights", "engines"], name: str) -> None:
    """Record that the user named these weights, or built these engines. If that fails, they are asked again."""
    if is_trusted(kind, name):
        return
    with suppress(OSError):
        trust_file().parent.mkdir(parents=True, exist_ok=True)
        with trust_file().open("ab") as file:
            file.write(os.fsencode(f"{kind} {name}\n"))
