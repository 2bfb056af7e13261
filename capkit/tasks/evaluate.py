"""Score a model, an ensemble or a results file against a data set's captions."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from capkit import __version__
from capkit.data.columns import RESULTS_ROLES
from capkit.data.dataset import Dataset, read_dataset
from capkit.data.external_features.layouts import open_layouts
from capkit.evaluation.matching import ids_for_results
from capkit.evaluation.outputs import add_to_submission, check_eval_outputs, write_per_photo, write_results
from capkit.evaluation.report import write_report
from capkit.evaluation.scoring import (
    ResultsFile,
    choose_photos,
    counts_letters,
    own_store,
    refuse_model_options,
    refuse_unused,
    require_references,
    run_model,
    score_captions,
)
from capkit.evaluation.summary import Evaluation, summarize
from capkit.metrics import java
from capkit.metrics.scores import Scores, signature
from capkit.metrics.wording import Lexicon
from capkit.runtime.loading import model_files, resolve_model
from capkit.runtime.options import LoadOptions
from capkit.utils.distributed import process_group
from capkit.utils.files import PathLike, as_path, as_paths

log = logging.getLogger(__name__)


def _input_files(
    dataset: Dataset,
    models: Sequence[Path],
    weights: str | None,
    features: Sequence[Path],
    others: Sequence[Path | None],
) -> Iterator[Path]:
    """Yield every file that the evaluation reads."""
    yield from filter(None, others)
    yield from dataset.input_files()
    for folder in models:
        yield from model_files(folder, weights)
    yield from features
    for name in () if own_store(features) else features:
        for layout in open_layouts(str(name)):
            yield from layout.path.glob("*.npz") if layout.path.is_dir() else [layout.path]


def evaluate(
    dataset: PathLike,
    model: PathLike | Sequence[PathLike] | None = None,
    *,
    results: PathLike | None = None,
    split: str | None = None,
    images: PathLike | None = None,
    columns: str | None = None,
    fps: float | None = None,
    features: PathLike | Sequence[PathLike] | None = None,
    meteor: bool = True,
    spice: bool = False,
    lexicon: PathLike | None = None,
    save_results: PathLike | None = None,
    submission: PathLike | None = None,
    per_image: PathLike | None = None,
    report: PathLike | None = None,
    overwrite: bool = False,
    require_scores: bool = False,
    **load_options: Any,
) -> Evaluation:
    """Score captions against a data set's references, as `capkit eval` does.

    Args:
        dataset: A caption file, or its folder.
        model: A model, run or export folder, or a list of models to use as an ensemble. By default the folder that
            CAPKIT_MODEL names, or else the bundled model. The splits that its run recorded apply.
        results: A file of captions to score, in place of a model.
        split: train, val, test or all. By default test.
        images: The photos' folder, if they are not beside the caption file.
        columns: Which column is which, as in "image=Photo,caption=Alt Text".
        fps: Frames a second, for a data set of videos.
        features: A store, or other tools' feature files, to use in place of the photos.
        meteor: Compute METEOR, if Java is installed.
        spice: Compute SPICE.
        lexicon: A LIWC .dic file, for each category's share of the words.
        save_results: Where to write the captions as a COCO results file.
        submission: A zip for COCO's test server, to which every photo's caption is added.
        per_image: Where to write each photo's scores, as JSON lines.
        report: Where to write an HTML page with the best and worst photos.
        overwrite: Replace those files if they exist.
        require_scores: Refuse photos without references, even where their captions could just be saved.
        load_options: runtime, device, precision, beam, batch, weights and trust_engines, as for `capkit.load`.
    """
    options = LoadOptions(**load_options)
    feature_paths = as_paths(features)
    save_results, submission, per_image, report = map(as_path, (save_results, submission, per_image, report))
    outputs = {"--save-results": save_results, "--per-image": per_image, "--report": report, "--submission": submission}
    results_path = as_path(results)
    lexicon_path = as_path(lexicon)
    if results_path:
        refuse_unused({"--model": model}, "--results already has the captions")
        refuse_model_options(options, feature_paths, "--results already has the captions")
        models = []
    else:
        models = [resolve_model(folder) for folder in as_paths(model)] or [resolve_model(None)]
    if feature_paths:
        refuse_unused({"--weights": options.weights}, "With --features no extractor runs")
    if submission:
        refuse_unused({"--split": split != "all" and split}, "A submission holds every photo of the data set")
        split = "all"
    if not any(outputs.values()):
        refuse_unused({"--overwrite": overwrite}, "No file is to be written")

    data = read_dataset(Path(dataset).expanduser(), as_path(images), fps, splits_of=models, columns=columns)
    inputs = _input_files(data, models, options.weights, feature_paths, [results_path, lexicon_path])
    check_eval_outputs(outputs, inputs, data.caption_file, overwrite)
    if not results_path:
        refuse_unused(
            {f"--columns {role}=": role in data.choices for role in RESULTS_ROLES}, "There is no results file"
        )
    results_files = [ResultsFile(results_path, data)] if results_path else []
    split, photos = choose_photos(data, split, results_files, runs_a_model=bool(models))

    only_saves = bool(save_results or submission) and not any(photo.captions for photo in photos)
    if only_saves:
        needing_scores = {"--report": report, "--per-image": per_image, "--lexicon": lexicon, "--spice": spice}
        refuse_unused(
            needing_scores | {"--json": require_scores}, "These photos have no references, so nothing can be scored"
        )
    else:
        require_references(data, photos)
    java_metrics, skipped = java.choose_metrics(meteor and not only_saves, spice)
    categories = Lexicon(lexicon_path) if lexicon_path else None

    settings: dict[str, object] = {"photos": len(photos), "split": split}
    by_letter = counts_letters(photos, models)
    if by_letter:
        settings["units"] = "letters"
    if results_files:
        captions = results_files[0].captions_for(photos, split, by_letter)
    else:
        captions, model_settings = run_model(models, options, feature_paths, data, photos)
        settings |= model_settings

    is_rank_zero = process_group().is_rank_zero
    if is_rank_zero and save_results:
        write_results(save_results, ids_for_results(photos, data), captions)
    if is_rank_zero and submission:
        add_to_submission(submission, data.caption_file, [photo.id for photo in photos], captions)
    if only_saves:
        log.info("Wrote %d captions. There are no references to score them against.", len(captions))
        scores = Scores(metrics={}, failed={})
    else:
        [scores] = score_captions([captions], photos, java_metrics, by_letter)
    evaluation = summarize(
        photos,
        captions,
        scores,
        signature=signature(**settings, capkit=__version__),
        skipped=skipped,
        unread_rows=len(data.skipped),
        lexicon=categories,
    )
    if is_rank_zero and per_image:
        write_per_photo(per_image, evaluation)
    if is_rank_zero and report:
        write_report(report, data, photos, evaluation)
    return evaluation
