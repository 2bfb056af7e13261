"""Train a captioner, or resume its run: the work of `capkit train`."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capkit.runtime.options import LoadOptions
from capkit.tasks import next_commands
from capkit.utils.files import PathLike, as_path, as_paths

if TYPE_CHECKING:
    from capkit.training.job import Job
    from capkit.training.outcome import TrainResult


def _next_commands(job: "Job") -> tuple[str, ...]:
    """Return the commands that export the run's model and try it."""
    options = job.options
    if options.has_extractor:
        photo = (job.val_photos or job.train_photos)[0]
        if job.dataset.has_files and not photo.embedded and photo.time is None:
            next_commands.remember_photo(job.out, job.dataset.path(photo))
        trial = next_commands.caption_command(job.out)
    else:
        trial = next_commands.eval_command(job.out, options.dataset, options.features, options.columns)
    return next_commands.export_command(job.out), trial


def train(dataset: PathLike, out: PathLike | None = None, **options: Any) -> "TrainResult":
    """Train a captioner on a data set, extracting its features first if none are given. Called again, it resumes.

    If the set's photos or captions have changed since, it trains a new model in a folder beside the earlier one.

    Args:
        dataset: A caption file, or its folder.
        out: The run's folder. By default it is under runs/, named after the data set.
        preset: small, lregt, lregt-paper, transformer, semantic or fine-tune. By default a small set fine-tunes the
            bundled model, and a large one trains `small` from scratch.
        config: A TOML or JSON file of settings that change the preset.
        settings: More changes, as in {"xe.epochs": 4} or ["xe.epochs=4"].
        start: A model to start from, or "bundled".
        features: A feature store, or other tools' files, to use in place of the photos.
        extractor: Short for the setting of that name.
        label_vectors: For the semantic model, a Numberbatch file or "siglip".
        classes: The class names of M²'s features, one on each line.
        text_bank: Texts for cross-modal context, one on each line.
        extra_captions: A caption file whose photos are not at hand, to train on as well.
        columns: Which columns of a table to read, as in "image=Photo,caption=Alt Text".
        fps: Frames a second, where the data set has videos.
        images: The photos' folder, if they are not beside the caption file.
        weights: The extractor's weights: a folder or a hub name.
        device: cpu, cuda or cuda:N. By default a GPU, if there is one.
        max_steps: Pause once the run has taken this many steps.
        workers: How many threads load batches.

    Raises:
        CapkitError: If the options or the data cannot be used, or if the run ends having learned nothing.
    """
    from capkit.runtime.loading import resolve_model
    from capkit.training.job import plan_job
    from capkit.training.options import Options

    for name in ("config", "classes", "text_bank", "extra_captions", "images"):
        options[name] = as_path(options.get(name))
    options["features"] = [str(path) for path in as_paths(options.get("features"))]
    if options.get("start") is not None:
        options["start"] = resolve_model(Path(options["start"]))
    for name in ("label_vectors", "weights"):  # these may be names rather than paths
        options[name] = options.get(name) and os.fspath(options[name])
    load = LoadOptions(device=options.pop("device", None), weights=options.pop("weights"))
    job = plan_job(Options(Path(dataset).expanduser(), as_path(out), load=load, **options))

    # These load torch, which takes seconds, so they wait until the options have passed.
    from capkit.tasks.extract import extract_with
    from capkit.training.run import run_job
    from capkit.training.run_record import FEATURES_FILE

    earlier_store = job.earlier_run / FEATURES_FILE if job.earlier_run else None
    result = run_job(job, partial(extract_with, device=load.device, earlier=earlier_store))
    return replace(result, next_commands=_next_commands(job))
