"""Work out what a `capkit train` command asks for: its folder, its photos, its starting model and its recipe.

All that can be refused without the features is refused here, before anything is written.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from capkit.config import BUNDLED_MODEL, WEIGHTS_FILE, ExtractorSpec, ModelConfig, read_config
from capkit.data.dataset import Dataset, read_dataset
from capkit.data.discovery import read_captions
from capkit.data.photo import Photo
from capkit.data.split_record import captions_key
from capkit.data.store import FeatureStore
from capkit.errors import CapkitError, report_together, some_of
from capkit.text.segmentation import require_segmented
from capkit.text.tokenizer import tokenize
from capkit.text.verbatim import split_verbatim
from capkit.training.options import (
    Options,
    extractor_conflicts,
    start_conflicts,
    text_checkpoint,
    unused_options,
    unused_settings,
)
from capkit.training.recipe import FINE_TUNE, PRESETS, SHORT_SCST, SMALL, Changes, Recipe, build_recipe, change_recipe
from capkit.training.run_record import (
    FEATURES_FILE,
    RunRecord,
    default_run_folder,
    existing_versions,
    read_record,
    require_same_run,
    version_folder,
)
from capkit.training.text_bank import held_out_texts, normalised
from capkit.utils.cache import key_of
from capkit.utils.files import file_digest

log = logging.getLogger(__name__)

SMALL_SET = 5000  # with fewer training photos than this, the default is to fine-tune
_FEW_PHOTOS = 500  # with more, fine-tuning has enough of them to teach the encoder too
_LARGE_SET_RATE = 1e-4
_FINE_TUNING_DROPOUT = 0.15  # for a starting model that has none, as one that was distilled may
_MAX_FINE_TUNING_STEPS = 600  # a run that has not learned by then stops,
_FINE_TUNING_EPOCHS = (5, 60)  # if this range allows
_SHARE_OF_CAPTIONS_KEPT_WHOLE = 0.99
_MAX_AUTOMATIC_LENGTH = 128  # tokens. Every caption's search pays for the cache of the longest


@dataclass(frozen=True)
class Job:
    """A checked plan for a run."""

    options: Options
    dataset: Dataset
    train_photos: list[Photo]
    val_photos: list[Photo]
    extra_captions: list[list[str]]  # those of each text-only sample
    out: Path
    record: RunRecord | None  # of the run that is in `out` already
    earlier_run: Path | None  # the run on this set as it was before it changed, if a new one follows it
    preset: str
    recipe: Recipe
    start: Path | None  # the model to go on from
    start_extractor: ExtractorSpec | None  # that model's
    start_key: str | None  # these two are for the run's record
    captions_key: str

    @property
    def from_photos(self) -> bool:
        """Whether the extractor runs inside the model, because it is being tuned or has been."""
        was_tuned = bool(self.start_extractor and self.start_extractor.tuning)
        return was_tuned or any(stage.extractor_rate for stage in self.recipe.stages.values())

    @cached_property
    def start_was_replaced(self) -> bool:
        """Whether the run began from another release's bundled model, so that it must not read the present one."""
        return self.start == BUNDLED_MODEL and self.start_key != file_digest(BUNDLED_MODEL / WEIGHTS_FILE)

    @property
    def model_name(self) -> str:
        """The architecture, as messages name it."""
        model = self.recipe.model
        if model.semantics:
            return "the object-semantics Transformer"
        return "the plain Transformer" if model.encoder == model.decoder == "plain" else "LREGT"

    @property
    def start_name(self) -> str:
        """The starting model, as messages name it."""
        return "the bundled model" if self.start == BUNDLED_MODEL else str(self.start)


def _captioned_photos(dataset: Dataset, split: str) -> list[Photo]:
    photos = sorted(dataset.split(split), key=lambda photo: photo.name)
    uncaptioned = [photo.name for photo in photos if not photo.captions]
    if uncaptioned:
        log.info("Leaving out %s photos that have no caption: %s.", split, some_of(uncaptioned))
    return [photo for photo in photos if photo.captions]


def read_extra_captions(path: Path, dataset: Dataset) -> list[list[str]]:
    """Return the captions of each text-only sample, without any that would give away a val or test photo's caption."""
    _, contents = read_captions(path, None)
    report_together(contents.problems + contents.skipped)
    held_out = held_out_texts(dataset)
    photos = sorted(contents.photos.values(), key=lambda photo: photo.name)
    groups = [[text for text in photo.captions if normalised(text) not in held_out] for photo in photos]
    groups = [group for group in groups if group]
    if not groups:
        raise CapkitError(f"{path} has no captions but those of val and test photos. Leave out --extra-captions.")

    kept = sum(len(group) for group in groups)
    left_out = sum(len(photo.captions) for photo in photos) - kept
    log.info("Read %d extra captions from %s, and left out %d that val or test photos have.", kept, path, left_out)
    return groups


def _read_start(folder: Path, options: Options) -> ModelConfig:
    """Read a starting model's config. One on a distilled extractor moves to its teacher if the options name that."""
    base = read_config(folder)
    if base.extractor and options.named.get("extractor") == base.extractor.teacher.name:
        return replace(base, extractor=base.extractor.teacher)
    return base


def _has_bundled_weights(options: Options, bundled: ModelConfig) -> bool:
    """Whether --weights names a copy of the weights that the bundled model's extractor has."""
    from capkit.extractors.build import new_extractor

    assert bundled.extractor
    spec, _ = new_extractor(bundled.extractor.name, options.load.weights, bundled.extractor.settings)
    return spec.identity == bundled.extractor.identity


def _bundled_model_serves(options: Options) -> bool:
    """Whether a run from the bundled model can honour all the options. If not, say why."""
    bundled = _read_start(BUNDLED_MODEL, options)
    try:
        recipe = build_recipe(FINE_TUNE, options.changes, bundled.architecture)
    except CapkitError:
        return False  # the settings may fit a fresh model. If not, building its recipe says what is wrong
    conflicts = start_conflicts(options, recipe, bundled, "the bundled model")
    serves = next(conflicts, None) is None
    if serves and options.load.weights and not options.features:
        serves = _has_bundled_weights(options, bundled)
    if not serves:
        log.info(
            "A set this small does best by fine-tuning the bundled model, but that does not have the features, "
            "extractor or architecture that the options ask for."
        )
    return serves


def _choose_preset(options: Options, record: RunRecord | None, photo_count: int) -> str:
    """Return the preset that was asked for, or the one that the run began with, or the one that suits the set."""
    if options.preset is not None:
        return options.preset
    if record:
        return record.preset or SMALL
    only_scst = options.named.get("xe.epochs") == 0
    if photo_count >= SMALL_SET or only_scst:
        return SMALL
    return FINE_TUNE if options.start or _bundled_model_serves(options) else SMALL


def _length_for(photos: list[Photo], recipe: Recipe) -> int:
    """Return a `max_length` that holds nearly all the captions whole, and is no less than the recipe's."""
    extra_tokens = 1 if recipe.scope == "none" else 2  # the end token, and a cue
    lengths = [len(split_for(recipe)(caption)) + extra_tokens for photo in photos for caption in photo.captions]
    needed = int(np.quantile(lengths, _SHARE_OF_CAPTIONS_KEPT_WHOLE, method="higher"))
    return max(recipe.model.max_length, min(needed, _MAX_AUTOMATIC_LENGTH))


def split_for(recipe: Recipe) -> Callable[[str], list[str]]:
    """Return the function that turns a run's captions into tokens."""
    return split_verbatim if recipe.text == "verbatim" else tokenize


def _implied_changes(options: Options) -> list[Changes]:
    """Return the user's changes. A number of epochs that is asked for is trained in full."""
    implied: list[Changes] = [{"xe": {"until_learned": False}}] if "xe.epochs" in options.named else []
    return [*implied, *options.changes]


def _writes_verbatim(options: Options, preset: str, base: ModelConfig) -> bool:
    """Whether a run from the model `base` learns its captions as they are written. The other presets are as named."""
    if "text" in options.named:
        return bool(options.named["text"] == "verbatim")
    if options.named.get("xe.epochs") == 0:
        return base.verbatim
    return not options.named.get("names") and (preset == FINE_TUNE or options.preset is None)


def _can_have_scope(options: Options, base: ModelConfig) -> bool:
    """Whether a run from the model `base` has a pooled token for each caption, and names to compare it with."""
    tunes_extractor = any(value for key, value in options.named.items() if key.endswith(".extractor_rate"))
    has_pooled_tokens = not tunes_extractor and not options.extra_captions
    return bool(base.names) and has_pooled_tokens and _writes_verbatim(options, FINE_TUNE, base)


def _fine_tuning_defaults(options: Options, base: ModelConfig, photo_count: int) -> list[Changes]:
    """Fit the preset to the size of the set and to the starting model. Naming any SCST setting turns that stage on."""
    steps_per_epoch = math.ceil(photo_count / PRESETS[FINE_TUNE]["xe"]["batch"])
    epochs = np.clip(math.ceil(_MAX_FINE_TUNING_STEPS / steps_per_epoch), *_FINE_TUNING_EPOCHS)
    defaults: list[Changes] = [{"xe": {"epochs": int(epochs), "until_learned": True}}]
    if not base.architecture.dropout:
        defaults.append({"model": {"dropout": _FINE_TUNING_DROPOUT}})
    if photo_count >= _FEW_PHOTOS:
        defaults.append({"xe": {"learning_rate": _LARGE_SET_RATE}})
    if any(key.startswith("scst.") for key in options.named):
        defaults.append({"scst": {"epochs": SHORT_SCST["epochs"]}})

    if _can_have_scope(options, base) and photo_count < SMALL_SET and options.named.get("scope") != "none":
        defaults.append({"scope": "similar", "xe": {"freeze_vision": photo_count < _FEW_PHOTOS}})
        defaults.append({"xe": {"feature_dropout": 0.1}})
        if not base.architecture.mixes_tokens:
            defaults.append({"xe": {"keep_tokens": {"grid": 24}}})
    return defaults


def _new_recipe(options: Options, preset: str, base: ModelConfig | None, photos: list[Photo]) -> Recipe:
    """Build a new run's recipe. A starting model, `base`, gives the architecture."""
    defaults = _fine_tuning_defaults(options, base, len(photos)) if base and preset == FINE_TUNE else []
    if base and _writes_verbatim(options, preset, base):
        defaults.append({"text": "verbatim"})
    recipe = build_recipe(preset, [*defaults, *_implied_changes(options)], base.architecture if base else None)
    if (base or recipe.text == "verbatim") and "model.max_length" not in options.named:
        recipe = replace(recipe, model=replace(recipe.model, max_length=_length_for(photos, recipe)))

    # The store or the starting model decides the extractor, and the recipe says which it is.
    spec = options.store.header.extractor if options.store else base and base.extractor
    extractor = {"extractor": spec.name, "vision": spec.settings} if spec else {}
    named_tables = {key.partition(".")[0] for key in options.named}
    return replace(recipe, **{key: value for key, value in extractor.items() if key not in named_tables})


def _start_key(options: Options, record: RunRecord | None, start: Path | None) -> str | None:
    """Return a digest of what the first model is made from, besides the recipe."""
    if record and record.from_bundled and start == BUNDLED_MODEL:
        return record.start  # the run goes on from its own weights, even if capkit bundles others by now
    if start:
        return file_digest(start / WEIGHTS_FILE)
    label_vectors = Path(options.label_vectors).name if options.label_vectors else None
    text_bank = file_digest(options.text_bank) if options.text_bank else None
    return key_of((label_vectors, text_bank)) if label_vectors or text_bank else None


def _problems_of_a_new_run(job: Job, base: ModelConfig | None) -> Iterator[str]:
    """Say which settings a new run cannot honour. Those of an existing run are checked against its record."""
    options = job.options
    recipe = job.recipe
    if not recipe.xe.epochs and not (recipe.scst.epochs and base):
        yield "With xe.epochs=0, a run needs scst.epochs and a trained model to start from: --from MODEL."
    if options.features:
        stored_extractor = options.store.header.extractor if options.store else None
        yield from extractor_conflicts(options, recipe, stored_extractor, options.features[0])
    if base:
        yield from start_conflicts(options, recipe, base, job.start_name)
    elif recipe.model.semantics:
        vectors = options.label_vectors or ""
        if not text_checkpoint(vectors) and not Path(vectors).is_file():
            yield "The semantic model needs --label-vectors: a Numberbatch file that exists, or `siglip`."
    yield from unused_settings(options, recipe, base is not None, job.from_photos)
    if recipe.scope != "none" and not (base and _can_have_scope(options, base) and recipe.text == "verbatim"):
        yield "A scope needs text=verbatim and a starting model with names, and no extractor_rate or --extra-captions."


def _has_replaced_photos(run: Path, dataset: Dataset) -> bool:
    """Whether any photo is another picture than the one that the run extracted under its name."""
    store = run / FEATURES_FILE
    return store.is_file() and bool(FeatureStore(store).compare(dataset, dataset.photos).changed)


def _run_on_same_set(runs: list[Path], dataset: Dataset, key: str) -> Path | None:
    """Return the latest of these runs that has the very photos and captions that the set has now."""
    for run in reversed(runs):
        record = read_record(run)
        if record and record.captions == key and not _has_replaced_photos(run, dataset):
            return run
    return None


def plan_job(options: Options) -> Job:
    """Read the data set, choose what the options leave open, and refuse what cannot be done.

    A run on the same photos and captions goes on by the recipe that it recorded. If the set has changed, a new run
    begins in a folder beside it.
    """
    first_folder = options.out or default_run_folder(options.dataset)
    read_record(first_folder)  # a folder that cannot be a run is refused before the set is read
    runs = existing_versions(first_folder)
    dataset = read_dataset(
        options.dataset, options.images, options.fps, runs[-1] if runs else options.start, columns=options.columns
    )
    train_photos = _captioned_photos(dataset, "train")
    val_photos = _captioned_photos(dataset, "val")
    if not train_photos:
        raise CapkitError(
            f"{dataset.caption_file} has no captioned photo in the train split. Add photos, or give each one a split."
        )

    extra_captions = read_extra_captions(options.extra_captions, dataset) if options.extra_captions else []
    key = captions_key(train_photos + val_photos)
    if extra_captions:
        key = key_of(key, extra_captions)
    out = _run_on_same_set(runs, dataset, key) or version_folder(first_folder, len(runs) + 1)
    record = read_record(out)
    preset = _choose_preset(options, record, len(train_photos))
    from_bundled = record.from_bundled if record else preset == FINE_TUNE
    start = options.start or (BUNDLED_MODEL if from_bundled else None)
    base = _read_start(start, options) if start else None
    start_extractor = base.extractor if base else None
    if base and record:
        start_extractor = record.features.extractor
    if record:
        recipe = change_recipe(record.recipe, _implied_changes(options))
    else:
        recipe = _new_recipe(options, preset, base, train_photos)
    job = Job(
        options=options,
        dataset=dataset,
        train_photos=train_photos,
        val_photos=val_photos,
        extra_captions=extra_captions,
        out=out,
        record=record,
        earlier_run=runs[-1] if runs and not record else None,
        preset=preset,
        recipe=recipe,
        start=start,
        start_extractor=start_extractor,
        start_key=_start_key(options, record, start),
        captions_key=key,
    )

    if record:
        require_same_run(out, record, options.preset, recipe, job.start_key)
    problems = [] if record else list(_problems_of_a_new_run(job, base))
    report_together([*problems, *unused_options(options, recipe, job.from_photos)])
    if recipe.text == "scorer" and not record:
        captions = (caption for photo in train_photos for caption in photo.captions)
        require_segmented(captions, dataset.caption_file, " Or train on them as they are: --set text=verbatim.")
    if job.earlier_run:
        log.warning("The set has changed since %s was trained. That model stays, and the new one is %s.", runs[-1], out)
    return job
