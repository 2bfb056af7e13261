"""From a data set and a recipe to a run: check everything, get the features, then train."""

import logging
from pathlib import Path

from capkit.config import MODEL_FORMAT, ModelConfig
from capkit.data.caption_files import Photo
from capkit.data.dataset import Dataset, some_of
from capkit.data.store import FeatureStore
from capkit.data.vocabulary import SPECIAL_TOKENS, Vocabulary
from capkit.errors import CapkitError
from capkit.files import exclusive, key_of
from capkit.metrics.tokenizer import tokenize
from capkit.models.storage import seeded_model
from capkit.runtime.gpus import torch_device
from capkit.training.batches import TrainingSet
from capkit.training.loop import Trainer
from capkit.training.recipe import Recipe
from capkit.training.run_folder import FEATURES_FILE, RUN_FORMAT, RunFolder, RunRecord
from capkit.vision.extraction import extract_with

log = logging.getLogger(__name__)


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


def _own_features(
    dataset: Dataset, needed: list[Photo], path: Path, recipe: Recipe, device: str | None, weights: str | None
) -> Path:
    if not path.exists() and (missing := [photo.name for photo in needed if not dataset.path(photo).is_file()]):
        raise CapkitError(f"{dataset.caption_file} lists photos that are not there: {some_of(missing)}.")
    if not path.exists() or not FeatureStore(path).photo_bytes.all():
        extract_with(dataset, path, recipe.extractor, weights, device=device)
    return path


def train(
    dataset: Dataset,
    out: Path,
    recipe: Recipe,
    features: Path | None = None,
    device: str | None = None,
    weights: str | None = None,
    max_steps: int | None = None,
) -> float | None:
    """Train, or resume, and return the best validation CIDEr. `weights` says where the extractor's are."""
    if not recipe.xe.epochs:
        raise CapkitError("The recipe has no epochs, so there is nothing to train.")
    place = torch_device(device)
    photos, val = _captioned(dataset, "train", 1), _captioned(dataset, "val", 2)
    words = [[tokenize(caption) for caption in photo.captions] for photo in photos]
    vocabulary = Vocabulary.build((caption for photo in words for caption in photo), recipe.min_word_count)
    if len(vocabulary.tokens) == len(SPECIAL_TOKENS):
        raise CapkitError(f"No word is seen {recipe.min_word_count} times in training. Use --set min_word_count=1.")
    folder, captions_key = RunFolder(out), key_of([(photo.name, photo.captions) for photo in photos + val])
    folder.refuse_other_contents(recipe, captions_key)
    with exclusive(out / ".lock", out):
        own = out / FEATURES_FILE
        store = FeatureStore(
            features or _own_features(dataset, photos + val, own, recipe, device=device, weights=weights)
        )
        store.rows([photo.name for photo in photos + val])
        sources, extractor = store.header.sources, store.header.extractor
        config = ModelConfig(MODEL_FORMAT, recipe.model, sources, extractor, vocabulary.tokens)
        folder.begin(RunRecord(RUN_FORMAT, recipe, captions_key, key_of(sources, extractor and extractor.identity)))
        examples = TrainingSet(store, [photo.name for photo in photos], words, vocabulary, recipe.model.max_length)
        model = seeded_model(config, recipe.seed).to(place)
        log.info(
            "%d photos, %d captions (%d cut to %d tokens), %d words, %.1f M parameters, on %s.",
            *(len(photos), len(examples.ids), examples.cut, recipe.model.max_length),
            *(len(vocabulary.tokens), sum(each.numel() for each in model.parameters()) / 1e6, place),
        )
        Trainer(model, recipe, examples, val, folder).run(max_steps)
    return folder.best_score
