"""Class names' vectors from ConceptNet Numberbatch, in any of its layouts. The file is streamed, and never held."""

import gzip
import logging
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np

from capkit.errors import CapkitError, some_of

log = logging.getLogger(__name__)

_ENGLISH = b"/c/en/"
_KEYS_AT_ONCE = 50_000
_NO_CLASS = ("N/A", "__background__")


def _key(name: str) -> str:
    """Numberbatch writes each digit of a longer number as #."""
    return re.sub(r"\d{2,}", lambda digits: "#" * len(digits[0]), "_".join(re.split(r"[\s_-]+", name.strip().lower())))


def _from_text(path: Path, wanted: Collection[bytes]) -> Iterator[tuple[bytes, np.ndarray]]:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        if not (header := re.fullmatch(rb"(?:\xef\xbb\xbf)?(\d+) (\d+)\s*", file.readline(100))):
            raise ValueError("its first line is not a count and a width")
        count = 0
        for line in filter(bytes.strip, file):
            count += 1
            key, _, numbers = line.partition(b" ")
            if (key := key.removeprefix(_ENGLISH)) in wanted:
                yield key, np.array(numbers.split(), np.float32).reshape(int(header[2]))
        if count < int(header[1]):
            raise ValueError(f"it ends after {count} of {int(header[1])} words")


def _from_hdf5(path: Path, wanted: Collection[bytes]) -> Iterator[tuple[bytes, np.ndarray]]:
    with h5py.File(path, "r") as file:
        keys, values = file["mat/axis1"], file["mat/block0_values"]
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            for row, key in enumerate(keys[start : start + _KEYS_AT_ONCE].tolist(), start):
                if (key := key.removeprefix(_ENGLISH)) in wanted:
                    vector = values[row].astype(np.float32)
                    yield key, vector / max(1e-12, float(np.linalg.norm(vector)))


def read_label_vectors(path: Path, classes: Sequence[str]) -> np.ndarray:
    """[classes, width]. A name with no entry takes the mean of its words; `a,b` lists synonyms, and one will do."""
    synonyms = [[] if name in _NO_CLASS else [_key(each).encode() for each in name.split(",")] for name in classes]
    wanted = {part for keys in synonyms for key in keys for part in (key, *key.split(b"_"))}
    try:
        found = dict((_from_hdf5 if path.suffix.lower() in (".h5", ".hdf5") else _from_text)(path, wanted))
    except (OSError, EOFError, KeyError, ValueError, zlib.error) as error:
        raise CapkitError(f"Cannot read {path} as ConceptNet Numberbatch: {error}.") from None
    if not found:
        raise CapkitError(f"{path} has a vector for none of the classes, such as {classes[-1]!r}.")
    vectors, unknown = np.zeros((len(classes), len(next(iter(found.values())))), np.float32), []
    for row, keys in enumerate(synonyms):
        whole = [found[key] for key in keys if key in found][:1]
        if parts := whole or [found[word] for key in keys for word in key.split(b"_") if word in found]:
            vectors[row] = np.mean(parts, axis=0)
        elif keys:
            unknown.append(classes[row])
    if unknown:
        log.warning("%s has no vector for %s. They get zeros.", path.name, some_of(unknown))
    return vectors
