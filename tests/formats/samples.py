"""Unpack what each release stored. The samples are committed as archives, which take less than half the space."""

import atexit
import shutil
import tarfile
import tempfile
from pathlib import Path

ARCHIVES = Path(__file__).parent


def _unpack_all():
    """Return a temporary folder, which holds a folder for each release until the process ends."""
    folder = Path(tempfile.mkdtemp(prefix="stored-samples-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for path in ARCHIVES.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
    return folder


STORED = _unpack_all()
