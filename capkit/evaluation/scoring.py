"""What `evaluate` and `compare` share: choosing the photos, getting their captions, and scoring them."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from capkit.api import LoadedModel, ModelInput, load_model
from capkit.data.dataset import Dataset
from capkit.data.external_features import ForeignFeatures
from capkit.data.photo import Photo
from capkit.data.store import FeatureStore, is_own_store
from capkit.errors import CapkitError, PhotoError, some_of
from capkit.evaluation.matching import match_ids, require_same_photos
from capkit.evaluation.results import read_results
from capkit.metrics.scores import Scores, require_enough_photos, score_systems
from capkit.runtime.loading import locate
from capkit.runtime.options import LoadOptions
from capkit.text.segmentation import UNSPACED_LETTER, are_unsegmented, require_segmented, space_out
from capkit.utils.distributed import process_group
from capkit.utils.progress import progress

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test", "all")
DEFAULT_SPLIT = "test"
FROM_RESULTS = "results"  # stands for the split where the results files say which photos are scored
_MAX_SHARE_OF_OWN_CAPTIONS = 0.2  # of the photos, whose only reference may be just what the model writes


def refuse_unused(options: Mapping[str, object], reason: str) -> None:
    """Refuse those of the options that were given. `options` maps each one's name on the command line to its value."""
    given = [name for name, value in options.items() if value not in (None, []) and value is not False]
    if given:
        raise CapkitError(f"{reason}. Leave out {' and '.join(given)}.")


def refuse_model_options(options: LoadOptions, features: Sequence[Path], reason: str) -> None:
    """Refuse the options that say how to run a model, where none runs."""
    given = {f"--{name.replace('_', '-')}": True for name in options.given()}
    refuse_unused({"--features": features} | given, reason)


def own_store(features: Sequence[Path]) -> Path | None:
    """Return the features, if they are a store that capkit wrote."""
    return features[0] if len(features) == 1 and is_own_store(features[0]) else None


# Choosing the photos


def choose_photos(
    dataset: Dataset, split: str | None, results: Sequence["ResultsFile"], runs_a_model: bool
) -> tuple[str, list[Photo]]:
    """Return the split to score, and its photos. Where the data set has no test split of its own, results choose."""
    if split is not None and split not in SPLITS:
        raise CapkitError(f"There is no split named {split!r}. Choose from: {', '.join(SPLITS)}.")
    has_test_split = dataset.has_splits and any(photo.split == DEFAULT_SPLIT for photo in dataset.photos)
    if not (split or runs_a_model or has_test_split):
        photos = [photo for photo in dataset.photos if any(photo.name in file.captions for file in results)]
        if len(photos) < len(dataset.photos):
            log.warning("Scoring only the %d photos in the results, of %d.", len(photos), len(dataset.photos))
        return FROM_RESULTS, photos
    split = split or DEFAULT_SPLIT
    photos = dataset.photos if split == "all" else dataset.split(split)
    if not photos:
        raise CapkitError(f"{dataset.caption_file} has no photos in the {split} split. Choose another --split.")
    return split, photos


def require_references(dataset: Dataset, photos: Sequence[Photo]) -> None:
    """Refuse photos against whose captions no score would mean anything."""
    uncaptioned = [photo.name for photo in photos if not photo.captions]
    if uncaptioned:
        raise CapkitError(
            f"{dataset.caption_file} has no reference captions for {some_of(uncaptioned)}, so they cannot be scored."
        )
    require_enough_photos(len(photos))


# Scoring


def counts_letters(photos: Sequence[Photo], models: Sequence[Path]) -> bool:
    """Whether each letter of a script without spaces, such as Japanese, is scored as a word.

    That is so if the references are not segmented into words, and for a verbatim model, which training scores that way.
    """
    references = [caption for photo in photos for caption in photo.captions]
    if not any(map(UNSPACED_LETTER.search, references)):
        return False
    if not are_unsegmented(references) and not any(locate(model)[0].verbatim for model in models):
        return False
    log.info("The references are in a script without spaces, so each of its letters is scored as a word.")
    return True


def score_captions(
    systems: Sequence[Sequence[str]], photos: Sequence[Photo], java_metrics: Collection[str], by_letter: bool
) -> list[Scores]:
    """Score each system's captions against the photos' references. Under `torchrun`, only rank 0 starts Java."""
    references = [photo.captions for photo in photos]
    if by_letter:
        systems = [list(map(space_out, captions)) for captions in systems]
        references = [list(map(space_out, captions)) for captions in references]
    return score_systems(systems, references, java_metrics if process_group().is_rank_zero else ())


# Captions from a results file


class ResultsFile:
    """A results file whose entries have been matched to a data set's photos."""

    def __init__(self, path: Path, dataset: Dataset) -> None:
        results = read_results(path, dataset.choices)
        photos = match_ids([result.id for result in results], dataset, path)
        require_same_photos([result.other_names for result in results], photos, dataset, path)
        left_out = {photo.name for photo in dataset.left_out}
        self.path = path
        self.captions = {
            photo.name: result.caption
            for photo, result in zip(photos, results, strict=True)
            if photo.name not in left_out
        }

    def captions_for(self, photos: Sequence[Photo], split: str, by_letter: bool) -> list[str]:
        """Return a caption for each of the photos, or refuse: a score on fewer would compare with no one else's."""
        missing = [photo.id for photo in photos if photo.name not in self.captions]
        if missing:
            advice = "Both files need the same photos" if split == FROM_RESULTS else f"Check --split, which is {split}"
            raise CapkitError(f"{self.path} has no caption for {some_of(missing)}. {advice}.")
        failed = [photo.name for photo in photos if self.captions[photo.name] is None]
        if failed:
            raise CapkitError(
                f"{self.path} has an error in place of a caption for {some_of(failed)}. Mend those photos and "
                "caption them again, or take them out of both the results and the data set."
            )
        if len(self.captions) > len(photos):
            log.info("Leaving out %d results that are not in the %s split.", len(self.captions) - len(photos), split)
        captions = [self.captions[photo.name] or "" for photo in photos]
        empty = [photo.name for photo, caption in zip(photos, captions, strict=True) if not caption.strip()]
        if empty:
            log.warning("%s has an empty caption for %s, which scores 0.", self.path, some_of(empty))
        if not by_letter:
            require_segmented(captions, self.path)
        return captions


# Captions from a model


def _input_reader(
    model: LoadedModel, dataset: Dataset, photos: list[Photo], features: Sequence[Path]
) -> Callable[[Photo], ModelInput]:
    """Return the function that gives the model's input for a photo: its stored features, or else its file."""
    store_path = own_store(features)
    if store_path:
        store = FeatureStore(store_path)
        store.require_current(dataset, photos)
        return lambda photo: store[photo.name]
    if features:
        max_regions = max((source.tokens for source in model.config.sources if source.varying), default=1)
        names = [str(path) for path in features]
        return ForeignFeatures(names, photos, max_regions, model.config.classes).__getitem__
    model.pipeline.require_extractor()
    dataset.require_files(photos)
    return dataset.picture


def run_model(
    folders: Sequence[Path], options: LoadOptions, features: Sequence[Path], dataset: Dataset, photos: list[Photo]
) -> tuple[list[str], dict[str, object]]:
    """Caption the photos with a model or an ensemble. Return the captions, and what a signature says of them."""
    options = replace(options, device=process_group().device(options.device))
    model = load_model(folders, options, expected_photos=len(photos), features_only=bool(features))
    captions = _caption_photos(model, dataset, photos, features)
    if dataset.has_sidecars:
        _refuse_own_references(dataset, photos, captions)
    return captions, {
        "beam": model.pipeline.beam,
        "runtime": model.runtime.name,
        "precision": model.runtime.precision,
        "models": 1 + len(model.pipeline.ensemble_members),
        "input": "features" if features else "photos",
    }


def _refuse_own_references(dataset: Dataset, photos: Sequence[Photo], captions: Sequence[str]) -> None:
    """Refuse side-cars that this model wrote. The hidden file that records them is easily left behind in a copy.

    The side-cars that its run recorded are older than the model, which may well have learned their fixed text.
    """
    same = []
    for photo, caption in zip(photos, captions, strict=True):
        if photo.name in dataset.recorded_names:
            continue
        if [text.lower().removesuffix(".") for text in photo.captions] == [caption.lower().removesuffix(".")]:
            same.append(photo.name)  # with or without `--style sentence`
    if len(same) > max(1, _MAX_SHARE_OF_OWN_CAPTIONS * len(photos)):
        raise CapkitError(
            f"In {dataset.caption_file}, the side-cars of {len(same)} of {len(photos)} photos are this model's own "
            f"captions, word for word: {some_of(same)}. A score against them would mean nothing. Take them out, "
            "or if people wrote them, give the captions as a table."
        )


def _caption_photos(model: LoadedModel, dataset: Dataset, photos: list[Photo], features: Sequence[Path]) -> list[str]:
    """Return a caption for each photo. Under `torchrun`, the processes share the work and each gets all the captions.

    If any photo fails there is no score, since one on the rest would compare with no one else's. The error names all
    that failed.
    """
    group = process_group()
    read_input = _input_reader(model, dataset, photos, features)
    own_photos = group.shard(photos)
    own_results: list[str | PhotoError] = []
    with progress("Captioning", len(own_photos)) as advance:
        for result in model.stream(map(read_input, own_photos)):
            own_results.append(PhotoError(str(result)) if isinstance(result, PhotoError) else result.text)
            advance(1)

    outcomes = group.unshard(own_results)
    problems = [
        str(outcome) if photo.file in str(outcome) else f"{photo.name}: {outcome}"
        for photo, outcome in zip(photos, outcomes, strict=True)
        if isinstance(outcome, PhotoError)
    ]
    if problems:
        raise CapkitError(
            "Nothing was scored, since a score on the other photos would be of a different set. Mend these, or take "
            "them out of the data set:\n  " + some_of(problems, most=20, separator="\n  ")
        )
    return list(map(str, outcomes))
