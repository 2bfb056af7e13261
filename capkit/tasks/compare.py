"""Compare runs, models and results files on the same photos."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import safetensors
from msgspec.structs import replace

from capkit import __version__
from capkit.config import TUNED, WEIGHTS_FILE
from capkit.data.dataset import read_dataset
from capkit.errors import CapkitError
from capkit.evaluation.comparison import Comparison, Row, estimate_rows, most_changed
from capkit.evaluation.scoring import (
    ResultsFile,
    choose_photos,
    counts_letters,
    refuse_model_options,
    require_references,
    run_model,
    score_captions,
)
from capkit.metrics import java
from capkit.metrics.scores import signature
from capkit.runtime.loading import locate, resolve_model
from capkit.runtime.options import LoadOptions
from capkit.training.run_record import RECORD_FILE, read_record
from capkit.utils.cache import key_of
from capkit.utils.files import PathLike, as_path, as_paths, decode_json

DEFAULT_TOP = 5
# What a weights file holds besides the captioner's parameters: a tuned extractor, and two tables that are not trained.
_NOT_PARAMETERS = (TUNED, "encoder.label_vectors", "encoder.retrieval.bank")


@dataclass(frozen=True, eq=False)
class _System:
    """One of the things compared: a model's folder or a results file."""

    name: str  # as it was given
    path: Path


def _find(name: Path) -> _System:
    path = name if name.is_file() else resolve_model(name)
    if not path.exists():
        raise CapkitError(f"There is no model or results file at {name}.")
    return _System(str(name), path)


class _LogEntry(msgspec.Struct):
    stage: str
    step: int


def _steps_taken(run: Path, before_scst: bool) -> int:
    """Return the last step in a run's log, or the last of its first stage."""
    log_file = run / "log.jsonl"
    steps = 0
    for line in log_file.read_bytes().splitlines() if log_file.is_file() else ():
        with suppress(msgspec.DecodeError):  # a crash may have cut a line off
            entry = decode_json(line, _LogEntry)
            if entry.stage == "xe" or not before_scst:
                steps = entry.step
    return steps


def _recipe_and_seed(path: Path) -> tuple[str, int]:
    """Return a digest of all that a run was trained with but its seed, and that seed. What is no run is unique.

    The digest covers the steps taken, so that a run which was cut short cannot pull its recipe's mean down.
    """
    before_scst = path.name == "xe" and not (path / RECORD_FILE).is_file()
    run = path.parent if before_scst else path
    record = read_record(run) if (run / RECORD_FILE).is_file() else None
    if record is None:
        return str(path), 0
    recipe = replace(record.recipe, seed=0)
    inputs = (record.captions, record.features.identity, record.start)
    steps = None if recipe.xe.until_learned else _steps_taken(run, before_scst)  # such a run chooses its own length
    return key_of(recipe, inputs, before_scst, steps), record.recipe.seed


def _group_seeds(systems: Sequence[_System]) -> list[list[_System]]:
    """Return the table's rows, in the order given.

    What is named twice, as in `runs/baseline runs/*`, counts once. A second run with the same recipe and seed is no
    independent trial, so it starts another row.
    """
    by_place: dict[Path, _System] = {}
    for system in systems:
        by_place.setdefault(system.path.resolve(), system)

    times_seen = Counter[tuple[str, int]]()
    groups: dict[tuple[str, int], list[_System]] = {}
    for place, system in by_place.items():
        recipe, seed = _recipe_and_seed(place)
        times_seen[recipe, seed] += 1
        groups.setdefault((recipe, times_seen[recipe, seed]), []).append(system)
    return list(groups.values())


def _count_parameters(path: Path) -> int | None:
    """Count a model's parameters from its file's header, which needs no torch. An export has no such file."""
    if not (path / WEIGHTS_FILE).is_file():
        return None
    with safetensors.safe_open(path / WEIGHTS_FILE, "numpy") as file:
        names = file.keys()
        shapes = [file.get_slice(name).get_shape() for name in names if not name.startswith(_NOT_PARAMETERS)]
    return sum(map(math.prod, shapes))


def _joined_settings(settings_of_models: Sequence[dict[str, object]]) -> dict[str, str]:
    """Return each setting's value for the signature, or each model's in turn where they differ."""
    joined = {}
    for name in settings_of_models[0] if settings_of_models else ():
        values = [str(settings[name]) for settings in settings_of_models]
        joined[name] = values[0] if len(set(values)) == 1 else ",".join(values)
    return joined


def compare(
    a: PathLike | Sequence[PathLike],
    b: PathLike | Sequence[PathLike] = (),
    data: PathLike | None = None,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    fps: float | None = None,
    features: PathLike | Sequence[PathLike] | None = None,
    columns: str | None = None,
    meteor: bool = True,
    spice: bool = False,
    top: int | None = None,
    **load_options: Any,
) -> Comparison:
    """Score any number of runs on the same photos, and compare each with the first, as `capkit compare` does.

    Runs that differ only in their seed share a row. Exactly two runs are always compared with each other.

    Args:
        a, b: Each is a run, a model or export, `bundled`, a results file, or a list of those.
        data: The data set: a caption file, or its folder. A photo that any model trained on counts as train.
        top: Of two runs, how many of the photos that gained most to list, and of those that lost most. By default 5.

    The other arguments are those of `capkit.evaluate`. The ones that say how to run a model apply to every model.
    """
    names = [*as_paths(a), *as_paths(b)]
    if not names or data is None:
        raise CapkitError("Name the runs and the data set, as in compare([RUN, RUN, RUN], data=DATASET).")
    is_pair = len(names) == 2
    if top is not None and not is_pair:
        raise CapkitError("Photos are listed only when two runs are compared. Leave out --top.")
    if top is not None and top < 0:
        raise CapkitError(f"--top counts photos, so it cannot be {top}.")
    options = LoadOptions(**load_options)
    feature_paths = as_paths(features)

    given = [_find(name) for name in names]
    groups = [[system] for system in given] if is_pair else _group_seeds(given)
    systems = [system for group in groups for system in group]
    models = [system for system in systems if system.path.is_dir()]
    if not models:
        refuse_model_options(options, feature_paths, "Results files already have their captions")
    for model in models:  # so that a faulty folder is refused before the others have spent time on the photos
        locate(model.path, options.beam, options.weights)

    dataset = read_dataset(
        Path(data).expanduser(), as_path(images), fps, splits_of=[model.path for model in models], columns=columns
    )
    results_files = {system: ResultsFile(system.path, dataset) for system in systems if system not in models}
    split, photos = choose_photos(dataset, split, list(results_files.values()), runs_a_model=bool(models))
    require_references(dataset, photos)
    java_metrics, skipped = java.choose_metrics(meteor, spice)

    by_letter = counts_letters(photos, [model.path for model in models])
    captions = {system: file.captions_for(photos, split, by_letter) for system, file in results_files.items()}
    settings_of_models = []
    for model in models:
        captions[model], model_settings = run_model([model.path], options, feature_paths, dataset, photos)
        settings_of_models.append(model_settings)

    all_captions = [captions[system] for system in systems]
    all_scores = score_captions(all_captions, photos, java_metrics, by_letter)
    scores = dict(zip(systems, all_scores, strict=True))
    estimates = estimate_rows([[scores[system] for system in group] for group in groups])

    rows = []
    for group, metrics in zip(groups, estimates, strict=True):
        rows.append(Row([system.name for system in group], _count_parameters(group[0].path), metrics))
    count = DEFAULT_TOP if top is None else top
    improved, worsened = most_changed(photos, all_captions, all_scores, count) if is_pair else ([], [])
    settings = ({"units": "letters"} if by_letter else {}) | _joined_settings(settings_of_models)
    failed = all_scores[0].failed
    return Comparison(
        rows=rows,
        improved=improved,
        worsened=worsened,
        skipped=skipped | failed,
        photos=len(photos),
        signature=signature(photos=len(photos), split=split, **settings, capkit=__version__),
        failures=len(failed) + len(dataset.skipped),
    )
