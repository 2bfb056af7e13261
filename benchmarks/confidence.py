"""Show how well a caption's confidence ranks it by CIDEr, beside other formulas."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import capkit
from capkit.api import Caption
from capkit.data.dataset import read_dataset
from capkit.data.store import FeatureStore
from capkit.metrics.metric import RESAMPLES, interval
from capkit.metrics.scores import score
from capkit.runtime.loading import resolve_model

FORMULAS: dict[str, Callable[[Caption], float]] = {
    "`confidence`": lambda caption: caption.confidence,
    "the whole caption's probability": lambda caption: math.exp(caption.log_prob),
    "the least likely word's probability": lambda caption: math.exp(min(caption.word_log_probs)),
}


def ranks(values: np.ndarray) -> np.ndarray:
    """Return each value's rank, from 1. Equal values share the mean of their ranks."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[group]


def spearman(first: np.ndarray, second: np.ndarray) -> float:
    """Return Spearman's correlation: that of the values' ranks."""
    return float(np.corrcoef(ranks(first), ranks(second))[0, 1])


def table_row(name: str, confidences: np.ndarray, ciders: np.ndarray) -> str:
    """Return one formula's row. The interval comes from drawing the photos again with replacement."""
    draws = np.random.default_rng(0).integers(len(ciders), size=(RESAMPLES, len(ciders)))
    low, high = interval(np.array([spearman(confidences[draw], ciders[draw]) for draw in draws]))
    order = np.argsort(confidences)
    tenth = math.ceil(len(order) / 10)
    cells = [
        name,
        f"{spearman(confidences, ciders):.2f} ({low:.2f} to {high:.2f})",
        f"{ciders[order[:tenth]].mean():.1f}",
        f"{ciders[order[tenth:]].mean():.1f}",
        f"{confidences[order[tenth]]:.2g}",
    ]
    return f"| {' | '.join(cells)} |"


def report(captions: Sequence[Caption], references: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table with a row for each formula."""
    ciders = score([caption.text for caption in captions], references).metrics["CIDEr"].per_photo
    lines = [
        "| Formula | Spearman with CIDEr (95% interval) | CIDEr, least sure tenth | CIDEr, the rest | Threshold |",
        "|---|---|---|---|---|",
    ]
    for name, formula in FORMULAS.items():
        lines.append(table_row(name, np.array([formula(caption) for caption in captions]), ciders))
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="a caption file, or its folder")
    parser.add_argument("--split", default="val")
    parser.add_argument("--model", type=Path, help="by default the bundled model")
    parser.add_argument("--features", type=Path, help="a store from `capkit extract`, to use in place of the photos")
    parser.add_argument("--runtime", default="auto")
    options = parser.parse_args()

    dataset = read_dataset(options.dataset, splits_of=resolve_model(options.model))
    photos = dataset.split(options.split)
    if len(photos) < 10:
        parser.error(f"a tenth needs at least 10 photos, and the {options.split} split has {len(photos)}")
    model = capkit.load(options.model, options.runtime, features_only=bool(options.features))
    if options.features:
        store = FeatureStore(options.features)
        store.require_current(dataset, photos)
        captions = model.caption(store[photo.name] for photo in photos)
    else:
        captions = model.caption(map(dataset.picture, photos))
    print(f"{len(photos)} {options.split} photos, {model.runtime.name} in {model.runtime.precision}\n")
    print(report(captions, [photo.captions for photo in photos]))


if __name__ == "__main__":
    main()
