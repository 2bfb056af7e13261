"""What a run has come to: its score and captions before and after, and whether it learned anything."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from capkit.metrics.scores import cider
from capkit.models.captioner import Captioner
from capkit.training.job import Job
from capkit.training.run_folder import RunFolder, Snapshot
from capkit.training.validation import SAMPLES, PhotoSet, as_scored, caption_photos

_PHOTOS_TO_TEST = 32
_SHUFFLES = 4
_MIN_GAIN = 5.0  # in CIDEr, of captions on their own photos over the same captions on other photos


@dataclass(frozen=True)
class TrainResult:
    """A run that has ended or paused."""

    folder: Path  # it works as a model
    start: Path | None  # the model that it started from, or None from scratch
    steps: int
    total_steps: int
    before: Snapshot | None  # the starting model, or from scratch the first one validated. None without val photos
    after: Snapshot  # the model that the folder holds
    skipped: tuple[str, ...]  # the data set's rows that could not be used
    next_commands: tuple[str, ...] = ()  # quoted for a shell

    @property
    def finished(self) -> bool:
        return self.steps >= self.total_steps


def captions_follow_photos(captions: list[str], references: list[list[str]]) -> bool:
    """Whether captions fit their own photos better than they fit other photos.

    A model that always says the same thing can score well, so the score alone cannot tell. Where all photos have the
    same references there is nothing to tell apart, and any captions pass.
    """
    if len({frozenset(texts) for texts in references}) < 2:
        return True
    shifts = np.unique(np.linspace(1, len(captions) - 1, _SHUFFLES).astype(int))
    mismatched = np.mean([cider(captions[shift:] + captions[:shift], references) for shift in shifts])
    return bool(cider(captions, references) - mismatched >= _MIN_GAIN)


def find_failure(model: Captioner, kept: Snapshot, train_set: PhotoSet, beam: int) -> str | None:
    """Say why a model counts as having learned nothing, if it does. A few val photos would often fail it by chance."""
    if kept.step == 0:
        return f"no epoch beat the starting model's val CIDEr of {kept.val_cider:.1f}"
    chosen = np.random.default_rng(0).permutation(len(train_set))[:_PHOTOS_TO_TEST]
    sample = train_set.select(chosen.tolist())
    captions = caption_photos(model, sample, beam)
    references = [as_scored(model.config, texts) for texts in sample.references]
    if captions_follow_photos(as_scored(model.config, captions), references):
        return None
    return f"its captions, such as {captions[0]!r}, fit their own training photos no better than other photos"


def assess_run(job: Job, model: Captioner, photo_set: PhotoSet, total_steps: int) -> TrainResult:
    """Load the run's kept weights into `model`, and caption the first few of these photos."""
    folder = RunFolder(job.out)
    folder.load_kept_weights(model)
    shown = photo_set.select(range(min(SAMPLES, len(photo_set))))
    captions = dict(zip(shown.names, caption_photos(model, shown, job.recipe.beam), strict=True))
    validations = (entry for entry in folder.read_log() if "val_cider" in entry)
    before = next((Snapshot(entry["step"], entry["val_cider"], entry["samples"]) for entry in validations), None)
    after = replace(folder.kept, captions=captions)
    return TrainResult(job.out, job.start, folder.saved_step, total_steps, before, after, tuple(job.dataset.skipped))
