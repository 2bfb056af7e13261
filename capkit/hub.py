"""Models and exports on the Hugging Face Hub, which are named `hf:OWNER/NAME` or `hf:OWNER/NAME@REVISION`.

Each commit becomes an ordinary model or export folder in capkit's cache, `hub/OWNER/NAME@COMMIT`, and is then trusted
no more than any other folder. The client's own cache will not do: its files are links, which capkit does not follow.
"""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from capkit.config import CONFIG_FILE, HUB_PREFIX, MANIFEST_FILE, WEIGHTS_FILE, ModelConfig
from capkit.data.split_record import SPLITS_FILE
from capkit.errors import CapkitError
from capkit.migrations import decode_stored
from capkit.utils.cache import cache_folder
from capkit.utils.files import atomic

log = logging.getLogger(__name__)

# Slashes may follow the prefix, as they do in the Hub's own addresses.
_NAME = re.compile(rf"{HUB_PREFIX}/*(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\S+))?", re.ASCII)
_COMMIT = re.compile("[0-9a-f]{40}")
_TIMEOUT_SECONDS = 10


def _folder(repository: str, commit: str) -> Path:
    return cache_folder() / "hub" / f"{repository}@{commit}"


def _commit_file(repository: str, revision: str) -> Path:
    """Return the file that says which commit a revision stood for when it was last downloaded."""
    return cache_folder() / "hub" / f"{repository}@{quote(revision, safe='')}.txt"


def _cached_commit(repository: str, revision: str) -> str | None:
    file = _commit_file(repository, revision)
    commit = file.read_text() if file.is_file() else None
    return commit if commit and _folder(repository, commit).is_dir() else None


@contextmanager
def _client(wanted: str) -> Iterator[Any]:
    """Give the Hub's client, and say why a request for `wanted` failed."""
    from huggingface_hub import HfApi, errors

    try:
        yield HfApi()
    except Exception as error:  # the client lets its HTTP library's errors through
        cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        if isinstance(error, errors.RepositoryNotFoundError):
            cause = "there is no such model, or it is private or gated. If you have access, run `hf auth login`"
        elif isinstance(error, errors.RevisionNotFoundError | errors.RemoteEntryNotFoundError):
            cause = "it has not been uploaded"
        raise CapkitError(f"Cannot get {wanted} from the Hugging Face Hub: {cause.rstrip('.')}.") from error


def _download(repository: str, commit: str, name: str) -> Path:
    """Return one file of a commit, which is downloaded unless the cache has it."""
    folder = _folder(repository, commit)
    if not (folder / name).is_file():
        log.info("Downloading %s of %s from the Hugging Face Hub.", name, repository)
        with _client(f"{name} of {repository}") as client:
            client.hf_hub_download(repository, name, revision=commit, local_dir=folder)
    return folder / name


def _download_main_files(repository: str, commit: str, files: Collection[str]) -> None:
    """Download a model's files, or an export's manifest. An export's graphs wait until they are used."""
    if MANIFEST_FILE in files:
        _download(repository, commit, MANIFEST_FILE)
    elif CONFIG_FILE in files and WEIGHTS_FILE in files:
        # Other libraries' models have files of these names too, so the config is checked before the weights come.
        config = _download(repository, commit, CONFIG_FILE)
        decode_stored(config.read_bytes(), ModelConfig, "model", Path(HUB_PREFIX + repository, CONFIG_FILE))
        _download(repository, commit, WEIGHTS_FILE)
    else:
        raise CapkitError(
            f"{HUB_PREFIX}{repository} is not a capkit model or export: its top folder has neither {CONFIG_FILE} "
            f"with {WEIGHTS_FILE} nor {MANIFEST_FILE}."
        )
    if SPLITS_FILE in files:  # it tells `eval` which photos were trained on
        _download(repository, commit, SPLITS_FILE)


def download_model(name: str) -> Path:
    """Return the folder of a model or export on the Hub, after downloading what the cache lacks.

    The Hub is asked where a branch or tag points, and if it does not answer, the last download is used. A commit that
    is in the cache needs no request.
    """
    parsed = _NAME.fullmatch(name)
    if not parsed:
        raise CapkitError(f"{name} is no model's name on the Hub. Write hf:OWNER/NAME or hf:OWNER/NAME@REVISION.")
    repository = parsed["repository"]
    revision = parsed["revision"] or "main"
    cached_commit = _cached_commit(repository, revision)
    if cached_commit == revision:
        return _folder(repository, revision)

    try:
        with _client(f"{repository}@{revision}") as client:
            info = client.model_info(repository, revision=revision, timeout=_TIMEOUT_SECONDS)
            commit = info.sha
            if not _COMMIT.fullmatch(commit or ""):  # it becomes part of a path
                raise ValueError("its answer names no commit")
    except CapkitError as error:
        if cached_commit is None:
            raise
        log.warning("%s Using the copy that was downloaded before, of commit %s.", error, cached_commit)
        return _folder(repository, cached_commit)

    _download_main_files(repository, commit, {file.rfilename for file in info.siblings or ()})
    if commit != cached_commit:
        for known_as in {commit, revision}:
            with atomic(_commit_file(repository, known_as)) as temporary:
                temporary.write_text(commit)
    return _folder(repository, commit)


def download_missing_file(folder: Path, name: str) -> None:
    """Download one more file of an export that came from the Hub. Any other folder is left as it is."""
    folder = folder.resolve()
    if folder.parent.parent == (cache_folder() / "hub").resolve():
        model, _, commit = folder.name.partition("@")
        _download(f"{folder.parent.name}/{model}", commit, name)
