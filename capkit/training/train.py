"""From a data set and a recipe to a run: check everything, get the features, then train."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from capkit.config import MODEL_FORMAT, WEIGHTS_FILE, ModelConfig
from capkit.data.caption_files import Photo
from capkit.data.dataset import Dataset, some_of
from capkit.data.foreign import import_features, is_own_store
from capkit.data.store import FeatureStore
from capkit.data.vocabulary import SPECIAL_TOKENS
from capkit.errors import CapkitError
from capkit.files import exclusive, file_digest, key_of
from capkit.models.captioner import Captioner
from capkit.models.storage import load_model, seeded_model
from capkit.runtime.gpus import torch_device
from capkit.team import team
from capkit.training.captions import Captions
from capkit.training.loop import Trainer
from capkit.training.recipe import Recipe
from capkit.training.run_folder import FEATURES_FILE, RUN_FORMAT, RunFolder, RunRecord
from capkit.training.stages import plan_stages, self_critical_photos
from capkit.training.word_vectors import start_from_text_tower
from capkit.vision.extraction import extract_with

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    dataset: Dataset
    out: Path
    recipe: Recipe
    features: Sequence[str] = ()
    start: Path | None = None  # a model to go on from
    device: str | None = None
    weights: str | None = None  # where the extractor's are
    max_steps: int | None = None
    workers: int = 4


def _captioned(dataset: Dataset, split: str, least: int) -> list[Photo]:
    photos = sorted(dataset.split(split), key=lambda photo: photo.name)
    if bare := [photo.name for photo in photos if not photo.captions]:
        log.info("Leaving out %s photos that have no caption: %s.", split, some_of(bare))
    photos = [photo for photo in photos if photo.captions]
    if len(photos) < least:
        raise CapkitError(
            f"Training needs at least {least} captioned photos in the {split} split, and {dataset.caption_file} has "
            f"{len(photos)}. Add photos, or give each one a split."
        )
    return photos


def _open_features(job: Job, needed: list[Photo], start: Captioner | None) -> FeatureStore:
    """A store of ours is used where it is. Otherwise the run makes its own, from other features or from the photos."""
    if len(job.features) == 1 and is_own_store(Path(job.features[0])):
        return FeatureStore(Path(job.features[0]))
    path, dataset = job.out / FEATURES_FILE, job.dataset
    if job.features:
        if team().leads:
            import_features(needed, job.features, path, job.recipe.max_regions)
    elif start and not start.config.extractor:
        raise CapkitError(f"{job.start} was trained on features that capkit did not extract. Give those: --features.")
    elif not team().gather(path.exists() and FeatureStore(path).has(photo.name for photo in needed))[0]:
        if missing := [photo.name for photo in needed if not dataset.path(photo).is_file()]:
            raise CapkitError(f"{dataset.caption_file} lists photos that are not there: {some_of(missing)}.")
        spec = start and start.config.extractor
        extractor, weights = (
            (spec.name, job.weights or spec.checkpoint) if spec else (job.recipe.extractor, job.weights)
        )
        extract_with(dataset, path, extractor, weights, device=job.device)
    team().gather(None)
    return FeatureStore(path)


def _take_over(model: Captioner, start: Captioner, origin: Path | None) -> None:
    """Give `model` the weights of `start`. Its new words begin near the mean of the old ones."""
    old, new = start.config, model.config
    if old.sources != new.sources or (old.extractor and old.extractor.identity) != (
        new.extractor and new.extractor.identity
    ):
        raise CapkitError(f"{origin} was trained on other features than these. Leave out --features, or give its own.")
    weights, fresh = start.state_dict(), model.state_dict()
    for name in {"embedding.weight", "output.weight"} & weights.keys() & fresh.keys():
        if weights[name].shape[1] == fresh[name].shape[1]:
            added = weights[name].mean(0) + 0.1 * fresh[name][len(old.vocabulary) :]
            weights[name] = torch.cat([weights[name], added])
    shapes = [{name: each.shape for name, each in side.items()} for side in (weights, fresh)]
    if shapes[0] != shapes[1] or old.architecture.heads != new.architecture.heads:
        raise CapkitError(f"The model.* settings do not fit the weights in {origin}. Leave them out.")
    model.load_state_dict(weights)


def train(job: Job) -> float | None:
    """Train, or resume, and return the best validation CIDEr."""
    recipe, crew, folder = job.recipe, team(), RunFolder(job.out)
    if not recipe.xe.epochs and not (recipe.scst.epochs and job.start):
        raise CapkitError("With xe.epochs=0, a run needs scst.epochs and a trained model to start from: --from MODEL.")
    if (device := torch_device(crew.device(job.device))) != "cpu":
        torch.cuda.set_device(device)
    photos, val = _captioned(job.dataset, "train", 1), _captioned(job.dataset, "val", 2)
    captions_key = key_of([(photo.name, photo.captions) for photo in photos + val])
    start = load_model(job.start) if job.start else None
    start_key = file_digest(job.start / WEIGHTS_FILE) if job.start else None
    folder.refuse_other_contents(recipe, captions_key, start_key)
    known = start.config.vocabulary if start else SPECIAL_TOKENS
    captions = Captions.read((photo.captions for photo in photos), recipe.min_word_count, known)
    if (vocabulary := captions.vocabulary.tokens) == SPECIAL_TOKENS:
        raise CapkitError(f"No word is seen {recipe.min_word_count} times in training. Use --set min_word_count=1.")
    self_critical_photos(recipe, captions)
    crew.gather(None)
    with exclusive(job.out / ".lock", job.out) if crew.leads else nullcontext():
        store = _open_features(job, photos + val, start)
        rows = store.rows([photo.name for photo in photos + val])[: len(photos)]
        sources, extractor = store.header.sources, store.header.extractor
        model = seeded_model(ModelConfig(MODEL_FORMAT, recipe.model, sources, extractor, vocabulary), recipe.seed)
        if start:
            _take_over(model, start, job.start)
        elif recipe.pretrained_words and not folder.saved_step:
            start_from_text_tower(model, job.weights, device)
        if crew.leads:
            folder.begin(RunRecord(RUN_FORMAT, recipe, captions_key, key_of(store.header.identity), start_key))
        log.info(
            "%d photos, %d captions (%d cut to %d tokens), %d words (%d new), %.1f M parameters, on %s.",
            *(len(photos), len(captions.lengths), (captions.lengths > recipe.model.max_length).sum()),
            *(recipe.model.max_length, len(vocabulary), len(vocabulary) - len(known)),
            *(sum(each.numel() for each in model.parameters()) / 1e6, device),
        )
        stages = plan_stages(recipe, model.to(device), store, rows, captions, crew)
        Trainer(model, recipe, stages, store, val, folder, crew, job.workers).run(job.max_steps, bool(start))
    return folder.best_score
