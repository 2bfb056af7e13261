"""`capkit eval`."""

import json
from typing import Annotated, Literal

import typer

from capkit.cli import options


def evaluate(
    dataset: options.DatasetArgument,
    model: options.Model = None,
    split: Literal["train", "val", "test"] = "test",
    features: options.Features = None,
    images: options.Images = None,
    runtime: options.Runtime = "auto",
    device: options.Device = None,
    precision: options.Precision = None,
    beam: options.Beam = None,
    weights: options.Weights = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score a model's captions against a data set's."""
    from capkit.api import load
    from capkit.data.dataset import read_dataset
    from capkit.data.store import FeatureStore
    from capkit.metrics.cider import cider

    found = read_dataset(dataset, images)
    photos, store = found.split(split), FeatureStore(features) if features else None
    loaded = load(model, runtime, device=device, precision=precision, beam=beam, weights=weights)
    captions = loaded.caption(store[photo.name] if store else found.path(photo) for photo in photos)
    score = cider([caption.text for caption in captions], [photo.captions for photo in photos])
    print(json.dumps({"scores": {"CIDEr": score}}) if as_json else f"CIDEr {score:.1f}")
