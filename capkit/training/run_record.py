"""`run.json`: what a run was told. It decides whether a later command resumes the run, lengthens it, or is refused."""

import itertools
import re
from pathlib import Path

import msgspec

from capkit.config import Settings
from capkit.data.store import StoreHeader
from capkit.errors import CapkitError, some_of
from capkit.migrations import decode_stored, format_version
from capkit.training.recipe import Recipe, flatten_settings

RUN_FORMAT = format_version("run")
RECORD_FILE = "run.json"
FEATURES_FILE = "features.h5"
LOCK_FILE = ".lock"
RUNS_FOLDER = Path("runs")

# Names that say nothing of which data set a file or folder belongs to.
_GENERIC_NAMES = frozenset({"annotations", "captions", "data", "dataset", "labels", "metadata", "train"})
_MAX_FOLDER_NAME_LENGTH = 60


class RunRecord(Settings, frozen=True):
    """The whole of `run.json`."""

    format_version: int
    recipe: Recipe
    captions: str  # a digest of the train and val photos' names and captions
    features: StoreHeader
    start: str | None  # a digest of the starting model's weights, or of --label-vectors and --text-bank
    preset: str | None = None
    from_bundled: bool = False  # whether it started from a bundled model, which may be an earlier release's
    known_tokens: int = 0  # how many of the vocabulary's tokens the starting model had
    cues: tuple[str, ...] = ()  # each training photo's, if the model has a scope
    capkit_version: str | None = None  # of the capkit that began it


def default_run_folder(dataset: Path) -> Path:
    """Name a folder under runs/ after a data set, so that the same command always finds the same run."""
    path = dataset.resolve()
    name = path.name if path.is_dir() else path.stem
    if name.lower() in _GENERIC_NAMES and not path.is_dir():
        name = path.parent.name
    plain_name = re.sub(r"[^\w.-]+", "-", name)[:_MAX_FOLDER_NAME_LENGTH].strip(".-")
    return RUNS_FOLDER / (plain_name or "run")


def version_folder(first: Path, version: int) -> Path:
    """Return the folder of a run on a set that has changed: runs/birds, then runs/birds-v2, and so on."""
    if version == 1:
        return first
    named = first.resolve() if first.name in ("", "..") else first
    return named.with_name(f"{named.name}-v{version}")


def existing_versions(first: Path) -> list[Path]:
    """Return the runs that one command has trained so far, the oldest first."""
    folders = (version_folder(first, version) for version in itertools.count(1))
    return list(itertools.takewhile(lambda folder: (folder / RECORD_FILE).is_file(), folders))


def _may_precede_a_run(entry: Path) -> bool:
    """Whether a folder can become a run with this in it: features, or hidden files that a run leaves alone."""
    if entry.name == LOCK_FILE:
        return entry.is_file() and not entry.is_symlink() and entry.stat().st_size == 0
    return entry.name.startswith((".", FEATURES_FILE))


def read_record(folder: Path) -> RunRecord | None:
    """Read a run's record, or return None for a folder that is free to become one. Any other folder is refused."""
    if re.search("[\ud800-\udfff]", str(folder)):  # Python keeps bytes that are not UTF-8 as surrogates
        raise CapkitError(f"TensorBoard cannot write in {folder}, whose name is not UTF-8. Choose another --out.")
    file = folder / RECORD_FILE
    if file.is_file():
        return decode_stored(file.read_bytes(), RunRecord, "run", file)
    if folder.is_file():
        raise CapkitError(f"{folder} is a file, and a run needs a folder. Choose another --out.")
    entries = folder.iterdir() if folder.exists() else ()
    others = sorted(entry.name for entry in entries if not _may_precede_a_run(entry))
    if others:
        raise CapkitError(f"{folder} is not a run, and holds {some_of(others)}. Choose another --out.")
    return None


def _changed_settings(recorded: Recipe, wanted: Recipe) -> list[str]:
    """Describe each setting that differs, apart from more epochs, which a run can be given."""
    old = flatten_settings(msgspec.to_builtins(recorded))
    new = flatten_settings(msgspec.to_builtins(wanted))
    allowed = {"xe.until_learned"}
    if 0 < recorded.xe.epochs < wanted.xe.epochs:
        allowed.add("xe.epochs")
    if recorded.scst.epochs < wanted.scst.epochs:
        allowed.add("scst.epochs")
    keys = sorted((old.keys() | new.keys()) - allowed)
    return [f"{key} was {old.get(key)}, and is now {new.get(key)}" for key in keys if old.get(key) != new.get(key)]


def require_same_run(folder: Path, record: RunRecord, preset: str | None, recipe: Recipe, start: str | None) -> None:
    """Refuse a command that asks for another run than the one in its folder."""
    changes = []
    if preset and record.preset and preset != record.preset:
        changes.append(f"its preset was {record.preset}")
    if record.start != start:
        changes.append("its starting model, --label-vectors or --text-bank was another")
    changes += _changed_settings(record.recipe, recipe)
    if changes:
        raise CapkitError(
            f"{folder} holds another run: {some_of(changes, separator='; ')}. To resume it, repeat its command. "
            "To start a new run, give it another folder with --out."
        )
